//! The rate limit: a token bucket that a timer refills, so that starting a record reads no clock.

use std::time::{Duration, Instant};

/// The shortest time between refills.
const TICK: Duration = Duration::from_millis(5);
/// The bucket holds this many seconds' worth, so that a late timer does not lower the rate.
const BURST_SECONDS: f64 = 0.05;

pub(super) struct Rate {
    per_second: f64,
    capacity: f64,
    tokens: f64,
    /// The last refill, while the bucket is not full.
    refilled: Option<Instant>,
}

impl Rate {
    pub(super) fn new(per_second: u32) -> Self {
        let per_second = f64::from(per_second);
        Self { per_second, capacity: 1.0 + per_second * BURST_SECONDS, tokens: 1.0, refilled: None }
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens as usize
    }

    /// Spends tokens. Returns whether the timer has to be started.
    pub(super) fn spend(&mut self, tokens: usize) -> bool {
        self.tokens -= tokens as f64;
        self.refilled.is_none()
    }

    pub(super) fn refill(&mut self, now: Instant) {
        let elapsed = self.refilled.map_or(Duration::ZERO, |then| now.duration_since(then));
        self.tokens = self.capacity.min(self.tokens + elapsed.as_secs_f64() * self.per_second);
        self.refilled = (self.tokens < self.capacity).then_some(now);
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        let missing = (self.tokens.floor() + 1.0).min(self.capacity) - self.tokens;
        Some(self.refilled? + Duration::from_secs_f64(missing / self.per_second).max(TICK))
    }
}
