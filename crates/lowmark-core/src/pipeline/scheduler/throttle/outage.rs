//! When the downstream counts as down, and when as back.
//!
//! Once calls fail in a row, only probes are sent. That is a *doubt* at first, which an overload or a run of bad records
//! soon ends. It is an outage if the probes go on failing.

use std::time::{Duration, Instant};

use super::Call;
use super::probes::{Finding, Probes};
use super::streak::{LANES_OVER_TIME, Streak, Suspicion};
use crate::evidence::FirstFailures;
use crate::marks::{Mark, mark, mark_if};
use crate::pipeline::limits::ThrottleLimits;
use crate::pipeline::partition::Backlog;

/// The last records of the logs are taken for bad if they are at most so many, began to fail this soon after a success,
/// and no other has come for so many silences. No probe can tell them from an outage, and they must not wait for ever.
const LAST_RECORDS: usize = 256;
const AT_ONCE: Duration = Duration::from_millis(50);
const SILENCES: u32 = 15;
/// If at most so many records are left, one far probe that succeeds shows that the failing ones are bad. With more, that
/// success may be luck in an outage.
const SMALL_BACKLOG: usize = 1024;
/// Until so many calls have succeeded after a long streak, blocked lanes and a silence are enough for another doubt.
const SUCCESSES_TO_TRUST: u8 = 8;
/// The least time between two looks at the backlog, each of which locks every partition.
const LOOK_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Outage {
    limits: ThrottleLimits,
    streak: Streak,
    /// When the streak's first call began, and when it failed.
    streak_times: (Instant, Instant),
    last_success: Option<Instant>,
    /// Whether the streak is long enough, but other calls that began in it may yet succeed.
    is_suspected: bool,
    doubt: Option<Doubt>,
    /// How many records have not run yet, of those that were left when a run of bad ones was found. They are no evidence.
    untried_after_bad_run: usize,
    successes_to_trust: u8,
    /// How often the streak that begins a doubt has been doubled, because the last doubts were all about bad records.
    bad_runs: u8,
    looks_at: Instant,
}

pub(super) struct Doubt {
    pub(super) probes: Probes,
    /// The lanes of the streak that has led to it, and the slots that were in use.
    pub(super) streak: usize,
    pub(super) slots: usize,
    pub(super) is_outage: bool,
    /// The count of records that had been read when it began, until more are.
    admitted: Option<u64>,
}

impl Outage {
    pub(super) fn new(limits: ThrottleLimits, last_success: Option<Instant>, now: Instant) -> Self {
        Self {
            limits,
            streak: Streak::default(),
            streak_times: (now, now),
            last_success,
            is_suspected: false,
            doubt: None,
            untried_after_bad_run: 0,
            successes_to_trust: 0,
            bad_runs: 0,
            looks_at: now,
        }
    }

    pub(super) fn doubt(&self) -> Option<&Doubt> {
        self.doubt.as_ref()
    }

    pub(super) fn probes(&mut self) -> Option<&mut Probes> {
        self.doubt.as_mut().map(|doubt| &mut doubt.probes)
    }

    pub(super) fn is_suspected(&self) -> bool {
        self.is_suspected
    }

    /// Whether it has nothing to remember.
    pub(super) fn is_calm(&self) -> bool {
        self.doubt.is_none() && self.streak.is_empty() && self.successes_to_trust == 0
    }

    pub(super) fn note_successes(&mut self, call: &Call, successes: u8, now: Instant) {
        (self.last_success, self.is_suspected) = (Some(now), false);
        if self.doubt.is_none() {
            let lanes = self.streak.lanes();
            self.streak.note_success(call, call.began >= self.streak_times.1 || successes > 1);
            if lanes >= LANES_OVER_TIME && self.streak.is_empty() {
                self.successes_to_trust = SUCCESSES_TO_TRUST;
            }
            self.untried_after_bad_run =
                self.untried_after_bad_run.saturating_sub(successes.into());
            self.successes_to_trust = self.successes_to_trust.saturating_sub(successes);
        }
    }

    /// See [`Streak::note_failure`].
    pub(super) fn note_failure(
        &mut self,
        call: &Call,
        mut first: FirstFailures,
        is_numbered: bool,
        now: Instant,
    ) {
        if self.doubt.is_some() {
            return;
        }
        let known = first.lanes.min(self.untried_after_bad_run);
        self.untried_after_bad_run -= known;
        first.lanes -= known;
        first.failures = first.failures.min(first.lanes);
        if self.streak.is_empty() {
            self.streak_times = (call.began, now);
        }
        self.streak.note_failure(call, first, is_numbered, now);
    }

