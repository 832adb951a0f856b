//! A key that fails or is slow holds up no other, in bounded memory and across restarts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowmark::{ErrorKind, Failure, Handler, Order, OutOfRange, Record};
use lowmark_testkit::{
    Gate, Guarantee, Input, Link, LinkState, Running, Scenario, logged, on_both, on_kafka, until,
    until_eq,
};

use crate::helpers::*;

on_both!(
    a_dead_key_is_parked_and_then_catches_up,
    a_hundred_dead_keys_behave_as_one,
    a_parked_lane_catches_up_when_the_bootstrap_server_is_gone,
    a_slow_key_is_parked_and_then_catches_up,
    a_restart_repeats_nothing_that_finished_beside_a_dead_key,
    a_restart_skips_what_finished_and_goes_on_with_new_records,
    a_stricter_order_runs_again_what_finished_beside_a_dead_key,
    a_partition_in_which_everything_fails_waits_and_says_so,
);
on_kafka!(
    one_key_in_a_hundred_stops_no_partition,
    parked_records_that_retention_deletes_are_reported,
    parked_records_that_retention_deletes_can_stop_the_consumer,
);

const BUDGET: usize = 512 << 10;
const RECORDS: i64 = 20_000;

fn is_dead(record: &Record) -> bool {
    record.key().is_some_and(|key| key.starts_with(b"dead"))
}

/// Three records in ten have one of `dead_keys` keys. They are picked at random, so that spans alone
/// need many bytes.
fn inputs(offsets: std::ops::Range<i64>, dead_keys: i64) -> impl Iterator<Item = Input> {
    let key = move |n| match has_dead_key(n) {
        true => format!("dead-{}", n % dead_keys),
        false => (n % 500).to_string(),
    };
    offsets.map(move |n| Input::to(0).key(key(n)).payload([7; 100]))
}

fn has_dead_key(offset: i64) -> bool {
    offset == 0 || fastrand::Rng::with_seed(offset as u64).u8(..10) < 3
}

fn healthy(offsets: std::ops::Range<i64>) -> usize {
    offsets.filter(|&offset| !has_dead_key(offset)).count()
}

/// Fails the dead keys' records until it is mended, and counts the records of the others.
#[derive(Clone, Default)]
struct Tenants {
    mended: Gate,
    others: Arc<AtomicUsize>,
    /// Whether the dead keys' handlers wait, and do not fail.
    are_slow: bool,
}

impl Tenants {
    fn others(&self) -> usize {
        self.others.load(Ordering::Relaxed)
    }

    fn run(&self, s: &Scenario, budget: usize) -> Running {
        s.member().memory_budget(budget, 0).with(|b| b.backoff(ms(20), ms(500))).run(self.clone())
    }
}

impl Handler for Tenants {
    async fn handle(&self, record: Record) -> Result<(), Failure> {
        if !is_dead(&record) {
            self.others.fetch_add(1, Ordering::Relaxed);
        } else if self.are_slow {
            self.mended.pass().await;
        } else if !self.mended.is_open() {
            return Err("this tenant is down".into());
        }
        Ok(())
    }
}

fn park_and_catch_up(s: &Scenario, tenants: Tenants, dead_keys: i64) {
    let metric = scraper(s);
    s.create(1);
    s.write(inputs(0..RECORDS, dead_keys));
    let member = tenants.run(s, BUDGET);
    until_eq(|| tenants.others(), healthy(0..RECORDS));

    let unfinished = || member.partition(0, |p| Some(p.buffered + p.parked_records as usize));
    until_eq(unfinished, Some(RECORDS as usize - healthy(0..RECORDS)));
    let status = member.partition(0, Some).unwrap();
    assert!(status.parked_lanes >= dead_keys as usize && status.watermark == Some(0), "{status:?}");
    until(|| metric("partition_parked_lanes", "") >= Some(dead_keys as f64));
    until(|| metric("parked_records_total", "") > Some(0.0));
    until(|| !logged(&[&s.group, "has parked lanes"]).is_empty());

    tenants.mended.open();
    s.until_commit(0, RECORDS);
    assert_eq!(member.partition(0, |p| Some((p.parked_lanes, p.parked_records))), Some((0, 0)));
    member.stop();
}

fn a_parked_lane_catches_up_when_the_bootstrap_server_is_gone(s: &Scenario) {
    let (tenants, mut bootstrap) = (Tenants::default(), Link::new().unwrap());
    bootstrap.add(s.brokers.rsplit(':').next().unwrap().parse().unwrap()).unwrap();
    s.route_to(bootstrap.brokers());
    s.create(1);
    s.write(inputs(0..RECORDS, 1));
    let member = tenants.run(s, BUDGET);
    until_eq(|| tenants.others(), healthy(0..RECORDS));
    bootstrap.set(LinkState::Cut);
    tenants.mended.open();
    s.until_commit(0, RECORDS);
    member.stop();
}

fn a_dead_key_is_parked_and_then_catches_up(s: &Scenario) {
    park_and_catch_up(s, Tenants::default(), 1);
}

fn a_hundred_dead_keys_behave_as_one(s: &Scenario) {
    park_and_catch_up(s, Tenants::default(), 100);
}

fn a_slow_key_is_parked_and_then_catches_up(s: &Scenario) {
    park_and_catch_up(s, Tenants { are_slow: true, ..Tenants::default() }, 1);
}

