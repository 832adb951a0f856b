//! Runs records in a store's transactions. Only the handler's own failures count as attempts.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Poll;
use std::time::Instant;

use lowmark_core::{Marker, Started, unaffected};

use super::Site;
use super::attempt::{Ended, Pace, attempt, span};
use super::work::Runner;
use crate::problems::Source;
use crate::store::Keeper;
use crate::store::transactional::{Ending, Transactor};
use crate::{FailedRecords, Failure, Record};

/// The records of one transaction.
pub struct Turn<'a> {
    site: &'a Site,
    records: &'a mut [Started],
    markers: &'a [Marker],
    is_batch: bool,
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

impl Turn<'_> {
    /// The consumer's group.
    pub fn group(&self) -> &str {
        &self.site.shared.group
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
        let span = span(self.site, self.records, self.is_batch);
        let call = |records: &[Started]| handle(Record::all(records));
        match attempt(self.site, &mut Pace::new(Instant::now()), self.records, span, call).await {
            Ended::Succeeded => Called::Succeeded,
            Ended::Failed(failure) if failure.is_timeout() || failure.is_panic() => {
                Called::Dropped(Ending::Failed(failure))
            }
            Ended::Failed(failure) => Called::Failed(failure),
            Ended::Aborted => Called::Dropped(Ending::Aborted),
        }
    }
}

pub(crate) struct Transactions<T> {
    transactor: T,
    keeper: Arc<Keeper>,
    is_batch: bool,
    /// How many transactions in a row the store's trouble has ended.
    setbacks: AtomicU32,
}

impl<T: Transactor> Runner for Transactions<T> {
    /// A batch in which single records fail is rolled back, and runs again without them.
    async fn run(&self, site: &Site, pace: &mut Pace, part: &mut [Started]) -> Ended {
        let mut failed = FailedRecords::new();
        let mut rest = part.to_vec();
        let ended = loop {
            let failure = match self.transact(site, &mut rest).await {
                Ended::Succeeded => break None,
                Ended::Aborted => break Some(Ended::Aborted),
                Ended::Failed(failure) => failure,
            };
            if !failed.adopt(&rest, &failure) {
                break Some(Ended::Failed(FailedRecords::of_all(failure)));
            }
            let order = site.shared.core.lock().member.pipeline.limits().order;
            rest = unaffected(order, &rest, |record| failed.of(&record.attempt).is_some());
            if rest.is_empty() {
                break None;
            }
        };
        if matches!(&ended, Some(Ended::Failed(failure)) if failure.is_timeout()) {
            // The halves of a batch that timed out must not look cancelled too.
            part.iter_mut().for_each(|record| record.attempt.cancel_clones());
        }
        *pace = Pace::new(Instant::now());
        ended.unwrap_or_else(|| {
            failed.into_result().map_or_else(Ended::Failed, |()| Ended::Succeeded)
        })
    }
}

impl<T: Transactor> Transactions<T> {
    pub(crate) fn new(transactor: T, keeper: Arc<Keeper>, is_batch: bool) -> Self {
        Self { transactor, keeper, is_batch, setbacks: AtomicU32::new(0) }
    }

    async fn transact(&self, site: &Site, records: &mut [Started]) -> Ended {
        let leased: Option<Vec<_>> = {
            let core = site.shared.core.lock();
            records.iter().map(|record| Some((core.member.lease(record)?, record))).collect()
        };
        let Some(markers) = leased.map(Marker::covering) else { return Ended::Aborted };
        let turn = Turn { site, records, markers: &markers, is_batch: self.is_batch };
        let ending = self.transactor.transact(turn).await;

        let (keeper, leases) = (&self.keeper, Marker::leases(&markers));
        let (failure, is_handlers) = match ending {
            Ending::Committed => {
                if self.setbacks.swap(0, Ordering::Relaxed) > 0 {
                    site.shared.problems.clear(Source::Transaction);
                }
                return Ended::Succeeded;
            }
            Ending::Aborted => return Ended::Aborted,
            Ending::Failed(failure) if failure.is_fatal() => return Ended::Failed(failure),
            Ending::Failed(failure) => (failure, true),
            Ending::Refused(failure) => {
                keeper.stop_if_hopeless(&failure);
                (failure, false)
            }
            Ending::InDoubt(failure) => {
                keeper.reload(&leases);
                self.set_back(failure);
                return Ended::Aborted;
            }
        };
        // A handler also fails because the database is down, or the next owner has done its work.
        let trouble = match unless_aborted(records, keeper.holds(&leases)).await {
            None | Some(Ok(false)) => return Ended::Aborted,
            Some(Ok(true)) if is_handlers => return Ended::Failed(failure),
            Some(Err(trouble)) if is_handlers => trouble,
            Some(_) => failure,
        };
        let wait = Keeper::RETRY.delay(self.set_back(trouble), fastrand::f64());
        unless_aborted(records, tokio::time::sleep(wait)).await;
        Ended::Aborted
    }

    fn set_back(&self, trouble: Failure) -> u32 {
        self.keeper.show::<()>(Source::Transaction, Err(trouble));
        self.setbacks.fetch_add(1, Ordering::Relaxed).saturating_add(1)
    }
}

/// An abort wakes every worker, so this needs no waker of its own.
async fn unless_aborted<T>(records: &[Started], future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match records.iter().any(|record| record.attempt.is_aborted()) {
        true => Poll::Ready(None),
        false => future.as_mut().poll(context).map(Some),
    })
    .await
}
