//! The model handler and the user's failure settings. The handler knows whose fault each failure is, and
//! which records it has really done. The real [`decide`](lowmark_core::decide) sees neither.

use std::collections::BTreeMap;

use fastrand::Rng;
use lowmark_core::{
    Attempt, Backoff, Circumstances, Class, Classify, Decided, Decision, Ended, Order, Policy,
    Slot, Ticket, Trouble,
};

use super::driver::number;
use super::keys::{Keys, Panics};
use super::workers::untag;
use super::world::{World, ms, pick};

#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) class: Class,
    /// The id of the record that has caused it.
    pub(super) culprit: usize,
}

impl Classify for Failure {
    fn class(&self) -> Class {
        self.class
    }
}

/// One call of the handler.
pub(super) struct Call {
    pub(super) ended: Ended<Failure>,
    /// The records whose work it has done.
    pub(super) done: Vec<(usize, usize)>,
}

/// A run's settings about failures.
#[derive(Clone, Copy, Debug)]
pub(super) struct FailureSettings {
    policy: Policy,
    on_failure: OnFailure,
    /// Whether a batch handler names the records that fail, and else fails as a whole.
    names_failures: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OnFailure {
    /// It answers what the policy proposes.
    Agrees,
    /// It answers this from the third attempt on.
    FromThirdAttempt(Decision),
    /// It retries every record that has a lane.
    RetriesAll,
}

impl FailureSettings {
    /// Stuck keys are parked only if they are not given up.
    pub(super) fn choose(random: &mut Rng, keys: Keys) -> Self {
        let gives_up = !keys.has_stuck() || random.u8(..4) == 0;
        let (skip, dead_letter) = (Decision::Skip, Decision::DeadLetter);
        // A record that fails for good would stop every member, and rightly so.
        let stop = if keys.panics == Panics::ForSomeRecords { skip } else { Decision::Stop };
        let policy = Policy {
            backoff: Backoff {
                first: pick(random, [ms(0), ms(5)]),
                cap: pick(random, [ms(5), ms(200)]),
            },
            max_attempts: pick(random, [None, Some(1), Some(3)]).filter(|_| gives_up),
            give_up: pick(random, [skip, skip, skip, dead_letter, dead_letter, dead_letter, stop]),
        };
        let on_failure = match random.u8(..6) {
            0 if gives_up => OnFailure::FromThirdAttempt(skip),
            1 if gives_up => OnFailure::FromThirdAttempt(dead_letter),
            2 if policy.give_up != Decision::Stop => OnFailure::RetriesAll,
            _ => OnFailure::Agrees,
        };
        Self { policy, on_failure, names_failures: pick(random, [None, Some(false), Some(true)]) }
    }

    /// Whether the user may want a record given up that has caused this failure, and so many in all.
    pub(super) fn wants_given_up(
        &self,
        failure: &Failure,
        own_failures: u32,
        trouble: Trouble,
    ) -> bool {
        let counts = !matches!(trouble, Trouble::Outage | Trouble::Overload);
        let is_used_up =
            counts && self.policy.max_attempts.is_some_and(|most| own_failures >= most);
        match self.on_failure {
            OnFailure::FromThirdAttempt(_) if own_failures >= 3 => true,
            _ => failure.class == Class::Permanent || is_used_up,
        }
    }
}

impl World {
    pub(super) fn decide(
        &mut self,
        (order, trouble): (Order, Trouble),
        slot: &mut Slot,
        job: &mut [Ticket],
        ended: &Ended<Failure>,
    ) -> Decided<Failure> {
        let FailureSettings { policy, on_failure, .. } = self.failures;
        let (now, jitter) = (self.now, self.random.f64());
        let answer = |attempt: Attempt, _: &Failure, proposed| match on_failure {
            OnFailure::FromThirdAttempt(decision) if attempt.number() >= 3 => Ok(decision),
            OnFailure::RetriesAll if !attempt.has_failed_lane() => Ok(Decision::Retry),
            _ => Ok(proposed),
        };
        let circumstances = Circumstances { policy: &policy, order, trouble, now, jitter };
        let decided = lowmark_core::decide(job, ended, circumstances, answer);
        if !matches!((ended, &decided), (Ended::Succeeded, _) | (_, Decided::RunAgain(_))) {
            slot.note_end(job, ended, &decided, circumstances);
        }
        decided
    }

