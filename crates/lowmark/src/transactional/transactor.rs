//! What a SQL store implements to run a handler in its transactions, and what it is given for that.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use lowmark_core::{Marker, Ticket};

use crate::worker::{AttemptContext, Ended, WorkerClock, attempt};
use crate::{Failure, Record};

/// Runs the user's handler in a transaction that also writes the markers.
pub trait Transactor: Send + Sync + 'static {
    /// Makes one transaction. The future is not dropped while the runtime lives.
    fn transact(&self, scope: TransactionScope<'_>) -> impl Future<Output = Ending> + Send;
}

/// How a transaction ended.
pub enum Ending {
    /// It is committed.
    Committed,
    /// It is rolled back, because its records were aborted.
    Aborted,
    /// It is rolled back, because the handler failed.
    Failed(Failure),
    /// It is rolled back, because a lease has ended or the database failed.
    Refused(Failure),
    /// It may or may not be committed.
    InDoubt(Failure),
}

/// How a call of the handler ended.
pub enum Called {
    /// It returned `Ok`.
    Succeeded,
    /// It returned a failure.
    Failed(Failure),
    /// Its future was dropped, perhaps in the middle of a statement.
    Dropped(Ending),
}

/// The records of one transaction.
pub struct TransactionScope<'a> {
    pub(super) context: &'a AttemptContext,
    pub(super) records: &'a mut [Ticket],
    pub(super) markers: &'a [Marker],
    pub(super) is_batch: bool,
}

impl TransactionScope<'_> {
    /// The consumer's group.
    pub fn group(&self) -> &str {
        &self.context.shared.group
    }

    /// What the transaction must write.
    pub fn markers(&self) -> &[Marker] {
        self.markers
    }

    /// Waits for a future, and drops it if the records are aborted first.
    pub async fn unless_aborted<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        unless_aborted(self.records, future).await
    }

    /// Calls the handler, guarded against panics, hangs and aborts.
    pub async fn call<F>(&mut self, handle: impl FnOnce(Vec<Record>) -> F) -> Called
    where
        F: Future<Output = Result<(), Failure>>,
    {
        let call = |records: &[Ticket]| handle(Record::all(records));
        let mut clock = WorkerClock::new();
        match attempt(self.context, &mut clock, self.records, self.is_batch, call).await {
            Ended::Succeeded => Called::Succeeded,
            Ended::Failed(failure) if failure.is_timeout() || failure.is_panic() => {
                Called::Dropped(Ending::Failed(failure))
            }
            Ended::Failed(failure) => Called::Failed(failure),
            Ended::Aborted | Ended::Unavailable => Called::Dropped(Ending::Aborted),
            Ended::SomeFailed(_) | Ended::RolledBack(_) => {
                unreachable!("the runner splits failures")
            }
        }
    }
}

/// An abort wakes every worker, so this needs no waker of its own.
pub(super) async fn unless_aborted<T>(
    records: &[Ticket],
    future: impl Future<Output = T>,
) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match records.iter().any(|record| record.attempt.is_aborted()) {
        true => Poll::Ready(None),
        false => future.as_mut().poll(context).map(Some),
    })
    .await
}
