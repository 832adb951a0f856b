//! What teams write on rdkafka. None of these keeps key order, and only the barrier is safe in a
//! crash.

use std::sync::Arc;

use anyhow::{Context, Result};
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer};
use rdkafka::util::Timeout;
use rdkafka::{ClientConfig, Message};
use tokio::sync::Semaphore;

use crate::contender::Heat;
use crate::meter::Meter;

const SLOTS: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Commits {
    AtTheEnd,
    Timer,
    EachBatch,
}

fn subscribe<C: FromClientConfig + Consumer>(heat: &Heat, commits: Commits) -> Result<C> {
    let consumer: C = ClientConfig::new()
        .set("bootstrap.servers", &heat.brokers)
        .set("group.id", &heat.group)
        .set("enable.auto.commit", (commits == Commits::Timer).to_string())
        .set("enable.auto.offset.store", (commits != Commits::AtTheEnd).to_string())
        // With the defaults, a full queue stops the fetching for a second.
        .set("fetch.queue.backoff.ms", "2")
        .set("fetch.wait.max.ms", "10")
        // A short queue stays in the cache.
        .set("queued.min.messages", "20000")
        .set("max.partition.fetch.bytes", "262144")
        .create()?;
    consumer.subscribe(&[&heat.topic])?;
    Ok(consumer)
}

/// `poll`, and nothing else.
pub(crate) fn bare_loop(heat: &Heat, meter: &Meter) -> Result<()> {
    let consumer: BaseConsumer = subscribe(heat, Commits::AtTheEnd)?;
    let mut left = heat.records();
    while left > 0 {
        if let Some(record) = consumer.poll(Timeout::Never) {
            meter.handle_blocking(record?.payload());
            left -= 1;
        }
    }
    Ok(consumer.commit(&consumer.position()?, CommitMode::Sync)?)
}

/// `recv`, `detach`, a semaphore and `tokio::spawn`.
pub(crate) async fn task_per_record(heat: &Heat, meter: &'static Meter) -> Result<()> {
    let consumer: StreamConsumer = subscribe(heat, Commits::Timer)?;
    let slots = Arc::new(Semaphore::new(heat.workload.slots().unwrap_or(SLOTS)));
    let records = heat.records();
    // On a runtime thread, its tasks go to that thread's queue and not the shared one.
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

/// Runs a batch concurrently, waits for all of it, and commits without waiting for the answer.
pub(crate) async fn barrier(heat: &Heat, meter: &Meter) -> Result<()> {
    let consumer: BaseConsumer = subscribe(heat, Commits::EachBatch)?;
    let (size, mut left) = (heat.workload.slots().unwrap_or(SLOTS), heat.records() as usize);
    while left > 0 {
        let batch = consumer.iter().take(size.min(left)).collect::<Result<Vec<_>, _>>()?;
        futures::future::join_all(batch.iter().map(|record| meter.handle(record.payload()))).await;
        left -= batch.len();
        let mode = if left == 0 { CommitMode::Sync } else { CommitMode::Async };
        consumer.commit_consumer_state(mode).context("the barrier's commit failed")?;
    }
    Ok(())
}
