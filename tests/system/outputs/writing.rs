//! What is written, and when.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::UNIX_EPOCH;

use lowmark::{BatchOutbox, Batching, ErrorKind, FailedRecords, Message};
use lowmark_testkit::{
    Gate, Request, Step, Traffic, on_both, on_counted_kafka, on_kafka, output_topic, until,
    until_eq,
};
use lowmark_tests::Workload;
use rdkafka::Message as _;
use rdkafka::message::Headers;

use super::*;
use crate::helpers::*;

on_both!(a_failed_attempt_sends_nothing, a_message_arrives_as_it_was_made);
on_kafka!(
    a_slow_record_holds_up_no_transaction,
    a_batch_sends_only_for_the_records_that_finish,
    outputs_wait_for_room_in_the_checkpoint,
    a_parked_lane_has_its_outputs_once_and_in_order,
    transactions_show_in_the_status_the_metrics_and_the_lag,
);
on_counted_kafka!(
    a_record_is_finished_by_its_acknowledgement_and_holds_no_slot,
    a_slow_output_topic_slows_the_reading_within_the_memory_bound,
);
lowmark_testkit::on_embedded!(an_output_for_a_record_of_another_batch_stops_the_consumer);

fn a_failed_attempt_sends_nothing(s: &Scenario) {
    prepare(s, 2, 60);
    let member =
        run(with_letters(s), Output::at_least_once(), async |record: Record, out: &mut Outbox| {
            send_outputs(&record, out);
            match (record.offset() % 5, record.attempt()) {
                (1, 1) => Err("once".into()),
                (2, 1) => panic!("once"),
                (3, _) => Err(Failure::permanent("never")),
                _ => Ok(()),
            }
        });
    let audit = finish(s, [member], (2, 60));
    audit.assert_exactly_once();
    assert_eq!(audit.letters.len(), 24);
}

