//! End-to-end benchmarks on Apache Kafka. `docs/performance.md` has the method.

mod baselines;
mod broker;
mod busy_keys;
mod case;
mod chart;
mod child;
mod contender;
mod json_record;
mod launch;
mod lowmark_runs;
mod meter;
mod peers;
mod proxy;
mod report;
mod runner;
mod sql;
mod topic;
mod workload;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::broker::BenchBroker;
use crate::child::ChildSpec;
use crate::contender::Contender;
use crate::runner::WorkloadRunner;
use crate::workload::Workload;

/// Runs workloads on a throwaway Apache Kafka, or on the one in LOWMARK_TEST_BROKERS.
#[derive(Parser)]
struct BenchArgs {
    /// The workloads; all if none is named.
    #[arg(value_enum)]
    workloads: Vec<Workload>,
    /// Run only these contenders.
    #[arg(long, value_enum, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// The measured rounds.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Divide the numbers of records by this, to check quickly that a workload runs.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    shrink: u64,
    /// The folder for each workload's JSON, table and chart.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Be the child process of one run, which is given as JSON.
    #[arg(long, hide = true)]
    child: Option<String>,
}

fn main() -> Result<()> {
    let BenchArgs { mut workloads, contenders, rounds, shrink, out, child } = BenchArgs::parse();
    if let Some(child) = child {
        let sample = serde_json::from_str::<ChildSpec>(&child)?.run()?;
        println!("{}", serde_json::to_string(&sample)?);
        return Ok(());
    }
    if workloads.is_empty() {
        workloads = Workload::value_variants().into();
    }
    let mut selected = Vec::from_iter(workloads.into_iter().map(|one| (one, one.cases())));
    selected.retain_mut(|(_, cases)| {
        if shrink > 1 {
            cases.iter_mut().for_each(|case| case.shrink(shrink));
        }
        cases.retain(|case| contenders.is_empty() || contenders.contains(&case.contender));
        !cases.is_empty()
    });
    ensure!(!selected.is_empty(), "none of these contenders runs these workloads");
    fs::create_dir_all(&out)?;

    let broker = BenchBroker::start()?;
    for (workload, cases) in selected {
        if cases.iter().any(|case| broker.settings(case.listener).is_none()) {
            eprintln!("{workload} is skipped: LOWMARK_TEST_BROKERS has no TLS listener");
            continue;
        }
        let rows = WorkloadRunner::new(&broker, workload).run(&cases, rounds)?;
        let (table, file) = (report::table(workload, &rows), out.join(workload.to_string()));
        println!("{table}");
        fs::write(file.with_extension("md"), table)?;
        fs::write(file.with_extension("json"), serde_json::to_string_pretty(&rows)?)?;
        chart::draw(&file.with_extension("svg"), workload, &rows)?;
    }
    Ok(())
}
