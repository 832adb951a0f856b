//! Each record is downloaded about once, as a proxy in front of the broker counts it.

use lowmark_testkit::{Entry, Guarantee, Input, Scenario, Traffic, on_counted_kafka, until};
use lowmark_tests::{Variant, Worker, WorkerConfig, Workload};

use crate::helpers::*;

on_counted_kafka!(
    a_slow_handler_downloads_nothing_twice,
    stuck_partitions_stop_no_other_and_download_nothing_more,
    new_partitions_do_not_wait_until_the_others_have_worked_off_what_they_fetched,
);

const BUDGET: usize = 16 << 20;
const PARTITIONS: i32 = 200;
/// The size of the producer's batches in the backlog of a slow handler.
const BATCH: usize = 16 << 10;

fn a_slow_handler_downloads_nothing_twice(s: &Scenario, traffic: &Traffic) {
    const RECORDS: i64 = 200;
    const VALUE: usize = 2000;
    s.create(PARTITIONS);
    let inputs = backlog(0..PARTITIONS, RECORDS, |input, n| input.key(n).payload([7; VALUE]));
    s.write_to(&s.topic, inputs, &[("batch.size", &BATCH.to_string())], None);
    let check = |read_ahead| {
        let fetched = traffic.fetched_bytes();
        let is_handled = |entry: &&Entry| matches!(entry, Entry::Ended { finished: true, .. });
        let handled = s.ledger.entries().iter().filter(is_handled).count() * VALUE;
        println!("{fetched} bytes fetched, {handled} handled");
        assert!(fetched <= handled * 3 / 2 + read_ahead, "{fetched} fetched, {handled} handled");
        fetched
    };

    let workload = Workload { memory_budget: BUDGET, handler_time: ms(50), ..Workload::default() };
    let mut worker = start_measured(s, workload);
    for committed in [2000, 12_000] {
        until(|| s.total_committed(PARTITIONS) >= committed);
        check(BUDGET);
    }
    (0..PARTITIONS).for_each(|partition| s.until_commit(partition, RECORDS));
    worker.stop();
    assert!(check(0) >= PARTITIONS as usize * RECORDS as usize * VALUE);
}

/// One batch of each stuck partition is more than twice the budget.
fn stuck_partitions_stop_no_other_and_download_nothing_more(s: &Scenario, traffic: &Traffic) {
    const STUCK: i32 = 40;
    const RECORDS_IN_A_BATCH: i64 = 96;
    const BATCH: usize = 1_000_000;
    s.set_order(lowmark::Order::Partition);
    s.create(STUCK + 1);
    let write_batches = |partitions, batches: i64| {
        let input = |input: Input, _| input.key("one lane").payload([7; 10_000]);
        let inputs = backlog(partitions, batches * RECORDS_IN_A_BATCH, input);
        let count = RECORDS_IN_A_BATCH.to_string();
        s.write_to(
            &s.topic,
            inputs,
            &[("batch.num.messages", &count), ("linger.ms", "60000")],
            None,
        );
    };
    let mut healthy_end = 0;
    let mut run_healthy = |batches| {
        write_batches(STUCK..STUCK + 1, batches);
        healthy_end += batches * RECORDS_IN_A_BATCH;
        s.until_commit(STUCK, healthy_end);
    };
    let let_fetches_pass = || {
        let count = traffic.fetches().len();
        until(|| traffic.fetches().len() >= count + 4);
    };

    write_batches(0..STUCK, 4);
    let workload =
        Workload { memory_budget: BUDGET, held_partitions: STUCK, ..Workload::default() };
    // In key order the lanes would be parked, and their partitions read on.
    let variant = Variant { order: 1, ..Variant::default() };
    let config = WorkerConfig { variant, workload: Some(workload), ..WorkerConfig::new(s) };
    let mut worker = Worker::start(WORKER_PROGRAM, &config);
    until(|| (0..STUCK).all(|partition| s.calls(partition) == [0]));
    run_healthy(10);
    until(|| {
        let before = traffic.fetched_bytes();
        let_fetches_pass();
        traffic.fetched_bytes() < before + 10_000
    });
    let once_stuck = traffic.fetched_bytes();
    assert!(once_stuck <= (STUCK as usize + 10) * BATCH * 3 / 2 + BUDGET, "{once_stuck}");

    (0..5).for_each(|_| run_healthy(2));
    let_fetches_pass();
    let since = traffic.fetched_bytes() - once_stuck;
    println!("{once_stuck} bytes fetched until all were stuck, and {since} for 10 more batches");
    assert!(since <= 10 * BATCH, "{since}");

    worker.release();
    (0..STUCK).for_each(|partition| s.until_commit(partition, 4 * RECORDS_IN_A_BATCH));
    worker.stop();
    println!("{} bytes fetched in all", traffic.fetched_bytes());
}

/// Three partitions fill a member's memory for fetches with minutes of work.
fn new_partitions_do_not_wait_until_the_others_have_worked_off_what_they_fetched(
    s: &Scenario,
    traffic: &Traffic,
) {
    s.disable_checker(Guarantee::NoStall, "it stops long before the end");
    s.create(6);
    let inputs = backlog(0..6, 96 * 10, |input, n| input.key(n).payload([7; 10_000]));
    s.write_to(&s.topic, inputs, &[("batch.num.messages", "96"), ("linger.ms", "60000")], None);
    let start = || {
        let member = s.member().with(|b| b.memory_budget(BUDGET).concurrency(2));
        member.run(async |_| {
            tokio::time::sleep(ms(1000)).await;
            Ok(())
        })
    };
    let (stays, leaves) = (start(), start());
    until(|| [&stays, &leaves].iter().all(|it| it.control.status().partitions.len() == 3));
    until(|| {
        let (before, handled) = (traffic.fetched_bytes(), s.total_committed(6));
        until(|| s.total_committed(6) >= handled + 4);
        traffic.fetched_bytes() < before + 10_000
    });
    leaves.stop();
    until(|| stays.control.status().partitions.len() == 6);
    let calls = || Vec::from_iter((0..6).map(|partition| s.calls(partition).len()));
    let before = calls();
    until(|| calls().iter().zip(&before).all(|(now, before)| now > before));
    let meanwhile = calls().iter().sum::<usize>() - before.iter().sum::<usize>();
    assert!(meanwhile < 30, "{meanwhile} records began first");
    stays.stop();
}
