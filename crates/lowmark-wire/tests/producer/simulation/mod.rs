//! Runs the producer's state machine on virtual time, against brokers that delay, repeat and reorder requests.
//!
//! `LOWMARK_SEEDS=5..6` runs one schedule again.

mod cluster;
mod coordinator;
mod partition;
mod records;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Idempotent,
    /// The leaders check nothing with the coordinator, as before Kafka 3.6.
    WithoutKip890,
    WithKip890,
}

/// How often each rare thing has happened.
#[derive(Default)]
struct Reached(BTreeMap<String, usize>);

impl Reached {
    fn note(&mut self, what: impl Into<String>) {
        *self.0.entry(what.into()).or_default() += 1;
    }
}

const MUST_HAPPEN: [&str; 17] = [
    "WithoutKip890: AddPartitions arrives in a later transaction",
    "WithoutKip890: Produce arrives in a later transaction",
    "WithoutKip890: AddOffsets arrives in a later transaction",
    "WithoutKip890: CommitOffsets arrives in a later transaction",
    "WithoutKip890: EndTransaction arrives in a later transaction",
    "WithKip890: Produce arrives in a later transaction",
    "WithKip890: CommitOffsets arrives in a later transaction",
    "WithKip890: EndTransaction arrives in a later transaction",
    "a transaction in doubt is committed: true",
    "a transaction in doubt is committed: false",
    "a partition is not added",
    "an output waits",
    "ConcurrentTransactions",
    "InvalidProducerEpoch",
    "InvalidRecord",
    "MessageTooLarge",
    "UnsupportedCompressionType",
];

#[test]
fn every_schedule_writes_each_output_as_promised() {
    let seeds = std::env::var("LOWMARK_SEEDS").unwrap_or_else(|_| "0..300".to_owned());
    let (first, end) = seeds.split_once("..").expect("LOWMARK_SEEDS is FIRST..END");
    let (seeds, mut all) =
        (first.parse::<u64>().unwrap()..end.parse().unwrap(), BTreeMap::<_, usize>::new());
    for seed in seeds.clone() {
        let run = AssertUnwindSafe(|| world::World::new(seed).run());
        let reached =
            catch_unwind(run).unwrap_or_else(|_| panic!("LOWMARK_SEEDS={seed}..{}", seed + 1));
        reached.0.into_iter().for_each(|(what, times)| *all.entry(what).or_default() += times);
    }
    println!("{all:#?}");
    let missed = Vec::from_iter(MUST_HAPPEN.iter().filter(|what| !all.contains_key(**what)));
    assert!(seeds.count() < 300 || missed.is_empty(), "no schedule has reached {missed:?}");
}
