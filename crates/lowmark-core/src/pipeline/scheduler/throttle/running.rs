//! How many running calls are overdue. Those may hang for ever, so they do not count against a lowered limit.

use std::time::{Duration, Instant};

/// A call is overdue after one to two periods. A period is so many latencies, or this time if that is longer.
const LATENCIES: u32 = 10;
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Running {
    /// The calls of this period, of the one before, and of all earlier ones.
    counts: [usize; 3],
    /// The first serials of the two periods.
    first_calls: [u64; 2],
    period_began: Instant,
    /// A recent high of the successes' latencies.
    latency: Duration,
}

impl Running {
    /// So many calls are running already.
    pub(super) fn new(calls: usize, now: Instant) -> Self {
        Self {
            counts: [calls, 0, 0],
            first_calls: [0; 2],
            period_began: now,
            latency: Duration::ZERO,
        }
    }

    pub(super) fn overdue(&self) -> usize {
        self.counts[2]
    }

    pub(super) fn begin(&mut self) {
        self.counts[0] += 1;
    }

    pub(super) fn end(&mut self, serial: u64) {
        self.counts[self.first_calls.iter().filter(|&&first| serial < first).count()] -= 1;
    }

    pub(super) fn note_success(&mut self, took: Duration) {
        self.latency = took.max(self.latency.mul_f64(0.9));
    }

    pub(super) fn timeout(&self) -> Instant {
        self.period_began + SHORTEST_PERIOD.max(self.latency * LATENCIES)
    }

    pub(super) fn handle_timeout(&mut self, next_call: u64, now: Instant) {
        if self.timeout() <= now {
            self.counts = [0, self.counts[0], self.counts[1] + self.counts[2]];
            (self.first_calls, self.period_began) = ([next_call, self.first_calls[0]], now);
        }
    }

    pub(super) fn verify(&self, busy: usize) {
        assert_eq!(self.counts.iter().sum::<usize>(), busy);
    }
}
