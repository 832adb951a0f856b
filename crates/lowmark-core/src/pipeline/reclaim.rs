//! Frees memory when a partition has neither room to read nor a new record to start: first by compacting
//! sparse slabs, and then by parking lanes.

use std::time::{Duration, Instant};

use super::Pipeline;
use super::partition::RunState;

/// The time between two steps, in which the workers have the lock.
const STEP_PAUSE: Duration = Duration::from_millis(5);
/// The time between two checks for a partition that is out of work.
const CHECK_PAUSE: Duration = Duration::from_millis(20);
/// The wait after a look at every partition has freed nothing.
const ROUND_PAUSE: Duration = Duration::from_millis(500);
/// A step looks at no further partition after so many records, or so many bytes freed.
const RECORDS_PER_STEP: usize = 50_000;
const BYTES_PER_STEP: usize = 16 << 20;

/// A look at all partitions, in steps.
#[derive(Default)]
pub(super) struct Reclaim {
    /// The partitions that are left. The one that holds the most is last.
    remaining: Vec<usize>,
    has_freed: bool,
    pub(super) paused_until: Option<Instant>,
}

impl Pipeline {
    pub(super) fn reclaim(&mut self, now: Instant) {
        self.reclaim.paused_until.take_if(|until| *until <= now);
        if self.reclaim.paused_until.is_some() || self.memory.waiting().next().is_none() {
            return;
        }
        // Retries do not count as work, because they can be ready for ever.
        let is_out_of_work =
            |index| !self.ready.has_first_attempts(index) && self.partitions[index].may_start;
        let pause = if self.memory.waiting().any(is_out_of_work) {
            self.reclaim_step()
        } else {
            self.reclaim.remaining.clear();
            CHECK_PAUSE
        };
        self.reclaim.paused_until = Some(now + pause);
    }

    /// Returns the wait before the next step.
    fn reclaim_step(&mut self) -> Duration {
        if self.reclaim.remaining.is_empty() {
            let mut all = Vec::from_iter(self.partitions.iter().map(|(index, _)| index));
            // The pool cannot be full of partitions that hold so little.
            all.retain(|&index| self.memory.bytes(index) > self.memory.equal_share() / 8);
            all.sort_by_key(|&index| self.memory.bytes(index));
            (self.reclaim.remaining, self.reclaim.has_freed) = (all, false);
        }
        let (share, most_lanes) = (self.memory.equal_share(), self.limits.parking.lanes);
        let (before, mut records) = (self.memory.used(), 0);
        while records < RECORDS_PER_STEP
            && before - self.memory.used() < BYTES_PER_STEP
            && let Some(index) = self.reclaim.remaining.pop()
        {
            if !self.partitions.contains(index) {
                continue;
            }
            let has_freed = self.update(index, |partition| {
                records += partition.window.unfinished();
                let enough = (partition.window.bytes() / 8).clamp(1, BYTES_PER_STEP);
                if partition.state != RunState::Open {
                    return false;
                }
                if partition.window.compact(BYTES_PER_STEP) >= enough {
                    return true;
                }
                let dropped = partition.park(share, most_lanes);
                partition.counters.parked += dropped;
                dropped > 0
            });
            self.reclaim.has_freed |= has_freed;
        }
        let is_fruitless = self.reclaim.remaining.is_empty() && !self.reclaim.has_freed;
        if is_fruitless { ROUND_PAUSE } else { STEP_PAUSE }
    }
}
