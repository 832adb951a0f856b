//! Carries out what the core [decides](lowmark_core::decide) about an attempt: tells the member, logs
//! the failures, and sends on the records that are given up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::{
    Attempt, Circumstances, Decided, Order, Outcome, PartitionTable, Policy, RefusedRecord,
    Settlement, Started, Verdict, decide,
};
use parking_lot::MutexGuard;

use super::attempt::Ended;
use super::failure_log::FailureLog;
use super::work::Job;
use crate::dead_letter::DeadLetters;
use crate::metrics::Count;
use crate::problems::printable;
use crate::settings::OnFailure;
use crate::shared::{Core, Shared};
use crate::store::GivenUp;
use crate::{Decision, Error, ErrorKind, Failure, Record};

pub(crate) struct Settler {
    policy: Policy,
    order: Order,
    on_failure: Option<OnFailure>,
    dead_letters: Option<DeadLetters>,
    given_up: Arc<GivenUp>,
    log: FailureLog,
    shared: Arc<Shared>,
}

impl Settler {
    pub(crate) fn new(
        policy: Policy,
        on_failure: Option<OnFailure>,
        dead_letters: Option<DeadLetters>,
        given_up: Arc<GivenUp>,
        shared: Arc<Shared>,
    ) -> Self {
        let (order, log) = (shared.core.lock().member.order(), FailureLog::new(&shared.group));
        Self { policy, order, on_failure, dead_letters, given_up, log, shared }
    }

    #[inline]
    pub(super) fn decide(&self, job: &[Started], ended: &Ended, now: Instant) -> Decided<Failure> {
        let jitter = if matches!(ended, Ended::Succeeded) { 0.0 } else { fastrand::f64() };
        let circumstances = Circumstances { policy: &self.policy, order: self.order, now, jitter };
        decide(job, ended, circumstances, |attempt, failure, proposed| {
            self.call_on_failure(attempt, failure, proposed)
        })
    }

