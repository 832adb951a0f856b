//! The size of batches, and failures of single records within one.

use std::collections::BTreeMap;
use std::time::Duration;

use lowmark_core::{Attempt, BatchLimits, Ticket};

use crate::settings::{bounded, require};
use crate::worker::Ended;
use crate::{Error, Failure, Record, TopicPartition};

/// When a batch goes out; see [`Consumer::run_batch`](crate::Consumer::run_batch).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batching(BatchLimits);

impl Batching {
    /// A batch goes out when it has `max_records` records, when its first record has waited for
    /// `linger`, and at shutdown.
    pub fn new(max_records: usize, linger: Duration) -> Self {
        Self(BatchLimits { records: max_records, bytes: usize::MAX, linger: bounded(linger) })
    }

    /// Also limits the bytes of a batch's keys, payloads and headers. A larger record goes alone.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self(BatchLimits { bytes, ..self.0 })
    }

    pub(crate) fn check(self) -> Result<BatchLimits, Error> {
        require(self.0.records > 0 && self.0.bytes > 0, "a batch's limits must be at least 1")?;
        Ok(self.0)
    }
}

/// The records of a batch that failed. The others are finished, except that those which follow a
/// failed record in its lane run again after it, whether they are named here or not.
///
/// ```
/// use lowmark::{FailedRecords, Failure, Record};
///
/// async fn write(records: Vec<Record>) -> Result<(), Failure> {
///     let mut failed = FailedRecords::new();
///     for record in &records {
///         if record.payload().is_none() {
///             failed.push(record, Failure::permanent("no payload"));
///         }
///     }
///     failed.into_result()
/// }
/// ```
#[derive(Debug, Default)]
#[must_use = "return it with `into_result`, or the records count as finished"]
pub struct FailedRecords(BTreeMap<(TopicPartition, i64), Failure>);

impl FailedRecords {
    /// None so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails a record of the batch.
    pub fn push(&mut self, record: &Record, failure: impl Into<Failure>) {
        self.0.insert((record.0.partition().clone(), record.offset()), failure.into());
    }

    /// What the batch handler returns: `Ok` if no record failed.
    pub fn into_result(self) -> Result<(), Failure> {
        if self.0.is_empty() { Ok(()) } else { Err(Partial(self).into()) }
    }

    /// The failure of one record, within what a batch handler returned. It is for unit tests.
    pub fn find<'a>(failure: &'a Failure, record: &Record) -> Option<&'a Failure> {
        Self::within(failure)?.of(&record.0)
    }

    fn of(&self, attempt: &Attempt) -> Option<&Failure> {
        self.0.get(&(attempt.partition().clone(), attempt.record().offset))
    }

    /// Gives each record its own failure, if the handler failed single records. If it named a record
    /// that is not in the job, its list cannot be trusted, and the job has failed as a whole.
    #[inline]
    pub(crate) fn split(job: &[Ticket], ended: Ended) -> Ended {
        let Ended::Failed(failure) = &ended else { return ended };
        let Some(failed) = Self::within(failure).filter(|_| !failure.is_fatal()) else {
            return ended;
        };
        let failures = Vec::from_iter(job.iter().map(|record| failed.of(&record.attempt).cloned()));
        if failures.iter().flatten().count() == failed.0.len() {
            Ended::SomeFailed(failures.into())
        } else {
            ended
        }
    }

    fn within(failure: &Failure) -> Option<&Self> {
        failure.downcast_ref::<Partial>().map(|partial| &partial.0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{} of the batch's records failed", .0.0.len())]
struct Partial(FailedRecords);
