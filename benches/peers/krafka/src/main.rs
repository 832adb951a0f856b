//! Runs krafka once, as a group consumer that only polls.

#[allow(dead_code, reason = "it serves every Rust contender")]
#[path = "../../../src/meter.rs"]
mod meter;

use std::time::Duration;

use anyhow::{Context, Result};
use krafka::Kafka;

use crate::meter::{Meter, Sample};

#[tokio::main]
async fn main() -> Result<()> {
    let config = std::env::args().nth(1).context("no run configuration")?;
    let meter = Meter::new(serde_json::from_str(&config)?);
    // In a task, the consumer can share a thread with its connections.
    tokio::spawn(consume(meter)).await??;
    // Its serial work is in a task, which no thread's time shows.
    let sample = Sample { busiest_thread: None, ..meter.sample()? };
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}

async fn consume(meter: &'static Meter) -> Result<()> {
    let config = &meter.config;
    let kafka = Kafka::builder(&config.brokers).connect().await?;
    let consumer = kafka
        .consumer(&config.group)
        .auto_commit_interval(Duration::from_secs(1))
        .fetch_max_wait(Duration::from_millis(10))
        // A short reply stays in the CPU's cache.
        .max_partition_fetch_bytes(262_144)
        .max_poll_records(1_000)
        // krafka decodes no more of a reply than its buffer holds, so this has room for a whole one.
        .max_buffered_records(100_000)
        .build()
        .await?;
    consumer.subscribe([&config.topic]).await?;
    let mut handled = 0;
    while handled < config.records {
        for record in consumer.poll(Duration::from_secs(1)).await? {
            meter.handle_blocking(record.value.as_deref());
            handled += 1;
        }
    }
    consumer.commit().await?;
    Ok(consumer.close().await?)
}
