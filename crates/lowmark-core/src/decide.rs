//! What becomes of each record of an attempt. Every attempt ends in [`decide`].
//!
//! A record is *blamed* for a failure only if the handler names it, or fails with that record alone,
//! and no earlier record of its lane has failed in the same attempt. Only a blamed record can be given up.
//! While the downstream is in [`Trouble`], a failure that may pass is *excused*, and uses up no attempt.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::lane::lane_of;
use crate::marks::{Mark, mark};
use crate::{Attempt, Class, Decision, Order, Policy, Settlement, Ticket, Trouble};

/// The longest back-off in an outage. The throttle spaces the probes, so its end finds every record ready.
const OUTAGE_BACKOFF: Duration = Duration::from_secs(1);

/// A handler's failure, as far as the decision goes.
pub trait Classify: Clone {
    /// What the handler said about it.
    fn class(&self) -> Class;
}

/// How an attempt at a job ended. A job is one record, or a batch.
#[derive(Clone, Debug)]
pub enum Ended<F> {
    /// The handler returned `Ok`, and its transaction, if it has one, is committed.
    Succeeded,
    /// It was cancelled, or a lease has ended. That says nothing about its records or the downstream.
    Aborted,
    /// The store was at fault. That says nothing about its records, but is evidence for the throttle.
    Unavailable,
    /// It failed, and named no record.
    Failed(F),
    /// It named the records that failed.
    SomeFailed(Failures<F>),
    /// The same, and its work for the other records was rolled back.
    RolledBack(Failures<F>),
}

/// An entry for each record of a job. It is boxed so that an [`Ended`] moves in two registers.
pub type Failures<F> = Box<Vec<Option<F>>>;

/// What [`decide`] needs besides the attempt.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    /// The failure settings.
    pub policy: &'a Policy,
    /// What a lane is.
    pub order: Order,
    /// How the downstream fares.
    pub trouble: Trouble,
    /// When the attempt ended.
    pub now: Instant,
    /// From 0 to 1. All records get the same, so that those of a batch are retried together.
    pub jitter: f64,
}

/// What [`decide`] answers.
#[must_use]
pub enum Decided<F> {
    /// All records are settled alike, and none is blamed.
    All(Settlement),
    /// Each record has a verdict of its own.
    Each(Vec<Verdict<F>>),
    /// Nothing is settled yet. Some records must be applied before a later record of their lanes can be
    /// given up, so they run again in the same slot.
    RunAgain(Rerun),
}

/// The records of a job that run again. Run those that [`begin`](Self::begin) returns, and give the result
/// to [`end`](Self::end).
#[must_use]
pub struct Rerun {
    /// Their places in the job, rising.
    indexes: Vec<usize>,
}

/// What becomes of one record.
#[derive(Clone, Debug)]
pub struct Verdict<F> {
    /// What to tell the member.
    pub settlement: Settlement,
    /// The failure that it is blamed for, and what follows. After [`Settlement::Hold`], the caller
    /// skips or dead-letters the record, and then settles it as finished.
    pub blame: Option<(F, Decision)>,
}

/// Decides what becomes of each record of a job. `on_failure` is the user's function: it gets what the
/// policy would decide, and its error stops the consumer.
#[inline]
pub fn decide<F: Classify>(
    job: &[Ticket],
    ended: &Ended<F>,
    circumstances: Circumstances<'_>,
    mut on_failure: impl FnMut(Attempt, &F, Decision) -> Result<Decision, F>,
) -> Decided<F> {
    let mut judge = Judge { circumstances, on_failure: &mut on_failure };
    match ended {
        Ended::Succeeded => Decided::All(Settlement::SUCCEEDED),
        Ended::Aborted | Ended::Unavailable => Decided::All(Settlement::PutBack),
        Ended::Failed(failure) => match job {
            [alone] => Decided::Each(vec![judge.blame(alone, failure)]),
            batch => judge.whole_batch(batch, failure),
        },
        Ended::SomeFailed(failures) => judge.each_record(job, failures),
        Ended::RolledBack(failures) => judge.after_rollback(job, failures),
    }
}

