//! Makes a consumer's calls to its store, and shows their failures as problems.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use lowmark_core::{Backoff, Commit, CommitError, Event, Lease, Marker, Query};
use tokio::time::{self, sleep};

use super::backend::{Answer, LeasedStore, Store};
use crate::consumer::panics::stop_on_panic;
use crate::problems::{Source, printable};
use crate::shared::Shared;
use crate::{Error, ErrorKind, Failure};

/// What an error about a panic calls the tasks that use the store.
const TASK: &str = "a call to the offset store";
/// How often the leases are checked, and how long a check or a load may take before it shows as a problem.
const WATCH_PERIOD: Duration = Duration::from_secs(3);

pub(crate) struct StoreClient {
    store: Arc<dyn Store>,
    leased: Option<Arc<dyn LeasedStore>>,
    timeout: Duration,
    shared: Arc<Shared>,
}

impl StoreClient {
    pub(crate) const RETRY: Backoff =
        Backoff { first: Duration::from_millis(50), cap: Duration::from_secs(2) };

    pub(crate) fn new(
        store: Arc<dyn Store>,
        leased: Option<Arc<dyn LeasedStore>>,
        timeout: Duration,
        shared: Arc<Shared>,
    ) -> Arc<Self> {
        Arc::new(Self { store, leased, timeout, shared })
    }

    pub(crate) fn has_leases(&self) -> bool {
        self.leased.is_some()
    }

    /// Fills in what the store has, and returns whether it answered.
    pub(crate) async fn load(&self, queries: &mut [Query]) -> bool {
        stop_on_panic(&self.shared, TASK, self.fill_in(queries)).await.unwrap_or(false)
    }

    async fn fill_in(&self, queries: &mut [Query]) -> bool {
        let loaded = {
            let mut load =
                pin!(self.ask(self.timeout, self.store.load(&self.shared.group, queries)));
            match time::timeout(WATCH_PERIOD, &mut load).await {
                Ok(loaded) => loaded,
                // sqlx's pool retries a refused connection until its acquire timeout, and reports
                // nothing meanwhile (`PoolInner::connect` in sqlx-core's pool/inner.rs).
                Err(_) => {
                    self.show::<()>(Source::Load, Err(unanswered(WATCH_PERIOD)));
                    load.await
                }
            }
        };
        let Some(loaded) = self.show(Source::Load, loaded) else { return false };
        let mut loaded = BTreeMap::from_iter(loaded);
        queries.iter_mut().for_each(|query| query.stored = loaded.remove(&query.partition));
        true
    }

    pub(crate) async fn save(&self, commits: &[Commit], limit: usize) -> Result<(), CommitError> {
        let saving = async {
            self.ask(self.timeout, self.store.save(&self.shared.group, commits, limit)).await?;
            let leases = Vec::from_iter(commits.iter().filter_map(|commit| commit.lease));
            self.check(&leases, self.timeout).await.map(drop)
        };
        self.guarded(saving)
            .await
            .map_err(|why| CommitError::Other(format!("the offset store: {why}")))
    }

    /// Whether all the leases hold. The partitions of those that have ended are loaded again.
    pub(crate) async fn holds(&self, leases: &[Lease]) -> Result<bool, Failure> {
        self.guarded(self.check(leases, self.timeout)).await
    }

    /// Drops the ownerships with these leases, before any other record of theirs can start.
    pub(crate) fn reload(&self, leases: &[Lease]) {
        self.shared.pipeline.abort_leases(leases);
        self.shared.send(Event::Reload(leases.to_vec()));
    }

    /// Writes markers outside a handler's transaction.
    pub(crate) async fn mark(&self, markers: &[Marker]) -> Result<(), Failure> {
        match self.leased.as_ref().filter(|_| !markers.is_empty()) {
            Some(store) => {
                self.guarded(async {
                    self.ask(self.timeout, store.mark(&self.shared.group, markers)).await
                })
                .await
            }
            None => Ok(()),
        }
    }

    /// Notices a rewind or an outage while no record runs. It ends only if it panics.
    pub(crate) async fn watch(self: Arc<Self>) {
        let watch = async {
            loop {
                sleep(WATCH_PERIOD).await;
                self.check_all_leases().await;
            }
        };
        stop_on_panic::<()>(&self.shared, TASK, watch).await;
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

    /// Stops the consumer if another try cannot help.
    pub(crate) fn stop_if_permanent(&self, failure: &Failure) {
        if failure.is_fatal() || failure.is_permanent() {
            let message = format!("the offset store failed: {}", printable(&failure.to_string()));
            let failure = Some(failure.clone());
            self.shared.fail(Error::about(ErrorKind::Store, None, None, failure, message));
        }
    }

    async fn check_all_leases(&self) {
        let assignment = self.shared.assignment();
        let (leases, is_loaded) = (assignment.leases(), assignment.is_located());
        let is_idle = self.shared.pipeline.usage().busy_slots == 0;
        // The partition or record that had a problem may have gone to another member. No success
        // would then clear the problem.
        for (source, is_over) in [(Source::Load, is_loaded), (Source::Transaction, is_idle)] {
            if is_over {
                self.shared.problems.clear(source);
            }
        }
        self.show(Source::Leases, self.check(&leases, WATCH_PERIOD).await);
    }

    async fn check(&self, leases: &[Lease], timeout: Duration) -> Result<bool, Failure> {
        let Some(store) = self.leased.as_ref().filter(|_| !leases.is_empty()) else {
            return Ok(true);
        };
        let ended = self.ask(timeout, store.ended(leases)).await?;
        if !ended.is_empty() {
            self.reload(&ended);
        }
        Ok(ended.is_empty())
    }

    /// Stops the consumer after a panic that is not within the store's own future.
    async fn guarded<T>(
        &self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        stop_on_panic(&self.shared, TASK, call).await.unwrap_or_else(|| Err("it panicked".into()))
    }

    async fn ask<T>(&self, timeout: Duration, call: Answer<'_, T>) -> Result<T, Failure> {
        match time::timeout(timeout, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(answer)) => answer.inspect_err(|failure| self.stop_if_permanent(failure)),
            Ok(Err(panic)) => Err(Failure::panicked(panic)),
            Err(_) => Err(unanswered(timeout)),
        }
    }
}

fn unanswered(wait: Duration) -> Failure {
    format!("no answer within {wait:?}").into()
}
