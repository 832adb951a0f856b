//! Keeps quick handlers from taking more slots than they can use.
//!
//! A few dozen of them keep a thread busy. More only wait for the CPU, and tokio moves the tasks beyond 256
//! on a thread to its shared queue, where they wait for far longer, and each keeps a slab in memory.

use std::time::{Duration, Instant};

/// A turn counts in the period in which it began and in the next. By then its handler has turned slow.
const PERIOD: Duration = Duration::from_millis(10);

/// The turns that workers with a quick handler have lately begun, and not ended.
pub(super) struct QuickTurns {
    enough: usize,
    /// Those of this period, and of the one before.
    counts: [usize; 2],
    period: u8,
    period_ends: Option<Instant>,
}

impl QuickTurns {
    pub(super) fn new(enough: usize) -> Self {
        Self { enough, counts: [0; 2], period: 0, period_ends: None }
    }

    pub(super) fn are_enough(&self) -> bool {
        self.count() >= self.enough
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.count() >= 2 * self.enough
    }

    /// Returns the period, for [`end`](Self::end).
    pub(super) fn begin(&mut self) -> u8 {
        self.counts[0] += 1;
        self.period
    }

    pub(super) fn end(&mut self, period: u8) {
        // The periods' numbers repeat, so a very old turn can pass for a recent one.
        if let Some(count) = self.counts.get_mut(usize::from(self.period.wrapping_sub(period))) {
            *count = count.saturating_sub(1);
        }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.period_ends.filter(|_| self.are_enough())
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.period_ends.is_none_or(|at| at <= now) {
            self.counts = [0, self.counts[0]];
            self.period = self.period.wrapping_add(1);
            self.period_ends = Some(now + PERIOD);
        }
    }

    pub(super) fn verify(&self) {
        assert!(self.count() <= 2 * self.enough);
    }

    fn count(&self) -> usize {
        self.counts.iter().sum()
    }
}
