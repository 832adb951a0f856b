//! `run_batch`.

use lowmark::{BatchHandler, Batching, ErrorKind, FailedRecords, Failure, Order, Record};
use lowmark_testkit::{
    Gate, Guarantee, Input, Scenario, on_both, on_embedded, on_kafka, until, until_eq,
};

use crate::helpers::*;

on_both!(order_holds_through_mixed_failures, a_poisoned_batch_is_bisected);
on_kafka!(one_busy_partition_of_many_fills_its_batches, a_batch_that_cannot_grow_goes_out);
on_embedded!(
    size_bytes_and_linger_close_a_batch,
    a_short_batch_goes_out_at_shutdown,
    concurrency_counts_batches,
    a_failed_records_lane_runs_again_after_it,
    used_up_attempts_bisect_too,
    the_cause_of_a_stop_is_named,
    failing_a_record_outside_the_batch_fails_the_whole_batch,
    empty_limits_are_refused,
);

/// A handler that records each batch's offsets, and answers as `answer` says.
fn recording_batches(
    answer: fn(&[Record]) -> Result<(), Failure>,
) -> (SharedList<Vec<i64>>, impl BatchHandler) {
    let (batches, inner) = SharedList::new();
    let handler = async move |records: Vec<Record>| {
        inner.push(all(records.iter().map(Record::offset)));
        answer(&records)
    };
    (batches, handler)
}

fn order_holds_through_mixed_failures(s: &Scenario) {
    s.create(3);
    s.write((0..6000).map(|n| Input::to(n % 3).key(n % 40)));
    let member = s.member().with(|b| b.concurrency(4).skip_failed());
    let member = member.run_batch(Batching::new(50, ms(5)), async |records: Vec<Record>| {
        tokio::task::yield_now().await;
        let mut failed = FailedRecords::new();
        for record in &records {
            match (record.offset() % 400, record.attempt()) {
                (7, _) => return Err(Failure::permanent("poison")),
                (11, 1) => return Err("all at once".into()),
                (n, 1) if n % 23 == 0 => failed.push(record, "just this one"),
                _ => {}
            }
        }
        failed.into_result()
    });
    (0..3).for_each(|partition| s.until_commit(partition, 2000));
    member.stop();
}

fn size_bytes_and_linger_close_a_batch(s: &Scenario) {
    s.set_order(Order::Partition);
    s.create(1);
    s.write([1, 1, 1, 1, 60, 60, 500, 1].map(|size| Input::to(0).payload(vec![0; size])));
    let (batches, handler) = recording_batches(|_| Ok(()));
    let member = s.member().paused().run_batch(Batching::new(3, ms(100)).max_bytes(100), handler);
    until_eq(|| member.partition(0, |p| Some(p.buffered)), Some(8));
    member.control.resume();
    s.until_commit(0, 8);
    member.stop();
    assert_eq!(batches.all(), [vec![0, 1, 2], vec![3, 4], vec![5], vec![6], vec![7]]);
}

fn a_short_batch_goes_out_at_shutdown(s: &Scenario) {
    s.create(2);
    s.write([0, 1, 0].map(|partition| Input::to(partition).key("a")));
    let (batches, handler) = recording_batches(|_| Ok(()));
    let member = s.member().paused().run_batch(Batching::new(100, HOUR), handler);
    until_eq(|| member.control.status().partitions.iter().map(|p| p.buffered).sum::<usize>(), 3);
    // `resume` starts workers, which end once the records are in the open batch.
    let tasks = || s.runtime().metrics().num_alive_tasks();
    let without_workers = tasks();
    member.control.resume();
    until(|| tasks() <= without_workers);
    assert_eq!(batches.all().len(), 0);
    member.stop();
    assert_eq!(batches.all(), [[0, 1, 0]]);
    assert_eq!([s.committed(0), s.committed(1)], [Some(2), Some(1)]);
}

fn concurrency_counts_batches(s: &Scenario) {
    s.create(1);
    s.fill(0, 100);
    let gate = Gate::default();
    let inner = gate.clone();
    let member = s.member().with(|b| b.concurrency(3));
    let member = member.run_batch(Batching::new(10, HOUR), async move |_: Vec<Record>| {
        inner.pass().await;
        Ok(())
    });
    until_eq(|| (s.calls(0), member.control.status().busy_slots), (all(0..30), 3));
    gate.open();
    s.until_commit(0, 100);
    member.stop();
}

