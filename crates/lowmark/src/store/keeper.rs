//! Makes a consumer's calls to its store, and shows their trouble.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use lowmark_core::{
    Backoff, Commit, CommitError, Lease, Marker, Outcome, Query, Started, StoreKind, Verdict,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::backend::{Answer, LeasedStore, Store};
use crate::problems::{Source, printable};
use crate::shared::Shared;
use crate::{Error, ErrorKind, Failure};

/// How often the leases are checked, and how long a check or a load may take before it shows as a problem.
const WATCH_PERIOD: Duration = Duration::from_secs(3);
/// The most records that were given up to mark in one transaction.
const MARKED_AT_ONCE: usize = 1000;

pub(crate) struct Keeper {
    store: Arc<dyn Store>,
    leased: Option<Arc<dyn LeasedStore>>,
    patience: Duration,
    /// Records that were skipped or dead-lettered, and wait for their markers.
    given_up: Mutex<Vec<(Started, Outcome)>>,
    has_given_up: Notify,
    pub(crate) shared: Arc<Shared>,
}

impl Keeper {
    pub(crate) const RETRY: Backoff =
        Backoff { first: Duration::from_millis(50), cap: Duration::from_secs(2) };

    pub(crate) fn new(
        store: Arc<dyn Store>,
        leased: Option<Arc<dyn LeasedStore>>,
        patience: Duration,
        shared: Arc<Shared>,
    ) -> Arc<Self> {
        let kind = if leased.is_some() { StoreKind::Leased } else { StoreKind::Plain };
        shared.with(|core| core.member.use_store(kind));
        let (given_up, has_given_up) = Default::default();
        Arc::new(Self { store, leased, patience, given_up, has_given_up, shared })
    }

    pub(crate) fn has_leases(&self) -> bool {
        self.leased.is_some()
    }

    /// Fills in what the store has, and returns whether it answered.
    pub(crate) async fn load(&self, queries: &mut [Query]) -> bool {
        let loaded = {
            let mut load =
                pin!(self.ask(self.patience, self.store.load(&self.shared.group, queries)));
            match timeout(WATCH_PERIOD, &mut load).await {
                Ok(loaded) => loaded,
                // A pool keeps trying a refused connection, without a word.
                Err(_) => {
                    self.show::<()>(Source::Load, Err(unanswered(WATCH_PERIOD)));
                    load.await
                }
            }
        };
        let Some(loaded) = self.show(Source::Load, loaded) else { return false };
        let mut loaded = BTreeMap::from_iter(loaded);
        queries.iter_mut().for_each(|query| query.kept = loaded.remove(&query.partition));
        true
    }

    pub(crate) async fn save(&self, commits: &[Commit], limit: usize) -> Result<(), CommitError> {
        let saving = async {
            self.ask(self.patience, self.store.save(&self.shared.group, commits, limit)).await?;
            let leases = Vec::from_iter(commits.iter().filter_map(|commit| commit.lease));
            self.check(&leases, self.patience).await.map(drop)
        };
        saving.await.map_err(|why| CommitError::Other(format!("the offset store: {why}")))
    }

    /// Whether all the leases hold. The partitions of those that have ended are loaded again.
    pub(crate) async fn holds(&self, leases: &[Lease]) -> Result<bool, Failure> {
        self.check(leases, self.patience).await
    }

    /// Drops the ownerships with these leases, before any other record of theirs can start.
    pub(crate) fn reload(&self, leases: &[Lease]) {
        self.shared.with(|core| core.member.reload(leases, Instant::now()));
        self.shared.wake_driver();
    }

    /// Finishes a held record once its marker is written. Without that, a later owner could run it
    /// after the next record of its lane.
    pub(crate) fn give_up(&self, record: Started, outcome: Outcome) {
        self.given_up.lock().push((record, outcome));
        self.has_given_up.notify_one();
    }

    /// Notices a rewind or an outage while no record runs, and writes the markers of records that
    /// were given up. It never ends.
    pub(crate) async fn attend(self: Arc<Self>) {
        let watch = async {
            loop {
                sleep(WATCH_PERIOD).await;
                self.watch().await;
            }
        };
        let mark = async {
            while let Some(store) = &self.leased {
                self.has_given_up.notified().await;
                let records = std::mem::take(&mut *self.given_up.lock());
                for records in records.chunks(MARKED_AT_ONCE) {
                    self.mark(&**store, records).await;
                }
            }
        };
        tokio::join!(watch, mark);
    }

    /// Makes a failure visible as the problem of `source`, which a success clears.
    pub(crate) fn show<T>(&self, source: Source, result: Result<T, Failure>) -> Option<T> {
        let problems = &self.shared.problems;
        match &result {
            Ok(_) => problems.clear(source),
            Err(why) => problems.set(source, format!("waiting for the offset store: {why}")),
        }
        result.ok()
    }

    /// Stops the consumer if no repetition can help.
    pub(crate) fn stop_if_hopeless(&self, failure: &Failure) {
        if failure.is_fatal() || failure.is_permanent() {
            let message = format!("the offset store failed: {}", printable(&failure.to_string()));
            let failure = Some(failure.clone());
            self.shared.fail(Error::about(ErrorKind::Store, None, None, failure, message));
        }
    }

    async fn watch(&self) {
        let (leases, is_loaded, is_idle) = self.shared.with(|core| {
            let is_loaded = core.member.partitions().iter().all(|view| view.progress.is_some());
            (core.member.leases(), is_loaded, core.member.pipeline.busy_slots() == 0)
        });
        // What had the trouble may have gone to another member, and so will never succeed here.
        for (source, is_over) in [(Source::Load, is_loaded), (Source::Transaction, is_idle)] {
            if is_over {
                self.shared.problems.clear(source);
            }
        }
        self.show(Source::Leases, self.check(&leases, WATCH_PERIOD).await);
    }

    async fn mark(&self, store: &dyn LeasedStore, records: &[(Started, Outcome)]) {
        for failures in 1.. {
            let markers = self.shared.with(|core| {
                let live = records.iter().filter(|(record, _)| !record.attempt.is_aborted());
                Marker::covering(live.filter_map(|(r, _)| Some((core.member.lease(r)?, r))))
            });
            let marked = match &*markers {
                [] => Ok(()),
                _ => self.ask(self.patience, store.mark(&self.shared.group, &markers)).await,
            };
            if marked.is_err() && matches!(self.holds(&Marker::leases(&markers)).await, Ok(false)) {
                continue;
            }
            if self.show(Source::Marker, marked).is_some() {
                break;
            }
            sleep(Self::RETRY.delay(failures, fastrand::f64())).await;
        }
        self.shared.with(|core| {
            for (record, outcome) in records {
                core.member.pipeline.settle(record.ticket, Verdict::Finished(*outcome));
            }
        });
    }

    async fn check(&self, leases: &[Lease], patience: Duration) -> Result<bool, Failure> {
        let Some(store) = self.leased.as_ref().filter(|_| !leases.is_empty()) else {
            return Ok(true);
        };
        let ended = self.ask(patience, store.ended(leases)).await?;
        if !ended.is_empty() {
            self.reload(&ended);
        }
        Ok(ended.is_empty())
    }

    async fn ask<T>(&self, patience: Duration, call: Answer<'_, T>) -> Result<T, Failure> {
        match timeout(patience, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(answer)) => answer.inspect_err(|failure| self.stop_if_hopeless(failure)),
            Ok(Err(panic)) => Err(Failure::panicked(panic)),
            Err(_) => Err(unanswered(patience)),
        }
    }
}

fn unanswered(wait: Duration) -> Failure {
    format!("no answer within {wait:?}").into()
}
