//! When to free memory, and in which partition. It is freed while a partition has neither room to read nor
//! a new record to start: in rounds over all partitions, and each round in short steps.

use std::time::{Duration, Instant};

use super::pool::MemoryPool;

/// The time between two steps, in which the driver does its other work.
const STEP_PAUSE: Duration = Duration::from_millis(5);
/// The time between two checks for a partition that is out of work.
const CHECK_PAUSE: Duration = Duration::from_millis(20);
/// The wait after a round has freed nothing.
const ROUND_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(in crate::pipeline) struct Reclaim {
    /// The partitions that are left of this round. The one that holds the most is last.
    remaining: Vec<usize>,
    has_freed: bool,
    paused_until: Option<Instant>,
}

impl Reclaim {
    pub(in crate::pipeline) fn timeout(&self) -> Option<Instant> {
        self.paused_until
    }

    /// Returns whether a step is due. If so, [`end_step`](Self::end_step) must follow.
    #[must_use]
    pub(super) fn begin_step(
        &mut self,
        pool: &MemoryPool,
        is_out_of_work: impl Fn(usize) -> bool,
        now: Instant,
    ) -> bool {
        self.paused_until.take_if(|until| *until <= now);
        if self.paused_until.is_some() || pool.waiting().next().is_none() {
            return false;
        }
        if !pool.waiting().any(is_out_of_work) {
            self.remaining.clear();
            self.paused_until = Some(now + CHECK_PAUSE);
            return false;
        }
        if self.remaining.is_empty() {
            // The pool cannot be full of partitions that hold less.
            self.remaining = pool.holding_over(pool.equal_share() / 8);
            self.has_freed = false;
        }
        true
    }

    pub(in crate::pipeline) fn next_partition(&mut self) -> Option<usize> {
        self.remaining.pop()
    }

    pub(in crate::pipeline) fn end_step(&mut self, has_freed: bool, now: Instant) {
        self.has_freed |= has_freed;
        let is_fruitless = self.remaining.is_empty() && !self.has_freed;
        self.paused_until = Some(now + if is_fruitless { ROUND_PAUSE } else { STEP_PAUSE });
    }
}
