//! Outputs that can never be written.

use lowmark::{Decision, ErrorKind, Message};
use lowmark_testkit::{Broker, Guarantee, Kafka, on_kafka, output_topic, until, until_eq};

use super::*;

on_kafka!(
    each_kind_is_a_dead_letter_in_the_transaction,
    each_kind_is_a_dead_letter_at_least_once,
    by_default_the_consumer_stops_at_the_record,
    a_retry_waits_for_the_topic_and_only_its_lane_waits,
    a_missing_dead_letter_topic_holds_only_its_lane,
    a_partition_that_was_just_added_takes_outputs,
    small_outputs_are_not_refused_for_the_size_of_their_batch,
);

fn noise(bytes: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect()
}

/// The offsets whose records get a bad output, and the cause that their letters must name.
const CAUSES: [(i64, &str); 8] = [
    (10, "its 2000000 bytes are too many"),
    (11, "the topic does not exist"),
    (20, "the topic has no partition 99"),
    (31, "a compacted topic needs a key"),
    (32, "not the name of a topic"),
    (40, "not the name of a topic"),
    (41, "timestamp"),
    (50, "the topic does not exist"),
];

fn run_each_kind(s: &Scenario, output: Output) -> OutputAudit {
    prepare(s, 1, 200);
    s.create_topic(&format!("{}.compacted", s.topic), 1, &[("cleanup.policy", "compact")]);
    let member = run(with_letters(s), output, async |record: Record, out: &mut Outbox| {
        let to = |suffix| Message::to(format!("{}.{suffix}", record.topic()));
        let bad = match record.offset() {
            10 => to("out").payload(noise(2_000_000)),
            11 | 50 => to("missing"),
            20 => to("out").partition(99),
            31 => to("compacted"),
            32 => to("with a space"),
            40 => Message::to("\0"),
            41 => to("compacted")
                .key("k")
                .timestamp(std::time::SystemTime::now() + 48 * crate::helpers::HOUR),
            _ => {
                // These share a batch with the invalid ones.
                out.send(to("compacted").key("k"));
                return forward(record, out).await;
            }
        };
        out.send(bad);
        forward(record, out).await
    });
    let audit = finish(s, [member], (1, 200));
    assert_eq!(audit.letters.len(), CAUSES.len(), "{:?}", audit.letters);
    for (offset, cause) in CAUSES {
        assert!(audit.letters[&(0, offset)].contains(cause), "{:?}", audit.letters);
    }
    audit
}

fn each_kind_is_a_dead_letter_in_the_transaction(s: &Scenario) {
    run_each_kind(s, Output::exactly_once()).assert_exactly_once();
}

fn each_kind_is_a_dead_letter_at_least_once(s: &Scenario) {
    run_each_kind(s, Output::at_least_once()).assert_at_least_once();
}

/// Record 8 also has an output for the topic `late`.
async fn needs_late_topic(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    if record.offset() == 8 {
        out.send(Message::to(format!("{}.late", record.topic())));
    }
    forward(record, out).await
}

/// The offsets of the first 70 that are not record 8, or behind it in its lane.
fn beside_record_8() -> Vec<i64> {
    with_outputs((0..70).filter(|&offset| offset < 8 || offset % 7 != 1))
}

fn by_default_the_consumer_stops_at_the_record(s: &Scenario) {
    prepare(s, 1, 70);
    let error = run(s.member(), Output::exactly_once(), needs_late_topic).result().unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Handler, Some(8)));
    assert!(error.to_string().contains(".late\" is refused: the topic does not exist"), "{error}");
    // The broker writes a transaction's markers after it has answered the producer.
    until_eq(|| (visible(s), s.committed(0)), (beside_record_8(), Some(8)));
    finish(s, [run(s.member(), Output::exactly_once(), forward)], (1, 70)).assert_exactly_once();
}

