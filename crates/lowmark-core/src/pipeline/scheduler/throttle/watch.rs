//! All that the throttle knows while calls fail. It gives each call's end to its parts, and carries their findings from
//! one to the other.

use std::time::{Duration, Instant};

use super::capacity::{Capacity, Next, Recovery};
use super::outage::Outage;
use super::probes::{Finding, Probe};
use super::retries::Retries;
use super::round::{Round, Tally};
use super::running::Running;
use super::{Call, CallsEnded, Situation, Throttled};
use crate::evidence::{Evidence, FirstFailures, Standing, Trouble};
use crate::marks::{Mark, mark};
use crate::pipeline::limits::ThrottleLimits;
use crate::pipeline::partition::Backlog;
use crate::pipeline::scheduler::rate::Rate;
use crate::pipeline::ticket::AttemptKind;

/// A limit that has held no record back for this long is lifted. After as long without a failure, the watch ends.
const CALM: Duration = Duration::from_secs(10);
/// The same for a limit that only an outage has led to.
const CALM_AFTER_OUTAGE: Duration = Duration::from_secs(1);
/// An overload excuses failures for this long after its last evidence.
const OVERLOAD_LASTS: Duration = Duration::from_secs(2);
/// The calls of this many seconds may start at once. More would overrun a downstream that has just enough slots.
const BURST_SECONDS: f64 = 0.01;
/// Where failures are usual, a streak must be up to so many times as long.
const MOST_STREAK_FACTOR: f64 = 16.0;
/// Two recoveries within this time can show a quota.
const LONGEST_QUOTA_PERIOD: Duration = Duration::from_secs(5);
/// A timer cannot pace calls that are quicker than this.
const LEAST_LATENCY: Duration = Duration::from_micros(10);

pub(super) struct Watch {
    /// The serial of the first call that began in it.
    first_call: u64,
    outage: Outage,
    retries: Retries,
    round: Round,
    running: Running,
    capacity: Capacity,
    /// The rate of the capacity's level.
    pace: Option<Rate>,
    /// The latency of the last probe that succeeded.
    probe_latency: Option<Duration>,
    /// The last recovery, and the successes since.
    cycle: Option<(Instant, u64)>,
    last_failure: Instant,
    /// When the limit last held a record back.
    last_held: Instant,
}

impl Watch {
    pub(super) fn new(
        limits: ThrottleLimits,
        (first_call, busy): (u64, usize),
        last_success: Option<Instant>,
        now: Instant,
    ) -> Self {
        Self {
            first_call,
            outage: Outage::new(limits, last_success, now),
            retries: Retries::new(),
            round: Round::new(0),
            running: Running::new(busy, now),
            capacity: Capacity::new(limits.streak),
            pace: None,
            probe_latency: None,
            cycle: None,
            last_failure: now,
            last_held: now,
        }
    }

    pub(super) fn trouble(&self) -> Trouble {
        match self.capacity.level() {
            _ if self.outage.doubt().is_some() => Trouble::Outage,
            _ if self.outage.is_suspected() => Trouble::Overload,
            Some(_) if self.capacity.is_overloaded() => Trouble::Overload,
            Some(_) => Trouble::Throttled,
            None => Trouble::None,
        }
    }

    pub(super) fn throttled(&self) -> Option<Throttled> {
        match self.outage.doubt() {
            Some(doubt) if doubt.is_outage => {
                Some(Throttled::Outage { since: doubt.probes.began() })
            }
            Some(_) => Some(Throttled::Doubt),
            None => self
                .capacity
                .level()
                .map(|it| Throttled::Overload { slots: it.slots(), rate: it.rate() }),
        }
    }

    /// Probes are not limited by the calls from before, which may hang.
    pub(super) fn slots(&self) -> usize {
        let level = self.capacity.level().filter(|_| self.outage.doubt().is_none());
        level.map_or(usize::MAX, |level| level.slots().saturating_add(self.running.overdue()))
    }

    pub(super) fn may_call(&self) -> bool {
        match self.outage.doubt() {
            Some(doubt) => doubt.probes.next().is_some(),
            None => self.pace.as_ref().is_none_or(|pace| pace.tokens() > 0),
        }
    }

    pub(super) fn next_probe(&self) -> Option<(Probe, bool)> {
        self.outage.doubt()?.probes.next()
    }

