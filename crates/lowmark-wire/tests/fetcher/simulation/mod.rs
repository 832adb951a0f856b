//! The real planner on virtual time, against a model of a cluster and a model of the driver.
//!
//! A seed decides the settings and every fault. Each record that is read must be the next one of a
//! log that has all the earlier ones. Once the faults stop, every partition must be read to its end.
//!
//! `LOWMARK_SEEDS=1000..2000` chooses the schedules. A range of one seed prints its history.

mod broker;
mod consumer;
mod log;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use self::world::{Setup, World};

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("LOWMARK_SEEDS") else { return 0..300 };
    let range = seeds.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("LOWMARK_SEEDS looks like 0..1000")
}

#[test]
fn every_schedule_is_safe_and_finishes() {
    let (mut steps, prints) = (0, seeds().count() == 1);
    for seed in seeds() {
        let run = || World::new(seed, Setup { prints, ..Setup::random(seed) }).run().steps;
        steps += catch_unwind(run).unwrap_or_else(|_| panic!("LOWMARK_SEEDS={seed}..{}", seed + 1));
    }
    println!("schedules {:?}: {steps} steps", seeds());
}

#[test]
fn a_backlog_is_downloaded_about_once_whatever_the_size_of_its_batches() {
    for (partitions, batches, value_bytes) in
        [(40, 3, 300_000), (40, 40, 20_000), (3, 4, 3_000_000)]
    {
        let setup = Setup { partitions, backlog: batches, value_bytes, ..Setup::QUIET };
        let (received, size) =
            (World::new(1, setup).run().received, partitions * batches * value_bytes);
        assert!(
            received < size * 3 / 2,
            "{received} bytes for {size}, in batches of {value_bytes}"
        );
    }
}

#[test]
fn partitions_that_are_never_read_stop_no_other_and_are_then_left_alone() {
    let setup =
        Setup { partitions: 30, stuck: 28, backlog: 3, value_bytes: 900_000, ..Setup::QUIET };
    let mut world = World::new(1, setup).run();
    world.pass(Duration::from_secs(60));
    let received = world.received;
    world.pass(Duration::from_secs(60));
    assert_eq!(world.received, received);
}

#[test]
fn idle_partitions_cost_one_empty_request_for_each_broker_and_wait() {
    let mut world = World::new(1, Setup { partitions: 300, ..Setup::QUIET }).run();
    world.pass(Duration::from_secs(2));
    let (requests, named) = (world.requests, world.partitions_named);
    world.pass(Duration::from_secs(60));
    assert!((3 * 100..=3 * 120).contains(&(world.requests - requests)));
    assert_eq!(world.partitions_named, named);
}