fn a_retry_waits_for_the_topic_and_only_its_lane_waits(s: &Scenario) {
    prepare(s, 1, 35);
    let member = s.member().with(|b| b.on_failure(|_, _, _| Decision::Retry));
    let member = run(member, Output::exactly_once(), needs_late_topic);
    until(|| member.partition(0, |it| it.oldest_unfinished).is_some_and(|it| it.failures > 1));
    write(s, 1, 35);
    until_eq(|| visible(s), beside_record_8());
    s.create_topic(&format!("{}.late", s.topic), 1, &[]);
    finish(s, [member], (1, 70)).assert_exactly_once();
}

fn a_partition_that_was_just_added_takes_outputs(s: &Scenario) {
    prepare(s, 1, 1);
    let first_new = lowmark_testkit::OUTPUT_PARTITIONS;
    let handler = async move |record: Record, out: &mut Outbox| {
        let partition = first_new - 1 + record.offset() as i32;
        out.send(Message::to(output_topic(record.topic())).partition(partition));
        Ok(())
    };
    let output = Output::at_least_once().set("topic.metadata.refresh.interval.ms", 600_000);
    let member = run(with_letters(s), output, handler);
    s.until_commit(0, 1);
    s.admin.grow_topic(&output_topic(&s.topic), first_new + 1).unwrap();
    write(s, 1, 1);
    s.until_commit(0, 2);
    member.stop();
    assert_eq!(s.admin.read(&output_topic(&s.topic), first_new).unwrap().len(), 1);
}

fn a_missing_dead_letter_topic_holds_only_its_lane(s: &Scenario) {
    s.create(1);
    s.create_topic(&output_topic(&s.topic), lowmark_testkit::OUTPUT_PARTITIONS, &[]);
    write(s, 1, 70);
    let member = run(with_letters(s), Output::exactly_once(), needs_late_topic);
    until(|| member.has_problem("offset 8 waits for the dead-letter topic"));
    until_eq(|| visible(s), beside_record_8());
    s.create_topic(&letter_topic(&s.topic), 1, &[]);
    until(|| member.control.status().problems.is_empty());
    let audit = finish(s, [member], (1, 70));
    audit.assert_exactly_once();
    assert_eq!(Vec::from_iter(audit.letters.into_keys()), [(0, 8)]);
}

fn small_outputs_are_not_refused_for_the_size_of_their_batch(s: &Scenario) {
    s.create(1);
    s.create_outputs(&[("max.message.bytes", "1000")]);
    write(s, 1, 3000);
    let member = run(s.member(), Output::exactly_once(), forward);
    finish(s, [member], (1, 3000)).assert_exactly_once();
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_forbidden_topic_fails_only_its_records() {
    let kafka = Kafka::with_acls().unwrap();
    kafka.deny("forbidden", "Write").unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        s.admin.create_topic("forbidden", 1, &[]).unwrap()
    });
    for (output, is_fixed) in [
        (Output::exactly_once(), false),
        (Output::exactly_once(), true),
        (Output::at_least_once(), false),
    ] {
        Scenario::run(Broker::Kafka(kafka.address()), |s| {
            prepare(s, 1, 60);
            let member = if is_fixed {
                s.disable_checker(Guarantee::NoNeedlessReplay, "a new producer means a reload");
                let member = s.bare_member().with(|b| b.partitions(&s.topic, [0]));
                member.with(|b| b.dead_letter(letter_topic(&s.topic)))
            } else {
                with_letters(s)
            };
            let member = run(member, output, async |record: Record, out: &mut Outbox| {
                if record.offset() % 30 == 0 {
                    out.send(Message::to("forbidden"));
                }
                forward(record, out).await
            });
            let audit = finish(s, [member], (1, 60));
            audit.assert_at_least_once();
            let is_named =
                |error: &String| error.contains("\"forbidden\" is refused: the user may not");
            assert!(audit.letters.len() == 2 && audit.letters.values().all(is_named), "{audit:?}");
        });
    }
}
