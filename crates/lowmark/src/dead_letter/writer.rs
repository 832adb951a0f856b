//! Writes failed records to the dead-letter topic. A record that waits for it keeps its lane, but
//! no slot.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use lowmark_core::{Backoff, Outcome, RawHeaders, RawRecord, Started, encode_header};
use lowmark_kafka::{Connector, Producer, ProducerConfig};
use parking_lot::{RwLock, RwLockUpgradableReadGuard};
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::metrics::Count;
use crate::problems::Source;
use crate::shared::Shared;
use crate::store::GivenUp;
use crate::{Error, Failure};

/// The most bytes of the `lowmark.error` header.
const ERROR_BYTES: usize = 1024;
/// The most letters that the client holds a copy of.
const IN_FLIGHT: usize = 256;
const RETRY: Backoff = Backoff { first: Duration::from_millis(100), cap: Duration::from_secs(5) };

struct Letter {
    record: Started,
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
    /// Also returns the future that delivers the letters, which never ends.
    pub(crate) fn new(
        connector: Arc<Connector>,
        config: ProducerConfig,
        topic: String,
        given_up: Arc<GivenUp>,
        shared: Arc<Shared>,
    ) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>), Error> {
        let producer = Some(Producer::new(&connector, &config, &topic).map_err(Error::client)?);
        let (queue, mut letters) = mpsc::unbounded_channel();
        let (producer, permits) = (producer.into(), Semaphore::new(IN_FLIGHT));
        let writer =
            Arc::new(Self { topic, producer, connector, config, queue, permits, given_up, shared });
        let deliver = {
            let writer = writer.clone();
            futures::stream::poll_fn(move |context| letters.poll_recv(context))
                .for_each_concurrent(None, move |letter| writer.clone().deliver(letter))
        };
        Ok((writer, deliver))
    }

    /// Takes a record that was settled with [`Hold`](lowmark_core::Settlement::Hold).
    pub(crate) fn send(&self, record: Started, failure: &Failure) {
        let error = failure.to_string();
        let error = error[..error.floor_char_boundary(ERROR_BYTES)].into();
        self.enqueue(Letter { record, error, failed_writes: 0 });
    }

    pub(crate) fn close(&self) {
        let producer = self.producer.write().take();
        drop(producer);
    }

    fn renew_certificates(&self) {
        let Some(producer) = self.producer.try_upgradable_read() else { return };
        if producer.as_ref().is_some_and(Producer::has_old_certificates)
            && let Ok(new) = Producer::new(&self.connector, &self.config, &self.topic)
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
        let written = self.write(&letter).await;
        drop(permit);
        match written {
            Ok(Ok(())) => {
                if letter.failed_writes > 0 {
                    self.shared.problems.clear(Source::DeadLetter);
                }
                self.given_up.finish(letter.record, Outcome::DeadLettered);
            }
            Ok(Err(error)) => {
                let (topic, from, offset) =
                    (&self.topic, attempt.partition(), attempt.record().offset);
                let problem = format!(
                    "{from} offset {offset} waits for the dead-letter topic {topic:?}: {error}"
                );
                self.shared.problems.set(Source::DeadLetter, problem);
                self.shared.meters.count(Count::DeadLetterFailures, 1);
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
        let attempt = &letter.record.attempt;
        let record = attempt.record();
        let headers = [
            ("lowmark.origin.topic", attempt.partition().topic().to_owned()),
            ("lowmark.origin.partition", attempt.partition().partition().to_string()),
            ("lowmark.origin.offset", record.offset.to_string()),
            ("lowmark.origin.timestamp", record.timestamp.to_string()),
            ("lowmark.group", self.shared.group.clone()),
            ("lowmark.attempts", attempt.number().to_string()),
            ("lowmark.error", letter.error.to_string()),
        ];
        // A letter that has failed before keeps its first origin, and loses its other old headers.
        let own = headers.each_ref().map(|(name, _)| name.as_bytes());
        let (mut kept, mut headers) = (Vec::new(), headers.map(Some));
        for (name, value) in record.headers {
            let is_origin =
                |(new, _): &mut (&str, _)| new.as_bytes() == name && new.contains(".origin.");
            if !own.contains(&name)
                || headers.iter_mut().any(|new| new.take_if(is_origin).is_some())
            {
                encode_header(&mut kept, name, value);
            }
        }
        let record = RawRecord { headers: RawHeaders(&kept), ..record };
        let headers = Vec::from_iter(headers.into_iter().flatten());
        let (done, result) = oneshot::channel();
        if let Some(producer) = &*self.producer.read() {
            producer.send(record, &headers, move |result| drop(done.send(result)));
        }
        result
    }
}
