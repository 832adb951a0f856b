//! Positions that the log no longer has: retention, recreation and truncation.

use lowmark::{ErrorKind, Order, OutOfRange};
use lowmark_testkit::{
    Broker, Guarantee, Input, Kafka, KafkaOptions, Scenario, logged, on_kafka, until, until_eq,
};

use crate::helpers::*;

on_kafka!(
    a_commit_beyond_the_end_starts_over,
    retention_that_passed_the_commit_is_reported,
    retention_can_stop_the_consumer,
    buffered_records_run_after_retention_deletes_them,
    retention_under_the_eager_protocol,
    a_recreated_topic_runs_from_its_start,
    a_commit_from_an_earlier_topic_is_ignored,
);

fn a_commit_beyond_the_end_starts_over(s: &Scenario) {
    s.create(1);
    s.seed_commit(0, 50, "");
    s.expect_truncation(0, 0);
    s.fill(0, 3);
    let member = s.member().run(succeed);
    s.until_commit(0, 3);
    member.stop();
    assert_eq!(logged(&[&s.topic, "the log was cut below offset 50"]).len(), 1);
}

fn expire(s: &Scenario) {
    s.create(1);
    s.fill(0, 20);
    s.exempt(0, 0..10);
    s.seed_commit(0, 3, &checkpoint(3, Order::Key, &[(5, 5)]));
    s.admin.delete_records(&s.topic, 0, 10).unwrap();
}

fn retention_that_passed_the_commit_is_reported(s: &Scenario) {
    let metric = scraper(s);
    expire(s);
    let member = s.member().run(succeed);
    s.until_commit(0, 20);
    member.stop();
    assert_eq!(s.calls(0), all(10..20));
    assert_eq!(logged(&[&s.topic, "offsets 3 to 9 were deleted"]).len(), 1);
    assert_eq!(
        [metric("lost_records_total", ""), metric("resets_total", "")],
        [Some(7.0), Some(1.0)]
    );
}

fn retention_can_stop_the_consumer(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "it stops");
    expire(s);
    let error =
        s.member().with(|b| b.out_of_range(OutOfRange::Stop)).run(succeed).result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.to_string().contains("offsets 3 to 9"), "{error}");
    assert_eq!((s.committed(0), s.calls(0)), (Some(3), vec![]));
}

fn buffered_records_run_after_retention_deletes_them(s: &Scenario) {
    delete_records_while_running(s, &[]);
}

fn retention_under_the_eager_protocol(s: &Scenario) {
    delete_records_while_running(s, &[("partition.assignment.strategy", "range")]);
}

fn delete_records_while_running(s: &Scenario, properties: &[(&str, &str)]) {
    // Partition order parks nothing, so what was read stays in memory.
    s.set_order(Order::Partition);
    let member = s.member().with(|b| properties.iter().fold(b, |b, (name, to)| b.set(*name, to)));
    s.create(2);
    let inputs = (0..4000).map(|n| Input::to(n % 2).key("one lane").payload([0; 1000]));
    s.write_to(&s.topic, inputs, &[("batch.size", "16384")], None);
    let (gate, handler) = holding(|record| record.offset() == 0);
    // The fetcher must not have the whole log already.
    let member = member.with(|b| b.set("max.partition.fetch.bytes", 64 << 10));
    let member = member.memory_budget(128 << 10, 0).run(handler);
    until(|| member.partition(0, |p| Some(p.buffered)) > Some(50));
    s.exempt(0, 50..1900);
    s.admin.delete_records(&s.topic, 0, 1900).unwrap();
    gate.open();
    (0..2).for_each(|partition| s.until_commit(partition, 2000));
    member.stop();

    let (early, late): (Vec<_>, Vec<_>) = s.calls(0).into_iter().partition(|&offset| offset < 1900);
    assert_eq!((&early, late), (&all(0..early.len() as i64), all(1900..2000)));
    let lost = format!("offsets {} to 1899 were deleted", early.len());
    assert_eq!(logged(&[&s.topic, &lost]).len(), 1);
    assert!(s.calls(1) == all(0..2000));
}

fn recreate(s: &Scenario) {
    s.expect_truncation(0, 0);
    s.admin.delete_topic(&s.topic).unwrap();
    until(|| !s.admin.topics().unwrap().contains(&s.topic));
    s.create(1);
    s.fill(0, 15);
}

