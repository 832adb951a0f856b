//! A consumer that cannot start returns an error that names the cause.

use lowmark::{Builder, ErrorKind, State};
use lowmark_testkit::{Scenario, on_both, on_embedded, on_kafka, until};

use crate::helpers::*;

on_both!(a_missing_partition_is_named);
on_embedded!(
    an_unreachable_broker_is_named,
    a_late_broker_is_waited_for,
    a_shutdown_ends_the_wait,
    a_listeners_name_before_a_broker_is_dropped
);
on_kafka!(a_missing_topic_is_named, a_late_topic_is_waited_for, the_brokers_refusal_is_named);

#[track_caller]
fn expect(s: &Scenario, settings: impl FnOnce(Builder) -> Builder, kind: ErrorKind, text: &str) {
    let member = s.bare_member().with(|b| settings(b.startup_timeout(ms(4000))));
    let error = member.run(succeed).result().unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

fn a_missing_topic_is_named(s: &Scenario) {
    expect(
        s,
        |b| b.topic(&s.topic),
        ErrorKind::MissingTopic,
        &format!("topic {:?} does not exist", s.topic),
    );
}

fn a_missing_partition_is_named(s: &Scenario) {
    s.create(2);
    expect(
        s,
        |b| b.partitions(&s.topic, [1, 2]),
        ErrorKind::MissingTopic,
        "has no partition 2: it has 2",
    );
}

fn an_unreachable_broker_is_named(s: &Scenario) {
    s.embedded().set_up(false).unwrap();
    expect(s, |b| b.topic(&s.topic), ErrorKind::Unreachable, "Connection refused");
}

fn a_listeners_name_before_a_broker_is_dropped(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    s.route_to(format!("INTERNAL://{}", s.brokers));
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0])).run(succeed);
    s.until_commit(0, 1);
    member.stop();
}

fn the_brokers_refusal_is_named(s: &Scenario) {
    s.create(1);
    let settings = |b: Builder| {
        b.topic(&s.topic).set("session.timeout.ms", 500).set("heartbeat.interval.ms", 100)
    };
    expect(s, settings, ErrorKind::Config, "Invalid session timeout");
}

fn a_late_broker_is_waited_for(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    s.embedded().set_up(false).unwrap();
    let member = s.member().run(succeed);
    until(|| member.has_problem("Connection refused"));
    assert_eq!(member.control.status().state, State::Starting);
    s.embedded().set_up(true).unwrap();
    s.until_commit(0, 1);
    member.stop();
}

fn a_late_topic_is_waited_for(s: &Scenario) {
    let member = s.member().run(succeed);
    until(|| member.has_problem("does not exist"));
    s.create(1);
    s.fill(0, 1);
    s.until_commit(0, 1);
    member.stop();
}

fn a_shutdown_ends_the_wait(s: &Scenario) {
    s.embedded().set_up(false).unwrap();
    let member = s.member().timeouts(ms(100), ms(1000)).run(succeed);
    until(|| member.has_problem("Connection refused"));
    member.stop();
}