impl<F: Classify> Ended<F> {
    /// The same end, of an attempt in a store's transaction. A handler can also fail because the
    /// database is down, or because the next owner has applied its records. So a failure counts only
    /// if the store has confirmed since that the leases hold.
    pub fn in_transaction(self, leases_hold: bool) -> Self {
        match self {
            Self::Failed(failure) if failure.class() == Class::Fatal => Self::Failed(failure),
            Self::Failed(_) | Self::SomeFailed(_) if !leases_hold => {
                mark(Mark::FailureWithoutLease);
                Self::Aborted
            }
            Self::SomeFailed(failures) => Self::RolledBack(failures),
            other => other,
        }
    }
}

impl Rerun {
    /// Moves the records to the front of the job, and returns them.
    pub fn begin<'a>(&self, job: &'a mut [Ticket]) -> &'a mut [Ticket] {
        self.indexes.iter().enumerate().for_each(|(to, &from)| job.swap(to, from));
        &mut job[..self.indexes.len()]
    }

    /// Puts the job in order again. Returns how it has ended, now that those records have ended as `again`.
    pub fn end<F>(self, job: &mut [Ticket], before: Ended<F>, again: Ended<F>) -> Ended<F> {
        self.indexes.iter().enumerate().rev().for_each(|(to, &from)| job.swap(to, from));
        let Ended::RolledBack(mut failures) = before else { panic!("nothing was to run again") };
        let more = match again {
            Ended::Succeeded => return Ended::SomeFailed(failures),
            Ended::Failed(failure) if self.indexes.len() == 1 => Box::new(vec![Some(failure)]),
            Ended::SomeFailed(more) | Ended::RolledBack(more) => more,
            Ended::Aborted | Ended::Unavailable | Ended::Failed(_) => return again,
        };
        for (index, failure) in self.indexes.into_iter().zip(*more) {
            failures[index] = failure;
        }
        Ended::RolledBack(failures)
    }
}

struct Judge<'a, F> {
    circumstances: Circumstances<'a>,
    on_failure: &'a mut dyn FnMut(Attempt, &F, Decision) -> Result<Decision, F>,
}

/// What an attempt that named its failures says of one record.
enum Finding<'a, F> {
    Succeeded,
    Failed(&'a F),
    /// An earlier record of its lane has failed. The handler may have left it out, or failed it for that.
    Behind,
}