    pub(super) fn begin(&mut self, call: &Call) {
        self.running.begin();
        match (self.outage.probes(), &mut self.pace) {
            (Some(probes), _) if call.probe.is_some() => probes.begin(call.serial),
            (_, Some(pace)) => pace.spend(pace.tokens().min(1)),
            _ => {}
        }
    }

    /// A call has found no record to start.
    pub(super) fn take_back(&mut self, call: &Call, now: Instant) {
        self.running.end(call.serial);
        self.outage.note_failure(call, FirstFailures::default(), true, now);
        match (self.outage.probes(), &mut self.pace) {
            (Some(probes), _) => probes.take_back(call),
            (_, Some(pace)) => pace.take_back(0, 1),
            _ => {}
        }
    }

    pub(super) fn end(
        &mut self,
        ended: CallsEnded,
        situation: &Situation<impl Fn() -> Backlog>,
        now: Instant,
    ) {
        let CallsEnded { call, calls, last, is_quick } = ended;
        let took = (now - call.began) / calls.into();
        self.running.end(call.serial);
        // A slow turn from before the watch has had its successes long ago.
        let is_stale = call.serial < self.first_call && !is_quick;
        let earlier = if is_stale { 0 } else { calls - 1 };
        let successes = earlier + u8::from(last == Evidence::Succeeded);
        if successes > 0 {
            self.note_successes(&call, successes, took, now);
        }
        match last {
            Evidence::Succeeded => {}
            Evidence::Nothing => {
                self.round.note_other(took);
                self.outage.note_failure(&call, FirstFailures::default(), calls == 1, now);
            }
            Evidence::Failed(failed) => {
                if failed.has_success {
                    self.round.note_successes(call.serial, 1, took, now);
                    self.outage.note_successes(&call, 1, now);
                } else {
                    self.round.note_other(took);
                    self.outage.note_failure(&call, failed.first, calls == 1, now);
                }
                if failed.first.lanes > 0 {
                    self.retries.note_first_attempt(!failed.has_success);
                }
                self.note_by_standing(failed.standing, 1, failed.part, took);
                if failed.standing == Standing::Clean {
                    self.last_failure = now;
                }
                let usual = self.retries.downstream_part() * (1.0 - self.capacity.baseline());
                let streak_factor = usual.recip().min(MOST_STREAK_FACTOR);
                self.outage.check(streak_factor, (took, situation.busy), &situation.backlog, now);
            }
        }
        if let Some(probes) = self.outage.probes() {
            if call.probe.is_some() && successes > 0 {
                self.probe_latency = Some(took);
            }
            let finding = probes.end(&call, last, took);
            finding.into_iter().for_each(|finding| self.end_doubt(finding, situation, now));
        } else {
            self.pace.iter_mut().for_each(|pace| pace.refill(now));
            self.judge_round(situation, now);
        }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        match (self.outage.doubt(), &self.pace) {
            (Some(doubt), _) => Some(doubt.probes.timeout()),
            (None, Some(pace)) => {
                let timeouts = [self.running.timeout(), self.lifts_at()];
                timeouts.into_iter().chain(pace.timeout()).min()
            }
            (None, None) => None,
        }
    }

    pub(super) fn needs_timer(&self) -> bool {
        self.outage.doubt().is_none() && self.pace.as_ref().is_some_and(Rate::needs_timer)
    }

    /// Returns whether the watch goes on. `is_holding` says whether records wait for the throttle.
    #[must_use]
    pub(super) fn handle_timeout(
        &mut self,
        situation: &Situation<impl Fn() -> Backlog>,
        is_holding: bool,
        now: Instant,
    ) -> bool {
        self.running.handle_timeout(situation.next_call, now);
        // Its partitions have gone to other members, or an operator has resolved its records.
        let is_probe_due = self.outage.doubt().is_some_and(|it| it.probes.timeout() <= now);
        if is_probe_due && situation.busy == 0 && (situation.backlog)().unfinished == 0 {
            mark(Mark::NothingLeftToProbe);
            return false;
        }
        if let Some(finding) = self.outage.handle_timeout(&situation.backlog, now) {
            self.end_doubt(finding, situation, now);
        }
        if is_holding || self.outage.doubt().is_some() {
            self.last_held = now;
        } else if self.lifts_at() <= now && self.capacity.level().is_some() {
            mark(Mark::IdleLimitLifted);
            self.capacity.lift();
            self.begin_round(situation.next_call, now);
        }
        if self.last_failure + OVERLOAD_LASTS <= now {
            self.capacity.note_silence();
        }
        self.pace.iter_mut().for_each(|pace| pace.refill(now));
        self.capacity.level().is_some() || !self.outage.is_calm() || now < self.last_failure + CALM
    }

