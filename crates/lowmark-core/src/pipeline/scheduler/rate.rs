//! The rate limit: a token bucket that a timer refills, so that starting a record reads no clock.

use std::time::{Duration, Instant};

/// The shortest time between refills.
const TICK: Duration = Duration::from_millis(5);
/// The user's limit holds this many seconds' worth, so that a late timer does not lower the rate.
pub(super) const BURST_SECONDS: f64 = 0.05;

pub(super) struct Rate {
    per_second: f64,
    capacity: f64,
    tokens: f64,
    /// The tokens that workers hold for later records. They keep their place in the bucket, so that a
    /// burst is no larger for them.
    lent: usize,
    /// The last refill, while the bucket is not full.
    refilled: Option<Instant>,
}

impl Rate {
    pub(super) fn new(per_second: f64, burst_seconds: f64) -> Self {
        let capacity = 1.0 + per_second * burst_seconds;
        Self { per_second, capacity, tokens: 1.0, lent: 0, refilled: None }
    }

    /// Takes another rate, and keeps the tokens that fit. None may be lent.
    pub(super) fn change(&mut self, per_second: f64, burst_seconds: f64) {
        let new = Self::new(per_second, burst_seconds);
        *self = Self { tokens: self.tokens.min(new.capacity), refilled: self.refilled, ..new };
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens as usize
    }

    pub(super) fn spend(&mut self, tokens: usize) {
        self.tokens -= tokens as f64;
    }

    /// Spends one token, and lends up to `most` more. All of the `slots` together get half of the bucket
    /// at most, so a limit that binds lends nothing.
    #[must_use]
    pub(super) fn spend_and_lend(&mut self, most: usize, slots: usize) -> usize {
        let lent = most.min((self.tokens() - 1) / slots.saturating_mul(2));
        self.spend(1 + lent);
        self.lent += lent;
        lent
    }

    /// Ends a loan. `unspent` can include the token that was spent with it, if no record started.
    pub(super) fn take_back(&mut self, lent: usize, unspent: usize) {
        self.lent -= lent;
        self.tokens = self.room().min(self.tokens + unspent as f64);
    }

    /// Whether [`refill`](Self::refill) must be called, to start the timer.
    pub(super) fn needs_timer(&self) -> bool {
        self.refilled.is_none() && self.tokens < self.room()
    }

    pub(super) fn refill(&mut self, now: Instant) {
        let elapsed = self.refilled.map_or(Duration::ZERO, |then| now.duration_since(then));
        // A limit that does not bind is full after each refill. Its timer runs on while records start, or
        // the next one would wake the driver to start that again.
        let is_in_use = self.tokens < self.room() && elapsed <= 2 * TICK;
        self.tokens = self.room().min(self.tokens + elapsed.as_secs_f64() * self.per_second);
        self.refilled = (is_in_use || self.tokens < self.room()).then_some(now);
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        let refilled = self.refilled?;
        let missing = (self.tokens.floor() + 1.0).min(self.capacity) - self.tokens;
        Some(refilled + Duration::from_secs_f64(missing / self.per_second).max(TICK))
    }

    fn room(&self) -> f64 {
        self.capacity - self.lent as f64
    }

    pub(super) fn verify(&self) {
        assert!((0.0..=self.room() + 1e-6).contains(&self.tokens) && self.room() >= 1.0);
    }
}