fn a_recreated_topic_runs_from_its_start(s: &Scenario) {
    for (guarantee, reason) in [
        (
            Guarantee::NoSkip,
            "until the new id is seen, 10 to 14 may run and be committed under the old one",
        ),
        (Guarantee::Fenced, "and the commit then falls"),
        (Guarantee::NoNeedlessReplay, "and they run again"),
    ] {
        s.disable_checker(guarantee, reason);
    }
    s.create(1);
    s.fill(0, 10);
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0])).run(succeed);
    s.until_commit(0, 10);
    recreate(s);
    until(|| {
        (0..15)
            .all(|n| s.calls(0).iter().filter(|&&offset| offset == n).count() > usize::from(n < 10))
    });
    s.until_commit(0, 15);
    member.stop();
    assert_eq!(logged(&[&s.topic, "the topic was recreated"]).len(), 1);
}

fn a_commit_from_an_earlier_topic_is_ignored(s: &Scenario) {
    use rdkafka::consumer::Consumer;
    s.create(1);
    s.fill(0, 10);
    let member = s.member().run(succeed);
    s.until_commit(0, 10);
    member.stop();
    let mut list = rdkafka::TopicPartitionList::new();
    list.add_partition(&s.topic, 0);
    let old = s.admin.consumer(&s.group).unwrap().committed_offsets(list, HOUR).unwrap();

    // The broker drops a deleted topic's commits, but a late one can follow.
    recreate(s);
    s.admin.commit(&s.group, &s.topic, 0, 10, old.elements()[0].metadata()).unwrap();
    let member = s.member().run(succeed);
    s.until_commit(0, 15);
    member.stop();
    assert_eq!(s.calls(0).len(), 25);
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn truncation_runs_every_new_record() {
    let mut kafka = Kafka::start(KafkaOptions::default()).unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| truncate_under_consumers(s, &mut kafka));
}

fn truncate_under_consumers(s: &Scenario, kafka: &mut Kafka) {
    let fixed =
        |numbers: &[i32]| s.bare_member().with(|b| b.partitions(&s.topic, numbers.to_vec()));
    // 0 is refilled short of its commit and 1 past it. 2 is cut under its checkpoint. 3 is cut
    // under a running consumer, and 4 is not cut.
    s.create(5);
    for (partition, kept, lost) in [(0, 6, 4), (1, 6, 4), (2, 120, 81), (3, 6, 4), (4, 6, 4)] {
        s.fill(partition, kept);
        s.fill(partition, lost);
    }
    let stopped = fixed(&[0, 1, 2, 4]).run(stuck_on(|r| (100..150).contains(&r.offset())));
    let running = fixed(&[3]).run(stuck_on(|record| record.offset() == 2));
    [0, 1, 4].into_iter().for_each(|partition| s.until_commit(partition, 10));
    s.until_checkpoint(2, 100, 150..=200);
    s.until_checkpoint(3, 2, 3..10);
    stopped.stop();
    s.disable_checker(
        Guarantee::NoSkip,
        "old checkpoints stay until the consumer finds that their epochs diverge",
    );
    s.disable_checker(Guarantee::NoNeedlessReplay, "the checker believes those old checkpoints");

    let cuts = [(0, 6), (1, 6), (2, 120), (3, 6)];
    cuts.iter().for_each(|&(partition, from)| s.expect_truncation(partition, from));
    kafka.truncate_logs(&s.topic, &cuts).unwrap();
    for (partition, count) in [(0, 3), (1, 9), (2, 100), (3, 9), (4, 1)] {
        s.fill(partition, count);
    }
    until_eq(|| s.calls(3).len(), 10 + 1 + 9);
    s.until_checkpoint(3, 2, 3..15);
    running.stop();

    // The first restart reads no further than 100.
    let first = fixed(&[2]).memory_budget(1, 1000).run(stuck_on(|record| record.offset() == 100));
    until_eq(|| first.partition(2, |p| Some(p.failing)), Some(1));
    futures::executor::block_on(first.control.commit()).unwrap();
    first.stop();
    let second = fixed(&[0, 1, 2, 4]).run(succeed);
    for (partition, end) in [(0, 9), (1, 15), (2, 220), (4, 11)] {
        s.until_commit(partition, end);
    }
    second.stop();

    let sorted = |parts: &[std::ops::Range<i64>]| {
        let mut offsets = all(parts.iter().cloned().flatten());
        offsets.sort();
        offsets
    };
    assert_eq!(s.calls(0), sorted(&[0..10, 6..9]));
    assert_eq!(s.calls(1), sorted(&[0..10, 6..15]));
    assert_eq!(s.calls(2), sorted(&[0..201, 100..101, 100..220]));
    assert_eq!(s.calls(3), sorted(&[0..10, 2..3, 6..15]));
    assert_eq!(s.calls(4), all(0..11));
}
