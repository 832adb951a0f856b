//! Settings from an ordinary client's properties. The examples' tests read them from the environment.

use lowmark::{Builder, End, Error, ErrorKind, Order, Record, Start};
use lowmark_testkit::{Scenario, logged, on_both, until, until_eq};

use crate::helpers::*;

on_both!(a_java_consumers_properties_take_effect);

/// Nothing here connects to the address.
fn build(more: &[(&str, &str)]) -> Result<(), Error> {
    let base = [("bootstrap.servers", "127.0.0.1:9"), ("group.id", "g"), ("lowmark.topics", "t")];
    Builder::from_properties(base.iter().chain(more).copied())?.build().map(drop)
}

fn a_java_consumers_properties_take_effect(s: &Scenario) {
    s.create(1);
    s.admin.write(&s.topic, keyed(["old"]), &[], None).unwrap();
    let builder = Builder::from_properties([
        ("bootstrap.servers", &*s.brokers),
        ("group.id", &s.group),
        ("auto.offset.reset", "latest "),
        ("enable.auto.commit", "true"),
        ("auto.commit.interval.ms", "3600000"),
        ("key.deserializer", "org.apache.kafka.common.serialization.StringDeserializer"),
        ("max.poll.records", "500"),
        ("fetch.max.wait.ms", "20"),
        ("partition.assignment.strategy", "org.apache.kafka.clients.consumer.RangeAssignor"),
        ("client.rack", ""),
        ("lowmark.topics", &s.topic),
        ("lowmark.concurrency", "7"),
    ]);
    let consumer = builder.unwrap().build().unwrap();
    let (control, (calls, inner)) = (consumer.control(), SharedList::new());
    let running = s.runtime().spawn(consumer.run(async move |record: Record| {
        inner.push(record.offset());
        Ok(())
    }));
    s.until_commit(0, 1);
    s.admin.write(&s.topic, keyed(["new"]), &[], None).unwrap();
    until(|| control.status().partitions[0].watermark == Some(2));
    assert_eq!((calls.all(), s.committed(0), control.status().concurrency), (vec![1], Some(1), 7));
    control.shutdown();
    answer(s, running).unwrap().unwrap();
    until_eq(|| s.committed(0), Some(2));
    assert!(!logged(&["max.poll.records has no effect", "lowmark.concurrency"]).is_empty());
}

#[test]
fn a_wrong_property_is_refused_by_name_and_its_value_is_not_shown() {
    for (name, expected) in [
        ("auto.offset.reset", "expected earliest, latest"),
        ("auto.commit.interval.ms", "in milliseconds"),
        ("enable.auto.commit", "true or false"),
        ("session.timeout.ms", "expected a whole number"),
        ("security.protocol", "sasl_ssl"),
        ("partition.assignment.strategy", "expected range"),
        ("sasl.pasword", "neither librdkafka nor Java's"),
        ("sasl.jaas.config", "no username"),
        ("lowmark.concurency", "lowmark.concurrency"),
        ("lowmark.concurrency", "a whole number from 1 on"),
        ("lowmark.priority", "TOPIC:WEIGHT"),
        ("lowmark.throttle.on.failure", "true"),
        ("lowmark.order", "partition"),
        ("lowmark.until", "at-start, or a time"),
    ] {
        let error = build(&[(name, "hunter2")]).unwrap_err();
        let text = format!("{error} {error:?}");
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(
            text.contains(name) && text.contains(expected) && !text.contains("hunter2"),
            "{name}: {text}"
        );
    }
    let line = build(&[("sasl.password=hunter2", "x")]).unwrap_err().to_string();
    assert!(line.starts_with("sasl.password: ") && !line.contains("hunter2"), "{line}");
    let missing = build(&[("group.id", " ")]).unwrap_err().to_string();
    assert!(missing.starts_with("group.id: it is missing"), "{missing}");
}

#[test]
fn a_java_login_is_translated() {
    let jaas = r#"org.apache.kafka.common.security.scram.ScramLoginModule required username="ann" password="b";"#;
    let login = [
        ("security.protocol", "SASL_SSL"),
        ("sasl.mechanism", "SCRAM-SHA-512"),
        ("sasl.jaas.config", jaas),
    ];
    build(&login).unwrap();
}

#[test]
fn rules_that_need_lanes_are_refused_without_them() {
    for rule in [("lowmark.latest.only", "true"), ("lowmark.lane.rate.limit", "5")] {
        build(&[rule]).unwrap();
        let error = build(&[rule, ("lowmark.order", "unordered")]).unwrap_err();
        assert!(error.to_string().contains("need lanes"), "{error}");
    }
    let builder = lowmark::Consumer::builder("127.0.0.1:9", "g").topic("t").order(Order::Partition);
    let error = builder.lane_by("all", |_| Some("")).build().unwrap_err();
    assert!(error.to_string().contains("lane_by gives the lanes"), "{error}");
}

#[test]
fn settings_parse_from_text() {
    let time = std::time::UNIX_EPOCH + HOUR;
    assert_eq!(("Partition".parse(), "latest".parse()), (Ok(Order::Partition), Ok(Start::Latest)));
    assert_eq!("1970-01-01T02:00:00+01:00".parse(), Ok(Start::At(time)));
    assert_eq!("1970-01-01T01:00:00Z".parse(), Ok(End::At(time)));
    assert!("1970-01-01 01:00".parse::<End>().is_err(), "a time needs its zone");
}
