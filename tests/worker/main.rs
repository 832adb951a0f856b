//! A member of a test's group that writes to the test's ledger. It shuts down when its standard
//! input ends, so it cannot outlive the test.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use lowmark::{Consumer, Order, Record};
use lowmark_testkit::{Ledger, Recorder};

#[derive(Parser)]
struct Arguments {
    brokers: String,
    group: String,
    topic: String,
    ledger: PathBuf,
    member: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let recorder = Recorder::new(Ledger::open(&arguments.ledger)?, arguments.member, Order::Key);
    let consumer = recorder
        .attach(Consumer::builder(arguments.brokers, arguments.group))
        .topic(arguments.topic)
        .set("session.timeout.ms", 6000)
        .set("heartbeat.interval.ms", 200)
        .concurrency(1_000)
        .rate_limit(30_000)
        .commit_interval(Duration::from_millis(200))
        .backoff(Duration::from_millis(5), Duration::from_millis(50))
        .build()?;
    let control = consumer.control();
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        control.shutdown();
    });
    let handler = async |_: Record| {
        match fastrand::u32(..1000) {
            0 => return Err("a passing fault".into()),
            1 => tokio::time::sleep(Duration::from_millis(500)).await,
            2..200 => tokio::time::sleep(Duration::from_millis(2)).await,
            _ => {}
        }
        Ok(())
    };
    Ok(consumer.run(recorder.wrap(handler)).await?)
}
