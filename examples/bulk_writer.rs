//! Appends the JSON values of the topic `readings` to `readings.jsonl`, up to 500 with one write.
//! A value that is not JSON goes to the topic `readings.dead`.
//!
//! `BROKERS=localhost:9092 cargo run --bin bulk-writer`

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use lowmark::{Batching, Consumer, Failure, Order, Record};
use serde_json::Value;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let file = Arc::new(File::options().create(true).append(true).open("readings.jsonl")?);
    let brokers = std::env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "bulk-writer")
        .topic("readings")
        // Under key order, the records that follow a failed one in its lane would be written again.
        .order(Order::Unordered)
        .concurrency(1)
        .dead_letter("readings.dead")
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;

    let batching = Batching::new(500, Duration::from_millis(200)).max_bytes(1 << 20);
    let write = async move |records: Vec<Record>| {
        let (mut lines, mut failed) = (String::new(), lowmark::FailedRecords::new());
        for record in &records {
            match serde_json::from_slice::<Value>(record.payload().unwrap_or_default()) {
                Ok(value) => lines += &format!("{value}\n"),
                Err(error) => failed.push(record, Failure::permanent(error)),
            }
        }
        // The records are finished once this returns, so they must be on the disk by then.
        let file = file.clone();
        let append = move || (&*file).write_all(lines.as_bytes()).and_then(|()| file.sync_data());
        tokio::task::spawn_blocking(append).await??;
        failed.into_result()
    };
    Ok(consumer.run_batch(batching, write).await?)
}
