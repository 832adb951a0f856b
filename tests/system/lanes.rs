//! What runs together, and what waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use lowmark::{Order, Record};
use lowmark_testkit::{Input, Scenario, on_both, on_embedded, until_eq};

use crate::helpers::*;

on_both!(
    key_order_holds_through_retries,
    partition_order_runs_one_at_a_time,
    null_keys_run_together_and_empty_ones_do_not
);
on_embedded!(
    unordered_ignores_keys,
    a_held_record_holds_back_only_its_key,
    slow_handlers_fill_every_slot_and_no_more,
    slots_are_shared_evenly_among_partitions,
    handlers_that_burn_cpu_use_every_thread,
);

async fn uneven(record: Record) -> Result<(), lowmark::Failure> {
    let mut random =
        fastrand::Rng::with_seed(record.offset() as u64 * 8 + u64::from(record.attempt()));
    if random.u8(..4) == 0 {
        tokio::time::sleep(ms(random.u64(..3))).await;
    }
    if random.u8(..10) == 0 { Err("a passing fault".into()) } else { Ok(()) }
}

fn run_uneven(s: &Scenario, each: i32) {
    s.create(3);
    s.write((0..3 * each).map(|n| Input::to(n % 3).key(n % 50)));
    let member = s.member().run(uneven);
    (0..3).for_each(|partition| s.until_commit(partition, each.into()));
    member.stop();
}

fn key_order_holds_through_retries(s: &Scenario) {
    run_uneven(s, 3000);
}

fn partition_order_runs_one_at_a_time(s: &Scenario) {
    s.set_order(Order::Partition);
    run_uneven(s, 300);
}

/// Holds every record, and expects exactly these to start.
fn expect_together(s: &Scenario, offsets: &[i64], end: i64) {
    let (gate, handler) = holding(|_| true);
    let member = s.member().run(handler);
    until_eq(|| member.partition(0, |p| Some(p.buffered)), Some(end as usize));
    until_eq(|| s.calls(0), offsets);
    assert_eq!(member.control.status().busy_slots, offsets.len());
    gate.open();
    s.until_commit(0, end);
    member.stop();
}

fn null_keys_run_together_and_empty_ones_do_not(s: &Scenario) {
    s.create(1);
    s.write(vec![Input::to(0); 3].into_iter().chain(keyed(["", ""])));
    expect_together(s, &[0, 1, 2, 3], 5);
}

fn unordered_ignores_keys(s: &Scenario) {
    s.set_order(Order::Unordered);
    s.create(1);
    s.write(keyed(["a"; 4]));
    expect_together(s, &[0, 1, 2, 3], 4);
}

fn a_held_record_holds_back_only_its_key(s: &Scenario) {
    s.create(1);
    s.write(keyed((0..20_000).map(|n| if n < 10_000 { 0 } else { n })));
    let (gate, handler) = holding(|record| record.offset() == 0);
    let member = s.member().with(|b| b.concurrency(2)).run(handler);
    s.until_checkpoint(0, 0, 10_000..20_000);
    gate.open();
    s.until_commit(0, 20_000);
    member.stop();
}

fn slow_handlers_fill_every_slot_and_no_more(s: &Scenario) {
    s.create(1);
    s.fill(0, 12_000);
    let (gate, handler) = holding(|_| true);
    let member = s.member().with(|b| b.concurrency(10_000)).run(handler);
    until_eq(|| member.partition(0, |p| Some(p.buffered)), Some(12_000));
    until_eq(|| s.calls(0) == all(0..10_000), true);
    gate.open();
    s.until_commit(0, 12_000);
    member.stop();
}

fn slots_are_shared_evenly_among_partitions(s: &Scenario) {
    s.create(3);
    [100, 100, 1].into_iter().zip(0..).for_each(|(count, partition)| s.fill(partition, count));
    let (gate, handler) = holding(|_| true);
    let member = s.member().paused().with(|b| b.concurrency(9)).run(handler);
    until_eq(|| member.control.status().partitions.iter().map(|p| p.buffered).sum::<usize>(), 201);
    member.control.resume();
    until_eq(|| [0, 1, 2].map(|partition| s.calls(partition)), [all(0..4), all(0..4), all(0..1)]);
    gate.open();
    (0..2).for_each(|partition| s.until_commit(partition, 100));
    member.stop();
}

fn handlers_that_burn_cpu_use_every_thread(s: &Scenario) {
    s.create(1);
    s.fill(0, 2);
    let arrived = Arc::new(AtomicUsize::new(0));
    let member = s.member().run(async move |_: Record| {
        arrived.fetch_add(1, SeqCst);
        // Neither returns, nor yields, until the other runs on the second thread.
        until_eq(|| arrived.load(SeqCst), 2);
        Ok(())
    });
    s.until_commit(0, 2);
    member.stop();
}
