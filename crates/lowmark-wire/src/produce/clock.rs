//! The time of one plan, and when the next is needed.

use std::time::Instant;

/// Whoever waits for a time asks here, so no deadline can be left without a timer.
pub(super) struct Clock {
    now: Instant,
    next: Option<Instant>,
}

impl Clock {
    pub(super) fn new(now: Instant) -> Self {
        Self { now, next: None }
    }

    pub(super) fn now(&self) -> Instant {
        self.now
    }

    /// Whether that time has come, or there is none. If not, there will be a plan then.
    pub(super) fn has_reached(&mut self, at: impl Into<Option<Instant>>) -> bool {
        let Some(at) = at.into().filter(|&at| at > self.now) else { return true };
        self.next = Some(self.next.map_or(at, |next| next.min(at)));
        false
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.next
    }
}
