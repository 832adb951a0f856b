//! Groups of worker processes on Apache Kafka, under a seeded schedule of faults.
//!
//! The seed fixes the schedule; how the processes interleave is up to the machine.
//! `LOWMARK_CHAOS_SEED` and `LOWMARK_CHAOS_SECONDS` choose the run.

mod brokers;
mod group;
mod lag;
mod producer;
mod sql;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use lowmark_testkit::{Broker, Cluster, Scenario};
use lowmark_tests::{Protocol, Variant};

use crate::group::Cast;

/// The groups in a round, and the most workers in each. Each of those has a link.
const GROUPS: usize = 6;
const WORKERS: usize = 3;
const LONGEST_ROUND: Duration = Duration::from_secs(200);

/// How often each thing has happened.
#[derive(Default)]
struct Tally(Mutex<BTreeMap<&'static str, usize>>);

impl Tally {
    fn add(&self, what: &'static str, times: usize) {
        *self.0.lock().unwrap().entry(what).or_default() += times;
    }
}

/// Says the seed as the last word of a failure.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("LOWMARK_CHAOS_SEED={}", self.0);
        }
    }
}

/// Each round has every order, protocol, and kind of handler and membership. Six rounds have every
/// combination.
fn variant(round: usize, group: usize) -> Variant {
    Variant {
        protocol: [Protocol::Eager, Protocol::Cooperative, Protocol::Consumer][group % 3],
        static_members: group / 3 == 1,
        order: (group + group / 3 + round) % 3,
        batches: (group + round) % 2 == 1,
        quick: false,
    }
}

/// The seed, the length and the number of rounds. Runs take turns, because each fills the machine.
fn begin(usual_seconds: u64) -> (Seed, Duration, usize, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let setting = |name| env::var(name).ok().filter(|text| !text.is_empty());
    let number = |name| setting(name).map(|text| text.parse::<u64>().expect(name));
    let seed = Seed(number("LOWMARK_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..1_000_000)));
    let length = Duration::from_secs(number("LOWMARK_CHAOS_SECONDS").unwrap_or(usual_seconds));
    let rounds = length.div_duration_f64(LONGEST_ROUND).ceil().max(1.0) as usize;
    println!("seed {}: {rounds} rounds in {length:?}", seed.0);
    (seed, length, rounds, turn)
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos`"]
fn nothing_is_lost_committed_early_or_out_of_order() {
    let (seed, length, rounds, _turn) = begin(120);
    let (mut random, tally) = (Rng::with_seed(seed.0), &Tally::default());
    let mut cluster = Cluster::start(WORKERS).unwrap();
    let links = std::mem::take(&mut cluster.links);
    let routes = &Vec::from_iter(links.iter().map(|link| link.brokers()));
    let (address, first) = (&cluster.brokers(), random.usize(..6));
    for round in 0..rounds {
        let calm_at = Instant::now() + length / rounds as u32;
        thread::scope(|scope| {
            for group in 0..GROUPS {
                let (variant, random) = (variant(first + round, group), random.fork());
                let play = move || {
                    Scenario::run(Broker::Kafka(address.clone()), |s| {
                        let cast = Cast { variant, routes, database: None };
                        let partitions = group::play(s, cast, random, calm_at, tally);
                        tally.add(
                            "records",
                            (0..partitions).map(|p| s.expect_log_contents(p)).sum(),
                        );
                    });
                };
                let thread = thread::Builder::new().name(format!("{variant:?}"));
                thread.spawn_scoped(scope, play).unwrap();
            }
            let (links, weather) = (&links, random.fork());
            scope.spawn(move || brokers::spoil_links(links, weather, calm_at, tally));
            scope.spawn(move || lag::watch(address, calm_at, tally));
            brokers::kill_brokers(&mut cluster, random.fork(), calm_at, tally);
        });
        println!("after round {}: {:?}", round + 1, tally.0.lock().unwrap());
    }
}