    pub(super) fn call_handler(&mut self, job: &[Ticket]) -> Call {
        let names_failures = self.failures.names_failures.unwrap_or_else(|| self.random.bool());
        let own = Vec::from_iter(job.iter().map(|record| self.own_failure(record, job.len())));
        let Some(first) = own.iter().flatten().next().copied() else {
            return Call { ended: Ended::Succeeded, done: job.iter().map(untag).collect() };
        };
        if !names_failures || first.class == Class::Fatal {
            return Call { ended: Ended::Failed(first), done: Vec::new() };
        }
        // A record behind a failed one of its lane is left out, failed for that one, or done anyway.
        let (mut stopped, mut done, mut failures) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (record, own) in job.iter().zip(own) {
            let lane = self.oracle.lane(untag(record));
            let cause = lane.and_then(|lane| stopped.get(&lane).copied());
            let failure = match cause {
                Some(cause) if self.random.bool() => {
                    Some(Failure { class: Class::Permanent, ..cause })
                }
                Some(_) => None,
                None => own,
            };
            if failure.is_none() && (cause.is_none() || self.random.bool()) {
                done.push(untag(record));
            }
            stopped.extend(lane.zip(own).filter(|_| cause.is_none()));
            failures.push(failure);
        }
        Call { ended: Ended::SomeFailed(failures.into()), done }
    }

    /// The failure that a record causes in this attempt, if it does.
    fn own_failure(&mut self, record: &Ticket, batch: usize) -> Option<Failure> {
        if record.attempt.has_failed_lane() {
            assert_eq!(batch, 1, "a record without a lane is in a batch");
            return Some(Failure { class: Class::Permanent, culprit: untag(record).1 });
        }
        let class = match self.random.u16(..400) {
            _ if self.is_outdated_for_good(record) => Class::RetryAfter(ms(20)),
            _ if self.now >= self.faults_end_at => return None,
            _ if self.downstream.fails(untag(record).1, self.now - self.began) => Class::Retry,
            // A stuck key succeeds now and then, so that its lane moves while it is parked.
            20.. if !self.keys.are_slow && self.is_stuck(record) => {
                Class::RetryAfter(ms(20) + self.lull.map_or(ms(0), |lull| lull.1 / 50))
            }
            _ if self.is_stuck(record) => return None,
            0..30 => Class::Retry,
            30..50 => Class::RetryAfter(self.delay()),
            50..70 => Class::Defer(self.delay()),
            70..90 => Class::Permanent,
            90 => Class::Fatal,
            _ => return None,
        };
        Some(Failure { class, culprit: untag(record).1 })
    }

    /// Under `latest_only`, a stuck key's old states never succeed, so only superseding ends its wait.
    fn is_outdated_for_good(&self, started: &Ticket) -> bool {
        let (rules, this) = (self.limits.lanes, self.oracle.record(untag(started)));
        let (keys, log) =
            (self.keys.named(rules.name), &self.logs[number(started.attempt.partition())]);
        // A bounded run may end before the next state, and another process may have other rules.
        let is_always_superseded = rules.latest_only && !self.requests.ends && !self.changes_order;
        let mut later = log.from(this.offset + 1).iter();
        // Failing keys keep their first records in memory, and the next state needs room beside those.
        let parts = self.logs.len() * if self.output.is_some() { 2 } else { 1 };
        let has_room = self.limits.memory_budget / parts >= 3000;
        is_always_superseded
            && has_room
            && self.failures.on_failure != OnFailure::FromThirdAttempt(Decision::Stop)
            && (self.failures.policy.max_attempts.is_none()
                || self.failures.policy.give_up != Decision::Stop)
            && keys.is_stuck(this.key.as_slice().get(..1))
            && log.contains(&this)
            // The next record in memory may be one that the log has lost, and of another key.
            && log.lost_below <= this.offset
            && later
                .find(|it| keys.lane(it) == keys.lane(&this))
                .is_some_and(|next| keys.lane_key(next) == keys.lane_key(&this))
    }

    pub(super) fn is_stuck(&self, started: &Ticket) -> bool {
        self.now < self.faults_end_at && self.keys.is_stuck(started.attempt.record().key)
    }
}
