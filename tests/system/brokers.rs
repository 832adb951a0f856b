//! Scenarios that need a broker of their own, to change its settings or files, or to kill it.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::ErrorKind;
use lowmark::{End, SeekTo, TopicPartition};
use lowmark_testkit::{Broker, Input, Kafka, KafkaOptions, Scenario, until, until_eq};

use crate::helpers::*;

fn with_own_kafka(properties: &str, scenarios: &[fn(&Scenario, &mut Kafka)]) {
    let options = KafkaOptions { properties: properties.to_owned(), ..KafkaOptions::default() };
    let kafka = RefCell::new(Kafka::start(options).unwrap());
    for scenario in scenarios {
        let address = kafka.borrow().address();
        Scenario::run(Broker::Kafka(address), |s| scenario(s, &mut kafka.borrow_mut()));
    }
}

fn segment(s: &Scenario, kafka: &Kafka, first_offset: i64) -> PathBuf {
    kafka.data().join(format!("{}-0/{first_offset:020}.log", s.topic))
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn odd_logs_and_outages() {
    with_own_kafka(
        "",
        &[offsets_above_32_bits_run, a_static_member_outlasts_an_outage, a_damaged_batch_is_no_gap],
    );
}

fn offsets_above_32_bits_run(s: &Scenario, kafka: &mut Kafka) {
    const FIRST: i64 = 1 << 33;
    s.create(1);
    kafka.kill();
    fs::rename(segment(s, kafka, 0), segment(s, kafka, FIRST)).unwrap();
    kafka.restart().unwrap();
    s.fill(0, 4);
    let first = s.member().run(stuck_on(|record| record.offset() == FIRST + 1));
    s.until_checkpoint(0, FIRST + 1, FIRST + 2..FIRST + 4);
    first.stop();
    let second = s.member().run(succeed);
    s.until_commit(0, FIRST + 4);
    second.stop();
    assert_eq!(s.calls(0), [0, 1, 1, 2, 3].map(|offset| FIRST + offset));
}

/// librdkafka holds a commit while the coordinator is away, and sends it after the session ended.
fn a_static_member_outlasts_an_outage(s: &Scenario, kafka: &mut Kafka) {
    s.create(1);
    s.fill(0, 5);
    let (gate, handler) = holding(|record| record.offset() == 2);
    let member =
        s.member().with(|b| b.set("group.instance.id", "one").set("session.timeout.ms", 2000));
    let member = member.run(handler);
    s.until_checkpoint(0, 2, 3..5);
    kafka.kill();
    gate.open();
    until_eq(|| member.partitions(), [0; 0]);
    kafka.restart().unwrap();
    s.fill(0, 5);
    s.until_commit(0, 10);
    member.stop();
}

fn a_damaged_batch_is_no_gap(s: &Scenario, kafka: &mut Kafka) {
    s.create(2);
    let now = SystemTime::now();
    for (value, time) in [("before", now - HOUR), ("damaged", now), ("after", now)] {
        let timestamp = Some(time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
        s.write([Input { timestamp, ..Input::to(0).payload(value) }]);
    }
    let path = segment(s, kafka, 0);
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(7).position(|window| window == b"damaged").unwrap();
    bytes[at] = b'D';
    fs::write(path, bytes).unwrap();

    let before_it = End::At(now - ms(1000));
    s.member().with(|builder| builder.until(before_it)).run(succeed).result().unwrap();
    assert_eq!(s.committed(0), Some(1));
    let bounded = s.member().with(|builder| builder.until(End::AtStart)).run(succeed);
    let error = bounded.result().unwrap_err();
    assert!(error.kind() == ErrorKind::Unreadable && error.to_string().contains("CRC"), "{error}");

    let member = s.member().run(succeed);
    until(|| member.has_problem("CRC") && member.has_problem("offset"));
    s.fill(1, 5);
    s.until_commit(1, 5);
    assert!(s.committed(0) <= Some(1) && s.calls(0).len() <= 1);

    s.exempt(0, 1..2);
    let partition = TopicPartition::new(&*s.topic, 0);
    answer(s, member.control.seek([partition], SeekTo::Offset(2))).unwrap();
    s.until_commit(0, 3);
    until(|| member.control.status().problems.is_empty());
    member.stop();
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn an_idle_commit_outlives_the_brokers_retention() {
    let properties = "offsets.retention.minutes=1\noffsets.retention.check.interval.ms=500";
    with_own_kafka(
        properties,
        &[|s, _| {
            s.create(1);
            s.fill(0, 10);
            let member = s.bare_member().with(|b| b.partitions(&s.topic, [0])).run(succeed);
            s.until_commit(0, 10);
            // This later commit shows when the retention has passed.
            s.admin.commit("other-group", &s.topic, 0, 10, "").unwrap();
            until(|| {
                std::thread::sleep(ms(500));
                s.admin.committed("other-group", &s.topic, 1).unwrap() == [None]
            });
            assert_eq!(s.committed(0), Some(10));
            member.stop();
        }],
    );
}
