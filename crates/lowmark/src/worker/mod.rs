//! Worker tasks. A worker takes the next ready record when it finishes one, because a task per
//! record would cost several times the fetch. It ends when there is none.

mod attempt;
mod judge;
mod transactions;
mod work;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use lowmark_core::{Outcome, Verdict};
use tokio::runtime::Handle;

use self::attempt::Pace;
pub(crate) use self::judge::Judge;
pub(crate) use self::transactions::Transactions;
pub use self::transactions::{Called, Turn};
pub(crate) use self::work::{Batches, Many, One, Records, Work};
use crate::shared::{Hire, Shared};

/// What every worker needs besides its handler.
pub(crate) struct Site {
    shared: Arc<Shared>,
    judge: Judge,
    timeout: Option<Duration>,
}

struct Crew<W> {
    work: W,
    site: Site,
    runtime: Handle,
}

/// Lets workers be started from now on.
pub(crate) fn employ(
    work: impl Work,
    judge: Judge,
    timeout: Option<Duration>,
    shared: &Arc<Shared>,
    runtime: &Handle,
) {
    let site = Site { shared: shared.clone(), judge, timeout };
    let crew = Arc::new(Crew { work, site, runtime: runtime.clone() });
    shared.with(|core| {
        core.most_searching = 2 * runtime.metrics().num_workers();
        core.employer = Some(crew);
    });
}

impl<W: Work> Hire for Crew<W> {
    fn hire(self: Arc<Self>, workers: usize) {
        for _ in 0..workers {
            self.runtime.spawn(self.clone().work());
        }
    }
}

impl<W: Work> Crew<W> {
    async fn work(self: Arc<Self>) {
        let shared = &*self.site.shared;
        let mut waker = Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await);
        let mut key = 0;
        let mut pace = Pace::new(Instant::now());
        // While the worker has a slot: the record that succeeded in it, if that is still to settle.
        let mut slot = None;
        loop {
            let rests = slot.is_some() && pace.is_tired();
            let (job, attention, workers) = {
                let core = &mut *shared.core.lock();
                if let Some(waker) = waker.take() {
                    key = core.workers.insert(waker);
                }
                let pipeline = &mut core.member.pipeline;
                match slot.take() {
                    Some(succeeded) => {
                        if let Some(ticket) = succeeded {
                            pipeline.settle(ticket, Verdict::Finished(Outcome::Succeeded));
                        }
                        pipeline.free_slot();
                    }
                    None => core.searching -= 1,
                }
                // It rests with empty hands, so that every unstarted record is open to the others.
                let job = if rests { None } else { self.work.start(pipeline, pace.now()) };
                let attention = pipeline.take_attention();
                if rests {
                    core.searching += 1;
                } else if job.is_none() {
                    core.workers.remove(key);
                }
                (job, attention, core.vacancies())
            };
            if attention {
                shared.wake_driver();
            }
            if workers > 0 {
                self.clone().hire(workers);
            }
            match job {
                Some(job) => slot = Some(self.work.run(job, &self.site, &mut pace).await),
                None if rests => {
                    tokio::task::yield_now().await;
                    pace = Pace::new(Instant::now());
                }
                None => return,
            }
        }
    }
}
