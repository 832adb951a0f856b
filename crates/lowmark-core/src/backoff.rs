//! How long to wait before another try.

use std::time::Duration;

/// Exponential back-off with a cap and jitter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// The longest wait after the first failure.
    pub first: Duration,
    /// The longest wait of all.
    pub cap: Duration,
}

impl Backoff {
    /// The wait after `failures` failures in a row. `jitter`, from 0 to 1, takes off up to half.
    pub fn delay(&self, failures: u32, jitter: f64) -> Duration {
        let factor = 2u32.saturating_pow(failures.saturating_sub(1));
        self.first.saturating_mul(factor).min(self.cap).mul_f64(1.0 - jitter / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_the_cap_and_jitter_takes_off_half() {
        let backoff = Backoff { first: Duration::from_secs(1), cap: Duration::from_secs(30) };
        let delays = [1, 2, 3, 6, u32::MAX].map(|failures| backoff.delay(failures, 0.0).as_secs());
        assert_eq!(delays, [1, 2, 4, 30, 30]);
        assert_eq!(backoff.delay(3, 1.0), Duration::from_secs(2));
    }
}