    /// Begins a doubt if the failures call for one. It takes `streak_factor` times the usual streak.
    pub(super) fn check(
        &mut self,
        streak_factor: f64,
        (failure_time, slots): (Duration, usize),
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) {
        let enough = ((self.limits.streak as f64 * streak_factor) as usize) << self.bad_runs;
        // Calls that take longer than this failure may yet succeed.
        let may_judge_silence = slots == 1 || failure_time >= self.limits.silence / 2;
        if self.doubt.is_none()
            && (self.streak.has(enough)
                || may_judge_silence && self.is_silent_outage(&backlog, now))
        {
            mark(Mark::Doubt);
            self.doubt = Some(Doubt {
                probes: Probes::new(failure_time, now),
                streak: std::mem::take(&mut self.streak).lanes(),
                slots,
                is_outage: false,
                admitted: Some(backlog().admitted),
            });
        }
        let (_, first_failure) = self.streak_times;
        self.is_suspected = self.streak.lanes() >= enough
            && self.last_success < Some(first_failure)
            && now < first_failure + self.limits.silence;
    }

    /// Whether fewer failures make an outage, because nothing has succeeded for a while.
    fn is_silent_outage(&mut self, backlog: impl Fn() -> Backlog, now: Instant) -> bool {
        let first_failure = (!self.streak.is_empty()).then_some(self.streak_times.1);
        let silent_since = self.last_success.max(first_failure);
        if now < self.looks_at || silent_since.is_none_or(|since| now < since + self.limits.silence)
        {
            return false;
        }
        self.looks_at = now + LOOK_PAUSE;
        match self.streak.suspicion(self.limits.streak, self.limits.silence) {
            Suspicion::Outage => true,
            Suspicion::None if self.successes_to_trust == 0 => false,
            _ => backlog().is_blocked(),
        }
    }

    pub(super) fn handle_timeout(
        &mut self,
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) -> Option<Finding> {
        let doubt = self.doubt.as_mut().filter(|doubt| doubt.probes.timeout() <= now)?;
        let finding = doubt.probes.handle_timeout(now);
        if finding.is_some() || now < doubt.probes.began() + self.limits.silence {
            return finding;
        }
        if doubt.probes.began() + SILENCES * self.limits.silence <= now
            && self.last_success.is_some_and(|at| self.streak_times.0 <= at + AT_ONCE)
            && let Some(admitted) = doubt.admitted.take()
            && let backlog = backlog()
            && backlog.admitted == admitted
            && backlog.unfinished <= LAST_RECORDS
            && !backlog.has_unread
        {
            mark(Mark::LastRecordsAreBad);
            return Some(Finding::BadRecords);
        }
        doubt.is_outage |= doubt.probes.failed() >= 2;
        None
    }

    /// Ends the doubt. Returns it, and whether the downstream is back or the records are bad.
    pub(super) fn end(&mut self, finding: Finding, backlog: Backlog) -> (Doubt, Finding) {
        let doubt = self.doubt.take().expect("a finding ends a doubt");
        let is_small = backlog.unfinished <= SMALL_BACKLOG && !backlog.has_unread;
        let finding = match finding {
            Finding::PerhapsBadRecords if is_small => Finding::BadRecords,
            Finding::PerhapsBadRecords => Finding::DownstreamIsBack,
            sure => sure,
        };
        // No good record may be left to end another doubt.
        let is_all_read = finding == Finding::BadRecords && !backlog.has_unread;
        self.untried_after_bad_run =
            if is_all_read { backlog.unfinished.saturating_sub(backlog.failing) } else { 0 };
        self.bad_runs = if finding == Finding::BadRecords { (self.bad_runs + 1).min(3) } else { 0 };
        mark_if(doubt.is_outage, Mark::OutageEnded);
        let is_trusted = is_all_read || finding == Finding::BadRecords && !doubt.is_outage;
        self.successes_to_trust = if is_trusted { 0 } else { SUCCESSES_TO_TRUST };
        (doubt, finding)
    }

    pub(super) fn verify(&self) {
        self.streak.verify();
        self.doubt.iter().for_each(|doubt| doubt.probes.verify());
        assert!(self.doubt.is_none() || self.streak.is_empty());
    }
}
