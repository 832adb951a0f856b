//! Carries out the failure policy.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::{Outcome, Pipeline, Policy, Started, Verdict};

use crate::post::Post;
use crate::problems::{Throttle, printable};
use crate::settings::OnFailure;
use crate::shared::Shared;
use crate::store::Keeper;
use crate::{Decision, Error, ErrorKind, FailedRecords, Failure, Record};

pub(crate) struct Judge {
    policy: Policy,
    on_failure: Option<OnFailure>,
    post: Option<Arc<Post>>,
    /// Present if a record that is given up needs a marker.
    marking: Option<Arc<Keeper>>,
    shared: Arc<Shared>,
    /// Apart, so that a flood of retries does not hide the records that are given up.
    retry_log: Throttle,
    give_up_log: Throttle,
}

impl Judge {
    pub(crate) fn new(
        policy: Policy,
        on_failure: Option<OnFailure>,
        post: Option<Arc<Post>>,
        marking: Option<Arc<Keeper>>,
        shared: Arc<Shared>,
    ) -> Self {
        let (retry_log, give_up_log) = Default::default();
        Self { policy, on_failure, post, marking, shared, retry_log, give_up_log }
    }

    /// Whether a batch must be halved, so that no record is given up for another's fault.
    pub(super) fn bisects(&self, part: &[Started], failure: &Failure) -> bool {
        let gives_up =
            |record: &Started| self.policy.gives_up(failure.class(), record.attempt.number());
        part.len() > 1
            && FailedRecords::singled_out(part, failure).is_none()
            && part.iter().any(gives_up)
    }

    pub(super) fn settle_all(
        &self,
        records: usize,
        verdict: Verdict,
        settle: impl FnOnce(&mut Pipeline, &[Verdict]) -> Vec<bool>,
    ) {
        let verdicts = vec![verdict; records];
        self.shared.with(|core| settle(&mut core.member.pipeline, &verdicts));
    }

    /// Decides about the records of an attempt that failed, and has `settle` apply the verdicts.
    pub(super) fn fail(
        &self,
        part: &[Started],
        failure: &Failure,
        settle: impl FnOnce(&mut Pipeline, &[Verdict]) -> Vec<bool>,
    ) {
        let failures = FailedRecords::singled_out(part, failure)
            .unwrap_or_else(|| vec![Some(failure); part.len()]);
        let rulings: Vec<_> = part
            .iter()
            .zip(failures)
            .map(|(record, failure)| Some(self.decide(record, failure?)))
            .collect();
        // One jitter for all, so that a batch's records come back together.
        let (now, jitter) = (Instant::now(), fastrand::f64());
        let verdict = |(record, ruling): (&Started, &Option<(Decision, Failure)>)| match ruling {
            None => Verdict::Finished(Outcome::Succeeded),
            Some((Decision::Retry, failure)) => Verdict::Retry(
                now + self.policy.delay(failure.class(), record.attempt.number(), jitter),
            ),
            Some((Decision::DeadLetter, _)) => Verdict::Hold,
            Some((Decision::Skip, _)) if self.marking.is_some() => Verdict::Hold,
            Some((Decision::Skip, _)) => Verdict::Finished(Outcome::Skipped),
            Some(_) => Verdict::Park,
        };
        let verdicts: Vec<_> = part.iter().zip(&rulings).map(verdict).collect();
        let counted = self.shared.with(|core| settle(&mut core.member.pipeline, &verdicts));
        for ((record, ruling), counted) in part.iter().zip(rulings).zip(counted) {
            if let Some((decision, failure)) = ruling.filter(|(_, f)| counted || f.is_fatal()) {
                self.follow_up(record, decision, failure, now);
            }
        }
    }

    /// The decision, and the failure to report with it.
    fn decide(&self, record: &Started, failure: &Failure) -> (Decision, Failure) {
        let decision = self.policy.decide(failure.class(), record.attempt.number());
        let Some(on_failure) = self.on_failure.as_ref().filter(|_| !failure.is_fatal()) else {
            return (decision, failure.clone());
        };
        let record = Record(record.attempt.clone());
        let misuse = match catch_unwind(AssertUnwindSafe(|| on_failure(&record, failure, decision)))
        {
            Ok(Decision::DeadLetter) if self.post.is_none() => {
                "chose to dead-letter it, but no dead-letter topic is set".to_owned()
            }
            Ok(decision) => return (decision, failure.clone()),
            Err(panic) => Failure::panicked(panic).to_string(),
        };
        (Decision::Stop, Failure::fatal(format!("{failure}; on_failure {misuse}")))
    }

    fn follow_up(&self, record: &Started, decision: Decision, failure: Failure, now: Instant) {
        self.shared.meters.count_failure(&failure);
        let (partition, attempt) = (record.attempt.partition(), record.attempt.number());
        let offset = record.attempt.record().offset;
        let (log, consequence) = match (decision, &self.post) {
            (Decision::Retry, _) => (&self.retry_log, "will be retried"),
            (Decision::Skip, _) => {
                if let Some(keeper) = &self.marking {
                    keeper.give_up(record.clone(), Outcome::Skipped);
                }
                (&self.give_up_log, "is skipped")
            }
            (Decision::DeadLetter, Some(post)) => {
                post.send(record.clone(), &failure);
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
