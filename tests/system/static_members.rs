//! Members with a `group.instance.id`.

use lowmark::{ErrorKind, State};
use lowmark_testkit::{Member, Scenario, logged, on_embedded, on_kafka, until, until_eq};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use crate::helpers::*;

on_kafka!(an_evicted_member_commits_nothing, a_taken_instance_is_waited_for);
on_embedded!(
    an_outage_excuses_being_fenced_once,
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

fn an_outage_excuses_being_fenced_once(s: &Scenario) {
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
