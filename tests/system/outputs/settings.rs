//! What exactly once refuses, and what at least once takes.

use lowmark::{Builder, DeadLetter, Error, ErrorKind, MemoryStore};
use lowmark_testkit::{Broker, JavaClient, OldKafka, on_embedded, on_kafka};

use super::*;
use crate::helpers::checkpoint;

on_embedded!(what_cannot_keep_the_promise_is_refused, at_least_once_works_with_an_offset_store);
on_kafka!(
    a_checkpoint_that_cannot_be_used_stops_the_consumer,
    a_timeout_over_the_brokers_limit_is_named
);

#[track_caller]
fn expect(result: Result<(), Error>, kind: ErrorKind, reason: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(reason), "{error:?}");
}

fn what_cannot_keep_the_promise_is_refused(s: &Scenario) {
    prepare(s, 1, 5);
    let refused = |change: fn(Builder) -> Builder, output, reason| {
        expect(run(s.member().with(change), output, forward).result(), ErrorKind::Config, reason);
    };
    let (exactly, at_least) = (Output::exactly_once, Output::at_least_once);
    refused(|b| b, exactly(), "the embedded broker");
    refused(|b| b.offset_store(MemoryStore::new()), exactly(), "offset_store");
    refused(|b| b.set("isolation.level", "read_uncommitted"), exactly(), "read_uncommitted");
    refused(Builder::manual_commits, exactly(), "manual_commits");
    refused(|b| b.dead_letter(DeadLetter::topic("d").set("linger.ms", 1)), exactly(), "DeadLetter");
    refused(|b| b, exactly().set("bootstrap.servers", "127.0.0.1:1"), "the consumer's cluster");
    refused(|b| b, exactly().set("acks", 1), "acks must be `all`");
    refused(|b| b, at_least().set("transactional.id", "t"), "only `Output::exactly_once`");
    refused(|b| b, at_least().set("enable.idempotence", false), "order");
    refused(|b| b, at_least().set("no.such", 1), "no.such");
    refused(|b| b, at_least().set("queue.buffering.max.kbytes", 1), "the memory budget");
    refused(|b| b, at_least().set("debug", "msg"), "debug is refused: it has no effect");
    for name in ["sasl.password", "ssl.ca.location", "https.ca.pem"] {
        refused(|b| b, at_least().set(name, "x"), "make no use of it");
    }
    refused(|b| b, at_least().set("compression.level", 13), "not a level of the codec");
    refused(|b| b, exactly().set("linger.ms", 5), "commit_interval");
    assert_eq!(s.outputs(), []);
}

fn at_least_once_works_with_an_offset_store(s: &Scenario) {
    prepare(s, 2, 50);
    let member = run(
        s.member().with(|b| b.offset_store(MemoryStore::new())),
        Output::at_least_once(),
        forward,
    );
    finish(s, [member], (2, 50)).assert_exactly_once();
}

fn a_checkpoint_that_cannot_be_used_stops_the_consumer(s: &Scenario) {
    prepare(s, 1, 20);
    let unordered = checkpoint(0, Order::Unordered, &[(4, 5)]);
    for (metadata, why) in [
        (&*unordered, "a looser order"),
        ("lowmark9:later", "version is unknown"),
        ("lowmark1:AAAA", "damaged"),
    ] {
        s.seed_commit(0, 0, metadata);
        expect(run(s.member(), Output::exactly_once(), forward).result(), ErrorKind::Output, why);
    }
    assert_eq!(s.outputs(), []);
    s.seed_commit(0, 0, "another client's");
    finish(s, [run(s.member(), Output::exactly_once(), forward)], (1, 20)).assert_exactly_once();
}

fn a_timeout_over_the_brokers_limit_is_named(s: &Scenario) {
    prepare(s, 1, 1);
    let output = Output::exactly_once().set("transaction.timeout.ms", 3_600_000);
    expect(
        run(s.member(), output, forward).result(),
        ErrorKind::Config,
        "transaction.max.timeout.ms",
    );
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_broker_that_fences_no_generation_is_refused() {
    let kafka = OldKafka::start("2.1.0").unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        JavaClient::start(&s.brokers).unwrap().create_topic(&s.topic, 1, &[1], &[]).unwrap();
        expect(
            run(s.member(), Output::exactly_once(), forward).result(),
            ErrorKind::Config,
            "Kafka 2.5",
        );
    });
}
