//! Settles every attempt, whether it succeeded, failed or was aborted, and carries out the failure
//! policy.

use std::cell::LazyCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::{Class, Outcome, PartitionTable, Policy, RefusedRecord, Settlement, Started};
use parking_lot::MutexGuard;

use super::attempt::Ended;
use super::work::Job;
use crate::dead_letter::DeadLetters;
use crate::metrics::Count;
use crate::problems::{Throttle, printable};
use crate::settings::OnFailure;
use crate::shared::{Core, Shared};
use crate::store::GivenUp;
use crate::{Decision, Error, ErrorKind, FailedRecords, Failure, Record};

pub(crate) struct Settler {
    policy: Policy,
    on_failure: Option<OnFailure>,
    dead_letters: Option<DeadLetters>,
    given_up: Arc<GivenUp>,
    shared: Arc<Shared>,
    /// There are three, so that a flood of one kind does not hide the single records.
    batch_log: Throttle,
    retry_log: Throttle,
    give_up_log: Throttle,
}

impl Settler {
    pub(crate) fn new(
        policy: Policy,
        on_failure: Option<OnFailure>,
        dead_letters: Option<DeadLetters>,
        given_up: Arc<GivenUp>,
        shared: Arc<Shared>,
    ) -> Self {
        let (batch_log, retry_log, give_up_log) = Default::default();
        Self {
            policy,
            on_failure,
            dead_letters,
            given_up,
            shared,
            batch_log,
            retry_log,
            give_up_log,
        }
    }

