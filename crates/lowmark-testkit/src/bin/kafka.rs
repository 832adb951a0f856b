//! Runs a throwaway Apache Kafka on 127.0.0.1:9092 until it is interrupted.

use lowmark_testkit::{Kafka, KafkaOptions};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let properties = "auto.create.topics.enable=true\nnum.partitions=4".to_owned();
    let options =
        KafkaOptions { port: Some(9092), properties, optimize: true, ..KafkaOptions::default() };
    let kafka = Kafka::start(options)?;
    println!("Apache Kafka is on {}. Ctrl-C stops it and removes its data.", kafka.address());
    Ok(tokio::signal::ctrl_c().await?)
}
