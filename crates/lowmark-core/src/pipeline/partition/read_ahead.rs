//! How many records a partition reads before its workers need them. More would only wait, and drop out of
//! the CPU's cache.
//!
//! Records that queue behind busy lanes count too, for as long as those queues move quickly. Once they do
//! not, reading must go on without them, to find the records of other lanes.

use std::time::{Duration, Instant};

use crate::marks::{Mark, mark};

/// Reading resumes once there is room for this many records, or for three quarters of the read-ahead.
/// Smaller reads would wake the driver and the decoding threads too often.
const REFILL: usize = 8192;
/// How long reading waits for the lanes' queues to shrink. After that, the queues may grow to twice their
/// size before they count against the read-ahead again.
const QUEUE_WAIT: Duration = Duration::from_millis(20);

/// A partition's records that have not started.
#[derive(Clone, Copy)]
pub(super) struct Unstarted {
    /// Those that have not joined a lane.
    pub(super) fresh: usize,
    /// Those that have, and wait for their lane or for a slot.
    pub(super) queued: usize,
}

#[derive(Default)]
pub(super) struct ReadAhead {
    /// While reading waits: the number of counted records at which it resumes.
    low: Option<usize>,
    /// How many queued records are left out of the count.
    exempt: usize,
    /// When the wait for the queued records ends.
    timeout: Option<Instant>,
}

impl ReadAhead {
    /// How many records may be read, if `wanted` may wait. With none, a wait begins.
    pub(super) fn room(&mut self, wanted: usize, has: Unstarted, now: Instant) -> Option<usize> {
        let low = wanted - (wanted / 4 * 3).min(REFILL);
        self.exempt = self.exempt.min(2 * has.queued);
        let counted = self.counted(has);
        if counted <= low {
            self.stop_waiting();
            return Some(wanted - counted);
        }
        self.low = Some(low);
        self.timeout.get_or_insert(now + QUEUE_WAIT);
        None
    }

    pub(super) fn waits(&self) -> bool {
        self.low.is_some()
    }

    /// Whether reading has waited, and has room again.
    #[inline]
    pub(super) fn has_room_again(&self, has: Unstarted) -> bool {
        self.low.is_some_and(|low| self.counted(has) <= low)
    }

    /// The same, and ends that wait.
    pub(super) fn take_room(&mut self, has: Unstarted) -> bool {
        let Some(low) = self.low.filter(|_| self.has_room_again(has)) else { return false };
        // Queues that have shrunk in time are brought back into the read-ahead, little by little.
        if has.fresh == 0 && has.queued > self.exempt {
            mark(Mark::QueuesMoved);
            self.exempt = self.exempt.saturating_sub(low.div_ceil(8));
        }
        self.stop_waiting();
        true
    }

    pub(super) fn stop_waiting(&mut self) {
        (self.low, self.timeout) = (None, None);
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.timeout
    }

    pub(super) fn handle_timeout(&mut self, has: Unstarted, now: Instant) {
        if self.timeout.take_if(|at| *at <= now).is_some() {
            mark(Mark::QueuesExempted);
            // The fresh ones may yet join the queues.
            self.exempt = 2 * (has.queued + has.fresh);
        }
    }

    pub(super) fn verify(&self) {
        assert!(self.waits() || self.timeout.is_none());
    }

    #[inline]
    fn counted(&self, has: Unstarted) -> usize {
        has.fresh + has.queued.saturating_sub(self.exempt)
    }
}
