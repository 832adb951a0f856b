//! Writes failed records to the dead-letter topic. A record that waits for it keeps its lane, but
//! no slot.

use std::sync::Arc;

use futures::StreamExt;
use lowmark_core::{Outcome, Settlement, Ticket};
use lowmark_kafka::{Cause, Connector, Producer, ProducerConfig};
use parking_lot::{RwLock, RwLockUpgradableReadGuard};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::{RETRY, letter, report_refusal};

use crate::consumer::panics::stop_on_panic;
use crate::problems::Source;
use crate::shared::Shared;
use crate::store::GivenUp;
use crate::{Error, Failure};

/// The most letters that the client holds a copy of.
const IN_FLIGHT: usize = 256;

struct Letter {
    record: Ticket,
    error: Box<str>,
    failed_writes: u32,
}

pub(crate) struct DeadLetterWriter {
    topic: String,
    /// The driver thread takes it out to drop it, because that blocks.
    producer: RwLock<Option<Producer>>,
    connector: Arc<Connector>,
    config: ProducerConfig,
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
        connector: Arc<Connector>,
        config: ProducerConfig,
        topic: String,
        given_up: Arc<GivenUp>,
        shared: Arc<Shared>,
    ) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>), Error> {
        let producer = Some(Producer::new(&connector, &config).map_err(Error::client)?);
        let (queue, mut letters) = mpsc::unbounded_channel();
        let (producer, permits) = (producer.into(), Semaphore::new(IN_FLIGHT));
        let writer =
            Arc::new(Self { topic, producer, connector, config, queue, permits, given_up, shared });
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
        let producer = self.producer.write().take();
        drop(producer);
    }

    fn renew_certificates(&self) {
        let Some(producer) = self.producer.try_upgradable_read() else { return };
        if producer.as_ref().is_some_and(Producer::has_old_certificates)
            && let Ok(new) = Producer::new(&self.connector, &self.config)
        {
            let old = RwLockUpgradableReadGuard::upgrade(producer).replace(new);
            drop(old);
        }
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
        let written = self.write(&letter).await;
        drop(permit);
        match written {
            Ok(Ok(())) => {
                if letter.failed_writes > 0 {
                    self.shared.problems.clear(Source::DeadLetter);
                }
                self.given_up.finish(letter.record, Outcome::DeadLettered);
            }
            // This producer will write nothing more.
            Ok(Err(error)) if error.cause == Cause::Fatal => {
                self.shared.fail(Error::client(error.context("dead letters")));
            }
            Ok(Err(error)) => {
                report_refusal(&self.shared, &self.topic, attempt, &error);
                letter.failed_writes = letter.failed_writes.saturating_add(1);
                // Reading files and dropping a producer both block.
                let writer = self.clone();
                let _ = tokio::task::spawn_blocking(move || writer.renew_certificates()).await;
                tokio::time::sleep(RETRY.delay(letter.failed_writes, fastrand::f64())).await;
                self.enqueue(letter);
            }
            Err(_closed) => {}
        }
    }

    fn write(&self, letter: &Letter) -> oneshot::Receiver<Result<(), lowmark_kafka::Error>> {
        let record =
            letter::letter(&self.topic, &self.shared.group, &letter.record.attempt, &letter.error);
        let (done, result) = oneshot::channel();
        if let Some(producer) = &*self.producer.read() {
            producer.send(&record, move |result| drop(done.send(result)));
        }
        result
    }
}
