//! The thread that writes dead letters, because the producer's calls block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use lowmark_core::{Delivery, Outputs};
use lowmark_wire::{ProduceConfig, Producer, TokenHandle, Watch};
use tokio::sync::oneshot;

use crate::consumer::panics::stop_after_panic;
use crate::shared::Shared;
use crate::{Error, ErrorKind};

/// The wait between looks at an idle producer.
const PAUSE: Duration = Duration::from_millis(250);

type Job = (Outputs, oneshot::Sender<Delivery>);

pub(super) struct LetterThread {
    jobs: mpsc::Sender<Job>,
    is_closed: Arc<AtomicBool>,
}

impl LetterThread {
    pub(super) fn spawn(
        config: ProduceConfig,
        token: TokenHandle,
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let ((jobs, inbox), is_closed) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let (linger, closed) = (config.linger(), is_closed.clone());
        let run = move || {
            let goes_on = || !closed.load(Ordering::Relaxed);
            let serve = || serve(Producer::new(config, token), &inbox, linger, &goes_on);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(serve)) {
                stop_after_panic(&shared, "the dead-letter thread", panic);
            }
        };
        let spawned = thread::Builder::new().name("lowmark-letters".to_owned()).spawn(run);
        spawned.map_err(|error| Error::new(ErrorKind::Client, error))?;
        Ok(Self { jobs, is_closed })
    }

    /// Returns `None` if the thread has ended.
    pub(super) async fn write(&self, letter: Outputs) -> Option<Delivery> {
        let (done, delivery) = oneshot::channel();
        self.jobs.send((letter, done)).ok()?;
        delivery.await.ok()
    }

    /// The thread ends by itself, after the requests that are in flight.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }
}

fn serve(
    mut producer: Producer,
    inbox: &mpsc::Receiver<Job>,
    linger: Duration,
    goes_on: &dyn Fn() -> bool,
) {
    while goes_on() {
        let first = match inbox.recv_timeout(PAUSE) {
            Ok(job) => job,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                // Without transactions it is always ready, and this only keeps its metadata fresh.
                let _ = producer.prepare();
                continue;
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        };
        thread::sleep(linger);
        let (letters, waiting): (Vec<_>, Vec<_>) =
            [first].into_iter().chain(inbox.try_iter()).unzip();
        let deliveries = producer.write_each(&letters, &Watch { goes_on, ..Watch::default() });
        // Nobody waits once the consumer has stopped.
        waiting.into_iter().zip(deliveries).for_each(|(done, delivery)| drop(done.send(delivery)));
    }
}
