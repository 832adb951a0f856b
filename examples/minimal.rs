//! Prints where each record of the topic `events` is, until Ctrl-C.
//!
//! `BROKERS=localhost:9092 cargo run --bin minimal`

use lowmark::{Consumer, Record};

#[tokio::main]
async fn main() -> Result<(), lowmark::Error> {
    // Without a subscriber, nobody sees a record that keeps failing.
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let brokers = std::env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "minimal")
        .topic("events")
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;

    consumer
        .run(async |record: Record| {
            println!("partition {} offset {}", record.partition(), record.offset());
            Ok(())
        })
        .await
}
