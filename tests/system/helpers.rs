//! Handlers and small tools that many scenarios use.

use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use lowmark::{Failure, Handler, Order, Record};
use lowmark_core::{Checkpoint, Span};
use lowmark_testkit::{Gate, Input, Scenario};
use lowmark_tests::{Worker, WorkerConfig, Workload};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) const WORKER_PROGRAM: &str = env!("CARGO_BIN_EXE_lowmark-test-worker");

/// Starts a worker process whose memory or traffic is measured.
pub(crate) fn start_measured(s: &Scenario, workload: Workload) -> Worker {
    Worker::start(
        WORKER_PROGRAM,
        &WorkerConfig { workload: Some(workload), ..WorkerConfig::new(s) },
    )
}

/// `count` records for each partition in turn, so that the producer's batches are full.
pub(crate) fn backlog(
    partitions: Range<i32>,
    count: i64,
    input: impl Fn(Input, i64) -> Input + Copy,
) -> impl Iterator<Item = Input> {
    partitions.flat_map(move |partition| (0..count).map(move |n| input(Input::to(partition), n)))
}

pub(crate) async fn succeed(_: Record) -> Result<(), Failure> {
    Ok(())
}

/// A handler that keeps the chosen records until the gate opens.
pub(crate) fn holding(chosen: fn(&Record) -> bool) -> (Gate, impl Handler) {
    let gate = Gate::default();
    let inner = gate.clone();
    let handler = async move |record: Record| {
        if chosen(&record) {
            inner.pass().await;
        }
        Ok(())
    };
    (gate, handler)
}

/// A handler that fails the chosen records, which then wait for an hour.
pub(crate) fn stuck_on(chosen: fn(&Record) -> bool) -> impl Handler {
    async move |record: Record| {
        if chosen(&record) { Err(Failure::retry_after("stuck", HOUR)) } else { Ok(()) }
    }
}

/// Records for partition 0 with these keys.
pub(crate) fn keyed<K: ToString>(keys: impl IntoIterator<Item = K>) -> impl Iterator<Item = Input> {
    keys.into_iter().map(|key| Input::to(0).key(key))
}

pub(crate) fn all(offsets: impl IntoIterator<Item = i64>) -> Vec<i64> {
    offsets.into_iter().collect()
}

/// Metadata as a consumer under `order` would write it, for records of the first leader epoch.
pub(crate) fn checkpoint(offset: i64, order: Order, finished: &[(i64, i64)]) -> String {
    let finished =
        finished.iter().map(|&(first, last)| Span { start: first, end: last + 1, epoch: 0 });
    let (finished, lanes) = (finished.collect(), Vec::new());
    Checkpoint { offset, order, topic_id: None, finished, lanes, notes: Default::default() }
        .encode(4096)
        .text
}

/// A list that handlers and hooks add to.
pub(crate) struct SharedList<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> SharedList<T> {
    pub(crate) fn new() -> (Self, Self) {
        let list = Self(Arc::default());
        (list.clone(), list)
    }

    pub(crate) fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

impl<T> Clone for SharedList<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The recorder of this process's metrics, which the first call installs.
pub(crate) fn prometheus() -> &'static PrometheusHandle {
    static PROMETHEUS: LazyLock<PrometheusHandle> =
        LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());
    &PROMETHEUS
}

/// Returns a function that reads the series of the scenario's group whose line starts with
/// `lowmark_consumer_{name}` and contains `label`. Call it before the consumer starts.
pub(crate) fn scraper(s: &Scenario) -> impl Fn(&str, &str) -> Option<f64> {
    let prometheus = prometheus();
    move |name, label| {
        let start = format!("lowmark_consumer_{name}{{group=\"{}\"", s.group);
        let text = prometheus.render();
        let line = text.lines().find(|line| line.starts_with(&start) && line.contains(label))?;
        Some(line.rsplit_once(' ')?.1.parse().unwrap())
    }
}

/// Waits for one of [`Control`](lowmark::Control)'s answers.
#[track_caller]
pub(crate) fn answer<T: Send + 'static>(
    s: &Scenario,
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    let task = s.runtime().spawn(future);
    lowmark_testkit::until(|| task.is_finished());
    futures::executor::block_on(task).unwrap()
}
