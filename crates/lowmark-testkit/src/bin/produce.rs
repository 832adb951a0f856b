//! Writes the lines of its input to a topic of `just kafka`. A line's first word is the record's key.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::ClientConfig;
use rdkafka::producer::{FutureProducer, FutureRecord};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let topic = std::env::args().nth(1).context("name the topic")?;
    let producer: FutureProducer = ClientConfig::new()
        .set("bootstrap.servers", "127.0.0.1:9092")
        .set("linger.ms", "0")
        .set("message.timeout.ms", "10000")
        .create()?;
    for line in io::stdin().lines() {
        let line = line?;
        let (key, value) = line.split_once(' ').unwrap_or((&line, ""));
        let sent = producer.send(FutureRecord::to(&topic).key(key).payload(value), Duration::ZERO);
        sent.await.map_err(|(error, _)| error).context("cannot write; is `just kafka` running?")?;
    }
    Ok(())
}
