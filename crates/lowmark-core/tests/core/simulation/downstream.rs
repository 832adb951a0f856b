//! The throttle's settings in a run, and the trouble of what its handlers call.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use lowmark_core::ThrottleLimits;

use super::world::{ms, pick};

pub(super) struct Downstream {
    pub(super) throttle: Option<ThrottleLimits>,
    /// When it is in trouble, and which part of the calls then fails.
    trouble: Range<Duration>,
    failing: f64,
    /// Whether a third of the records fail instead, at each attempt.
    has_bad_records: bool,
    random: Rng,
}

impl Downstream {
    /// Its random numbers are its own, so that it changes no schedule that is without a throttle.
    pub(super) fn choose(seed: u64) -> Self {
        let mut random = Rng::with_seed(!seed);
        let r = &mut random;
        let limits =
            ThrottleLimits { streak: pick(r, [2, 4, 32]), silence: pick(r, [ms(20), ms(150)]) };
        let throttle = (seed % 7 % 2 == 1).then_some(limits);
        let from = ms(r.u64(..1000));
        let length =
            throttle.map_or(ms(0), |_| pick(r, [ms(0), ms(100), ms(600), Duration::MAX / 2]));
        Self {
            throttle,
            trouble: from..from + length,
            failing: pick(r, [1.0, 1.0, 0.5]),
            has_bad_records: r.u8(..3) == 0,
            random,
        }
    }

    pub(super) fn fails(&mut self, record: usize, time: Duration) -> bool {
        let fails = match self.has_bad_records {
            true => record.is_multiple_of(3),
            false => self.random.f64() < self.failing,
        };
        fails && self.trouble.contains(&time)
    }
}
