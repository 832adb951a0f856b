//! Other implementations of Kafka's protocol take what lowmark writes.

use std::time::{Duration, UNIX_EPOCH};

use lowmark::Message;
use lowmark_testkit::{
    Broker, CountedKafka, JavaClient, Kfake, OldKafka, Traffic, on_counted_kafka, on_kafka,
    record_line, stored_batches, until_eq,
};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::types::RDKafkaApiKey;

use super::*;

on_counted_kafka!(
    javas_consumer_reads_each_field_in_each_codec,
    lz4_is_left_out_where_it_saves_little
);
on_kafka!(each_partitioner_agrees_with_librdkafkas);

const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// Over 64 KiB in all, so that lz4 needs several blocks.
fn odd_messages(topic: &str) -> Vec<Message> {
    let at = |millis| Message::to(topic).timestamp(UNIX_EPOCH + Duration::from_millis(millis));
    let mut all = vec![
        at(1_700_000_000_000),
        at(0).key("").payload(""),
        at(1_700_000_000_001).key(b"\0\xff").header("null", None::<&[u8]>).header("empty", ""),
        at(5).header("twice", "1").header("twice", "2").header("with\0NUL", b"\0").header("ü", "ü"),
        at(6).payload(noise(70_000)),
    ];
    all.extend(
        (0..300).map(|n| at(1000 - n).key(n.to_string()).payload("text ".repeat(n as usize))),
    );
    all
}

fn javas_consumer_reads_each_field_in_each_codec(s: &Scenario, _: &Traffic) {
    s.create(1);
    let mut java = JavaClient::start(&s.brokers).unwrap();
    for (number, codec) in CODECS.into_iter().enumerate() {
        let topic = format!("{}.{codec}", s.topic);
        s.create_topic(&topic, 1, &[("retention.ms", "-1")]);
        let (messages, mut expected) = (odd_messages(&topic), Outbox::new());
        messages.iter().for_each(|message| expected.send(message.clone()));
        let output = if number % 2 == 0 { Output::exactly_once() } else { Output::at_least_once() };
        let handler = async move |_: Record, out: &mut Outbox| {
            messages.iter().for_each(|message| out.send(message.clone()));
            Ok(())
        };
        write(s, 1, 1);
        let member = run(s.member(), output.set("compression.type", codec), handler);
        s.until_commit(0, number as i64 + 1);
        member.stop();
        let expected = Vec::from_iter(expected.sent().iter().map(record_line));
        until_eq(|| java.read("read_committed", &topic, 0, 0).unwrap() == expected, true);
        let stored = stored_batches(&CountedKafka::shared().kafka.data(), &topic, 0).unwrap();
        assert!(stored.iter().any(|batch| usize::from(batch.codec) == number), "{codec}");
    }
}

/// Each value begins with so many zeros.
fn lz4_is_left_out_where_it_saves_little(s: &Scenario, _: &Traffic) {
    s.create(1);
    for (zeros, codec, end) in [(50, "none", 1), (500, "lz4", 2)] {
        let topic = format!("{}.{codec}", s.topic);
        s.create_topic(&topic, 1, &[]);
        let value = |_| Message::to(&topic).payload([vec![0; zeros], noise(1000 - zeros)].concat());
        let messages = Vec::from_iter((0..400).map(value));
        write(s, 1, 1);
        let member =
            run(s.member(), Output::at_least_once(), async move |_: Record, out: &mut Outbox| {
                messages.iter().for_each(|message| out.send(message.clone()));
                Ok(())
            });
        s.until_commit(0, end);
        member.stop();
        assert_eq!(s.admin.read(&topic, 0).unwrap().len(), 400);
        let stored = stored_batches(&CountedKafka::shared().kafka.data(), &topic, 0).unwrap();
        assert_eq!(Vec::from_iter(stored.iter().map(|it| CODECS[usize::from(it.codec)])), [codec]);
    }
}

/// librdkafka's `murmur2_random` is the Java client's partitioner.
fn each_partitioner_agrees_with_librdkafkas(s: &Scenario) {
    const PARTITIONS: i32 = 7;
    s.create(1);
    let keys =
        || (0..100_usize).map(|n| Vec::from_iter((0..n % 23).map(|at| (n * 37 + at * 101) as u8)));
    for (name, round) in ["murmur2_random", "consistent", "fnv1a"].into_iter().zip(1..) {
        let topic = format!("{}.{name}", s.topic);
        s.create_topic(&topic, PARTITIONS, &[]);
        let mut config = rdkafka::ClientConfig::new();
        config.set("bootstrap.servers", &s.brokers).set("partitioner", name);
        let producer: BaseProducer = config.create().unwrap();
        keys().for_each(|key| {
            producer.send(BaseRecord::to(&topic).key(&key).payload("theirs")).unwrap()
        });
        producer.flush(crate::helpers::HOUR).unwrap();

        let (output, to) = (Output::at_least_once(), Message::to(&topic).payload("ours"));
        let output = if round == 1 { output } else { output.set("partitioner", name) };
        write(s, 1, 1);
        let member = run(s.member(), output, async move |_: Record, out: &mut Outbox| {
            keys().for_each(|key| out.send(to.clone().key(key)));
            Ok(())
        });
        s.until_commit(0, round);
        member.stop();
        for partition in 0..PARTITIONS {
            use rdkafka::Message as _;
            let all = s.admin.read(&topic, partition).unwrap();
            let keys_of = |value: &[u8]| {
                Vec::from_iter(
                    all.iter().filter(|it| it.payload() == Some(value)).map(|it| it.key()),
                )
            };
            assert_eq!(keys_of(b"ours"), keys_of(b"theirs"), "{name}");
            assert!(!all.is_empty());
        }
    }
}

fn write_exactly_once(brokers: String) {
    Scenario::run(Broker::Kafka(brokers), |s| {
        prepare(s, 3, 500);
        let handler = async |record: Record, out: &mut Outbox| match record.offset() {
            100 => Err(Failure::permanent("bad")),
            _ => forward(record, out).await,
        };
        let member = run(with_letters(s), Output::exactly_once(), handler);
        s.until_commit(0, 500);
        write(s, 3, 500);
        let audit = finish(s, [member], (3, 1000));
        audit.assert_exactly_once();
        assert_eq!(audit.letters.len(), 3);
    });
}

#[test]
#[ignore = "needs Go: run `just test-real`"]
fn exactly_once_works_on_kfake() {
    let kfake = Kfake::start(3, &[]).unwrap();
    write_exactly_once(kfake.address());
}

#[test]
#[ignore = "needs Go: run `just test-real`"]
fn exactly_once_works_with_redpandas_versions() {
    let newest =
        [(RDKafkaApiKey::Fetch, 11), (RDKafkaApiKey::Produce, 7), (RDKafkaApiKey::Metadata, 8)];
    let kfake = Kfake::start(3, &newest).unwrap();
    write_exactly_once(kfake.address());
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn exactly_once_works_on_kafka_2_5() {
    let kafka = OldKafka::start("2.5.1").unwrap();
    write_exactly_once(kafka.address());
}
