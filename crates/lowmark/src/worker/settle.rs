//! Carries out what the core [decides](lowmark_core::decide) about an attempt: tells the pipeline, logs
//! the failures, and sends on the records that are given up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::{
    Attempt, Circumstances, Decided, Outcome, Policy, RefusedRecord, Settled, Settlement, Ticket,
    Verdict, decide,
};

use super::attempt::Ended;
use super::failure_log::FailureLog;
use super::work::settle_alike;
use crate::dead_letter::DeadLetters;
use crate::metrics::Count;
use crate::problems::printable;
use crate::settings::OnFailure;
use crate::shared::Shared;
use crate::store::GivenUp;
use crate::{Decision, Error, ErrorKind, Failure, Record};

pub(crate) struct Settler {
    policy: Policy,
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
        let log = FailureLog::new(&shared.group);
        Self { policy, on_failure, dead_letters, given_up, log, shared }
    }

    pub(super) fn circumstances(&self) -> Circumstances<'_> {
        Circumstances {
            policy: &self.policy,
            order: self.shared.pipeline.limits().order,
            trouble: self.shared.slots.trouble(),
            now: Instant::now(),
            jitter: fastrand::f64(),
        }
    }

    pub(super) fn decide(
        &self,
        job: &[Ticket],
        ended: &Ended,
        circumstances: Circumstances<'_>,
    ) -> Decided<Failure> {
        decide(job, ended, circumstances, |attempt, failure, proposed| {
            self.call_on_failure(attempt, failure, proposed)
        })
    }

    pub(super) fn settle(&self, job: Vec<Ticket>, ended: &Ended, decided: Decided<Failure>) {
        match (decided, ended) {
            (Decided::All(settlement), Ended::Failed(failure)) => {
                self.settle_whole_batch(job, settlement, failure);
            }
            (Decided::All(settlement), _) => settle_alike(&self.shared.slots, job, settlement),
            (Decided::Each(verdicts), _) => self.settle_each(job, verdicts),
            (Decided::RunAgain(_), _) => unreachable!("the worker runs those first"),
        }
    }

    /// A refused output is a permanent failure of its record. A refused dead letter is tried again.
    pub(crate) fn settle_refused(&self, RefusedRecord { record, outcome, why }: RefusedRecord) {
        match &self.dead_letters {
            Some(letters) if outcome == Outcome::DeadLettered => {
                letters.retry(&self.shared, record, &why)
            }
            _ => {
                self.shared.meters.count(Count::RefusedOutputs, 1);
                let (job, ended) =
                    (vec![record], Ended::Failed(Failure::permanent(why.to_string())));
                let decided = self.decide(&job, &ended, self.circumstances());
                self.settle(job, &ended, decided);
            }
        }
    }

    /// Skips or dead-letters a held record, at an operator's request.
    pub(crate) fn resolve(&self, mut record: Ticket, decision: Decision, last_error: Option<&str>) {
        // The attempt that it was taken for is not going to run.
        record.attempt = record.attempt.numbered((record.attempt.number() - 1).max(1));
        let why = last_error.map_or_else(String::new, |error| format!(" after: {error}"));
        self.give_up(record, decision, &format!("resolved by an operator{why}").into());
    }

    /// Finishes a held record that a later one of its key stands for.
    pub(crate) fn supersede(&self, record: Ticket) {
        self.given_up.finish(record, Outcome::Superseded);
    }

    fn settle_whole_batch(&self, job: Vec<Ticket>, settlement: Settlement, failure: &Failure) {
        let (first, records) = (job[0].attempt.clone(), job.len());
        let is_retried = matches!(settlement, Settlement::RetryBatch(_));
        let texts = vec![is_retried.then(|| Arc::from(failure.short_text())); records];
        let settled = self.shared.slots.settle_all(job, &vec![settlement; records], &texts);
        if is_retried {
            let counted = settled.counted.into_iter().filter(|&counted| counted);
            counted.for_each(|_| self.shared.meters.count_failure(failure));
            self.log.batch(&first, records, "will be retried", failure);
        } else if matches!(settlement, Settlement::Halve(_)) {
            self.log.batch(&first, records, "is halved", failure);
        }
    }

    fn settle_each(&self, job: Vec<Ticket>, verdicts: Vec<Verdict<Failure>>) {
        let attempts = Vec::from_iter(job.iter().map(|record| record.attempt.clone()));
        let settlements = Vec::from_iter(verdicts.iter().map(|verdict| verdict.settlement));
        let text = |verdict: &Verdict<Failure>| {
            verdict.blame.as_ref().map(|(failure, _)| failure.short_text().into())
        };
        let texts = Vec::from_iter(verdicts.iter().map(text));
        let Settled { counted, held } = self.shared.slots.settle_all(job, &settlements, &texts);
        let mut held = held.into_iter();
        for (index, verdict) in verdicts.into_iter().enumerate() {
            let Some((failure, decision)) = verdict.blame else { continue };
            let attempt = &attempts[index];
            // A record whose ownership has ended is the next owner's to decide about.
            let is_stop = decision == Decision::Stop && !attempt.is_aborted();
            if !counted[index] && !is_stop && !failure.is_fatal() {
                continue;
            }
            self.shared.meters.count_failure(&failure);
            if decision == Decision::Stop {
                self.stop(attempt, failure);
                continue;
            }
            self.log.record(attempt, decision, &failure);
            if verdict.settlement == Settlement::Hold {
                self.give_up(held.next().expect("it has counted"), decision, &failure);
            }
        }
    }

    fn call_on_failure(
        &self,
        attempt: Attempt,
        failure: &Failure,
        proposed: Decision,
    ) -> Result<Decision, Failure> {
        let Some(on_failure) = &self.on_failure else { return Ok(proposed) };
        let record = Record::new(attempt);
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

    fn stop(&self, attempt: &Attempt, failure: Failure) {
        let (partition, offset) = (attempt.partition().clone(), attempt.offset());
        let (number, why) = (attempt.number(), printable(&failure.to_string()));
        let message = format!("{partition} offset {offset} failed on attempt {number}: {why}");
        let kind = ErrorKind::Handler;
        self.shared.fail(Error::about(kind, Some(partition), Some(offset), Some(failure), message));
    }

    /// Finishes a held record: after its dead letter, if it gets one, and after its marker, if it needs one.
    fn give_up(&self, record: Ticket, decision: Decision, failure: &Failure) {
        match self.dead_letters.as_ref().filter(|_| decision == Decision::DeadLetter) {
            Some(dead_letters) => dead_letters.send(&self.shared, record, failure),
            None => self.given_up.finish(record, Outcome::Skipped),
        }
    }
}
