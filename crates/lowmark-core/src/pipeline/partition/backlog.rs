//! What is left to run, for the throttle to tell an outage from the bad records that remain.

use std::iter::Sum;

use super::reading::ReadingState;
use super::run_queue::RunQueue;
use crate::pipeline::ticket::AttemptKind;

#[derive(Clone, Copy, Default)]
pub(in crate::pipeline) struct Backlog {
    /// The records that were ever read.
    pub(in crate::pipeline) admitted: u64,
    /// The unfinished records in memory, and those of them that have failed.
    pub(in crate::pipeline) unfinished: usize,
    pub(in crate::pipeline) failing: usize,
    /// Whether records are parked or paused, or reading waits for room.
    pub(in crate::pipeline) has_unread: bool,
    has_queues: bool,
    has_first_attempts: bool,
}

impl Backlog {
    pub(super) fn of(
        queue: &RunQueue,
        reading: &ReadingState,
        may_start: bool,
        has_work: [bool; 2],
    ) -> Self {
        let RunQueue { window, lanes, .. } = queue;
        let has_unread = reading.is_full() || !window.parked.is_empty();
        Self {
            admitted: window.admitted(),
            unfinished: window.unfinished(),
            failing: queue.failing(),
            has_unread: has_unread || !may_start && window.unfinished() > 0,
            has_queues: may_start && (has_unread || lanes.following() + window.fresh() > 0),
            has_first_attempts: has_work[AttemptKind::First as usize],
        }
    }

    /// Whether records wait, and all of them behind others.
    pub(in crate::pipeline) fn is_blocked(self) -> bool {
        self.has_queues && !self.has_first_attempts
    }
}

impl Sum for Backlog {
    fn sum<I: Iterator<Item = Self>>(partitions: I) -> Self {
        partitions.fold(Self::default(), |a, b| Self {
            admitted: a.admitted + b.admitted,
            unfinished: a.unfinished + b.unfinished,
            failing: a.failing + b.failing,
            has_unread: a.has_unread || b.has_unread,
            has_queues: a.has_queues || b.has_queues,
            has_first_attempts: a.has_first_attempts || b.has_first_attempts,
        })
    }
}