impl<F: Classify> Judge<'_, F> {
    fn each_record(&mut self, job: &[Ticket], failures: &[Option<F>]) -> Decided<F> {
        let findings = findings(self.circumstances.order, job, failures);
        let verdict = |(record, finding)| match finding {
            Finding::Succeeded => Verdict { settlement: Settlement::SUCCEEDED, blame: None },
            Finding::Failed(failure) => self.blame(record, failure),
            Finding::Behind => {
                mark(Mark::BehindFailedRecord);
                Verdict { settlement: Settlement::PutBack, blame: None }
            }
        };
        Decided::Each(job.iter().zip(findings).map(verdict).collect())
    }

    fn after_rollback(&mut self, job: &[Ticket], failures: &[Option<F>]) -> Decided<F> {
        let findings = findings(self.circumstances.order, job, failures);
        let has_succeeded = |&index: &usize| matches!(findings[index], Finding::Succeeded);
        let indexes = Vec::from_iter((0..job.len()).filter(has_succeeded));
        if indexes.is_empty() {
            return self.each_record(job, failures);
        }
        mark(Mark::RunAgainAfterRollback);
        Decided::RunAgain(Rerun { indexes })
    }

    /// Any of the records may be the cause. Where one would be given up, the batch is halved instead.
    fn whole_batch(&mut self, batch: &[Ticket], failure: &F) -> Decided<F> {
        let class = failure.class();
        let is_excused = batch.iter().all(|record| self.is_excused(record, class));
        let attempt = batch.iter().map(|record| record.attempt.number()).max().unwrap_or(1);
        let at = self.next_attempt_at(class, attempt);
        if matches!(class, Class::Defer(_)) {
            return Decided::All(Settlement::Defer(at));
        }
        if !is_excused && self.circumstances.policy.gives_up(class, attempt) {
            // Waiting cannot help a permanent failure.
            let at = if class == Class::Permanent { self.circumstances.now } else { at };
            return Decided::All(Settlement::Halve(at));
        }
        for (index, record) in batch.iter().enumerate() {
            let number = if is_excused { record.own_attempt() } else { record.attempt.number() };
            match self.ask(record.attempt.numbered(number), failure, is_excused) {
                (_, Decision::Retry) => {}
                (_, Decision::Skip | Decision::DeadLetter) => {
                    mark(Mark::HalvedForOnFailure);
                    return Decided::All(Settlement::Halve(at));
                }
                stop @ (_, Decision::Stop) => {
                    let unblamed = Verdict { settlement: Settlement::Stop, blame: None };
                    let mut verdicts = vec![unblamed; batch.len()];
                    verdicts[index].blame = Some(stop);
                    return Decided::Each(verdicts);
                }
            }
        }
        Decided::All(Settlement::RetryBatch(at))
    }

    /// Only the record's own failures count here, so the others of its batches use up none of its attempts.
    fn blame(&mut self, record: &Ticket, failure: &F) -> Verdict<F> {
        let is_excused = self.is_excused(record, failure.class());
        let strikes = if is_excused { record.strikes() } else { 0 };
        let at =
            self.next_attempt_at(failure.class(), record.own_attempt().max(u32::from(strikes) + 1));
        if matches!(failure.class(), Class::Defer(_)) {
            return Verdict { settlement: Settlement::Defer(at), blame: None };
        }
        let (failure, decision) =
            self.ask(record.attempt.numbered(record.own_attempt()), failure, is_excused);
        let settlement = match decision {
            Decision::Retry if is_excused => {
                mark(Mark::FailureExcused);
                Settlement::Excused(at)
            }
            Decision::Retry => Settlement::Retry(at),
            Decision::Skip | Decision::DeadLetter => Settlement::Hold,
            Decision::Stop => Settlement::Stop,
        };
        Verdict { settlement, blame: Some((failure, decision)) }
    }

    /// The decision of the policy and of `on_failure`, and the failure to report with it.
    fn ask(&mut self, attempt: Attempt, failure: &F, is_excused: bool) -> (F, Decision) {
        let (class, policy) = (failure.class(), self.circumstances.policy);
        if class == Class::Fatal {
            return (failure.clone(), Decision::Stop);
        }
        let gives_up = !is_excused && policy.gives_up(class, attempt.number());
        let proposed = if gives_up { policy.give_up } else { Decision::Retry };
        match (self.on_failure)(attempt, failure, proposed) {
            Ok(decision) => (failure.clone(), decision),
            Err(misuse) => (misuse, Decision::Stop),
        }
    }

    fn is_excused(&self, record: &Ticket, class: Class) -> bool {
        matches!(class, Class::Retry | Class::RetryAfter(_))
            && self.circumstances.trouble.excuses(record)
    }

    fn next_attempt_at(&self, class: Class, attempt: u32) -> Instant {
        let Circumstances { policy, trouble, now, jitter, .. } = self.circumstances;
        let delay = policy.delay(class, attempt, jitter);
        let is_cut_short = trouble == Trouble::Outage && class == Class::Retry;
        now + if is_cut_short { delay.min(OUTAGE_BACKOFF) } else { delay }
    }
}

fn findings<'a, F>(order: Order, job: &[Ticket], failures: &'a [Option<F>]) -> Vec<Finding<'a, F>> {
    assert_eq!(job.len(), failures.len());
    let mut stopped_lanes = HashSet::new();
    let mut findings = Vec::with_capacity(job.len());
    for (record, failure) in job.iter().zip(failures) {
        let (slab, index) = record.attempt.place();
        let lane = lane_of(order, slab, index).map(|lane| (record.owner(), lane));
        findings.push(match failure {
            _ if lane.is_some_and(|lane| stopped_lanes.contains(&lane)) => Finding::Behind,
            Some(failure) => Finding::Failed(failure),
            None => Finding::Succeeded,
        });
        stopped_lanes.extend(lane.filter(|_| failure.is_some()));
    }
    findings
}
