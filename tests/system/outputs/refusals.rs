//! Outputs that can never be written.

use lowmark::{Decision, ErrorKind, Message};
use lowmark_testkit::{Broker, OldKafka, on_kafka, output_topic, until, until_eq};

use super::*;

on_kafka!(
    each_kind_is_a_dead_letter_in_the_transaction,
    each_kind_is_a_dead_letter_at_least_once,
    by_default_the_consumer_stops_at_the_record,
    a_retry_sends_the_outputs_again_and_only_its_lane_waits,
    a_missing_dead_letter_topic_holds_only_its_lane,
    small_outputs_are_not_refused_for_the_size_of_their_batch,
);

/// The offsets whose records get a bad output, and the cause that their letters must name.
const CAUSES: [(i64, &str); 8] = [
    (10, "bytes are too many"),
    (11, "not the name of a topic that takes records"),
    (20, "no topic has a partition -2"),
    (31, "a compacted topic needs a key"),
    (32, "not the name of a topic"),
    (40, "not the name of a topic"),
    (41, "timestamp"),
    (50, "a compacted topic needs a key"),
];

fn run_each_kind(s: &Scenario, output: Output) -> OutputAudit {
    prepare(s, 1, 200);
    s.create_topic(&format!("{}.compacted", s.topic), 1, &[("cleanup.policy", "compact")]);
    let member = run(with_letters(s), output, async |record: Record, out: &mut Outbox| {
        let to = |suffix| Message::to(format!("{}.{suffix}", record.topic()));
        let bad = match record.offset() {
            10 => to("out").payload(noise(2_000_000)),
            11 => Message::to("__consumer_offsets"),
            20 => to("out").partition(-2),
            31 | 50 => to("compacted"),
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

/// Before Kafka 2.4, a compacted topic calls the whole batch corrupt.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn an_old_broker_refuses_only_the_output_without_a_key() {
    let kafka = OldKafka::start("2.1.0").unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        prepare(s, 1, 20);
        s.create_topic("compacted", 1, &[("cleanup.policy", "compact")]);
        let member = run(
            with_letters(s),
            Output::at_least_once(),
            async |record: Record, out: &mut Outbox| {
                out.send(Message::to("compacted").key((record.offset() != 8).then_some("k")));
                forward(record, out).await
            },
        );
        let letters = finish(s, [member], (1, 20)).letters;
        assert!(letters.len() == 1 && letters[&(0, 8)].contains("needs a key"), "{letters:?}");
    });
}

/// Record 8 also has an output that is too large for the topic `small`.
async fn overfills_small_topic(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    if record.offset() == 8 {
        out.send(Message::to(format!("{}.small", record.topic())).payload(noise(2000)));
    }
    forward(record, out).await
}

fn create_small_topic(s: &Scenario) -> String {
    let name = format!("{}.small", s.topic);
    s.create_topic(&name, 1, &[("max.message.bytes", "1000")]);
    name
}

fn by_default_the_consumer_stops_at_the_record(s: &Scenario) {
    prepare(s, 1, 70);
    create_small_topic(s);
    let error =
        run(s.member(), Output::exactly_once(), overfills_small_topic).result().unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Handler, Some(8)));
    assert!(error.to_string().contains(".small\" is refused: its 2004 bytes"), "{error}");
    // The broker writes a transaction's markers after it has answered the producer.
    until_eq(|| (visible(s), s.committed(0)), (beside_record_8(), Some(8)));
    finish(s, [run(s.member(), Output::exactly_once(), forward)], (1, 70)).assert_exactly_once();
}

fn a_retry_sends_the_outputs_again_and_only_its_lane_waits(s: &Scenario) {
    prepare(s, 1, 35);
    let small = create_small_topic(s);
    let member = s.member().with(|b| b.on_failure(|_, _, _| Decision::Retry));
    let member = run(member, Output::exactly_once(), overfills_small_topic);
    until(|| member.partition(0, |it| it.oldest_unfinished).is_some_and(|it| it.failures > 1));
    write(s, 1, 35);
    until_eq(|| visible(s), beside_record_8());
    s.admin.set_topic_config(&small, "max.message.bytes", "10000").unwrap();
    finish(s, [member], (1, 70)).assert_exactly_once();
}

fn a_missing_dead_letter_topic_holds_only_its_lane(s: &Scenario) {
    s.create(1);
    s.create_topic(&output_topic(&s.topic), lowmark_testkit::OUTPUT_PARTITIONS, &[]);
    write(s, 1, 70);
    create_small_topic(s);
    let member = run(with_letters(s), Output::exactly_once(), overfills_small_topic);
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
