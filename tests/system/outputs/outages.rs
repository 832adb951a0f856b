//! An output that cannot be written at present waits with its lane. It is never its record's fault, so these
//! members would skip any record that failed.

use lowmark::{Builder, Message};
use lowmark_testkit::{
    Broker, Cluster, JavaClient, Kafka, OUTPUT_PARTITIONS, on_embedded, on_kafka, output_topic,
    until, until_eq,
};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use super::*;

on_embedded!(passing_errors_fail_no_record, a_refused_codec_is_left_out);
on_kafka!(
    a_missing_topic_holds_only_its_lane_at_least_once,
    a_missing_topic_holds_only_its_lane_exactly_once,
    a_missing_partition_holds_only_its_lane,
);

fn skipping(s: &Scenario) -> Member {
    s.member().with(Builder::skip_failed)
}

/// Gives record 8 a further output, which waits for the reason `why` until `mend` is called.
fn hold_record_8(
    s: &Scenario,
    member: Member,
    output: Output,
    (to, why): (Message, &str),
    mend: impl FnOnce(),
) {
    let member = run(member, output, async move |record: Record, out: &mut Outbox| {
        if record.offset() == 8 {
            out.send(to.clone());
        }
        forward(record, out).await
    });
    until(|| member.has_problem(why));
    write(s, 1, 35);
    let others = || Vec::from_iter(visible(s).into_iter().filter(|offset| offset % 7 != 1));
    until_eq(others, with_outputs((0..70).filter(|offset| offset % 7 != 1)));
    until_eq(|| s.committed(0), Some(8));
    mend();
    until(|| member.control.status().problems.is_empty());
    s.until_commit(0, 70);
    finish(s, [member], (1, 70)).assert_at_least_once();
}

fn wait_for_topic(s: &Scenario, output: Output) {
    prepare(s, 1, 35);
    let late = format!("{}.late", s.topic);
    let to = (Message::to(&late), "the topic does not exist");
    hold_record_8(s, skipping(s), output, to, || s.create_topic(&late, 1, &[]));
    assert_eq!(s.admin.read(&late, 0).unwrap().len(), 1);
    // Nothing is sent beside an output that is known to wait, so even at least once repeats nothing.
    s.audit_outputs(1, Order::Key).assert_exactly_once();
}

fn a_missing_topic_holds_only_its_lane_at_least_once(s: &Scenario) {
    wait_for_topic(s, Output::at_least_once());
}

fn a_missing_topic_holds_only_its_lane_exactly_once(s: &Scenario) {
    wait_for_topic(s, Output::exactly_once());
}

fn a_missing_partition_holds_only_its_lane(s: &Scenario) {
    prepare(s, 1, 35);
    let growing = format!("{}.growing", s.topic);
    s.create_topic(&growing, 1, &[]);
    let output = Output::at_least_once().set("topic.metadata.refresh.interval.ms", 600_000);
    let to = (Message::to(&growing).partition(1), "the topic has no partition 1");
    hold_record_8(s, skipping(s), output, to, || s.admin.grow_topic(&growing, 2).unwrap());
    assert_eq!(s.admin.read(&growing, 1).unwrap().len(), 1);
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_forbidden_topic_holds_only_its_lane() {
    let options = lowmark_testkit::KafkaOptions::with_acls();
    for options in [options.clone(), options.without_kip_890()] {
        let kafka = &Kafka::start(options).unwrap();
        kafka.deny("forbidden", "Write").unwrap();
        lowmark_testkit::Admin::new(&kafka.address()).create_topic("forbidden", 1, &[]).unwrap();
        // All three wait, and then the ACL is removed once.
        let waiting = &std::sync::Barrier::new(3);
        std::thread::scope(|scope| {
            for (is_exact, is_fixed) in [(true, false), (true, true), (false, false)] {
                let scenario = move |s: &Scenario| {
                    prepare(s, 1, 35);
                    let fixed =
                        || s.bare_member().with(|b| b.partitions(&s.topic, [0]).skip_failed());
                    let member = if is_fixed { fixed() } else { skipping(s) };
                    let output =
                        if is_exact { Output::exactly_once() } else { Output::at_least_once() };
                    let to = (Message::to("forbidden"), "the user may not write to it");
                    hold_record_8(s, member, output, to, || {
                        if waiting.wait().is_leader() {
                            kafka.allow("forbidden").unwrap();
                        }
                    });
                    // At least once, the first try of the topic goes beside the lane's other outputs.
                    let copies = s.outputs().into_iter().filter(|&it| it == ((0, 8), 0)).count();
                    assert!(copies <= if is_exact { 1 } else { 2 }, "{copies} copies");
                };
                scope.spawn(move || Scenario::run(Broker::Kafka(kafka.address()), scenario));
            }
        });
    }
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_partition_without_a_leader_holds_only_its_lane() {
    let mut cluster = Cluster::start(0).unwrap();
    Scenario::run(Broker::Kafka(cluster.brokers()), |s| {
        let mut java = JavaClient::start(&s.brokers).unwrap();
        java.create_topic(&s.topic, 1, &[1, 2, 3], &[]).unwrap();
        s.watch(1);
        s.seed_commit(0, 0, "");
        let coordinator = cluster.leaders("__consumer_offsets").unwrap()[0];
        let (victim, other) = ((coordinator + 1) % 3, (coordinator + 2) % 3);
        let survivors = [coordinator as i32 + 1, other as i32 + 1];
        java.assign(&s.topic, 0, &[survivors[0], survivors[1], victim as i32 + 1]).unwrap();
        java.create_topic(&output_topic(&s.topic), OUTPUT_PARTITIONS, &survivors, &[]).unwrap();
        java.create_topic(&letter_topic(&s.topic), 1, &survivors, &[]).unwrap();
        java.create_topic("alone", 1, &[victim as i32 + 1], &[("min.insync.replicas", "1")])
            .unwrap();
        write(s, 1, 35);
        cluster.nodes[victim].kill();
        let to = (Message::to("alone"), "alone[0] takes no records at present");
        hold_record_8(s, skipping(s), Output::at_least_once(), to, || {
            cluster.nodes[victim].restart().unwrap()
        });
        assert_eq!(s.admin.read("alone", 0).unwrap().len(), 1);
    });
}

/// Event Hubs throttles with the first error. The last comes from a broker that has just started.
fn passing_errors_fail_no_record(s: &Scenario) {
    prepare(s, 1, 0);
    let errors = [
        Code::RD_KAFKA_RESP_ERR_POLICY_VIOLATION,
        Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
        Code::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART,
    ];
    for (error, round) in errors.into_iter().zip(1..) {
        write(s, 1, 100);
        s.embedded().fail_next(RDKafkaApiKey::Produce, &[error; 3]);
        let member = s.bare_member().with(|b| b.partitions(&s.topic, [0]).skip_failed());
        let member = run(member, Output::at_least_once().set("delivery.timeout.ms", 1), forward);
        until(|| member.has_problem("outputs wait"));
        finish(s, [member], (1, 100 * round)).assert_at_least_once();
    }
}

fn a_refused_codec_is_left_out(s: &Scenario) {
    prepare(s, 1, 100);
    let error = Code::RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT;
    s.embedded().fail_next(RDKafkaApiKey::Produce, &[error]);
    let member = run(skipping(s), Output::at_least_once(), forward);
    until(|| {
        !lowmark_testkit::logged(&[&s.topic, "refuses Lz4, so its records are not compressed"])
            .is_empty()
    });
    finish(s, [member], (1, 100)).assert_exactly_once();
}
