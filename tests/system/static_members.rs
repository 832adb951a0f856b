//! Members with a `group.instance.id`.

use std::time::Duration;

use lowmark::{Builder, ErrorKind, State};
use lowmark_testkit::{Member, Scenario, logged, on_embedded, on_kafka, until, until_eq};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use crate::helpers::*;

on_kafka!(
    an_evicted_member_commits_nothing,
    a_taken_instance_is_waited_for,
    an_eager_group_reads_what_was_added_while_its_leader_was_away,
    a_cooperative_group_reads_what_was_added_while_its_leader_was_away,
    a_restart_with_another_topic_reads_it,
    a_restart_with_a_topic_that_has_commits_reads_it,
    a_restart_with_a_pattern_reads_its_topic,
    a_partition_in_a_long_drain_is_not_taken_for_unassigned
);
on_embedded!(
    a_member_that_is_fenced_after_an_outage_rejoins_once,
    a_first_join_that_is_fenced_is_repeated,
    a_new_member_is_fenced_once_by_its_dead_predecessor
);

fn instance(member: Member) -> Member {
    member.with(|b| b.set("group.instance.id", "one"))
}

/// The old owner is a static member that a newer process replaces.
fn an_evicted_member_commits_nothing(s: &Scenario) {
    s.create(1);
    s.fill(0, 20);
    let (gate, handler) = holding(|record| record.offset() >= 5);
    let old = instance(s.member()).run(handler);
    s.until_commit(0, 5);
    let new = instance(s.member()).run(succeed);
    s.until_commit(0, 20);
    gate.open();
    let error = old.result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Client);
    assert!(error.to_string().contains("fenced"), "{error}");
    assert_eq!(s.committed(0), Some(20));
    new.stop();
}

fn a_taken_instance_is_waited_for(s: &Scenario) {
    s.create(1);
    let member =
        || instance(s.bare_member()).with(|b| b.topic(&s.topic).set("group.protocol", "consumer"));
    let old = member().run(succeed);
    s.until_commit(0, 0);
    let new = member().run(succeed);
    until(|| new.has_problem("instance ID is still used"));
    assert_eq!(new.control.status().state, State::Starting);
    old.stop();
    s.fill(0, 3);
    s.until_commit(0, 3);
    until_eq(|| new.control.status().problems, [""; 0]);
    new.stop();
}

fn an_eager_group_reads_what_was_added_while_its_leader_was_away(s: &Scenario) {
    grows_during_a_restart(s, "range");
}

fn a_cooperative_group_reads_what_was_added_while_its_leader_was_away(s: &Scenario) {
    grows_during_a_restart(s, "cooperative-sticky");
}

/// Makes the session timeout longer than a restart.
fn with_long_session(member: Member) -> Member {
    instance(member).with(|b| b.set("session.timeout.ms", 45_000))
}

fn grows_during_a_restart(s: &Scenario, assignor: &'static str) {
    let member =
        || with_long_session(s.member()).with(|b| b.set("partition.assignment.strategy", assignor));
    s.create(1);
    s.fill(0, 2);
    let old = member().run(succeed);
    s.until_commit(0, 2);
    old.stop();
    s.grow(2);
    s.fill(1, 3);
    let new = member().run(succeed);
    s.until_commit(1, 3);
    s.fill(0, 1);
    s.until_commit(0, 3);
    new.stop();
    assert_eq!([s.calls(0), s.calls(1)], [[0, 1, 2]; 2]);
    assert_eq!(logged(&[&s.group, "no member has"]).len(), 1);
}

fn a_restart_with_another_topic_reads_it(s: &Scenario) {
    s.create(1);
    restarts_with_more(s, |b| b.topic(&s.topic));
}

fn a_restart_with_a_topic_that_has_commits_reads_it(s: &Scenario) {
    s.create(1);
    s.seed_commit(0, 0, "");
    restarts_with_more(s, |b| b.topic(&s.topic));
}

fn a_restart_with_a_pattern_reads_its_topic(s: &Scenario) {
    s.create(1);
    restarts_with_more(s, |b| b.topic_pattern(&s.topic));
}

fn restarts_with_more(s: &Scenario, more: impl FnOnce(Builder) -> Builder) {
    let first = format!("{}-first", s.topic);
    s.create_topic(&first, 1, &[]);
    s.fill(0, 3);
    let member = || {
        let member = with_long_session(s.bare_member()).timeouts(ms(1000), ms(5000));
        member.with(|b| b.topic(&first))
    };
    let old = member().run(succeed);
    until(|| old.control.status().is_ready());
    old.stop();
    let new = member().with(more).run(succeed);
    s.until_commit(0, 3);
    new.stop();
}

/// The drain is still going on when the new member checks the group for unassigned partitions.
fn a_partition_in_a_long_drain_is_not_taken_for_unassigned(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 1));
    let (gate, handler) = holding(|_| true);
    let old = instance(s.member()).with(|b| b.drain_timeout(Duration::from_secs(7))).run(handler);
    (0..2).for_each(|partition| s.until_commit(partition, 0));
    let new = s.member().with(|b| b.set("group.instance.id", "two")).run(succeed);
    until(|| (0..2).any(|partition| s.committed(partition) == Some(1)));
    gate.open();
    (0..2).for_each(|partition| s.until_commit(partition, 1));
    old.stop();
    new.stop();
    assert_eq!(logged(&[&s.group, "no member has"]), [""; 0]);
}

fn a_member_that_is_fenced_after_an_outage_rejoins_once(s: &Scenario) {
    s.create(1);
    let member = instance(s.member()).run(succeed);
    let answer = |code| s.embedded().fail_next(RDKafkaApiKey::Heartbeat, &[code]);
    let works = |offset| {
        s.fill(0, 1);
        s.until_commit(0, offset);
    };
    works(1);
    answer(Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID);
    until(|| !logged(&[&s.group, "lost: "]).is_empty());
    works(2);
    answer(Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID);
    until(|| !logged(&[&s.group, "joining again"]).is_empty());
    works(3);
    answer(Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID);
    let error = member.result().unwrap_err();
    assert!(error.kind() == ErrorKind::Client && error.to_string().contains("fenced"), "{error}");
    assert_eq!(s.calls(0), [0, 1, 2]);
}

fn a_first_join_that_is_fenced_is_repeated(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    s.embedded().fail_next(RDKafkaApiKey::JoinGroup, &[Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID]);
    let member = instance(s.member()).run(succeed);
    until(|| s.committed(0) == Some(1) || member.control.status().state == State::Stopped);
    member.stop();
    assert_eq!(logged(&[&s.group, "joining again"]).len(), 1);
}

/// The join of a process that was killed can reach the broker after its successor's.
fn a_new_member_is_fenced_once_by_its_dead_predecessor(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    s.embedded().fail_next(RDKafkaApiKey::Heartbeat, &[Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID]);
    let member = instance(s.member()).run(succeed);
    let has_stopped = || member.control.status().state == State::Stopped;
    until(|| !logged(&[&s.group, "joining again"]).is_empty() || has_stopped());
    s.fill(0, 1);
    until(|| s.committed(0) == Some(2) || has_stopped());
    member.stop();
}
