//! Runs records in a store's transactions. Only the handler's own failures count as attempts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lowmark_core::{Lease, Marker, Ticket};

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
    async fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> Ended {
        clock.note_wait();
        self.transact(context, records).await
    }
}

impl<T: Transactor> Transactions<T> {
    pub(super) fn new(transactor: T, store: Arc<StoreClient>, is_batch: bool) -> Self {
        Self { transactor, store, is_batch, store_failures: AtomicU32::new(0) }
    }

    async fn transact(&self, context: &AttemptContext, records: &mut [Ticket]) -> Ended {
        let Some(markers) = context.shared.slots.markers(records).map(Marker::merge) else {
            return Ended::Aborted;
        };
        let scope =
            TransactionScope { context, records, markers: &markers, is_batch: self.is_batch };
        let ending = self.transactor.transact(scope).await;

        let leases = Marker::leases(&markers);
        match ending {
            Ending::Committed => {
                if self.store_failures.swap(0, Ordering::Relaxed) > 0 {
                    context.shared.problems.clear(Source::Transaction);
                }
                return Ended::Succeeded;
            }
            Ending::Failed(failure) => {
                let leases_hold = match failure.is_fatal() {
                    true => Some(false),
                    false => self.check_leases(records, &leases).await,
                };
                let Some(leases_hold) = leases_hold else { return Ended::Unavailable };
                let ended = FailedRecords::split(records, Ended::Failed(failure));
                return ended.in_transaction(leases_hold);
            }
            Ending::Refused(failure) => {
                self.store.stop_if_permanent(&failure);
                // The end of a lease is no trouble of the store's.
                let leases_hold = unless_aborted(records, self.store.holds(&leases)).await;
                if matches!(leases_hold, Some(Ok(true) | Err(_))) {
                    self.back_off(records, failure).await;
                    return Ended::Unavailable;
                }
            }
            Ending::InDoubt(failure) => {
                self.store.reload(&leases);
                self.count_store_failure(failure);
            }
            Ending::Aborted => {}
        }
        Ended::Aborted
    }

    /// Whether the store confirms that the leases hold, unless it fails.
    async fn check_leases(&self, records: &[Ticket], leases: &[Lease]) -> Option<bool> {
        match unless_aborted(records, self.store.holds(leases)).await {
            Some(Ok(holds)) => Some(holds),
            Some(Err(store_failure)) => {
                self.back_off(records, store_failure).await;
                None
            }
            None => Some(false),
        }
    }

    /// The job keeps its slot meanwhile, so that a store in trouble gets no more calls than there are slots.
    async fn back_off(&self, records: &[Ticket], store_failure: Failure) {
        let failures = self.count_store_failure(store_failure);
        let wait = StoreClient::RETRY.delay(failures, fastrand::f64());
        unless_aborted(records, tokio::time::sleep(wait)).await;
    }

    fn count_store_failure(&self, store_failure: Failure) -> u32 {
        self.store.show::<()>(Source::Transaction, Err(store_failure));
        self.store_failures.fetch_add(1, Ordering::Relaxed).saturating_add(1)
    }
}
