//! Writes failed records to the dead-letter topic. A record that waits for it keeps its lane, but
//! no slot.

use std::sync::Arc;

use futures::StreamExt;
use lowmark_core::{Delivery, Outcome, Settlement, Ticket};
use lowmark_wire::{ProduceConfig, TokenHandle};
use tokio::sync::{Semaphore, mpsc};

use super::thread::LetterThread;
use super::{RETRY, letter, report_refusal};
use crate::consumer::panics::stop_on_panic;
use crate::problems::Source;
use crate::shared::Shared;
use crate::store::GivenUp;
use crate::{Error, Failure};

/// The most letters that the producer holds a copy of.
const IN_FLIGHT: usize = 256;

struct Letter {
    record: Ticket,
    error: Box<str>,
    failed_writes: u32,
}

pub(crate) struct DeadLetterWriter {
    topic: String,
    thread: LetterThread,
    queue: mpsc::UnboundedSender<Letter>,
    /// One for each write in flight. A letter that backs off holds none, so that refused letters
    /// do not hold up the others.
    permits: Semaphore,
    given_up: Arc<GivenUp>,
    shared: Arc<Shared>,
}

impl DeadLetterWriter {
    /// Also returns the future that delivers the letters, which ends only if it panics.
    pub(crate) fn new(
        config: ProduceConfig,
        token: TokenHandle,
        topic: String,
        given_up: Arc<GivenUp>,
        shared: Arc<Shared>,
    ) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>), Error> {
        let thread = LetterThread::spawn(config, token, shared.clone())?;
        let ((queue, mut letters), permits) =
            (mpsc::unbounded_channel(), Semaphore::new(IN_FLIGHT));
        let writer = Arc::new(Self { topic, thread, queue, permits, given_up, shared });
        let deliver = {
            let writer = writer.clone();
            async move {
                let all = futures::stream::poll_fn(|context| letters.poll_recv(context))
                    .for_each_concurrent(None, |letter| writer.clone().deliver(letter));
                stop_on_panic(&writer.shared, "the dead-letter task", all).await;
            }
        };
        Ok((writer, deliver))
    }

    /// Takes a record that was settled with [`Hold`](lowmark_core::Settlement::Hold).
    pub(super) fn send(&self, record: Ticket, failure: &Failure) {
        self.enqueue(Letter { record, error: failure.short_text().into(), failed_writes: 0 });
    }

    pub(crate) fn close(&self) {
        self.thread.close();
    }

    fn enqueue(&self, letter: Letter) {
        // It fails only once the consumer has stopped, which leaves the record unfinished.
        let _ = self.queue.send(letter);
    }

    async fn deliver(self: Arc<Self>, mut letter: Letter) {
        let attempt = &letter.record.attempt;
        let permit = self.permits.acquire().await;
        if attempt.is_aborted() {
            return self.shared.problems.clear(Source::DeadLetter);
        }
        if attempt.is_cancelled() {
            // An operator has decided otherwise.
            self.shared.slots.settle(letter.record, Settlement::PutBack);
            return self.shared.problems.clear(Source::DeadLetter);
        }
        let record = letter::letter(&self.topic, &self.shared.group, attempt, &letter.error).into();
        let written = self.thread.write(record).await;
        drop(permit);
        match written {
            Some(Delivery::Acknowledged) => {
                if letter.failed_writes > 0 {
                    self.shared.problems.clear(Source::DeadLetter);
                }
                self.given_up.finish(letter.record, Outcome::DeadLettered);
            }
            Some(Delivery::Waiting(error) | Delivery::Refused(error)) => {
                report_refusal(&self.shared, &self.topic, attempt, &error);
                letter.failed_writes = letter.failed_writes.saturating_add(1);
                tokio::time::sleep(RETRY.delay(letter.failed_writes, fastrand::f64())).await;
                self.enqueue(letter);
            }
            // The consumer is stopping, which leaves the record unfinished.
            Some(Delivery::Failed) | None => {}
        }
    }
}
