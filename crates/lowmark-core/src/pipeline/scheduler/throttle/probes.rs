//! What is sent while every call fails: a few probes a second, each of one record.
//!
//! A run of bad records looks like an outage. So the probes alternate between the records that are failing and new ones
//! from far ahead. If only the latter succeed, the records are bad.

use std::time::{Duration, Instant};

use super::Call;
use crate::evidence::Evidence;

/// The time between two probes grows from the first of these to the second, unless they take longer to fail.
const GAPS: (Duration, Duration) = (Duration::from_millis(125), Duration::from_millis(333));
/// A longer `Retry-After` may be one tenant's, so it slows the probes no further.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(5);
/// So many probes go out at once: at the start, and after the first success from far ahead.
const BURST: u8 = 8;
/// So many of each kind show a run of bad records.
const ENOUGH: u8 = 3;

/// Which record a probe takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::pipeline) enum Probe {
    /// One that has failed, or else the next one.
    Near,
    /// A new one from far ahead.
    Far,
}

/// What the probes have shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    DownstreamIsBack,
    BadRecords,
    /// A far one has succeeded, and the near ones after it have failed. Too few far ones have to be sure.
    PerhapsBadRecords,
}

pub(super) struct Probes {
    began: Instant,
    /// How many may start now, and when the next is added.
    due: u8,
    next_at: Instant,
    sent: u64,
    /// The first one's serial. An earlier probe is of an earlier doubt.
    first_call: Option<u64>,
    running: usize,
    failed: u32,
    /// When the last of those began.
    last_failed: Instant,
    /// How long the last failure took, and the wait that it asked for.
    failure_time: Duration,
    retry_after: Duration,
    /// The far ones that have succeeded, and the near ones that have failed in the same burst.
    far_succeeded: u8,
    near_failed: u8,
}

impl Probes {
    /// `failure_time` is that of the last call.
    pub(super) fn new(failure_time: Duration, now: Instant) -> Self {
        Self {
            began: now,
            due: BURST,
            next_at: now + GAPS.0,
            sent: 0,
            first_call: None,
            running: 0,
            failed: 0,
            last_failed: now,
            failure_time,
            retry_after: Duration::ZERO,
            far_succeeded: 0,
            near_failed: 0,
        }
    }

    pub(super) fn began(&self) -> Instant {
        self.began
    }

    pub(super) fn failed(&self) -> u32 {
        self.failed
    }

    pub(super) fn failure_time(&self) -> Duration {
        self.failure_time
    }

    /// For how long after their beginning they have failed.
    pub(super) fn failed_for(&self) -> Duration {
        self.last_failed - self.began
    }

    /// The probe that may start now, and whether the first burst is over.
    pub(super) fn next(&self) -> Option<(Probe, bool)> {
        let probe = if self.sent.is_multiple_of(2) { Probe::Near } else { Probe::Far };
        (self.due > 0).then_some((probe, self.sent >= BURST.into()))
    }

    pub(super) fn begin(&mut self, serial: u64) {
        self.first_call.get_or_insert(serial);
        (self.due, self.sent, self.running) = (self.due - 1, self.sent + 1, self.running + 1);
    }

    /// A probe has found no record to start.
    pub(super) fn take_back(&mut self, call: &Call) {
        if self.probe_of(call).is_some() {
            (self.due, self.running) = (BURST.min(self.due + 1), self.running - 1);
        }
    }

    pub(super) fn end(
        &mut self,
        call: &Call,
        evidence: Evidence,
        took: Duration,
    ) -> Option<Finding> {
        let probe = self.probe_of(call)?;
        self.running -= 1;
        match (evidence, probe) {
            (Evidence::Nothing, _) => {}
            (Evidence::Failed(failed), _) if !failed.has_success => {
                self.failed = self.failed.saturating_add(1);
                (self.last_failed, self.failure_time, self.retry_after) =
                    (call.began, took, failed.wait);
                self.near_failed = self.near_failed.saturating_add((probe == Probe::Near).into());
            }
            (_, Probe::Near) => return Some(Finding::DownstreamIsBack),
            (_, Probe::Far) => {
                if self.far_succeeded == 0 && self.sent > BURST.into() {
                    (self.due, self.near_failed) = (BURST, 0);
                }
                self.far_succeeded += 1;
            }
        }
        match self.far_succeeded {
            0 => None,
            ENOUGH.. if self.near_failed >= ENOUGH => Some(Finding::BadRecords),
            BURST.. => Some(Finding::DownstreamIsBack),
            _ => (self.due == 0 && self.running == 0).then(|| self.after_burst()),
        }
    }

    fn after_burst(&self) -> Finding {
        if self.near_failed >= ENOUGH {
            Finding::PerhapsBadRecords
        } else {
            Finding::DownstreamIsBack
        }
    }

    pub(super) fn timeout(&self) -> Instant {
        self.next_at
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Option<Finding> {
        if now < self.next_at {
            return None;
        }
        self.next_at = now + self.gap(now);
        self.due = self.due.max(1);
        // The burst may lack records, or hang.
        (self.far_succeeded > 0 && self.running == 0).then(|| self.after_burst())
    }

    fn probe_of(&self, call: &Call) -> Option<Probe> {
        call.probe.filter(|_| self.first_call.is_some_and(|first| first <= call.serial))
    }

    /// A downstream that times out may be serving callers who have left, and never catch up at three probes a
    /// second. So the gap grows towards the timeout as the outage goes on.
    fn gap(&self, now: Instant) -> Duration {
        let wait = self.failure_time.max(self.retry_after.min(LONGEST_RETRY_AFTER));
        (wait / 8).max((now - self.began) / 16).clamp(GAPS.0, wait.max(GAPS.1))
    }

    pub(super) fn verify(&self) {
        assert!(self.due <= BURST && self.running as u64 <= self.sent);
    }
}