/// Without compaction, each of the failing records would keep its whole slab in memory.
fn one_key_in_a_hundred_stops_no_partition(s: &Scenario) {
    const EACH: i64 = 4000;
    s.create(64);
    let key =
        |n: i64| if n % 100 == 0 { format!("dead-{}", n % 300) } else { (n % 300).to_string() };
    s.write(backlog(0..64, EACH, |input, n| input.key(key(n)).payload([7; 100])));
    let tenants = Tenants::default();
    let member = tenants.run(s, 4 << 20);
    until_eq(|| tenants.others(), 64 * EACH as usize * 99 / 100);
    tenants.mended.open();
    (0..64).for_each(|partition| s.until_commit(partition, EACH));
    member.stop();
}

/// Writes records, and runs a member until only the dead keys' are left.
fn leave_dead_keys(s: &Scenario, records: i64, dead_keys: i64, budget: usize) {
    s.create(1);
    s.write(inputs(0..records, dead_keys));
    let tenants = Tenants::default();
    let member = tenants.run(s, budget);
    until_eq(|| tenants.others(), healthy(0..records));
    member.stop();
}

/// The budget holds all the records, so nothing is parked.
fn a_restart_repeats_nothing_that_finished_beside_a_dead_key(s: &Scenario) {
    leave_dead_keys(s, 30_000, 1, 256 << 20);
    assert_eq!((s.committed(0), s.committed_lanes(0)), (Some(0), 1));
    assert_eq!(logged(&[&s.group, "is cut"]), [""; 0]);

    let tenants = Tenants::default();
    tenants.mended.open();
    let member = tenants.run(s, 256 << 20);
    s.until_commit(0, 30_000);
    member.stop();
    assert_eq!(tenants.others(), 0);
}

fn a_restart_skips_what_finished_and_goes_on_with_new_records(s: &Scenario) {
    leave_dead_keys(s, RECORDS, 100, BUDGET);
    assert!(s.committed_lanes(0) >= 100);
    let new = RECORDS..RECORDS + 1000;
    s.write(inputs(new.clone(), 100));

    // This budget could hold the dead keys' records, so only the skip can have parked them.
    // Under a larger one, a lane could catch up before its first record has failed twice.
    let tenants = Tenants::default();
    let member = tenants.run(s, 3 << 20);
    until_eq(|| tenants.others(), healthy(new.clone()));
    assert_eq!(member.partition(0, |p| Some(p.parked_lanes)), Some(100));
    member.stop();

    tenants.mended.open();
    let member = tenants.run(s, BUDGET);
    s.until_commit(0, new.end);
    member.stop();
    assert_eq!(tenants.others(), healthy(new));
}

fn a_stricter_order_runs_again_what_finished_beside_a_dead_key(s: &Scenario) {
    s.disable_checker(Guarantee::NoNeedlessReplay, "the checkpoint is of a looser order");
    leave_dead_keys(s, RECORDS, 1, BUDGET);
    s.set_order(Order::Partition);
    let (offsets, inner) = SharedList::new();
    let member = s.member().run(async move |record: Record| {
        inner.push(record.offset());
        Ok(())
    });
    s.until_commit(0, RECORDS);
    member.stop();
    assert_eq!(offsets.all(), all(0..RECORDS));
}

/// The keys are more than a partition parks, and their first records alone fill the budget.
fn a_partition_in_which_everything_fails_waits_and_says_so(s: &Scenario) {
    let metric = scraper(s);
    s.create(1);
    s.write((0..10_000).map(|n| Input::to(0).key(format!("dead-{}", n % 5000)).payload([7; 100])));
    let tenants = Tenants::default();
    let member = s
        .member()
        .memory_budget(BUDGET, 0)
        .with(|b| b.backoff(ms(20), ms(500)).throttle_on_failure(false));
    let member = member.run(tenants.clone());
    until(|| member.has_problem("waits for room in the memory budget"));
    until_eq(|| metric("partition_waits_for_room", ""), Some(1.0));
    until(|| !logged(&[&s.group, "waits for room in the memory budget"]).is_empty());
    assert_eq!(member.partition(0, |p| Some(p.parked_lanes)), Some(0));

    tenants.mended.open();
    s.until_commit(0, 10_000);
    until(|| !member.has_problem("waits for room"));
    member.stop();
}

fn parked_records_that_retention_deletes_are_reported(s: &Scenario) {
    let metric = scraper(s);
    s.create(1);
    s.write(inputs(0..RECORDS, 1));
    let tenants = Tenants::default();
    let member = tenants.run(s, BUDGET);
    until_eq(|| tenants.others(), healthy(0..RECORDS));
    s.exempt(0, 1..15_000);
    s.admin.delete_records(&s.topic, 0, 15_000).unwrap();
    until(|| metric("lost_records_total", "") > Some(0.0));
    until_eq(|| logged(&[&s.group, "to 14999 were deleted before they were read"]).len(), 1);

    tenants.mended.open();
    s.until_commit(0, RECORDS);
    member.stop();
    let calls = BTreeSet::from_iter(s.calls(0));
    assert!((15_000..RECORDS).all(|offset| calls.contains(&offset)));
}

fn parked_records_that_retention_deletes_can_stop_the_consumer(s: &Scenario) {
    s.create(1);
    s.write(inputs(0..RECORDS, 1));
    let tenants = Tenants::default();
    let member = s.member().memory_budget(BUDGET, 0).with(|b| b.out_of_range(OutOfRange::Stop));
    let member = member.run(tenants.clone());
    until_eq(|| tenants.others(), healthy(0..RECORDS));
    s.admin.delete_records(&s.topic, 0, 15_000).unwrap();
    assert_eq!(member.result().unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(s.committed(0), Some(0));
}
