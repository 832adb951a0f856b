//! Width: every public way in, on a small and a large input that nothing is tuned to. `width` times
//! the ways to run records, and `width-calls` times [calls and commands](calls).

pub(crate) mod calls;
mod fixture;
pub(crate) mod runs;

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::case::{BenchCase, Setup};
use crate::contender::Contender::{self, *};
use crate::rule::Rule;
use crate::sql::Database;
use crate::topic::TopicSpec;

/// A way to run records.
struct Way {
    name: String,
    contender: Contender,
    setup: Setup,
    /// The way that it is compared with.
    base: Option<String>,
    /// How much of the large input it handles, so that no run takes much over a second.
    most_records: u64,
}

impl Way {
    /// One that is compared with plain `run`.
    fn new(name: &str, contender: Contender) -> Self {
        Self {
            name: name.to_owned(),
            contender,
            setup: Setup::default(),
            base: Some("run".to_owned()),
            most_records: u64::MAX,
        }
    }

    fn with(mut self, rules: &[Rule]) -> Self {
        self.setup.rules = rules.into();
        self
    }

    fn batched(mut self, is_batched: bool) -> Self {
        self.setup.is_batched = is_batched;
        self
    }
}

fn ways() -> Vec<Way> {
    let mut ways = vec![
        Way { base: None, ..Way::new("run", Lowmark) },
        Way::new("run_batch", LowmarkBatch),
        Way::new("Router", LowmarkRouter),
        Way::new("latest_only", LowmarkLatest).with(&[Rule::LatestOnly, Rule::Until]),
        Way::new("1% retried", LowmarkRetrying),
        Way::new("1% skipped", LowmarkSkipping),
        Way::new("1% dead-lettered", LowmarkDeadLettering),
    ];
    let others = [Rule::PartitionOrder, Rule::Unordered, Rule::Until, Rule::OffsetStore];
    for rule in Rule::COMBINABLE.into_iter().chain(others) {
        ways.push(Way::new(rule.name(), Lowmark).with(&[rule]));
    }
    for (method, is_batched) in [("run_with_output", false), ("run_batch_with_output", true)] {
        for (mode, contender) in
            [("at least once", LowmarkAtLeastOnce), ("exactly once", LowmarkExactlyOnce)]
        {
            let way = Way::new(&format!("{method}, {mode}"), contender).batched(is_batched);
            ways.push(Way { most_records: 480_000, ..way });
        }
    }
    for (database, single_records) in
        [(Database::Sqlite, 960), (Database::Postgres, 4_800), (Database::MySql, 4_800)]
    {
        for (method, is_batched, records) in
            [("run", false, single_records), ("run_batch", true, 20 * single_records)]
        {
            let way = |name: &str, contender| Way {
                setup: Setup { database: Some(database), is_batched, ..Setup::default() },
                ..Way::new(&format!("{name}{method}, {database:?}"), contender)
            };
            let (store, base) = (way("SqlStore::", LowmarkSql), way("inserts in ", WithoutStore));
            ways.extend(beside(store, base, records));
        }
    }
    let (relay, base) = (Way::new("relay", LowmarkRelay), Way::new("posts in run", LowmarkPosting));
    ways.extend(beside(relay, base, 48_000));
    ways
}

/// A way whose time goes to a server, and as its base a plain handler that gives the server the
/// same work.
fn beside(way: Way, base: Way, most_records: u64) -> [Way; 2] {
    [
        Way { base: Some(base.name.clone()), most_records, ..way },
        Way { base: None, most_records, ..base },
    ]
}

/// The small input shows what a start and a shutdown cost, so all of its run is timed.
pub(crate) fn cases() -> Vec<BenchCase> {
    let input = |partitions, records, keys, value_bytes| TopicSpec {
        partitions,
        filled: partitions,
        keys,
        value_bytes,
        ..TopicSpec::usual(records, 0)
    };
    let (small, large) = (input(3, 1_200, 60, 40), input(24, 2_400_000, 250_000, 300));
    let mut cases = Vec::new();
    for (size, topic_spec) in [("large", large), ("small", small)] {
        for way in ways() {
            cases.push(BenchCase {
                name: format!("{size}: {}", way.name),
                base: way.base.map(|base| format!("{size}: {base}")),
                records: way.most_records.min(topic_spec.records),
                setup: way.setup,
                is_timed_whole: topic_spec == small,
                ..BenchCase::new(way.contender, topic_spec)
            });
        }
    }
    cases
}

/// The `lowmark` command, which must lie beside this program.
fn lowmark_program() -> Result<PathBuf> {
    let program = env::current_exe()?.with_file_name("lowmark");
    ensure!(program.exists(), "{} is not built: run `just bench-width`", program.display());
    Ok(program)
}
