//! Finishes the records that were skipped or dead-lettered, or are superseded ahead of their successors.
//!
//! With a leased store such a record first gets a marker. Without the marker, a later owner could
//! run the record after the next record of its lane.

use std::slice::from_ref;
use std::sync::Arc;

use lowmark_core::{Marker, Outcome, Settlement, Ticket};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::StoreClient;
use crate::problems::Source;
use crate::shared::Shared;

/// The most records to mark in one transaction.
const MARKED_AT_ONCE: usize = 1000;

/// Takes records that were settled with [`Settlement::Hold`].
pub(crate) struct GivenUp {
    /// Present if the records need markers.
    store: Option<Arc<StoreClient>>,
    unmarked: Mutex<Vec<(Ticket, Outcome)>>,
    has_unmarked: Notify,
    shared: Arc<Shared>,
}

impl GivenUp {
    pub(crate) fn new(store: Option<Arc<StoreClient>>, shared: Arc<Shared>) -> Arc<Self> {
        let (unmarked, has_unmarked) = Default::default();
        let store = store.filter(|store| store.has_leases());
        Arc::new(Self { store, unmarked, has_unmarked, shared })
    }

    /// Finishes a record at once, or when its marker is written.
    pub(crate) fn finish(&self, record: Ticket, outcome: Outcome) {
        if self.store.is_some() {
            self.unmarked.lock().push((record, outcome));
            self.has_unmarked.notify_one();
        } else {
            self.shared.slots.settle(record, Settlement::Finished(outcome));
        }
    }

    /// Writes the markers. With a leased store it never ends.
    pub(crate) async fn write_markers(self: Arc<Self>) {
        while let Some(store) = &self.store {
            self.has_unmarked.notified().await;
            let mut unmarked = std::mem::take(&mut *self.unmarked.lock()).into_iter();
            while unmarked.len() > 0 {
                let records = Vec::from_iter(unmarked.by_ref().take(MARKED_AT_ONCE));
                self.mark(store, &records).await;
                for (record, outcome) in records {
                    self.shared.slots.settle(record, Settlement::Finished(outcome));
                }
            }
        }
    }

    /// Returns once each record has its marker, or its ownership has ended.
    async fn mark(&self, store: &StoreClient, records: &[(Ticket, Outcome)]) {
        for failures in 1.. {
            let live = records.iter().filter(|(record, _)| !record.attempt.is_aborted());
            let markers_of =
                |(record, _): &(Ticket, _)| self.shared.slots.markers(from_ref(record));
            let markers = Marker::merge(live.filter_map(markers_of).flatten().collect());
            let marked = store.mark(&markers).await;
            if marked.is_err() && matches!(store.holds(&Marker::leases(&markers)).await, Ok(false))
            {
                continue;
            }
            if store.show(Source::Marker, marked).is_some() {
                break;
            }
            sleep(StoreClient::RETRY.delay(failures, fastrand::f64())).await;
        }
    }
}
