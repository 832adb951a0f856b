//! The loop of a worker, and how more workers are started.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use lowmark_core::{Decided, Executor, Settlement, Slot, Ticket};
use tokio::runtime::Handle;

use super::attempt::{AttemptContext, Ended};
use super::clock::WorkerClock;
use super::settle::Settler;
use super::work::{Runner, Work, settle_alike};
use crate::FailedRecords;
use crate::lanes::LaneBy;
use crate::settings::Settings;
use crate::shared::Shared;

pub(crate) struct WorkerPool<W> {
    work: W,
    settler: Arc<Settler>,
    lane_by: Option<LaneBy>,
    context: AttemptContext,
    /// Whether a worker must read the clock for each attempt.
    needs_exact_time: bool,
    runtime: Handle,
}

impl<W: Work> WorkerPool<W> {
    /// From now on, workers are started whenever there is work for them.
    pub(crate) fn start(
        work: W,
        settler: Arc<Settler>,
        lane_by: Option<LaneBy>,
        settings: &Settings,
        shared: &Arc<Shared>,
        runtime: &Handle,
    ) {
        let (timeout, span_levels) = (settings.handler_timeout, settings.span_levels);
        let pool = Self {
            work,
            settler,
            lane_by,
            context: AttemptContext { shared: shared.clone(), timeout, span_levels },
            needs_exact_time: timeout.is_some() || shared.slots.needs_exact_time(),
            runtime: runtime.clone(),
        };
        shared.pipeline.attach(Arc::new(pool), runtime.metrics().num_workers());
    }

    /// Runs one job after another, until there is none for it.
    async fn run_worker(self: Arc<Self>) {
        let key = poll_fn(|task| Poll::Ready(self.context.shared.add_worker(task.waker()))).await;
        let (mut slot, mut clock) = (Slot::default(), WorkerClock::new());
        let mut current = None;
        loop {
            self.work.next(&self.context.shared.slots, &mut slot, &mut current, clock.pace());
            let Some(job) = current.as_mut().map(AsMut::as_mut) else { break };
            // A record without a lane is alone in its batch.
            let ended = match self.lane_by.as_ref().and_then(|it| it.failure(&job[0].attempt)) {
                None => self.work.runner().run(&self.context, &mut clock, job).await,
                Some(failure) => Ended::Failed(failure),
            };
            if !matches!(ended, Ended::Succeeded) {
                let job = current.take().expect("it has run").into();
                // The box keeps a second copy of the handler's future out of every worker.
                Box::pin(self.settle(&mut slot, job, ended, &mut clock)).await;
            }
            if clock.end_attempt(self.needs_exact_time, &self.context.shared.beat) {
                self.rest(&mut slot, current.take(), clock.pace().now);
                tokio::task::yield_now().await;
                clock.end_yield();
            }
        }
        self.context.shared.remove_worker(key);
    }

    /// Settles a job that has not succeeded. One that has is settled as the next one starts.
    async fn settle(
        &self,
        slot: &mut Slot,
        mut job: Vec<Ticket>,
        ended: Ended,
        clock: &mut WorkerClock,
    ) {
        let mut ended = FailedRecords::split(&job, ended);
        loop {
            let circumstances = self.settler.circumstances();
            match self.settler.decide(&job, &ended, circumstances) {
                Decided::RunAgain(rerun) => {
                    let again =
                        self.work.runner().run(&self.context, clock, rerun.begin(&mut job)).await;
                    ended = rerun.end(&mut job, ended, again);
                }
                decided => {
                    slot.note_end(&mut job, &ended, &decided, circumstances);
                    return self.settler.settle(job, &ended, decided);
                }
            }
        }
    }

    /// A worker yields without a slot, so that other workers can start any record meanwhile.
    fn rest(&self, slot: &mut Slot, succeeded: Option<W::Job>, now: Instant) {
        let slots = &self.context.shared.slots;
        succeeded
            .into_iter()
            .for_each(|job| settle_alike(slots, job.into(), Settlement::SUCCEEDED));
        slots.rest(slot, now);
    }
}

impl<W: Work> Executor for WorkerPool<W> {
    fn wake_driver(&self) {
        self.context.shared.wake_driver();
    }

    fn start_workers(self: Arc<Self>, workers: usize) {
        for _ in 0..workers {
            self.runtime.spawn(self.clone().run_worker());
        }
    }
}