    fn lifts_at(&self) -> Instant {
        self.last_held + if self.capacity.is_only_for_outage() { CALM_AFTER_OUTAGE } else { CALM }
    }

    fn note_successes(&mut self, call: &Call, calls: u8, each: Duration, now: Instant) {
        self.round.note_successes(call.serial, calls, each * calls.into(), now);
        self.outage.note_successes(call, calls, now);
        self.running.note_success(each);
        if call.kind == AttemptKind::First {
            self.retries.note_first_attempt(false);
        }
        self.note_by_standing(call.standing, calls, 0.0, each);
        self.cycle.iter_mut().for_each(|(_, successes)| *successes += u64::from(calls));
    }

    /// The part `failed` of so many calls has failed.
    fn note_by_standing(&mut self, standing: Standing, calls: u8, failed: f64, each: Duration) {
        match standing {
            Standing::Clean => {
                self.round.note_evidence(Tally { calls: calls.into(), failed }, each);
                self.retries.note_others(calls, 1.0 - failed);
            }
            Standing::Retried => self.retries.note_retry(1.0 - failed),
            Standing::Bad => self.retries.note_later_retry(1.0 - failed),
        }
    }

    fn judge_round(&mut self, situation: &Situation<impl Fn() -> Backlog>, now: Instant) {
        if self.capacity.is_trial_needless(&self.retries) {
            mark(Mark::FailuresOfBadRecords);
            self.capacity.undo_trial();
            return self.begin_round(situation.next_call, now);
        }
        let latencies = if self.capacity.is_climbing() { 1.0 } else { 2.0 };
        let Some(measured) = self.round.measured(latencies, now) else { return };
        match self.capacity.judge(&measured, &self.retries, situation.ceiling) {
            Next::GoOn => {}
            Next::SameLimit => self.round = self.round.next(now),
            Next::OtherLimit => self.begin_round(situation.next_call, now),
        }
    }

    fn end_doubt(
        &mut self,
        finding: Finding,
        situation: &Situation<impl Fn() -> Backlog>,
        now: Instant,
    ) {
        let finding = if self.retries.are_of_bad_records() { Finding::BadRecords } else { finding };
        let (doubt, finding) = self.outage.end(finding, (situation.backlog)());
        let latency = self.probe_latency.take().unwrap_or_default().max(LEAST_LATENCY);
        let cycle = self.cycle.replace((now, 0));
        if finding == Finding::BadRecords {
            mark(Mark::RunOfBadRecords);
            self.retries.note_bad_run();
            self.capacity.undo_trial();
        } else {
            // It has refused probes when no other call was running, and that soon after the last recovery.
            let quota = cycle
                .filter(|&(since, _)| {
                    doubt.probes.failed_for() > 2 * latency
                        && since < now
                        && now - since <= LONGEST_QUOTA_PERIOD
                })
                .map(|(since, successes)| successes as f64 / (now - since).as_secs_f64());
            let recovery = Recovery {
                streak: doubt.streak,
                slots: doubt.slots,
                latency: latency.as_secs_f64(),
                failure_time: doubt.probes.failure_time().as_secs_f64(),
                was_outage: doubt.is_outage,
                quota,
            };
            self.capacity.recover(recovery);
        }
        self.last_failure = now;
        self.begin_round(situation.next_call, now);
    }

    /// Puts the capacity's level in force.
    fn begin_round(&mut self, first_call: u64, now: Instant) {
        self.round = Round::new(first_call);
        if self.pace.is_none() || self.capacity.is_overloaded() {
            self.last_held = now;
        }
        self.pace = self.capacity.level().map(|level| {
            let mut pace =
                self.pace.take().unwrap_or_else(|| Rate::new(level.rate(), BURST_SECONDS));
            pace.change(level.rate(), BURST_SECONDS);
            pace
        });
    }

    pub(super) fn verify(&self, busy: usize) {
        self.running.verify(busy);
        self.outage.verify();
        self.pace.iter().for_each(Rate::verify);
        assert_eq!(self.pace.is_some(), self.capacity.level().is_some());
    }
}
