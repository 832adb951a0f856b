//! End-to-end benchmarks on Apache Kafka. `docs/performance.md` has the method.

mod baselines;
mod contender;
mod meter;
mod report;
mod sql;
mod workload;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use lowmark_testkit::{Admin, Engine, Kafka, KafkaOptions};

use crate::contender::{Contender, Heat};
use crate::meter::Sample;
use crate::workload::{PARTITIONS, Workload};

/// Runs workloads on a throwaway Apache Kafka, or on the one in LOWMARK_TEST_BROKERS.
#[derive(Parser)]
struct Options {
    /// The workloads; all if none is named.
    #[arg(value_enum)]
    workloads: Vec<Workload>,
    /// Run only these contenders.
    #[arg(long, value_enum, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// The measured rounds. One more warms the broker up.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run one heat in this process, given as JSON.
    #[arg(long, hide = true)]
    heat: Option<String>,
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if let Some(heat) = options.heat {
        let sample = serde_json::from_str::<Heat>(&heat)?.run()?;
        println!("{}", serde_json::to_string(&sample)?);
        return Ok(());
    }
    if options.workloads.is_empty() {
        options.workloads = Workload::value_variants().into();
    }
    if options.contenders.is_empty() {
        options.contenders = Contender::value_variants().into();
    }
    let (brokers, _kafka) = match std::env::var("LOWMARK_TEST_BROKERS") {
        Ok(brokers) => (brokers, None),
        Err(_) => Kafka::start(KafkaOptions { optimize: true, ..KafkaOptions::default() })
            .map(|kafka| (kafka.address(), Some(kafka)))?,
    };
    for &workload in &options.workloads {
        let topic = format!("lowmark-bench-{workload}-{:08x}", fastrand::u32(..));
        let admin = Admin::new(&brokers);
        admin.create_topic(&topic, PARTITIONS, &[])?;
        let results = race(&brokers, &topic, workload, &options);
        admin.delete_topic(&topic)?;
        println!("{}", report::table(workload, &results?));
    }
    Ok(())
}

/// Fills the topic, and gives each contender a turn in every round.
fn race(
    brokers: &str,
    topic: &str,
    workload: Workload,
    options: &Options,
) -> Result<Vec<(Contender, Vec<Sample>)>> {
    let contenders = Vec::from_iter(options.contenders.iter().filter(|c| c.runs(workload)));
    ensure!(!contenders.is_empty(), "none of these contenders runs {workload}");
    eprintln!("{workload}: writing {} records", workload.records());
    workload.fill(&Admin::new(brokers), topic)?;
    let mut results = Vec::from_iter(contenders.into_iter().map(|&c| (c, Vec::new())));
    for round in 0..=options.rounds {
        for (contender, samples) in &mut results {
            let sample = run_heat(&Heat {
                brokers: brokers.to_owned(),
                topic: topic.to_owned(),
                group: format!("{topic}-{contender}-{round}"),
                workload,
                contender: *contender,
                server: workload.engine().map(Engine::shared_url),
            })?;
            eprintln!("{workload} round {round}: {contender} {:.0} records/s", sample.rate);
            samples.extend((round > 0).then_some(sample));
        }
    }
    Ok(results)
}

/// Runs a heat in a process of its own, so that its CPU and memory are its own.
fn run_heat(heat: &Heat) -> Result<Sample> {
    let admin = Admin::new(&heat.brokers);
    let end = heat.workload.records() as i64 / i64::from(PARTITIONS);
    let start = end - heat.records() as i64 / i64::from(PARTITIONS);
    admin.commit_all(&heat.group, &heat.topic, PARTITIONS, start)?;
    let output = Command::new(std::env::current_exe()?)
        .args(["--heat", &serde_json::to_string(heat)?])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{} failed ({})", heat.contender, output.status);
    let commits = admin.committed(&heat.group, &heat.topic, PARTITIONS)?;
    ensure!(
        commits.iter().all(|&commit| commit == Some(end)),
        "{} committed {commits:?}, and not the log's end",
        heat.contender
    );
    serde_json::from_slice(&output.stdout).context("a heat prints its sample")
}
