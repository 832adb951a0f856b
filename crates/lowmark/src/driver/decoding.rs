//! Runs the fetcher's read jobs on threads of their own, and brings them back to the driver.
//!
//! On the handlers' runtime, a job would wait behind every task that is ready, and free slots would have
//! no records meanwhile. `lane_by` could not use tokio's blocking locks there either.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use lowmark_wire::decode::{FinishedJob, ReadJob};
use tokio::runtime::{Builder, Runtime};

use crate::lanes::LaneBy;

/// The jobs under way. Each unparks the thread that has spawned it when it comes back.
pub(super) struct Decoding {
    /// Only its pool of blocking threads is used, which starts them on demand and ends idle ones.
    threads: Runtime,
    lane_by: Option<LaneBy>,
    outbox: Sender<thread::Result<FinishedJob>>,
    returned: Receiver<thread::Result<FinishedJob>>,
}

impl Decoding {
    pub(super) fn new(threads: usize, lane_by: Option<LaneBy>) -> io::Result<Self> {
        let mut builder = Builder::new_current_thread();
        let threads =
            builder.max_blocking_threads(threads).thread_name("lowmark-decode").build()?;
        let (outbox, returned) = mpsc::channel();
        Ok(Self { threads, lane_by, outbox, returned })
    }

    pub(super) fn run_here(&self, job: ReadJob) -> FinishedJob {
        run(job, self.lane_by.as_ref())
    }

    pub(super) fn spawn(&self, job: ReadJob) {
        let (lane_by, outbox, driver) =
            (self.lane_by.clone(), self.outbox.clone(), thread::current());
        self.threads.spawn_blocking(move || {
            // Nobody listens once the driver has ended.
            let _ = outbox.send(catch_unwind(AssertUnwindSafe(|| run(job, lane_by.as_ref()))));
            driver.unpark();
        });
    }

    /// The next job that is back. One that has panicked makes this panic.
    pub(super) fn take_finished(&self) -> Option<FinishedJob> {
        Some(self.returned.try_recv().ok()?.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

fn run(job: ReadJob, lane_by: Option<&LaneBy>) -> FinishedJob {
    let mut finished = job.run();
    lane_by.into_iter().for_each(|it| it.apply(&mut finished.slabs));
    finished
}
