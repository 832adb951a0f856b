//! The loop of a worker, and how more workers are started.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use lowmark_core::{
    Continued, Decided, Decision, PartitionTable, RefusedRecord, Settlement, Started,
};
use parking_lot::MutexGuard;
use tokio::runtime::Handle;

use super::attempt::{AttemptContext, Ended, WorkerClock};
use super::settle::Settler;
use super::work::{Job, Runner, Work};
use crate::FailedRecords;
use crate::lanes::LaneBy;
use crate::settings::Settings;
use crate::shared::{Core, Shared, SpawnWorkers};

pub(crate) struct WorkerPool<W> {
    work: W,
    settler: Settler,
    lane_by: Option<LaneBy>,
    context: AttemptContext,
    partitions: PartitionTable,
    runtime: Handle,
}

/// What a worker does next.
enum Step<J> {
    Run(J),
    /// Let the runtime run other tasks, and then look for a job.
    Yield,
    Exit,
}

impl<W: Work> WorkerPool<W> {
    /// From now on, workers are started whenever there is work for them.
    pub(crate) fn start(
        work: W,
        settler: Settler,
        lane_by: Option<LaneBy>,
        settings: &Settings,
        shared: &Arc<Shared>,
        runtime: &Handle,
    ) {
        let (timeout, span_levels) = (settings.handler_timeout, settings.span_levels);
        let context = AttemptContext { shared: shared.clone(), timeout, span_levels };
        let partitions = shared.core.lock().member.table().clone();
        let pool = Arc::new(Self {
            work,
            settler,
            lane_by,
            context,
            partitions,
            runtime: runtime.clone(),
        });
        shared.with(|core| {
            core.most_searching = 2 * runtime.metrics().num_workers();
            core.pool = Some(pool);
        });
    }

    async fn run_worker(self: Arc<Self>) {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let mut clock = WorkerClock::new(Instant::now());
        let (key, mut step) = {
            let mut core = self.context.shared.core.lock();
            let key = core.workers.insert(waker);
            (key, self.search(core, key, &clock))
        };
        let mut last_partition = None;
        loop {
            step = match step {
                Step::Run(mut job) => loop {
                    let runner = self.work.runner();
                    // A record without a lane is alone in its batch.
                    let no_lane =
                        self.lane_by.as_ref().and_then(|it| it.failure(&job.records()[0].attempt));
                    let ended = match no_lane {
                        None => runner.run(&self.context, &mut clock, job.records()).await,
                        Some(failure) => {
                            clock.read();
                            Ended::Failed(failure)
                        }
                    };
                    let mut ended = FailedRecords::split(job.records(), ended);
                    let decided = loop {
                        match self.settler.decide(job.records(), &ended, clock.now()) {
                            Decided::RunAgain(mut rest) => {
                                // The box keeps a second copy of the handler's future out of every worker.
                                let again =
                                    Box::pin(runner.run(&self.context, &mut clock, &mut rest))
                                        .await;
                                ended = ended.then(job.records(), rest, again);
                            }
                            decided => break decided,
                        }
                    };
                    let continued = match decided {
                        Decided::All(Settlement::SUCCEEDED) if clock.may_stay() => {
                            job.finish_and_continue(&self.partitions, &mut last_partition)
                        }
                        _ => Continued::Refused,
                    };
                    let core = match continued {
                        Continued::Started => continue,
                        Continued::Refused => {
                            self.settler.settle(&mut job, &ended, decided, &self.partitions)
                        }
                        Continued::Finished => {
                            let mut core = self.context.shared.core.lock();
                            core.member.refresh(job.records()[0].id.owner());
                            core
                        }
                    };
                    break self.next_step(core, key, &clock);
                },
                Step::Yield => {
                    tokio::task::yield_now().await;
                    clock = WorkerClock::new(Instant::now());
                    self.search(self.context.shared.core.lock(), key, &clock)
                }
                Step::Exit => return,
            };
        }
    }

    /// Looks for a job for a worker that holds no slot.
    fn search(
        self: &Arc<Self>,
        mut core: MutexGuard<'_, Core>,
        key: usize,
        clock: &WorkerClock,
    ) -> Step<W::Job> {
        core.searching -= 1;
        let step = self.start_job(&mut core, key, clock);
        self.unlock(core);
        step
    }

    /// Takes the next job, under the lock that the last attempt was settled under.
    #[inline]
    fn next_step(
        self: &Arc<Self>,
        mut core: MutexGuard<'_, Core>,
        key: usize,
        clock: &WorkerClock,
    ) -> Step<W::Job> {
        core.member.free_slot();
        // A worker yields without a job, so that other workers can start any record meanwhile.
        let step = if clock.should_yield() {
            core.searching += 1;
            Step::Yield
        } else {
            self.start_job(&mut core, key, clock)
        };
        self.unlock(core);
        step
    }

    #[inline]
    fn start_job(&self, core: &mut Core, key: usize, clock: &WorkerClock) -> Step<W::Job> {
        let job = self.work.start(&mut core.member, clock.now());
        job.map(Step::Run).unwrap_or_else(|| {
            core.workers.remove(key);
            Step::Exit
        })
    }

    /// Releases the lock, and then wakes the driver and starts workers as needed.
    #[inline]
    fn unlock(self: &Arc<Self>, mut core: MutexGuard<'_, Core>) {
        let (wakeup, workers) = (core.member.take_wakeup(), core.workers_needed());
        drop(core);
        if wakeup {
            self.context.shared.wake_driver();
        }
        if workers > 0 {
            self.clone().spawn(workers);
        }
    }
}

impl<W: Work> SpawnWorkers for WorkerPool<W> {
    fn spawn(self: Arc<Self>, workers: usize) {
        for _ in 0..workers {
            self.runtime.spawn(self.clone().run_worker());
        }
    }

    fn settle_refused(self: Arc<Self>, refused: Vec<RefusedRecord>) {
        let runtime = self.runtime.clone();
        runtime.spawn(
            async move { refused.into_iter().for_each(|it| self.settler.settle_refused(it)) },
        );
    }

    fn give_up(&self, record: Started, decision: Decision, last_error: Option<Arc<str>>) {
        self.settler.resolve(record, decision, last_error.as_deref());
    }

    fn supersede(&self, record: Started) {
        self.settler.supersede(record);
    }

    fn has_dead_letters(&self) -> bool {
        self.settler.has_dead_letters()
    }
}
