//! librdkafka's producer, which waits for each write.

use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};

use crate::Input;
use crate::admin::TIMEOUT;

/// A record that the broker has taken: partition, offset and key.
pub(crate) type Written = (i32, i64, Option<Vec<u8>>);

#[derive(Default)]
struct Deliveries(Mutex<Vec<Result<Written, KafkaError>>>);

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.lock().push(match result {
            Ok(record) => Ok((record.partition(), record.offset(), record.key().map(Vec::from))),
            Err((error, _)) => Err(error.clone()),
        });
    }
}

/// What [`Admin::producer`](crate::Admin::producer) makes.
pub struct Producer(BaseProducer<Deliveries>);

impl Producer {
    pub(crate) fn new(config: &ClientConfig, topic: &str) -> Result<Self> {
        let producer: BaseProducer<_> = config.create_with_context(Deliveries::default())?;
        if config.get("transactional.id").is_some() {
            producer.init_transactions(TIMEOUT)?;
        }
        // Without this request, the producer waits a second for the topic's metadata and its id.
        producer.client().fetch_metadata(Some(topic), TIMEOUT)?;
        Ok(Self(producer))
    }

    /// Begins a transaction.
    pub fn begin_transaction(&self) -> Result<()> {
        Ok(self.0.begin_transaction()?)
    }

    /// Commits or aborts a transaction.
    pub fn end_transaction(&self, commit: bool) -> Result<()> {
        let end =
            if commit { BaseProducer::commit_transaction } else { BaseProducer::abort_transaction };
        Ok(end(&self.0, TIMEOUT)?)
    }

    /// Writes records, and waits until the broker has answered for each.
    pub fn write(
        &self,
        topic: &str,
        inputs: impl IntoIterator<Item = Input>,
    ) -> Result<Vec<Written>> {
        let mut sent = 0;
        for input in inputs {
            let mut record = BaseRecord::<[u8], [u8]>::to(topic).partition(input.partition);
            (record.key, record.payload) = (input.key.as_deref(), input.payload.as_deref());
            record.timestamp = input.timestamp;
            for (key, value) in &input.headers {
                let headers = record.headers.unwrap_or_else(OwnedHeaders::new);
                record.headers = Some(headers.insert(Header { key, value: value.as_deref() }));
            }
            while let Err((error, back)) = self.0.send(record) {
                ensure!(error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull), error);
                self.0.poll(Duration::from_millis(10));
                record = back;
            }
            sent += 1;
        }
        while self.0.context().0.lock().len() < sent {
            self.0.poll(Duration::from_millis(5));
        }
        let deliveries = std::mem::take(&mut *self.0.context().0.lock());
        Ok(deliveries.into_iter().collect::<Result<_, _>>()?)
    }
}
