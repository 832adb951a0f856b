//! Where a partition without a commit starts, and what a commit means on a mirror.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::{ErrorKind, Order, Record, Start};
use lowmark_core::{Checkpoint, Notes, Span, TopicId};
use lowmark_testkit::{
    Broker, Guarantee, Input, Member, Scenario, logged, on_kafka, until, until_eq,
};
use rdkafka::consumer::Consumer as _;

use crate::helpers::*;

on_kafka!(
    latest_reads_a_partition_that_was_added_while_the_group_was_stopped,
    latest_does_the_same_under_the_consumer_protocol,
    latest_reads_a_matching_topic_that_is_newer_than_the_group,
    latest_starts_an_old_topic_that_is_newly_named_at_its_end,
    a_commit_that_was_copied_from_another_cluster_counts,
    latest_reads_an_open_transaction_whole,
    latest_without_isolation_starts_at_the_end,
    a_start_time_in_the_future_is_waited_for,
    a_mirror_goes_on_from_the_commit,
    a_mirror_that_is_not_named_counts_as_recreated,
    a_mirror_that_is_behind_stops_the_consumer,
);

fn add_a_partition_while_stopped(s: &Scenario, member: impl Fn() -> Member) {
    s.create(2);
    s.fill(1, 3);
    s.exempt(1, 0..3);
    let first = member().with(|b| b.start(Start::Latest)).run(succeed);
    s.until_commit(1, 3);
    first.stop();

    s.grow(3);
    s.fill(2, 5);
    let second = member().with(|b| b.start(Start::Latest)).run(succeed);
    s.until_commit(2, 5);
    second.stop();
    assert_eq!((s.calls(1), s.calls(2)), (vec![], all(0..5)));
}

fn latest_reads_a_partition_that_was_added_while_the_group_was_stopped(s: &Scenario) {
    add_a_partition_while_stopped(s, || s.member());
}

fn latest_does_the_same_under_the_consumer_protocol(s: &Scenario) {
    let member = || s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer"));
    add_a_partition_while_stopped(s, member);
}

/// Runs a group at `Latest` on a topic with three old records, and then makes another with five.
fn add_a_topic_while_stopped(s: &Scenario, first: Member, second: Member) -> Vec<i64> {
    s.create(1);
    s.admin.write(&s.topic, vec![Input::to(0); 3], &[], None).unwrap();
    let first = first.with(|b| s.classic(b).start(Start::Latest)).start(|it| it.run(succeed));
    s.until_commit(0, 3);
    first.stop();

    let other = format!("{}2", s.topic);
    s.create_topic(&other, 1, &[]);
    s.admin.write(&other, vec![Input::to(0); 5], &[], None).unwrap();
    let (calls, inner) = SharedList::new();
    let handler = async move |record: Record| {
        inner.push(record.offset());
        Ok(())
    };
    let second = second.with(|b| s.classic(b).start(Start::Latest).concurrency(1));
    let second = second.start(|consumer| consumer.run(handler));
    until_eq(|| s.admin.committed(&s.group, &other, 1).unwrap(), [Some(5)]);
    second.stop();
    calls.all()
}

fn latest_reads_a_matching_topic_that_is_newer_than_the_group(s: &Scenario) {
    let member = || s.bare_member().with(|b| b.topic_pattern(format!("{}.*", s.topic)));
    assert_eq!(add_a_topic_while_stopped(s, member(), member()), all(0..5));
}

fn latest_starts_an_old_topic_that_is_newly_named_at_its_end(s: &Scenario) {
    let second = s.member().with(|b| b.topic(format!("{}2", s.topic)));
    assert_eq!(add_a_topic_while_stopped(s, s.member(), second), [0; 0]);
}

/// MirrorMaker 2 translates the offset, and copies the metadata as it is.
fn a_commit_that_was_copied_from_another_cluster_counts(s: &Scenario) {
    let mut metadata = String::new();
    Scenario::run(Broker::embedded(), |first| {
        first.create(1);
        first.fill(0, 500);
        let member = first.member().run(succeed);
        first.until_commit(0, 500);
        member.stop();
        let mut partitions = rdkafka::TopicPartitionList::new();
        partitions.add_partition(&first.topic, 0);
        let commits =
            first.admin.consumer(&first.group).unwrap().committed_offsets(partitions, HOUR);
        metadata = commits.unwrap().elements()[0].metadata().to_owned();
    });
    assert!(Checkpoint::decode(metadata.as_bytes()).unwrap().topic_id.is_some());
    s.create(1);
    s.fill(0, 503);
    s.seed_commit(0, 500, &metadata);
    let member = s.member().run(succeed);
    s.until_commit(0, 503);
    member.stop();
    assert_eq!((s.calls(0), logged(&[&s.group])), (all(500..503), vec![]));
}

