//! End-to-end benchmarks on Apache Kafka. `docs/performance.md` has the method.

mod awaiting;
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
mod rule;
mod runner;
mod sql;
mod topic;
mod topics;
mod width;
mod workload;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use lowmark_testkit::Admin;

use crate::broker::BenchBroker;
use crate::case::BenchCase;
use crate::child::ChildSpec;
use crate::contender::Contender;
use crate::runner::WorkloadRunner;
use crate::topics::FilledTopics;
use crate::workload::Workload;

/// Runs workloads on a throwaway Apache Kafka, or on the one in LOWMARK_TEST_BROKERS.
#[derive(Parser)]
struct BenchArgs {
    /// The workloads; if none is named, all but those of width.
    #[arg(value_enum)]
    workloads: Vec<Workload>,
    /// Run only these contenders.
    #[arg(long, value_enum, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Run only the cases whose names contain this. It can be repeated.
    #[arg(long = "case", value_name = "TEXT")]
    cases: Vec<String>,
    /// Leave the topics on the cluster in LOWMARK_TEST_BROKERS, and reuse those that are there.
    #[arg(long)]
    keep_topics: bool,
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

impl BenchArgs {
    /// The workloads to run, each with its cases.
    fn selected(&self) -> Vec<(Workload, Vec<BenchCase>)> {
        let mut all = Workload::value_variants().to_vec();
        all.retain(|workload| !workload.is_width());
        let mut selected = Vec::new();
        for &workload in if self.workloads.is_empty() { &all } else { &self.workloads } {
            let mut cases = workload.cases();
            cases.retain(|case| self.selects(case));
            if self.shrink > 1 {
                cases.iter_mut().for_each(|case| case.shrink(self.shrink));
            }
            if !cases.is_empty() {
                selected.push((workload, cases));
            }
        }
        selected
    }

    fn selects(&self, case: &BenchCase) -> bool {
        let has_contender = match self.contenders.is_empty() {
            true => !case.is_optional,
            false => self.contenders.contains(&case.contender),
        };
        let has_name = self.cases.is_empty() || self.cases.iter().any(|it| case.name.contains(it));
        has_contender && has_name
    }
}

fn main() -> Result<()> {
    let args = BenchArgs::parse();
    if let Some(child) = &args.child {
        let sample = serde_json::from_str::<ChildSpec>(child)?.run()?;
        println!("{}", serde_json::to_string(&sample)?);
        return Ok(());
    }
    let selected = args.selected();
    ensure!(!selected.is_empty(), "these workloads have no such case or contender");
    fs::create_dir_all(&args.out)?;

    let broker = BenchBroker::start()?;
    let mut topics = FilledTopics::new(Admin::new(&broker.address), args.keep_topics);
    for (place, &(workload, ref cases)) in selected.iter().enumerate() {
        let remaining = || selected[place..].iter().flat_map(|(_, cases)| cases);
        topics.retain(|topic_spec| remaining().any(|case| case.topic_spec == topic_spec));
        if cases.iter().any(|case| broker.settings(case.listener).is_none()) {
            eprintln!("{workload} is skipped: LOWMARK_TEST_BROKERS has no TLS listener");
            continue;
        }
        let rows = match workload {
            Workload::WidthCalls => {
                width::calls::run(&broker.address, &mut topics, cases, args.rounds)?
            }
            _ => WorkloadRunner::new(&broker, &mut topics, workload).run(cases, args.rounds)?,
        };
        let (table, file) = (report::table(workload, &rows), args.out.join(workload.to_string()));
        println!("{table}");
        fs::write(file.with_extension("md"), table)?;
        fs::write(file.with_extension("json"), serde_json::to_string_pretty(&rows)?)?;
        if !workload.is_width() {
            chart::draw(&file.with_extension("svg"), workload, &rows)?;
        }
    }
    Ok(())
}
