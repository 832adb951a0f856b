//! The time as the driver and the workers last told it.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::LONGEST_WAIT;

/// Relates records' timestamps to instants. It reads no clock itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    pub(crate) now: Instant,
    /// One moment, as an instant and as the time since the Unix epoch.
    anchor: (Instant, Duration),
}

impl Clock {
    pub(crate) fn new(now: Instant, wall: SystemTime) -> Self {
        Self { now, anchor: (now, wall.duration_since(UNIX_EPOCH).unwrap_or_default()) }
    }

    /// Says that the time is `now` or later.
    #[inline]
    pub(crate) fn note_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// When the wall clock reaches this time since the Unix epoch, unless it has.
    #[inline]
    pub(crate) fn reaches(&self, time: Duration) -> Option<Instant> {
        let ahead = time.checked_sub(self.anchor.1)?.min(LONGEST_WAIT);
        Some(self.anchor.0 + ahead).filter(|&at| at > self.now)
    }
}