/// Starts at `Latest` while a transaction has two of its three records, and returns the calls.
fn start_in_a_transaction(s: &Scenario, isolation: &str, start: i64) -> Vec<i64> {
    s.create(1);
    s.fill(0, 4);
    s.exempt(0, 0..start);
    let producer = s.admin.producer(&s.topic, &[("transactional.id", &s.group)]).unwrap();
    producer.begin_transaction().unwrap();
    producer.write(&s.topic, vec![Input::to(0); 2]).unwrap();
    let member = s.member().with(|b| b.start(Start::Latest).set("isolation.level", isolation));
    let member = member.run(succeed);
    s.until_commit(0, start);
    producer.write(&s.topic, [Input::to(0)]).unwrap();
    producer.end_transaction(true).unwrap();
    s.until_commit(0, 8);
    member.stop();
    s.expect_log_contents(0);
    s.calls(0)
}

fn latest_reads_an_open_transaction_whole(s: &Scenario) {
    assert_eq!(start_in_a_transaction(s, "read_committed", 4), [4, 5, 6]);
}

fn latest_without_isolation_starts_at_the_end(s: &Scenario) {
    assert_eq!(start_in_a_transaction(s, "read_uncommitted", 6), [6]);
}

fn a_start_time_in_the_future_is_waited_for(s: &Scenario) {
    s.create(1);
    s.exempt(0, 0..2);
    let start = SystemTime::now() + HOUR / 2;
    let member = || s.member().with(|b| b.start(Start::At(start))).run(succeed);
    for _restart in 0..2 {
        let early = member();
        until(|| early.control.status().is_ready());
        s.fill(0, 1);
        early.stop();
    }
    assert_eq!(s.committed(0), None);

    let member = member();
    until(|| member.control.status().is_ready());
    let timestamp = Some(start.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
    s.write([Input { timestamp, ..Input::to(0) }, Input::to(0)]);
    s.until_commit(0, 4);
    member.stop();
    assert_eq!(s.calls(0), [2, 3]);
}

const FIRST_ID: &str = "AAAAAAAAAAAAAAAAAAAABw";

/// A commit at 5 from a topic with another id and other leader epochs, which also claims 7 and 8.
fn commit_on_the_first_cluster(s: &Scenario, records: usize) {
    s.create(1);
    s.fill(0, records);
    let (finished, lanes) = (vec![Span { start: 7, end: 9, epoch: 12 }], Vec::new());
    let (order, topic_id, notes) = (Order::Key, Some(TopicId(7)), Notes::default());
    s.exempt(0, 7..9);
    let checkpoint = Checkpoint { offset: 5, order, topic_id, finished, lanes, notes };
    s.seed_commit(0, 5, &checkpoint.encode(4096).text);
}

fn a_mirror_goes_on_from_the_commit(s: &Scenario) {
    commit_on_the_first_cluster(s, 10);
    // The first member adopts the id, and the second needs no setting.
    let first = s.member().with(|b| b.mirror_of(FIRST_ID)).run(stuck_on(|r| r.offset() == 6));
    s.until_checkpoint(0, 6, 7..10);
    first.stop();
    let second = s.member().run(succeed);
    s.until_commit(0, 10);
    second.stop();
    assert_eq!(s.calls(0), [5, 6, 6, 9]);
}

fn a_mirror_that_is_not_named_counts_as_recreated(s: &Scenario) {
    s.disable_checker(Guarantee::NoNeedlessReplay, "the topic counts as a new one");
    s.disable_checker(Guarantee::Fenced, "the commit may fall");
    commit_on_the_first_cluster(s, 10);
    let member = s.member().with(|b| b.mirror_of("AAAAAAAAAAAAAAAAAAAACA")).run(succeed);
    until_eq(|| s.calls(0), all(0..10));
    member.stop();
    assert_eq!(logged(&[&s.group, "recreated", "`mirror_of`"]).len(), 1);
}

fn a_mirror_that_is_behind_stops_the_consumer(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "it stops");
    // It has the committed offset, and not all that the checkpoint claims.
    commit_on_the_first_cluster(s, 6);
    let error = s.member().with(|b| b.mirror_of(FIRST_ID)).run(succeed).result().unwrap_err();
    assert_eq!((error.kind(), s.calls(0)), (ErrorKind::OutOfRange, vec![]));
    assert!(error.to_string().contains("ends at offset 6"), "{error}");
}
