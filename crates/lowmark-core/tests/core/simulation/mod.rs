//! The real core on virtual time, against models of the broker, the group, librdkafka's group
//! client, a fetcher and the offset stores.
//!
//! A seed decides the settings and every fault. Safety is checked at each step; once the faults
//! stop, every record must finish and be committed.
//!
//! `LOWMARK_SEEDS=1000..2000` chooses the schedules. A range of one seed prints its history.

mod broker;
mod client;
mod driver;
mod faults;
mod fetcher;
mod group;
mod keys;
mod oracle;
mod outputs;
mod requests;
mod rules;
mod store;
mod workers;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use self::world::{Reached, World};

const MOST_FAILURES: usize = 30;

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("LOWMARK_SEEDS") else { return 0..400 };
    let range = seeds.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("LOWMARK_SEEDS looks like 0..1000")
}

#[test]
fn every_schedule_is_safe_and_finishes() {
    let (mut steps, mut records, mut failed) = (0, 0, 0);
    let mut reached = BTreeMap::<Reached, usize>::new();
    let prints = seeds().count() == 1;
    for seed in seeds() {
        let Ok(summary) = catch_unwind(|| World::new(seed, prints).run()) else {
            failed += 1;
            eprintln!("LOWMARK_SEEDS={seed}..{}", seed + 1);
            assert!(failed < MOST_FAILURES, "the run stops after {failed} failures");
            continue;
        };
        (steps, records) = (steps + summary.steps, records + summary.records);
        summary.reached.into_iter().for_each(|part| *reached.entry(part).or_default() += 1);
    }
    assert_eq!(failed, 0, "some schedules have failed");
    println!("the schedules that reached each part: {reached:?}");
    assert!(seeds().count() < 400 || reached.len() == Reached::COUNT, "a part is not covered");
    println!("schedules {:?}: {steps} steps, {records} records", seeds());
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| World::new(seed, false).run();
    (0..10).for_each(|seed| assert_eq!(run(seed), run(seed)));
    assert_ne!(run(0), run(1));
}

/// In these schedules the outputs that could make a write due are those of a lost or revoked partition.
#[test]
fn outputs_that_cannot_be_written_make_no_transaction_due() {
    [256_343, 272_887, 295_006].into_iter().for_each(|seed| _ = World::new(seed, false).run());
}

/// In this schedule the write after a refusal is cut to nothing, and has left an earlier record out.
#[test]
fn a_record_below_the_cut_gets_the_next_transaction() {
    World::new(424_907, false).run();
}

/// In this schedule a checkpoint is too long for the broker until more of its gaps have closed.
#[test]
fn a_transaction_grows_until_its_checkpoint_fits() {
    World::new(861_894, false).run();
}

/// In this schedule a refused output is retried without a back-off, and is the last to be written.
#[test]
fn outputs_behind_a_retried_refusal_are_written() {
    assert!(World::new(754_492, false).run().reached.contains(&Reached::Resolved));
}
