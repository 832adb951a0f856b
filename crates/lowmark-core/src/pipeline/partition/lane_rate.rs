//! The rate limit of each of a partition's lanes.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// A lane makes up for a start that was up to this late, so that a late timer does not lower its rate.
const RECORD_SLACK: Duration = Duration::from_millis(5);
/// A lane starts nothing while its batch lingers and runs, so it can make up for more in the next one.
const BATCH_SLACK: Duration = Duration::from_secs(1);
/// The allowance for a place in a table.
const LANE_BYTES: usize = 32;

/// Has the time of the next start for each lane that has started a record lately. The older of its two
/// tables is dropped whole, once none of its times matters.
pub(super) struct LaneRate {
    interval: Duration,
    slack: Duration,
    newer: HashMap<u64, Instant>,
    older: HashMap<u64, Instant>,
    forget_at: Option<Instant>,
}

impl LaneRate {
    pub(super) fn new(per_second: u32) -> Self {
        Self {
            interval: Duration::from_secs(1) / per_second,
            slack: RECORD_SLACK,
            newer: HashMap::default(),
            older: HashMap::default(),
            forget_at: None,
        }
    }

    pub(super) fn use_batches(&mut self) {
        self.slack = BATCH_SLACK;
    }

    /// When a lane may next start a record, if it has started one lately.
    #[inline]
    pub(super) fn next_start(&self, lane: u64) -> Option<Instant> {
        self.newer.get(&lane).or_else(|| self.older.get(&lane)).copied()
    }

    #[inline]
    pub(super) fn count_start(&mut self, lane: u64, now: Instant) {
        let late =
            self.next_start(lane).map(|at| now.saturating_duration_since(at).min(self.slack));
        self.newer.insert(lane, now - late.unwrap_or_default() + self.interval);
        self.forget_at.get_or_insert_with(|| now + self.interval + self.slack);
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.forget_at
    }

    pub(super) fn forget_idle_lanes(&mut self, now: Instant) {
        if self.forget_at.is_some_and(|at| at <= now) {
            self.older = std::mem::take(&mut self.newer);
            self.forget_at = (!self.older.is_empty()).then(|| now + self.interval + self.slack);
        }
    }

    /// What it counts against the memory budget.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        (self.newer.capacity() + self.older.capacity()) * LANE_BYTES
    }

    pub(super) fn verify(&self) {
        assert!(self.forget_at.is_some() || self.bytes() == 0, "its tables are never dropped");
    }
}