fn a_failed_records_lane_runs_again_after_it(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a", "a", "b", "a", "b"]));
    let (batches, handler) = recording_batches(|records| {
        let mut failed = FailedRecords::new();
        records
            .iter()
            .filter(|r| (r.offset(), r.attempt()) == (1, 1))
            .for_each(|r| failed.push(r, "once"));
        assert!(records.iter().all(|record| record.attempt() == 1 || record.offset() == 1));
        failed.into_result()
    });
    let member = s.member().run_batch(Batching::new(5, ms(500)), handler);
    s.until_commit(0, 5);
    member.stop();
    assert_eq!(batches.all(), [vec![0, 1, 2, 3, 4], vec![1, 3]]);
}

fn has_5(records: &[Record]) -> bool {
    records.iter().any(|record| record.offset() == 5)
}

fn poisoned(records: &[Record]) -> Result<(), Failure> {
    if has_5(records) { Err(Failure::permanent("poison")) } else { Ok(()) }
}

fn a_poisoned_batch_is_bisected(s: &Scenario) {
    let letters = format!("{}.letters", s.topic);
    s.create(1);
    s.create_topic(&letters, 1, &[]);
    s.write(keyed(0..8));
    let (batches, handler) = recording_batches(poisoned);
    let member =
        s.member().with(|b| b.dead_letter(&*letters)).run_batch(Batching::new(8, HOUR), handler);
    s.until_commit(0, 8);
    member.stop();
    // The halves take slots of their own, so they run in any order.
    let mut batches = batches.all();
    batches.sort();
    assert_eq!(batches, [0..4, 0..8, 4..5, 4..6, 4..8, 5..6, 6..8].map(all));
    assert_eq!(s.admin.read(&letters, 0).unwrap().len(), 1);
}

fn used_up_attempts_bisect_too(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a"; 8]));
    let (batches, handler) =
        recording_batches(|records| if has_5(records) { Err("down".into()) } else { Ok(()) });
    let member = s.member().with(|b| b.max_attempts(2).skip_failed());
    let member = member.run_batch(Batching::new(8, ms(500)), handler);
    s.until_commit(0, 8);
    member.stop();
    let succeeded = batches.all().into_iter().filter(|batch| !batch.contains(&5)).flatten();
    assert_eq!(all(succeeded), [0, 1, 2, 3, 4, 6, 7]);
    assert_eq!(batches.all()[..2], [all(0..8), all(0..8)]);
}

fn the_cause_of_a_stop_is_named(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a"; 8]));
    let error = s
        .member()
        .run_batch(Batching::new(8, HOUR), recording_batches(poisoned).1)
        .result()
        .unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Handler, Some(5)));
    assert_eq!(s.committed(0), Some(5));
}

fn failing_a_record_outside_the_batch_fails_the_whole_batch(s: &Scenario) {
    s.create(1);
    s.fill(0, 2);
    let (batches, handler) = recording_batches(|_| {
        let mut failed = FailedRecords::new();
        failed.push(&Record::builder().offset(99).build(), "which one?");
        failed.into_result()
    });
    let member = s.member().run_batch(Batching::new(2, HOUR), handler);
    until(|| batches.all().len() > 1);
    member.stop();
    assert_eq!(s.committed(0), Some(0));
}

fn empty_limits_are_refused(s: &Scenario) {
    for batching in [Batching::new(0, HOUR), Batching::new(1, HOUR).max_bytes(0)] {
        let error =
            s.member().run_batch(batching, recording_batches(poisoned).1).result().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
    }
}

/// A full batch is larger than an even share of the budget.
fn one_busy_partition_of_many_fills_its_batches(s: &Scenario) {
    s.create(64);
    s.write(backlog(0..1, 30_000, |input, _| input.payload([7; 500])));
    let (sizes, handler) = recording_sizes();
    let member = s.member().run_batch(Batching::new(10_000, HOUR), handler);
    s.until_commit(0, 30_000);
    member.stop();
    assert_eq!(sizes.all(), [10_000; 3]);
}

/// The budget holds fewer than 2,000 of these records, so only the last ones wait for the linger.
fn a_batch_that_cannot_grow_goes_out(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "the last records may wait for the linger");
    s.create(1);
    s.write(backlog(0..1, 10_000, |input, _| input.payload([7; 500])));
    let (sizes, handler) = recording_sizes();
    let member = s.member().memory_budget(1 << 20, 0);
    let member = member.run_batch(Batching::new(10_000, HOUR), handler);
    until(|| s.committed(0) > Some(8000));
    let sizes = sizes.all();
    member.stop();
    assert!(sizes.iter().all(|size| (500..2000).contains(size)), "{sizes:?}");
}

fn recording_sizes() -> (SharedList<usize>, impl BatchHandler) {
    let (sizes, inner) = SharedList::new();
    let handler = async move |records: Vec<Record>| {
        inner.push(records.len());
        Ok(())
    };
    (sizes, handler)
}
