//! The real core on virtual time, against models of the broker, the group, librdkafka's group
//! client, a fetcher and the offset stores.
//!
//! A seed decides the settings and every fault. Safety is checked at each step; once the faults
//! stop, every record must finish and be committed.
//!
//! `LOWMARK_SEEDS=1000..2000` chooses the schedules. A range of one seed prints its history.

mod broker;
mod client;
mod commits;
mod downstream;
mod driver;
mod faults;
mod fetcher;
mod group;
mod handler;
mod hooks;
mod keys;
mod oracle;
mod outputs;
mod reports;
mod requests;
mod rules;
mod store;
mod workers;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use lowmark_core::marks::Mark;

use self::world::World;

const MOST_FAILURES: usize = 30;
const ENOUGH_FOR_EVERY_MARK: usize = 20_000;

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("LOWMARK_SEEDS") else { return 0..400 };
    let range = seeds.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("LOWMARK_SEEDS looks like 0..1000")
}

#[test]
fn every_schedule_is_safe_and_finishes() {
    let (mut steps, mut records, mut failed) = (0, 0, 0);
    let mut reached = BTreeMap::<Mark, (usize, u64)>::new();
    let prints = seeds().count() == 1;
    for seed in seeds() {
        let Ok(summary) = catch_unwind(|| World::new(seed, prints).run()) else {
            failed += 1;
            eprintln!("LOWMARK_SEEDS={seed}..{}", seed + 1);
            assert!(failed < MOST_FAILURES, "the run stops after {failed} failures");
            continue;
        };
        (steps, records) = (steps + summary.steps, records + summary.records);
        summary
            .reached
            .into_iter()
            .for_each(|part| reached.entry(part).or_insert((0, seed)).0 += 1);
    }
    let unreached = Vec::from_iter(Mark::ALL.iter().filter(|mark| !reached.contains_key(mark)));
    println!("how many schedules reached each mark, and the first: {reached:?}");
    println!("the marks that no schedule reached: {unreached:?}");
    println!("schedules {:?}: {steps} steps, {records} records", seeds());
    assert_eq!(failed, 0, "some schedules have failed");
    assert!(
        seeds().count() < ENOUGH_FOR_EVERY_MARK || unreached.is_empty(),
        "a mark is not reached"
    );
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| World::new(seed, false).run();
    (0..10).for_each(|seed| assert_eq!(run(seed), run(seed)));
    assert_ne!(run(0), run(1));
}

/// Runs a schedule that is about one rare branch. If a change to the simulation leads it elsewhere, a long
/// run prints another seed for the mark.
#[track_caller]
fn run_to(mark: Mark, seed: u64) {
    assert!(World::new(seed, false).run().reached.contains(&mark), "it does not reach {mark:?}");
}

/// The outputs that could make a write due are those of a lost or revoked partition.
#[test]
fn outputs_that_cannot_be_written_make_no_transaction_due() {
    run_to(Mark::OutputsOfOtherPartitions, 13);
}

#[test]
fn a_record_below_the_cut_gets_the_next_transaction() {
    run_to(Mark::RetriedWriteCutToNothing, 275);
}

/// A checkpoint is too long for the broker until more of its gaps have closed.
#[test]
fn a_transaction_grows_until_its_checkpoint_fits() {
    run_to(Mark::TransactionTooLarge, 53);
}

#[test]
fn outputs_behind_a_retried_refusal_are_written() {
    run_to(Mark::RefusedOutputRetried, 6);
}

#[test]
fn a_parked_tombstone_that_is_removed_is_reported() {
    run_to(Mark::TombstoneRemoved, 2275);
}

#[test]
fn a_bounded_run_ends_after_a_truncation() {
    run_to(Mark::EndLowered, 88);
}
