//! Runs the fetcher's read jobs on threads of their own, and brings them back to the driver.
//!
//! On the handlers' runtime, a job would wait behind every task that is ready, and free slots would have
//! no records meanwhile. `lane_by` could not use tokio's blocking locks there either.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use lowmark_core::Slab;
use lowmark_fetch::decode::{FinishedJob, ReadJob};
use tokio::runtime::{Builder, Runtime};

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

/// The jobs under way. Each unparks the thread that has spawned it when it comes back.
pub(super) struct Decoding {
    /// Only its pool of blocking threads is used, which starts them on demand and ends idle ones.
    threads: Runtime,
    lanes: Lanes,
    outbox: Sender<thread::Result<FinishedJob>>,
    returned: Receiver<thread::Result<FinishedJob>>,
}

impl Decoding {
    pub(super) fn new(threads: usize, lanes: Lanes) -> io::Result<Self> {
        let mut builder = Builder::new_current_thread();
        let threads =
            builder.max_blocking_threads(threads).thread_name("lowmark-decode").build()?;
        let (outbox, returned) = mpsc::channel();
        Ok(Self { threads, lanes, outbox, returned })
    }

    pub(super) fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub(super) fn spawn(&self, job: ReadJob) {
        let (lanes, outbox, driver) = (self.lanes.clone(), self.outbox.clone(), thread::current());
        self.threads.spawn_blocking(move || {
            // Nobody listens once the driver has ended.
            let _ = outbox.send(catch_unwind(AssertUnwindSafe(|| lanes.decode(job))));
            driver.unpark();
        });
    }

    /// The next job that is back. One that has panicked makes this panic.
    pub(super) fn take_finished(&self) -> Option<FinishedJob> {
        Some(self.returned.try_recv().ok()?.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
