//! Runs records in a store's transactions. Only the handler's own failures count as attempts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use lowmark_core::{Marker, Started, unaffected};

use super::transactor::{Ending, TransactionScope, Transactor, unless_aborted};
use crate::problems::Source;
use crate::store::StoreClient;
use crate::worker::{AttemptContext, Ended, Runner, WorkerClock};
use crate::{FailedRecords, Failure};

pub(super) struct Transactions<T> {
    transactor: T,
    store: Arc<StoreClient>,
    is_batch: bool,
    /// How many transactions in a row have failed because of the store.
    store_failures: AtomicU32,
}

impl<T: Transactor> Runner for Transactions<T> {
    /// A batch in which single records fail is rolled back, and runs again without them.
    async fn run(
        &self,
        context: &AttemptContext,
        clock: &mut WorkerClock,
        part: &mut [Started],
    ) -> Ended {
        let mut failed = FailedRecords::new();
        let mut rest = part.to_vec();
        let ended = loop {
            let failure = match self.transact(context, &mut rest).await {
                Ended::Succeeded => break None,
                Ended::Aborted => break Some(Ended::Aborted),
                Ended::Failed(failure) => failure,
            };
            if !failed.adopt(&rest, &failure) {
                break Some(Ended::Failed(FailedRecords::of_all(failure)));
            }
            let order = context.shared.core.lock().member.order();
            rest = unaffected(order, &rest, |record| failed.of(&record.attempt).is_some());
            if rest.is_empty() {
                break None;
            }
        };
        if matches!(&ended, Some(Ended::Failed(failure)) if failure.is_timeout()) {
            // The halves of a batch that timed out must not look cancelled too.
            part.iter_mut().for_each(|record| record.attempt.cancel_clones());
        }
        *clock = WorkerClock::new(Instant::now());
        ended.unwrap_or_else(|| {
            failed.into_result().map_or_else(Ended::Failed, |()| Ended::Succeeded)
        })
    }
}

impl<T: Transactor> Transactions<T> {
    pub(super) fn new(transactor: T, store: Arc<StoreClient>, is_batch: bool) -> Self {
        Self { transactor, store, is_batch, store_failures: AtomicU32::new(0) }
    }

    async fn transact(&self, context: &AttemptContext, records: &mut [Started]) -> Ended {
        let markers: Option<Vec<_>> = {
            let core = context.shared.core.lock();
            records.iter().map(|record| core.member.markers(record)).collect()
        };
        let Some(markers) = markers else { return Ended::Aborted };
        let markers = Marker::merge(markers.into_iter().flatten().collect());
        let scope =
            TransactionScope { context, records, markers: &markers, is_batch: self.is_batch };
        let ending = self.transactor.transact(scope).await;

        let (store, leases) = (&self.store, Marker::leases(&markers));
        let (failure, handler_failed) = match ending {
            Ending::Committed => {
                if self.store_failures.swap(0, Ordering::Relaxed) > 0 {
                    context.shared.problems.clear(Source::Transaction);
                }
                return Ended::Succeeded;
            }
            Ending::Aborted => return Ended::Aborted,
            Ending::Failed(failure) if failure.is_fatal() => return Ended::Failed(failure),
            Ending::Failed(failure) => (failure, true),
            Ending::Refused(failure) => {
                store.stop_if_permanent(&failure);
                (failure, false)
            }
            Ending::InDoubt(failure) => {
                store.reload(&leases);
                self.count_store_failure(failure);
                return Ended::Aborted;
            }
        };
        // A handler can also fail because the database is down, or because the next owner has
        // already applied its records. Its failure counts only if the leases still hold.
        let store_failure = match unless_aborted(records, store.holds(&leases)).await {
            None | Some(Ok(false)) => return Ended::Aborted,
            Some(Ok(true)) if handler_failed => return Ended::Failed(failure),
            Some(Err(store_failure)) if handler_failed => store_failure,
            Some(_) => failure,
        };
        let wait =
            StoreClient::RETRY.delay(self.count_store_failure(store_failure), fastrand::f64());
        unless_aborted(records, tokio::time::sleep(wait)).await;
        Ended::Aborted
    }

    fn count_store_failure(&self, store_failure: Failure) -> u32 {
        self.store.show::<()>(Source::Transaction, Err(store_failure));
        self.store_failures.fetch_add(1, Ordering::Relaxed).saturating_add(1)
    }
}
