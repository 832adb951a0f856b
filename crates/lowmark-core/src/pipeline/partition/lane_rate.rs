//! The rate limit of each of a partition's lanes.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// A lane makes up for a start that was up to this late, so that a late timer does not lower its rate.
const RECORD_SLACK: Duration = Duration::from_millis(5);
/// A lane starts nothing while its batch lingers and runs, so it can make up for more in the next one.
const BATCH_SLACK: Duration = Duration::from_secs(1);
/// The allowance for a lane in the table.
const LANE_BYTES: usize = 64;
/// The table is swept when it has doubled, and has so many lanes at least. It is counted in such steps.
const LEAST_SWEPT: usize = 64;
/// The shortest time between two sweeps of a table that does not grow.
const SWEEP_PERIOD: Duration = Duration::from_millis(100);

/// Knows the lanes that have started a record lately. It forgets them soon, to stay in the CPU's cache.
pub(super) struct LaneRate {
    interval: Duration,
    has_batches: bool,
    lanes: HashMap<u64, Started>,
    sweep_at_len: usize,
    sweep_at: Option<Instant>,
}

struct Started {
    next_start: Instant,
    /// Whether the limit has held the lane back. Only then has it anything to make up for.
    has_waited: bool,
}

impl LaneRate {
    pub(super) fn new(per_second: u32) -> Self {
        Self {
            interval: Duration::from_secs(1) / per_second,
            has_batches: false,
            lanes: HashMap::default(),
            sweep_at_len: LEAST_SWEPT,
            sweep_at: None,
        }
    }

    pub(super) fn use_batches(&mut self) {
        self.has_batches = true;
    }

    /// When a lane may next start a record, unless it may now.
    #[inline]
    pub(super) fn wait_ends_at(&mut self, lane: u64, now: Instant) -> Option<Instant> {
        let lane = self.lanes.get_mut(&lane).filter(|lane| lane.next_start > now)?;
        lane.has_waited = true;
        Some(lane.next_start)
    }

    /// Whether the limit has lately held a lane back.
    pub(super) fn has_waited(&self, lane: u64) -> bool {
        self.lanes.get(&lane).is_some_and(|lane| lane.has_waited)
    }

    #[inline]
    pub(super) fn count_start(&mut self, lane: u64, now: Instant) {
        if self.lanes.len() >= self.sweep_at_len {
            self.sweep(now);
        }
        let slack = self.slack();
        let lane = self.lanes.entry(lane).or_insert(Started { next_start: now, has_waited: false });
        let earliest = if lane.has_waited || self.has_batches { now - slack } else { now };
        lane.next_start = lane.next_start.max(earliest) + self.interval;
        self.sweep_at.get_or_insert_with(|| now + SWEEP_PERIOD.max(self.interval));
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.sweep_at
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.sweep_at.is_some_and(|at| at <= now) {
            self.sweep(now);
            self.lanes.shrink_to(self.sweep_at_len);
            self.sweep_at = (!self.lanes.is_empty()).then(|| now + SWEEP_PERIOD.max(self.interval));
        }
    }

    /// What it counts against the memory budget.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.lanes.len().saturating_sub(1) / LEAST_SWEPT * LEAST_SWEPT * LANE_BYTES
    }

    /// Forgets the lanes whose times no longer matter.
    fn sweep(&mut self, now: Instant) {
        let (has_batches, with_slack) = (self.has_batches, now - self.slack());
        self.lanes.retain(|_, lane| {
            lane.next_start > if lane.has_waited || has_batches { with_slack } else { now }
        });
        self.sweep_at_len = LEAST_SWEPT.max(2 * self.lanes.len());
    }

    #[inline]
    fn slack(&self) -> Duration {
        if self.has_batches { BATCH_SLACK } else { RECORD_SLACK }
    }

    pub(super) fn verify(&self) {
        assert!(self.sweep_at.is_some() || self.lanes.is_empty(), "its lanes are never forgotten");
    }
}
