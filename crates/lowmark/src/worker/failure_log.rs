//! Logs failed attempts, at a limited rate.

use std::time::Instant;

use lowmark_core::Attempt;

use crate::problems::{Throttle, printable};
use crate::{Decision, Failure};

/// It has three throttles, so that a flood of one kind does not hide the single records.
pub(super) struct FailureLog {
    group: String,
    batches: Throttle,
    retries: Throttle,
    given_up: Throttle,
}

impl FailureLog {
    pub(super) fn new(group: &str) -> Self {
        let (batches, retries, given_up) = Default::default();
        Self { group: group.to_owned(), batches, retries, given_up }
    }

    /// Logs the failure of a whole batch. Any of its records may be the cause, so none is blamed.
    pub(super) fn batch(
        &self,
        first: &Attempt,
        records: usize,
        consequence: &str,
        failure: &Failure,
    ) {
        if let Some(not_logged) = self.batches.admit(Instant::now()) {
            tracing::warn!(
                target: "lowmark",
                group = self.group,
                topic = first.partition().topic(),
                partition = first.partition().partition(),
                first_offset = first.offset(),
                attempt = first.number(),
                not_logged,
                "a batch of {} records failed and {consequence}: {}",
                records,
                printable(&failure.to_string()),
            );
        }
    }

    /// Logs the failure of a record that is retried or given up.
    pub(super) fn record(&self, attempt: &Attempt, decision: Decision, failure: &Failure) {
        let (throttle, consequence) = match decision {
            Decision::Skip => (&self.given_up, "is skipped"),
            Decision::DeadLetter => (&self.given_up, "goes to the dead-letter topic"),
            _ => (&self.retries, "will be retried"),
        };
        if let Some(not_logged) = throttle.admit(Instant::now()) {
            tracing::warn!(
                target: "lowmark",
                group = self.group,
                topic = attempt.partition().topic(),
                partition = attempt.partition().partition(),
                offset = attempt.offset(),
                attempt = attempt.number(),
                not_logged,
                "a record failed and {consequence}: {}",
                printable(&failure.to_string()),
            );
        }
    }
}