    /// Tells the member what was decided. It returns the core still locked, so that the worker takes
    /// the lock only once for a record that succeeds.
    #[inline]
    pub(super) fn settle(
        &self,
        job: &mut impl Job,
        ended: &Ended,
        decided: Decided<Failure>,
        partitions: &PartitionTable,
    ) -> MutexGuard<'_, Core> {
        match (decided, ended) {
            (Decided::All(settlement), Ended::Failed(failure)) => {
                self.settle_whole_batch(job, settlement, failure);
            }
            (Decided::All(settlement), _) => {
                let finished =
                    (settlement == Settlement::SUCCEEDED).then(|| job.finish(partitions));
                let mut core = self.shared.core.lock();
                match finished.flatten() {
                    Some(owners) => owners.into_iter().for_each(|it| core.member.refresh(it)),
                    None => job.settle_all(&mut core.member, settlement),
                }
                return core;
            }
            (Decided::Each(verdicts), _) => self.settle_each(job, verdicts),
            (Decided::RunAgain(_), _) => unreachable!("the worker runs those first"),
        }
        self.shared.core.lock()
    }

    /// A refused output is a permanent failure of its record. A refused dead letter is tried again.
    pub(super) fn settle_refused(&self, RefusedRecord { mut record, outcome, why }: RefusedRecord) {
        match &self.dead_letters {
            Some(letters) if outcome == Outcome::DeadLettered => {
                letters.retry(&self.shared, &record, &why)
            }
            _ => {
                self.shared.meters.count(Count::RefusedOutputs, 1);
                let ended = Ended::Failed(Failure::permanent(why.to_string()));
                let Decided::Each(verdicts) = self.decide(record.records(), &ended, Instant::now())
                else {
                    unreachable!("a record that fails alone gets a verdict");
                };
                self.settle_each(&mut record, verdicts);
            }
        }
    }

    pub(super) fn has_dead_letters(&self) -> bool {
        self.dead_letters.is_some()
    }

    /// Skips or dead-letters a held record, at an operator's request.
    pub(super) fn resolve(
        &self,
        mut record: Started,
        decision: Decision,
        last_error: Option<&str>,
    ) {
        // The attempt that it was taken for is not going to run.
        record.attempt = record.attempt.numbered((record.attempt.number() - 1).max(1));
        let why = last_error.map_or_else(String::new, |error| format!(" after: {error}"));
        self.give_up(record, decision, &format!("resolved by an operator{why}").into());
    }

    pub(super) fn supersede(&self, record: Started) {
        self.given_up.finish(record, Outcome::Superseded);
    }

    fn settle_whole_batch(&self, job: &mut impl Job, settlement: Settlement, failure: &Failure) {
        let settlements = vec![settlement; job.records().len()];
        let is_retried = matches!(settlement, Settlement::RetryBatch(_));
        let text = is_retried.then(|| Arc::from(failure.short_text()));
        let counted = self.tell_member(job, &settlements, |_| text.as_ref());
        if is_retried {
            counted
                .iter()
                .filter(|&&it| it)
                .for_each(|_| self.shared.meters.count_failure(failure));
            self.log.batch(job.records(), "will be retried", failure);
        } else if matches!(settlement, Settlement::Halve(_)) {
            self.log.batch(job.records(), "is halved", failure);
        }
    }

    fn settle_each(&self, job: &mut impl Job, verdicts: Vec<Verdict<Failure>>) {
        let settlements = Vec::from_iter(verdicts.iter().map(|verdict| verdict.settlement));
        let text = |verdict: &Verdict<Failure>| Some(verdict.blame.as_ref()?.0.short_text().into());
        let texts: Vec<Option<Arc<str>>> = verdicts.iter().map(text).collect();
        let counted = self.tell_member(job, &settlements, |index| texts[index].as_ref());
        for (index, verdict) in verdicts.into_iter().enumerate() {
            let Some((failure, decision)) = verdict.blame else { continue };
            // A record whose ownership has ended is the next owner's to decide about.
            let is_stop = decision == Decision::Stop && !job.records()[index].attempt.is_aborted();
            if counted[index] || is_stop || failure.is_fatal() {
                self.shared.meters.count_failure(&failure);
                self.follow_up(&job.records()[index], decision, failure);
            }
        }
    }

    /// Settles a job, and keeps the texts of its failures. Returns for each record whether that counted.
    fn tell_member<'a>(
        &self,
        job: &mut impl Job,
        settlements: &[Settlement],
        text_of: impl Fn(usize) -> Option<&'a Arc<str>>,
    ) -> Vec<bool> {
        self.shared.with(|core| {
            let counted = job.settle_each(&mut core.member, settlements);
            for (index, record) in job.records().iter().enumerate() {
                if let Some(text) = text_of(index).filter(|_| counted[index]) {
                    core.member.note_error(record.id, text);
                }
            }
            counted
        })
    }

    fn call_on_failure(
        &self,
        attempt: Attempt,
        failure: &Failure,
        proposed: Decision,
    ) -> Result<Decision, Failure> {
        let Some(on_failure) = &self.on_failure else { return Ok(proposed) };
        let record = Record(attempt);
        let misuse = match catch_unwind(AssertUnwindSafe(|| on_failure(&record, failure, proposed)))
        {
            Ok(Decision::DeadLetter) if self.dead_letters.is_none() => {
                "chose to dead-letter it, but no dead-letter topic is set".to_owned()
            }
            Ok(decision) => return Ok(decision),
            Err(panic) => Failure::panicked(panic).to_string(),
        };
        Err(Failure::fatal(format!("{failure}; on_failure {misuse}")))
    }

    fn follow_up(&self, record: &Started, decision: Decision, failure: Failure) {
        let attempt = &record.attempt;
        match decision {
            Decision::Retry => self.log.record(attempt, decision, &failure),
            Decision::Skip | Decision::DeadLetter => {
                self.log.record(attempt, decision, &failure);
                self.give_up(record.clone(), decision, &failure);
            }
            _ => {
                let (partition, offset) = (attempt.partition().clone(), attempt.offset());
                let (number, why) = (attempt.number(), printable(&failure.to_string()));
                let message =
                    format!("{partition} offset {offset} failed on attempt {number}: {why}");
                let (kind, failure) = (ErrorKind::Handler, Some(failure));
                self.shared.fail(Error::about(
                    kind,
                    Some(partition),
                    Some(offset),
                    failure,
                    message,
                ));
            }
        }
    }

    /// Finishes a held record: after its dead letter, if it gets one, and after its marker, if it needs one.
    fn give_up(&self, record: Started, decision: Decision, failure: &Failure) {
        match self.dead_letters.as_ref().filter(|_| decision == Decision::DeadLetter) {
            Some(dead_letters) => dead_letters.send(&self.shared, record, failure),
            None => self.given_up.finish(record, Outcome::Skipped),
        }
    }
}