fn a_message_arrives_as_it_was_made(s: &Scenario) {
    s.create(1);
    s.create_topic(&output_topic(&s.topic), 7, &[]);
    write(s, 1, 1);
    let member =
        run(s.member(), Output::at_least_once(), async |record: Record, out: &mut Outbox| {
            let to = || Message::to(output_topic(record.topic()));
            let headers = to().header("a", "1").header("a", [0xff]);
            out.send(headers.partition(1).key("").payload([]).timestamp(UNIX_EPOCH + ms(1_234)));
            out.send(to().partition(1));
            ["21", "foobar", "abc"]
                .into_iter()
                .for_each(|key| out.send(to().key(key).payload("keyed")));
            Ok(())
        });
    s.until_commit(0, 1);
    member.stop();
    let all =
        Vec::from_iter((0..7).flat_map(|it| s.admin.read(&output_topic(&s.topic), it).unwrap()));
    let (keyed, placed): (Vec<_>, Vec<_>) =
        all.iter().partition(|it| it.payload() == Some(b"keyed"));
    let headers = Vec::from_iter(placed[0].headers().unwrap().iter().map(|it| (it.key, it.value)));
    assert_eq!(headers, [("a", Some(&b"1"[..])), ("a", Some(&[0xff]))]);
    assert_eq!(placed[0].timestamp().to_millis(), Some(1_234));
    let fields = Vec::from_iter(placed.iter().map(|it| (it.partition(), it.key(), it.payload())));
    assert_eq!(fields, [(1, Some(&[][..]), Some(&[][..])), (1, None, None)]);
    // Java's `Utils.murmur2` of each key.
    for (key, hash) in [("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107)] {
        let output = keyed.iter().find(|it| it.key() == Some(key.as_bytes())).unwrap();
        assert_eq!(output.partition(), (hash & i32::MAX) % 7);
    }
}

fn a_slow_record_holds_up_no_transaction(s: &Scenario) {
    prepare(s, 1, 70);
    let first =
        run(s.member(), Output::exactly_once(), async |record: Record, out: &mut Outbox| {
            send_outputs(&record, out);
            if record.offset() == 1 { std::future::pending().await } else { Ok(()) }
        });
    until_eq(|| visible(s), with_outputs((0..70).filter(|offset| offset % 7 != 1)));
    assert_eq!(s.committed(0), Some(1));
    first.abandon();
    finish(s, [run(s.member(), Output::exactly_once(), forward)], (1, 70)).assert_exactly_once();
}

fn a_batch_sends_only_for_the_records_that_finish(s: &Scenario) {
    prepare(s, 2, 100);
    let calls = Arc::new(AtomicUsize::new(0));
    let handler = async move |records: Vec<Record>, out: &mut BatchOutbox| {
        let mut failed = FailedRecords::new();
        for record in &records {
            send_outputs(record, out.of(record));
            match (record.offset() % 10, record.attempt()) {
                (4, 1) => failed.push(record, "once"),
                (5, _) => failed.push(record, Failure::permanent("never")),
                _ => {}
            }
        }
        if calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(4) {
            Err("all".into())
        } else {
            failed.into_result()
        }
    };
    let (output, batching) = (Output::exactly_once(), Batching::new(25, ms(5)));
    let member = with_letters(s).start(|it| it.run_batch_with_output(output, batching, handler));
    let audit = finish(s, [member], (2, 100));
    audit.assert_exactly_once();
    assert_eq!(audit.letters.len(), 20);
}

fn an_output_for_a_record_of_another_batch_stops_the_consumer(s: &Scenario) {
    prepare(s, 1, 2);
    let handler = async |_: Vec<Record>, out: &mut BatchOutbox| {
        out.of(&Record::builder().offset(9).build()).send(Message::to("lost"));
        Ok(())
    };
    let (output, batching) = (Output::at_least_once(), Batching::new(2, HOUR));
    let error = s.member().start(|it| it.run_batch_with_output(output, batching, handler)).result();
    let error = error.unwrap_err();
    assert!(error.kind() == ErrorKind::Handler && error.to_string().contains("not in its batch"));
    assert!(s.committed(0) <= Some(0));
}

/// Every other record of the first 2,000 hangs, which takes far more than 100 bytes to describe.
fn outputs_wait_for_room_in_the_checkpoint(s: &Scenario) {
    s.create(1);
    s.create_outputs(&[]);
    s.admin.write(&s.topic, std::iter::repeat_n(Input::to(0), 2000), &[], None).unwrap();
    let member =
        || s.member().memory_budget(2 << 20, 0).with(|b| b.checkpoint_limit(100).concurrency(2000));
    let first = run(member(), Output::exactly_once(), async |record: Record, out: &mut Outbox| {
        send_outputs(&record, out);
        if record.offset() % 2 == 0 { std::future::pending().await } else { Ok(()) }
    });
    until(|| first.has_problem("for room in the checkpoint"));
    first.abandon();
    let written = visible(s);
    assert!((1..200).contains(&written.len()), "{written:?}");
    finish(s, [run(member(), Output::exactly_once(), forward)], (1, 2000)).assert_exactly_once();
}

fn a_parked_lane_has_its_outputs_once_and_in_order(s: &Scenario) {
    const RECORDS: i64 = 21_000;
    prepare(s, 1, RECORDS);
    let mended = Gate::default();
    let start = || {
        let mended = mended.clone();
        run(
            s.member().memory_budget(256 << 10, 64 << 10),
            Output::exactly_once(),
            async move |record: Record, out: &mut Outbox| {
                send_outputs(&record, out);
                if record.offset() % 7 == 2 && !mended.is_open() {
                    Err("down".into())
                } else {
                    Ok(())
                }
            },
        )
    };
    let (first, others) = (start(), with_outputs((0..RECORDS).filter(|offset| offset % 7 != 2)));
    until(|| first.partition(0, |it| Some(it.parked_lanes)) == Some(1) && visible(s) == others);
    assert_eq!(s.committed_lanes(0), 1);
    first.abandon();
    let second = start();
    until(|| second.partition(0, |it| Some(it.parked_lanes)) == Some(1));
    mended.open();
    finish(s, [second], (1, RECORDS)).assert_exactly_once();
}

fn transactions_show_in_the_status_the_metrics_and_the_lag(s: &Scenario) {
    let metric = scraper(s);
    prepare(s, 1, 30);
    let member =
        run(s.member(), Output::exactly_once(), async |record: Record, out: &mut Outbox| {
            send_outputs(&record, out);
            if record.offset() == 29 { Err(Failure::retry_after("later", HOUR)) } else { Ok(()) }
        });
    until_eq(|| metric("outputs_total", ""), Some(28.0));
    let output = member.control.status().output.unwrap();
    assert!(output.transactional_id.unwrap().starts_with(&s.group));
    assert!(output.committed_transactions > 0);
    until(|| metric("transactions_total", "committed") > Some(0.0));
    assert_eq!((output.written, output.unknown_transactions), (28, 0));
    until_eq(|| metric("output_memory_bytes", ""), Some(0.0));
    until_eq(|| metric("partition_queued_records", ""), Some(0.0));
    assert!(metric("write_duration_seconds_count", "") > Some(0.0));

    // The markers in the output topic are no lag for a group that has read it.
    let topic = output_topic(&s.topic);
    let reader =
        lowmark::Consumer::builder(&s.brokers, format!("{}-reader", s.group)).topic(&topic);
    let reader = reader.commit_interval(ms(50)).build().unwrap();
    let control = reader.control();
    s.runtime().spawn(reader.run(succeed));
    let cluster = lowmark_lag::Cluster::builder(&s.brokers).build().unwrap();
    let lag = |group: String| {
        let report = s.runtime().block_on(cluster.groups()).ok()?;
        report.groups.iter().find(|it| it.name == group)?.totals().lag
    };
    until_eq(|| (lag(s.group.clone()), lag(format!("{}-reader", s.group))), (Some(1), Some(0)));
    control.shutdown();
    member.stop();
}

fn a_record_is_finished_by_its_acknowledgement_and_holds_no_slot(s: &Scenario, traffic: &Traffic) {
    s.create(1);
    s.create_outputs(&[]);
    let hold = traffic.hold(Step::After(Request::Produce));
    let member = run(
        s.member().with(|b| b.concurrency(1).order(Order::Partition)),
        Output::at_least_once(),
        forward,
    );
    write(s, 1, 100);
    until(|| hold.is_reached() && member.partition(0, |it| Some(it.queued)) >= Some(99));
    until_eq(|| member.control.status().busy_slots, 0);
    until(|| member.has_problem("outputs wait for their acknowledgement"));
    assert!(s.committed(0) <= Some(1));
    drop(hold);
    finish(s, [member], (1, 100)).assert_exactly_once();
}

/// The outputs are 20 times the budget, and 20,000 times their records.
fn a_slow_output_topic_slows_the_reading_within_the_memory_bound(s: &Scenario, traffic: &Traffic) {
    prepare(s, 1, 3200);
    let hold = traffic.hold(Step::After(Request::Produce));
    let mut worker = start_measured(s, Workload { output_bytes: 100_000, ..Workload::default() });
    let log = s.ledger.path().with_file_name(format!("member-{}.log", worker.member));
    // The warning comes from within the transaction's span.
    let id = format!("lowmark.transactional_id=\"{}", s.group);
    let parts = ["send{", "operation.name=\"transaction\"", &id, "wait for their acknowledgement"];
    let is_warning = |line: &str| parts.iter().all(|part| line.contains(part));
    until(|| std::fs::read_to_string(&log).is_ok_and(|log| log.lines().any(is_warning)));
    drop(hold);
    s.until_commit(0, 3200);
    worker.stop();
}
