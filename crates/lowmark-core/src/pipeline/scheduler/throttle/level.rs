//! A limit, and how it moves.
//!
//! It has two parts. Slots suit a downstream that serves so many calls at once. A rate suits one that serves so many a
//! second, and keeps a slot whose calls are refused at once from making thousands of them.

use super::round::Measured;

/// A lowered limit is this part of what the downstream was seen to take.
const MARGIN: f64 = 0.95;
/// A part of the limit binds if this much of it is used.
const IN_USE: f64 = 0.75;
/// The lowest rate, and the least by which a rate of up to ten times that is raised.
const LEAST_RATE: f64 = 0.5;
const HIGHEST_RATE: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Level {
    slots: f64,
    /// Calls a second.
    rate: f64,
}

impl Level {
    fn new(slots: f64, rate: f64) -> Self {
        Self { slots: slots.max(1.0), rate: rate.clamp(LEAST_RATE, HIGHEST_RATE) }
    }

    /// The limit under which calls of so many seconds have this rate.
    pub(super) fn for_rate(rate: f64, latency: f64) -> Self {
        Self::new((rate * latency).ceil(), rate)
    }

    pub(super) fn for_slots(slots: usize, latency: f64) -> Self {
        Self::new(slots as f64, slots.max(1) as f64 / latency)
    }

    /// A little less than the downstream took in a round, in which the part `excess` of the calls was too much.
    pub(super) fn taken_in(round: &Measured, excess: f64) -> Self {
        let taken = (round.rate * (1.0 - excess)).max(round.goodput.min(round.rate / 2.0));
        let rate = MARGIN * if round.goodput > 0.0 { taken } else { round.rate / 2.0 };
        let latency = (round.running / round.rate).max(round.latency);
        Self::new((rate * latency).round(), rate)
    }

    pub(super) fn slots(self) -> usize {
        self.slots as usize
    }

    pub(super) fn rate(self) -> f64 {
        self.rate
    }

    pub(super) fn times(self, factor: f64) -> Self {
        Self::new(self.slots * factor, self.rate * factor)
    }

    /// Without the rate that its slots could not use in a round, which says nothing of the downstream.
    pub(super) fn as_used_in(self, round: &Measured) -> Self {
        let most = if self.slots_bind(round) { round.rate * 1.1 } else { self.rate };
        Self::new(self.slots, self.rate.min(most))
    }

    pub(super) fn with_most_slots(self, most: f64) -> Self {
        Self::new(self.slots.min(most), self.rate)
    }

    pub(super) fn at_least(self, other: Self) -> Self {
        Self::new(self.slots.max(other.slots), self.rate.max(other.rate))
    }

    /// Multiplies the parts that have bound in a round. One that has not would bind too late afterwards.
    pub(super) fn where_bound_times(self, round: &Measured, factor: f64) -> Self {
        let rate_factor = if self.rate < 10.0 * LEAST_RATE {
            factor.max(1.0 + LEAST_RATE / self.rate)
        } else {
            factor
        };
        let slots = if self.slots_bind(round) { self.slots * factor } else { self.slots };
        Self::new(slots, if self.rate_binds(round) { self.rate * rate_factor } else { self.rate })
    }

    pub(super) fn slots_bind(self, round: &Measured) -> bool {
        round.running >= IN_USE * self.slots.floor()
    }

    pub(super) fn rate_binds(self, round: &Measured) -> bool {
        round.rate >= IN_USE * self.rate
    }
}
