//! Runs the fetcher's read jobs on the handlers' runtime, and brings them back to the driver.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Thread};

use lowmark_core::Slab;
use lowmark_fetch::decode::{FinishedJob, ReadJob};
use tokio::runtime::Handle;

use crate::lanes::LaneBy;

/// Puts records in the lanes that `lane_by` gives them, if it is set.
#[derive(Clone)]
pub(super) struct Lanes {
    pub(super) lane_by: Option<LaneBy>,
    pub(super) latest_only: bool,
}

impl Lanes {
    pub(super) fn apply(&self, slabs: &mut Vec<Arc<Slab>>) {
        if let Some(lane_by) = &self.lane_by {
            *slabs = slabs.drain(..).map(|slab| lane_by.apply(slab, self.latest_only)).collect();
        }
    }

    /// Runs a job on this thread.
    pub(super) fn decode(&self, job: ReadJob) -> FinishedJob {
        let mut finished = job.run();
        self.apply(&mut finished.slabs);
        finished
    }
}

enum Returned {
    Ran(thread::Result<FinishedJob>),
    /// The runtime is shutting down.
    Dropped(ReadJob),
}

/// The jobs on the runtime. Each unparks the thread that made this when it comes back.
pub(super) struct Decoding {
    runtime: Handle,
    lanes: Lanes,
    outbox: Sender<Returned>,
    returned: Receiver<Returned>,
    driver: Thread,
}

impl Decoding {
    pub(super) fn new(runtime: Handle, lanes: Lanes) -> Self {
        let (outbox, returned) = mpsc::channel();
        Self { runtime, lanes, outbox, returned, driver: thread::current() }
    }

    pub(super) fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub(super) fn spawn(&self, job: ReadJob) {
        let task =
            Task { job: Some(job), outbox: self.outbox.clone(), driver: self.driver.clone() };
        let lanes = self.lanes.clone();
        self.runtime.spawn(async move { task.run(&lanes) });
    }

    /// The next job that is back. One that the runtime has dropped runs here, and one that has
    /// panicked makes this panic.
    pub(super) fn take_finished(&self) -> Option<FinishedJob> {
        Some(match self.returned.try_recv().ok()? {
            Returned::Ran(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
            Returned::Dropped(job) => self.lanes.decode(job),
        })
    }
}

/// It sends its job back, whether it runs or is dropped.
struct Task {
    job: Option<ReadJob>,
    outbox: Sender<Returned>,
    driver: Thread,
}

impl Task {
    fn run(mut self, lanes: &Lanes) {
        if let Some(job) = self.job.take() {
            self.send(Returned::Ran(catch_unwind(AssertUnwindSafe(|| lanes.decode(job)))));
        }
    }

    fn send(&self, returned: Returned) {
        // Nobody listens once the driver has ended.
        let _ = self.outbox.send(returned);
        self.driver.unpark();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            self.send(Returned::Dropped(job));
        }
    }
}

#[cfg(test)]
mod tests {
    use lowmark_core::fetch::Fetch;
    use lowmark_core::{NO_EPOCH, Owner, Position, Room, TopicPartition};
    use lowmark_fetch::Config;
    use lowmark_fetch::plan::Planner;

    use super::*;

    #[test]
    fn a_job_that_the_runtime_drops_comes_back() {
        let config = Config::new("127.0.0.1:1", [], 0).unwrap();
        let mut planner = Planner::new(Arc::new(config), 0);
        let (owner, partition) = (Owner::outside_pipeline(0), TopicPartition::new("t", 0));
        let from = Position::at(0);
        planner.start(Fetch { owner, partition, from, leader_epoch: NO_EPOCH, topic_id: None });
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let lanes = Lanes { lane_by: None, latest_only: false };
        let decoding = Decoding::new(runtime.handle().clone(), lanes);

        decoding.spawn(planner.lend(owner, Room { records: 1, bytes: 0, empty: true }).unwrap());
        assert!(decoding.take_finished().is_none());
        drop(runtime);
        assert!(planner.take_back(decoding.take_finished().unwrap()).is_some());
    }
}
