//! lowmark beside a downstream in trouble. `docs/performance.md` has the method.
//!
//! The arguments name the parts to run. Without any, all do.

mod downstream;
mod group;
mod harm;
mod overload;
mod priority;

use anyhow::{Result, bail};
use lowmark_testkit::{Admin, Input, Kafka, KafkaOptions};
use metrics_exporter_prometheus::PrometheusBuilder;
use tracing_subscriber::filter::LevelFilter;

const PARTS: [&str; 5] = ["overload", "fixed", "harm", "idle", "priority"];
const TOPIC: &str = "orders";
const PARTITIONS: u64 = 16;
const RECORDS: u64 = 2_000_000;
const KEYS: u64 = 96_000;

fn main() -> Result<()> {
    let mut parts = Vec::from_iter(std::env::args().skip(1));
    if parts.is_empty() {
        parts = PARTS.map(str::to_owned).into();
    }
    if let Some(unknown) = parts.iter().find(|part| !PARTS.contains(&part.as_str())) {
        bail!("there is no part {unknown:?}: expected some of {}", PARTS.join(", "));
    }
    tracing_subscriber::fmt().with_max_level(LevelFilter::INFO).with_writer(std::io::sink).init();
    let _metrics = PrometheusBuilder::new().install_recorder()?;
    let kafka = Kafka::start(KafkaOptions { optimize: true, ..KafkaOptions::default() })?;
    let (brokers, runtime) = (kafka.address(), tokio::runtime::Runtime::new()?);
    let admin = Admin::new(&brokers);
    admin.create_topic(TOPIC, PARTITIONS as i32, &[])?;
    let input = |n: u64| Input::to((n % PARTITIONS) as i32).key(n % KEYS).payload([b'x'; 20]);
    admin.write(TOPIC, (0..RECORDS).map(input), &[], None)?;
    for part in parts {
        match &*part {
            "overload" => overload::run(&brokers, &runtime, true)?,
            "fixed" => overload::run(&brokers, &runtime, false)?,
            "harm" => runtime.block_on(harm::compare_rates(&brokers))?,
            "idle" => runtime.block_on(harm::compare_cpu(&brokers))?,
            _ => priority::run(&brokers, &runtime)?,
        }
        println!();
    }
    Ok(())
}
