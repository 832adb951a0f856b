//! A round: what the calls came to under one limit.

use std::time::{Duration, Instant};

/// A round measures for at least this long.
const SHORTEST: Duration = Duration::from_millis(40);

/// How many calls were evidence, and how many of those failed. A batch can fail in part.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) calls: f64,
    pub(super) failed: f64,
}

impl Tally {
    pub(super) fn ratio(self) -> f64 {
        self.failed / self.calls.max(1.0)
    }

    /// The standard error of its ratio, if the true one is `ratio`.
    pub(super) fn noise(self, ratio: f64) -> f64 {
        (ratio * (1.0 - ratio) / self.calls.max(1.0)).sqrt()
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, failed: self.failed + other.failed }
    }
}

/// Calls, and the seconds that they took together.
#[derive(Clone, Copy, Default)]
struct Timed {
    calls: f64,
    seconds: f64,
}

impl Timed {
    fn add(&mut self, calls: u8, took: Duration) {
        self.calls += f64::from(calls);
        self.seconds += took.as_secs_f64();
    }

    fn mean(self) -> Option<f64> {
        (self.calls > 0.0).then(|| self.seconds / self.calls)
    }
}

/// What a round has measured. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measured {
    pub(super) seconds: f64,
    pub(super) evidence: Tally,
    /// All calls, and the successful ones, for each second.
    pub(super) rate: f64,
    pub(super) goodput: f64,
    /// The mean number of calls that ran.
    pub(super) running: f64,
    /// The mean time of a success, and of a failure that was evidence.
    pub(super) latency: f64,
    pub(super) failure_time: Option<f64>,
}

pub(super) struct Round {
    /// The serial of the first call under its limit.
    first_call: u64,
    /// It measures once such a call has succeeded. Until then, the quick failures would outnumber the rest.
    measures_from: Option<Instant>,
    /// That call's seconds. They stand for the latency while no other has succeeded.
    first_latency: f64,
    evidence: Tally,
    all: Timed,
    successes: Timed,
    failures: Timed,
}

impl Round {
    pub(super) fn new(first_call: u64) -> Self {
        let (evidence, all, successes, failures) = Default::default();
        Self {
            first_call,
            measures_from: None,
            first_latency: 0.0,
            evidence,
            all,
            successes,
            failures,
        }
    }

    /// The round that follows under the same limit.
    pub(super) fn next(&self, now: Instant) -> Self {
        Self {
            measures_from: Some(now),
            first_latency: self.latency(),
            ..Self::new(self.first_call)
        }
    }

    /// So many calls in one turn have succeeded.
    pub(super) fn note_successes(&mut self, serial: u64, calls: u8, took: Duration, now: Instant) {
        if self.measures_from.is_some() {
            self.all.add(calls, took);
            self.successes.add(calls, took);
        } else if serial >= self.first_call {
            self.measures_from = Some(now);
            self.first_latency = took.as_secs_f64() / f64::from(calls);
        }
    }

    /// A call has ended without success.
    pub(super) fn note_other(&mut self, took: Duration) {
        if self.measures_from.is_some() {
            self.all.add(1, took);
        }
    }

    /// Some of those calls were evidence.
    pub(super) fn note_evidence(&mut self, evidence: Tally, took: Duration) {
        if self.measures_from.is_some() {
            self.evidence = self.evidence.plus(evidence);
            self.failures.add((evidence.failed > 0.0).into(), took.mul_f64(evidence.failed.ceil()));
        }
    }

    /// Its figures, once it has lasted for so many times a success's latency.
    pub(super) fn measured(&self, latencies: f64, now: Instant) -> Option<Measured> {
        let (seconds, latency) = ((now - self.measures_from?).as_secs_f64(), self.latency());
        let least = SHORTEST.as_secs_f64().max(latencies * latency);
        (seconds >= least && self.all.calls > 0.0).then(|| Measured {
            seconds,
            evidence: self.evidence,
            rate: self.all.calls / seconds,
            goodput: self.successes.calls / seconds,
            running: self.all.seconds / seconds,
            latency,
            failure_time: self.failures.mean(),
        })
    }

    fn latency(&self) -> f64 {
        self.successes.mean().unwrap_or(self.first_latency)
    }
}
