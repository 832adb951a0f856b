//! A consumer within a scenario.

use std::time::{Duration, Instant};

use lowmark::{
    BatchHandler, Batching, Builder, Consumer, Control, Error, Handler, PartitionStatus,
};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::ledger::tenant;
use crate::{Recorder, Resource, until};

/// What a loaded test machine may add to a shutdown's deadline.
const SCHEDULING_SLACK: Duration = Duration::from_secs(3);

/// A consumer that has not started. The settings that the checkers must know have methods here;
/// the others go through [`with`](Self::with).
#[must_use]
pub struct Member {
    builder: Builder,
    /// For a test that sets a hook of its own.
    pub recorder: Recorder,
    runtime: Handle,
    paused: bool,
    self_reported_allowed: usize,
    shutdown_allowed: Duration,
}

impl Member {
    pub(crate) fn new(builder: Builder, recorder: Recorder, runtime: Handle) -> Self {
        let builder = recorder.attach(builder);
        Self {
            builder,
            recorder,
            runtime,
            paused: false,
            self_reported_allowed: 0,
            shutdown_allowed: Duration::ZERO,
        }
        .memory_budget(256 << 20, 0)
        .timeouts(Duration::from_secs(20), Duration::from_secs(10))
    }

    /// Changes the settings.
    pub fn with(self, change: impl FnOnce(Builder) -> Builder) -> Self {
        Self { builder: change(self.builder), ..self }
    }

    /// Sets the budget, against which `Status::memory` is checked. `oversize` is what records that
    /// are larger than their share may add. Resident memory is checked only in a worker process.
    pub fn memory_budget(self, bytes: usize, oversize: usize) -> Self {
        Self { self_reported_allowed: bytes + oversize, ..self.with(|b| b.memory_budget(bytes)) }
    }

    /// Sets the drain and close timeouts.
    pub fn timeouts(self, drain: Duration, close: Duration) -> Self {
        let member = self.with(|builder| builder.drain_timeout(drain).close_timeout(close));
        Self { shutdown_allowed: drain + close + SCHEDULING_SLACK, ..member }
    }

    /// Orders by the part before the slash of keys such as `tenant-7/rest`, with `lane_by`.
    pub fn by_tenant(self, name: &str) -> Self {
        self.with(|builder| builder.lane_by(name, |record| tenant(record.key()?).map(Vec::from)))
    }

    /// Starts it paused.
    pub fn paused(self) -> Self {
        Self { paused: true, ..self }
    }

    /// Runs it on another runtime than the scenario's.
    pub fn on(self, runtime: Handle) -> Self {
        Self { runtime, ..self }
    }

    /// Starts it with a handler.
    pub fn run(self, handler: impl Handler) -> Running {
        let handler = self.recorder.wrap(handler);
        self.start(|consumer| consumer.run(handler))
    }

    /// Starts it with a batch handler.
    pub fn run_batch(self, batching: Batching, handler: impl BatchHandler) -> Running {
        let handler = self.recorder.wrap(handler);
        self.start(|consumer| consumer.run_batch(batching, handler))
    }

    /// Starts it in a way of the caller's, whose handler calls are not recorded.
    pub fn start<F>(self, run: impl FnOnce(Consumer) -> F) -> Running
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let Self { builder, recorder, runtime, paused, self_reported_allowed, shutdown_allowed } =
            self;
        let consumer = builder.build().expect("the scenario's settings are valid");
        let control = consumer.control();
        if paused {
            control.pause();
        }
        runtime.spawn(recorder.clone().tick(control.clone()));
        let (watched, memory_recorder) = (control.clone(), recorder.clone());
        runtime.spawn(async move {
            let mut peak = 0;
            while tokio::time::timeout(Duration::from_millis(20), watched.stopped()).await.is_err()
            {
                let memory = watched.status().memory;
                if memory > peak {
                    peak = memory;
                    memory_recorder.used(
                        Resource::SelfReportedBytes,
                        peak as u64,
                        self_reported_allowed as u64,
                    );
                }
            }
        });
        Running { control, task: runtime.spawn(run(consumer)), recorder, shutdown_allowed }
    }
}

/// A consumer that runs. End it with [`stop`](Self::stop), [`result`](Self::result) or
/// [`abandon`](Self::abandon).
#[must_use]
pub struct Running {
    /// Its control.
    pub control: Control,
    task: JoinHandle<Result<(), Error>>,
    recorder: Recorder,
    shutdown_allowed: Duration,
}

impl Running {
    /// Shuts it down, which must succeed.
    #[track_caller]
    pub fn stop(self) {
        self.shut_down().expect("a clean shutdown");
    }

    /// Shuts it down.
    #[track_caller]
    pub fn shut_down(self) -> Result<(), Error> {
        let (recorder, allowed, start) =
            (self.recorder.clone(), self.shutdown_allowed, Instant::now());
        self.control.shutdown();
        let result = self.result();
        recorder.used(
            Resource::ShutdownMilliseconds,
            start.elapsed().as_millis() as u64,
            allowed.as_millis() as u64,
        );
        result
    }

    /// Waits until it ends by itself.
    #[track_caller]
    pub fn result(self) -> Result<(), Error> {
        until(|| self.task.is_finished());
        futures::executor::block_on(self.task).expect("`run` does not panic")
    }

    /// Drops its `run` future, and waits until it has closed in the background.
    #[track_caller]
    pub fn abandon(self) {
        self.task.abort();
        until(|| self.control.status().state == lowmark::State::Stopped);
    }

    /// The numbers of its partitions, once their positions are known.
    pub fn partitions(&self) -> Vec<i32> {
        let located =
            self.control.status().partitions.into_iter().filter(|p| p.watermark.is_some());
        located.map(|status| status.partition.partition()).collect()
    }

    /// Something from the status of a partition, if it has it.
    pub fn partition<T>(
        &self,
        number: i32,
        read: impl FnOnce(PartitionStatus) -> Option<T>,
    ) -> Option<T> {
        let mut partitions = self.control.status().partitions.into_iter();
        partitions.find(|status| status.partition.partition() == number).and_then(read)
    }

    /// Whether its status has a problem that contains `text`.
    pub fn has_problem(&self, text: &str) -> bool {
        self.control.status().problems.iter().any(|problem| problem.contains(text))
    }
}
