//! What `build` refuses, and how it says so.

use std::time::Duration;

use lowmark::{Builder, Consumer, DeadLetter, ErrorKind, Record, State};

/// Nothing here connects to it.
const BROKERS: &str = "127.0.0.1:9";

fn valid() -> Builder {
    Consumer::builder(BROKERS, "billing").topic("orders")
}

#[track_caller]
fn assert_refused(builder: Builder, cause: &str) {
    let error = builder.build().unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn a_property_that_breaks_a_guarantee_is_refused_under_every_name() {
    for (name, value, reason) in [
        ("enable.auto.commit", "true", "have not finished"),
        ("auto.commit.enable", "1", "have not finished"),
        ("auto.offset.reset", "latest", "use `start`"),
        ("topic.auto.offset.reset", "earliest", "use `start`"),
        ("group.id", "other", "`Consumer::builder`"),
        ("metadata.broker.list", BROKERS, "`Consumer::builder`"),
    ] {
        assert_refused(valid().set(name, value), reason);
    }
    assert_refused(valid().dead_letter(DeadLetter::topic("dead").set("acks", 1)), "can be lost");
    drop(valid().set("enable.auto.commit", "FALSE").build().unwrap());
}

#[test]
fn the_clients_own_errors_are_named() {
    assert_refused(valid().set("sesion.timeout.ms", 1), "sesion.timeout.ms");
    assert_refused(valid().set("session.timeout.ms", "soon"), "session.timeout.ms");
    assert_refused(valid().set("client.id", "a\0b"), "NUL");
    let conflict = valid().set("group.protocol", "consumer").set("session.timeout.ms", 9000);
    assert_refused(conflict, "session.timeout.ms");
}

#[test]
fn names_are_checked() {
    let bare = || Consumer::builder(BROKERS, "billing");
    assert_refused(Consumer::builder(" , ", "billing").topic("orders"), "brokers is empty");
    assert_refused(Consumer::builder(BROKERS, " ").topic("orders"), "name is empty");
    assert_refused(Consumer::builder(BROKERS, "g".repeat(32_768)).topic("orders"), "32,767");
    assert_refused(bare(), "nothing to read");
    for topic in ["", "..", "two words", "a\0b", "^orders", "é", &"t".repeat(250)] {
        assert_refused(bare().topic(topic), "is not a topic name");
    }
    assert_refused(bare().topic_pattern("orders-[0-9"), "\"orders-[0-9\" is not valid");
    assert_refused(bare().topic("t").mirror_of("orders"), "has 22 characters");
    assert_refused(bare().topic_pattern(""), "topic_pattern is empty");
    assert_refused(bare().topic("a").priority("a", 0), "the priority of \"a\" must be at least 1");
    assert_refused(
        bare().topic("a").priority("b", 2),
        "\"b\" has a priority, but is not among the topics",
    );
    assert_refused(bare().partitions("orders", [-1]), "negative");
    assert_refused(valid().partitions("other", [0]), "cannot be combined");
    assert_refused(valid().dead_letter("orders"), "also consumed");
}

#[test]
fn numbers_are_checked() {
    let (zero, second) = (Duration::ZERO, Duration::from_secs(1));
    assert_refused(valid().concurrency(0), "concurrency");
    assert_refused(valid().memory_budget(0), "memory_budget");
    assert_refused(valid().rate_limit(0), "rate_limit");
    assert_refused(valid().max_attempts(0), "max_attempts");
    assert_refused(valid().backoff(second, zero), "above its cap");
    assert_refused(valid().checkpoint_limit(32_768), "checkpoint_limit");
    assert_refused(valid().commit_interval(zero), "commit_interval");
    assert_refused(valid().handler_timeout(zero), "handler_timeout");
    assert_refused(valid().oauth_token(async || Err("unused".into())), "OAUTHBEARER");
    let endless = valid().handler_timeout(Duration::MAX).commit_interval(Duration::MAX);
    drop(endless.concurrency(usize::MAX).memory_budget(usize::MAX).build().unwrap());
}

#[test]
fn a_rebalances_deadlines_must_fit_in_the_poll_interval() {
    let within = |ms: u32| valid().set("session.timeout.ms", 6000).set("max.poll.interval.ms", ms);
    drop(within(16_000).build().unwrap());
    assert_refused(within(15_999), "max.poll.interval.ms");
    assert_refused(within(16_000).on_revoke(async |_| Ok(())), "can take 26s");
    assert_refused(valid().drain_timeout(Duration::MAX), "max.poll.interval.ms");
}

#[test]
fn secrets_and_payloads_stay_out_of_debug_output() {
    let letters = DeadLetter::topic("dead").set("sasl.password", "hunter2");
    let builder = valid().set("security.protocol", "sasl_plaintext").set("sasl.mechanism", "PLAIN");
    let builder =
        builder.set("sasl.username", "ann").set("sasl.password", "hunter2").dead_letter(letters);
    let record = Record::builder().key("hunter2").payload("hunter2").header("a", "hunter2").build();
    let texts =
        [format!("{builder:?}"), format!("{:?}", builder.build().unwrap()), format!("{record:?}")];
    assert!(texts[0].contains("sasl.password") && texts[2].contains("offset"));
    assert!(!texts.concat().contains("hunter2") && !texts[2].contains("104"), "{texts:?}");
}

#[tokio::test]
async fn control_works_before_the_run_and_after_a_drop() {
    let consumer = valid().build().unwrap();
    let control = consumer.control();
    assert_eq!(control.status().state, State::Starting);
    assert!(control.commit().await.unwrap().offsets.is_empty());
    assert_eq!(control.set_concurrency(0).unwrap_err().kind(), ErrorKind::Config);
    drop(consumer);
    control.stopped().await;
    assert_eq!(control.status().state, State::Stopped);
    assert_eq!(control.commit().await.unwrap_err().kind(), ErrorKind::Stopped);
}
