//! The consumers that teams commonly write on rdkafka. The two that run records concurrently keep
//! no order. Its producer is here too.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lowmark_testkit::output_topic;
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::util::Timeout;
use rdkafka::{ClientConfig, Message};
use tokio::sync::Semaphore;

use crate::meter::{FETCH_TUNING, Meter, RunConfig};
use crate::topic::TopicSpec;

const SLOTS: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CommitStyle {
    AtTheEnd,
    Timer,
    EachBatch,
}

fn subscribe<C: FromClientConfig + Consumer>(
    config: &RunConfig,
    commits: CommitStyle,
) -> Result<C> {
    let tuning = FETCH_TUNING.map(|(name, value)| (name.into(), value.into()));
    let consumer: C = ClientConfig::from_iter(tuning.into_iter().chain(config.properties.clone()))
        .set("bootstrap.servers", &config.brokers)
        .set("group.id", &config.group)
        .set("enable.auto.commit", (commits == CommitStyle::Timer).to_string())
        .set("enable.auto.offset.store", (commits != CommitStyle::AtTheEnd).to_string())
        .create()?;
    consumer.subscribe(&[&config.topic])?;
    Ok(consumer)
}

/// `poll`, and nothing else.
pub(crate) fn bare_loop(meter: &Meter) -> Result<()> {
    let consumer: BaseConsumer = subscribe(&meter.config, CommitStyle::AtTheEnd)?;
    let mut left = meter.config.records;
    while left > 0 {
        if let Some(record) = consumer.poll(Timeout::Never) {
            meter.handle_blocking(record?.payload());
            left -= 1;
        }
    }
    Ok(consumer.commit(&consumer.position()?, CommitMode::Sync)?)
}

/// `recv`, `detach`, a semaphore and `tokio::spawn`.
pub(crate) async fn task_per_record(meter: &'static Meter) -> Result<()> {
    let consumer: StreamConsumer = subscribe(&meter.config, CommitStyle::Timer)?;
    let slots = Arc::new(Semaphore::new(meter.config.slots.unwrap_or(SLOTS)));
    let records = meter.config.records;
    // Tasks that are spawned from a runtime thread go to that thread's own queue, which is faster
    // than the shared one. So the loop runs in a task.
    let feed = tokio::spawn(async move {
        for _ in 0..records {
            let record = consumer.recv().await?.detach();
            let slot = slots.clone().acquire_owned().await?;
            tokio::spawn(async move {
                meter.handle(record.payload()).await;
                drop(slot);
            });
        }
        meter.done.notified().await;
        Ok(())
    });
    feed.await?
}

/// Handles a batch in order, commits, and waits for the answer.
pub(crate) fn sync_commit(meter: &Meter) -> Result<()> {
    let consumer: BaseConsumer = subscribe(&meter.config, CommitStyle::EachBatch)?;
    let records = meter.config.records;
    for (number, record) in (1..=records).zip(&consumer) {
        meter.handle_blocking(record?.payload());
        if number % SLOTS as u64 == 0 || number == records {
            consumer.commit_consumer_state(CommitMode::Sync)?;
        }
    }
    Ok(())
}

/// Runs a batch concurrently, waits for all of it, and commits without waiting for the answer.
pub(crate) async fn barrier(meter: &Meter) -> Result<()> {
    let consumer: BaseConsumer = subscribe(&meter.config, CommitStyle::EachBatch)?;
    let (size, mut left) = (meter.config.slots.unwrap_or(SLOTS), meter.config.records as usize);
    while left > 0 {
        let batch = consumer.iter().take(size.min(left)).collect::<Result<Vec<_>, _>>()?;
        futures::future::join_all(batch.iter().map(|record| meter.handle(record.payload()))).await;
        left -= batch.len();
        let mode = if left == 0 { CommitMode::Sync } else { CommitMode::Async };
        // An asynchronous commit of the stored offsets would read them later, when they already
        // include the next batch. So the position is passed explicitly.
        consumer.commit(&consumer.position()?, mode).context("the barrier's commit failed")?;
    }
    Ok(())
}

/// Writes records like those of the input topic from memory, idempotently and with lz4. It reads nothing, and has
/// no transactions.
pub(crate) fn producer_alone(meter: &Meter, writes_json: bool) -> Result<()> {
    let config = &meter.config;
    let producer: ThreadedProducer<DefaultProducerContext> =
        ClientConfig::from_iter(config.properties.clone())
            .set("bootstrap.servers", &config.brokers)
            .set("enable.idempotence", "true")
            .set("compression.type", "lz4")
            .set("partitioner", "murmur2_random")
            .set("linger.ms", "20")
            .create()?;
    let topic = output_topic(&config.group);
    let spec = match writes_json {
        true => TopicSpec::json(config.records, "lz4"),
        false => TopicSpec::usual(config.records, 0),
    };
    let inputs = Vec::from_iter(spec.inputs().take(spec.keys as usize));
    for input in inputs.iter().cycle().take(config.records as usize) {
        let (key, value) =
            input.key.as_deref().zip(input.payload.as_deref()).context("it has both")?;
        while let Err((error, _)) = producer.send(BaseRecord::to(&topic).key(key).payload(value)) {
            ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
            std::thread::sleep(Duration::from_millis(1));
        }
        meter.count(1);
    }
    Ok(producer.flush(Timeout::Never)?)
}