    /// Tells the member what became of the records of a job's attempt. It returns the core still
    /// locked, so that the worker takes the lock only once for a record that succeeds.
    #[inline]
    pub(super) fn settle(
        &self,
        job: &mut impl Job,
        ended: Ended,
        partitions: &PartitionTable,
    ) -> MutexGuard<'_, Core> {
        let settlement = match ended {
            Ended::Succeeded => match job.finish(partitions) {
                Some(owners) => {
                    let mut core = self.shared.core.lock();
                    owners.into_iter().for_each(|owner| core.member.refresh(owner));
                    return core;
                }
                None => Settlement::Finished(Outcome::Succeeded),
            },
            Ended::Aborted => Settlement::PutBack,
            Ended::Failed(failure) => {
                self.settle_failure(job, &failure);
                return self.shared.core.lock();
            }
        };
        let mut core = self.shared.core.lock();
        job.settle_all(&mut core.member, settlement);
        core
    }

    /// A refused output is a permanent failure of its record. A refused dead letter is tried again.
    pub(super) fn settle_refused(&self, RefusedRecord { mut record, outcome, why }: RefusedRecord) {
        match &self.dead_letters {
            Some(letters) if outcome == Outcome::DeadLettered => {
                letters.retry(&self.shared, &record, &why)
            }
            _ => {
                self.shared.meters.count(Count::RefusedOutputs, 1);
                self.settle_failure(&mut record, &Failure::permanent(why.to_string()));
            }
        }
    }

    pub(super) fn has_dead_letters(&self) -> bool {
        self.dead_letters.is_some()
    }

    /// Skips or dead-letters a held record, at an operator's request.
    pub(super) fn give_up(
        &self,
        mut record: Started,
        decision: Decision,
        last_error: Option<&str>,
    ) {
        match self.dead_letters.as_ref().filter(|_| decision == Decision::DeadLetter) {
            Some(dead_letters) => {
                record.attempt.name_last_failed();
                let why = last_error.map_or_else(String::new, |error| format!(" after: {error}"));
                dead_letters.send(
                    &self.shared,
                    record,
                    &format!("resolved by an operator{why}").into(),
                );
            }
            None => self.given_up.finish(record, Outcome::Skipped),
        }
    }

    fn settle_failure(&self, job: &mut impl Job, failure: &Failure) {
        let records = job.records().to_vec();
        let failures = FailedRecords::per_record(&records, failure);
        // All records get the same jitter, so that those of a batch are retried together.
        let (now, jitter) = (Instant::now(), fastrand::f64());
        let is_whole_batch = failures.is_none() && records.len() > 1;
        // A batch that fails as a whole is halved, so that no record is given up for another's fault.
        let gives_up = |r: &Started| self.policy.gives_up(failure.class(), r.attempt.number());
        if is_whole_batch && let Some(record) = records.iter().find(|record| gives_up(record)) {
            let wait = match failure.class() {
                Class::Permanent => Duration::ZERO,
                class => self.policy.delay(class, record.attempt.number(), jitter),
            };
            self.shared.with(|core| core.member.halve_batch(&records, now + wait));
            return self.log_batch(&records, "is halved", failure, now);
        }
        let failures = failures.unwrap_or_else(|| vec![Some(failure); records.len()]);
        let decide = |(record, failure): (_, Option<_>)| Some(self.decide(record, failure?));
        let decisions = Vec::from_iter(records.iter().zip(failures).map(decide));
        let settlement = |(record, decided): (&Started, &Option<(Decision, Failure)>)| match decided
        {
            None => Settlement::Finished(Outcome::Succeeded),
            Some((Decision::Retry, failure)) => {
                let at = now + self.policy.delay(failure.class(), record.attempt.number(), jitter);
                if failure.is_deferred() { Settlement::Defer(at) } else { Settlement::Retry(at) }
            }
            Some((Decision::DeadLetter, _)) => Settlement::Hold,
            Some((Decision::Skip, _)) if self.given_up.needs_markers() => Settlement::Hold,
            Some((Decision::Skip, _)) => Settlement::Finished(Outcome::Skipped),
            Some(_) => Settlement::Stop,
        };
        let settlements = Vec::from_iter(records.iter().zip(&decisions).map(settlement));
        let shared_text = LazyCell::new(|| Arc::from(failure.short_text()));
        let texts =
            Vec::from_iter(decisions.iter().zip(&settlements).map(|(decided, settlement)| {
                let (_, own) = decided
                    .as_ref()
                    .filter(|_| matches!(settlement, Settlement::Retry(_) | Settlement::Hold))?;
                Some(if is_whole_batch {
                    Arc::clone(&shared_text)
                } else {
                    own.short_text().into()
                })
            }));
        let counted = self.shared.with(|core| {
            let counted = job.settle_each(&mut core.member, &settlements);
            for ((record, text), _) in records.iter().zip(&texts).zip(&counted).filter(|it| *it.1) {
                text.iter().for_each(|text| core.member.note_error(record.id, text));
            }
            counted
        });
        for ((record, decided), counted) in records.iter().zip(decisions).zip(counted) {
            let has_failed = |(_, f): &(_, Failure)| counted && !f.is_deferred() || f.is_fatal();
            if let Some((decision, failure)) = decided.filter(has_failed) {
                self.shared.meters.count_failure(&failure);
                if !(is_whole_batch && decision == Decision::Retry) {
                    self.follow_up(record, decision, failure, now);
                }
            }
        }
        if is_whole_batch && matches!(settlements[0], Settlement::Retry(_)) {
            self.log_batch(&records, "will be retried", failure, now);
        }
    }

    /// Logs the failure of a whole batch. Any of its records may be the cause, so none is blamed.
    fn log_batch(&self, records: &[Started], consequence: &str, failure: &Failure, now: Instant) {
        if let Some(not_logged) = self.batch_log.admit(now) {
            let first = &records[0].attempt;
            tracing::warn!(
                target: "lowmark",
                group = self.shared.group,
                topic = first.partition().topic(),
                partition = first.partition().partition(),
                first_offset = first.offset(),
                attempt = first.number(),
                not_logged,
                "a batch of {} records failed and {consequence}: {}",
                records.len(),
                printable(&failure.to_string()),
            );
        }
    }

    /// The decision, and the failure to report with it.
    fn decide(&self, record: &Started, failure: &Failure) -> (Decision, Failure) {
        let decision = self.policy.decide(failure.class(), record.attempt.number());
        let is_decided = failure.is_fatal() || failure.is_deferred();
        let Some(on_failure) = self.on_failure.as_ref().filter(|_| !is_decided) else {
            return (decision, failure.clone());
        };
        let record = Record(record.attempt.clone());
        let misuse = match catch_unwind(AssertUnwindSafe(|| on_failure(&record, failure, decision)))
        {
            Ok(Decision::DeadLetter) if self.dead_letters.is_none() => {
                "chose to dead-letter it, but no dead-letter topic is set".to_owned()
            }
            Ok(decision) => return (decision, failure.clone()),
            Err(panic) => Failure::panicked(panic).to_string(),
        };
        (Decision::Stop, Failure::fatal(format!("{failure}; on_failure {misuse}")))
    }

    /// Logs a failure, and sends its record where the decision says.
    fn follow_up(&self, record: &Started, decision: Decision, failure: Failure, now: Instant) {
        let (partition, attempt) = (record.attempt.partition(), record.attempt.number());
        let offset = record.attempt.record().offset;
        let (log, consequence) = match (decision, &self.dead_letters) {
            (Decision::Retry, _) => (&self.retry_log, "will be retried"),
            (Decision::Skip, _) => {
                if self.given_up.needs_markers() {
                    self.given_up.finish(record.clone(), Outcome::Skipped);
                }
                (&self.give_up_log, "is skipped")
            }
            (Decision::DeadLetter, Some(dead_letters)) => {
                dead_letters.send(&self.shared, record.clone(), &failure);
                (&self.give_up_log, "goes to the dead-letter topic")
            }
            _ => {
                let why = printable(&failure.to_string());
                let message =
                    format!("{partition} offset {offset} failed on attempt {attempt}: {why}");
                let (partition, offset) = (Some(partition.clone()), Some(offset));
                return self.shared.fail(Error::about(
                    ErrorKind::Handler,
                    partition,
                    offset,
                    Some(failure),
                    message,
                ));
            }
        };
        if let Some(not_logged) = log.admit(now) {
            tracing::warn!(
                target: "lowmark",
                group = self.shared.group,
                topic = partition.topic(),
                partition = partition.partition(),
                offset,
                attempt,
                not_logged,
                "a record failed and {consequence}: {}",
                printable(&failure.to_string()),
            );
        }
    }
}
