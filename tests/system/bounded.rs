//! Runs that end, and `caught_up`.

use std::time::{SystemTime, UNIX_EPOCH};

use futures::FutureExt;
use lowmark::{End, ErrorKind, Outbox, Output, Record};
use lowmark_testkit::{
    Gate, Guarantee, Input, Member, Scenario, on_both, on_kafka, send_outputs, until, until_eq,
};

use crate::helpers::*;

on_both!(
    a_run_ends_though_a_producer_goes_on,
    a_run_with_nothing_to_do_ends,
    caught_up_waits_for_the_last_record_and_its_commit,
);
on_kafka!(
    members_wait_for_each_other_and_take_over,
    a_run_passes_transaction_markers_and_waits_for_an_open_transaction,
    a_run_ends_at_a_time,
    a_run_ends_at_a_time_that_has_not_come,
    a_timestamp_far_ahead_does_not_end_a_run,
    nor_does_it_end_a_run_whose_end_has_not_come,
    a_run_ends_with_its_outputs_committed,
);

fn bounded(s: &Scenario, end: End) -> Member {
    s.member().with(|builder| builder.until(end))
}

/// Writes records that must not run. The checkers refuse a start of one.
fn write_past_the_end(s: &Scenario, inputs: impl IntoIterator<Item = Input>) {
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
}

fn a_run_ends_though_a_producer_goes_on(s: &Scenario) {
    s.create(3);
    s.fill(0, 500);
    s.fill(1, 1);
    let (gate, handler) = holding(|record| record.offset() == 0);
    let member = bounded(s, End::AtStart).run(handler);
    until_eq(|| s.calls(0).len(), 500);
    write_past_the_end(s, backlog(0..3, 10, |input, _| input));
    gate.open();
    member.result().unwrap();
    assert_eq!([0, 1].map(|partition| s.committed(partition)), [Some(500), Some(1)]);
    assert!(s.committed(2) <= Some(0));
}

fn a_run_with_nothing_to_do_ends(s: &Scenario) {
    s.create(2);
    s.fill(0, 5);
    s.seed_commit(0, 5, "");
    bounded(s, End::AtStart).run(succeed).result().unwrap();
    assert_eq!((s.calls(0), s.committed(0)), (vec![], Some(5)));
}

fn members_wait_for_each_other_and_take_over(s: &Scenario) {
    s.create(4);
    (0..3).for_each(|partition| s.fill(partition, 50));
    let stuck = bounded(s, End::AtStart).run(stuck_on(|record| record.offset() == 7));
    until_eq(|| stuck.partitions().len(), 4);
    let other = bounded(s, End::AtStart).run(succeed);
    until_eq(|| (stuck.partitions().len(), other.partitions().len()), (2, 2));
    other.partitions().into_iter().filter(|&it| it < 3).for_each(|it| s.until_commit(it, 50));
    assert_eq!(other.control.stopped().now_or_never(), None);

    let error = stuck.shut_down().unwrap_err();
    assert!(error.kind() == lowmark::ErrorKind::Stopped && error.to_string().contains("its end"));
    other.result().unwrap();
    assert_eq!([0, 1, 2].map(|partition| s.committed(partition)), [Some(50); 3]);
}

fn a_run_passes_transaction_markers_and_waits_for_an_open_transaction(s: &Scenario) {
    s.create(2);
    s.write_to(&s.topic, vec![Input::to(0); 3], &[], Some(true));
    s.write_to(&s.topic, [Input::to(0), Input::to(1)], &[], Some(false));
    until_eq(|| [0, 1].map(|it| s.admin.log_end(&s.topic, it).unwrap()), [6, 2]);
    let open = s.admin.producer(&s.topic, &[("transactional.id", &s.group)]).unwrap();
    open.begin_transaction().unwrap();
    open.write(&s.topic, [Input::to(0)]).unwrap();
    s.fill(0, 100);
    let member = bounded(s, End::AtStart).run(succeed);
    let has_stopped = || member.control.stopped().now_or_never().is_some();
    until(|| member.has_problem("an open transaction at offset 6") || has_stopped());
    assert!(!has_stopped());
    open.end_transaction(false).unwrap();
    member.result().unwrap();
    assert_eq!((s.calls(0), s.committed(1)), (all((0..3).chain(7..107)), Some(2)));
    assert!(s.committed(0) >= Some(107));
}

fn at(time: SystemTime) -> Input {
    let timestamp = Some(time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
    Input { timestamp, ..Input::to(0) }
}

fn a_run_ends_at_a_time(s: &Scenario) {
    s.create(2);
    let end = SystemTime::now() - HOUR;
    s.write([at(end - HOUR), at(end - ms(2)), Input { partition: 1, ..at(end - HOUR) }]);
    write_past_the_end(s, [at(end + ms(1)), at(end + HOUR)]);
    bounded(s, End::At(end)).run(succeed).result().unwrap();
    assert_eq!([0, 1].map(|partition| s.committed(partition)), [Some(2), Some(1)]);
}

fn a_run_ends_at_a_time_that_has_not_come(s: &Scenario) {
    s.create(2);
    let end = SystemTime::now() + ms(4000);
    s.write([at(end - HOUR), at(end - ms(2))]);
    write_past_the_end(s, [at(end + ms(1))]);
    bounded(s, End::At(end)).run(succeed).result().unwrap();
    assert!(SystemTime::now() >= end && s.committed(0) == Some(2));
}

/// The 11th of 1,000 records is months ahead. It runs too, because it lies before the end.
fn run_past_a_timestamp_far_ahead(s: &Scenario, end: SystemTime) {
    s.create_topic(&s.topic, 1, &[("message.timestamp.after.max.ms", &i64::MAX.to_string())]);
    s.write((0..1000).map(|n| at(if n == 10 { end + HOUR * 2000 } else { end - HOUR })));
    write_past_the_end(s, vec![at(end + ms(1)); 1500]);
    bounded(s, End::At(end)).run(succeed).result().unwrap();
    assert_eq!((s.calls(0).len(), s.committed(0)), (1000, Some(1000)));
}

fn a_timestamp_far_ahead_does_not_end_a_run(s: &Scenario) {
    run_past_a_timestamp_far_ahead(s, SystemTime::now() - HOUR);
}

fn nor_does_it_end_a_run_whose_end_has_not_come(s: &Scenario) {
    run_past_a_timestamp_far_ahead(s, SystemTime::now() + ms(4000));
}

fn a_run_ends_with_its_outputs_committed(s: &Scenario) {
    s.create(2);
    s.create_outputs(&[]);
    s.admin.write(&s.topic, backlog(0..2, 300, |input, n| input.key(n % 7)), &[], None).unwrap();
    let forward = async |record: Record, out: &mut Outbox| {
        send_outputs(&record, out);
        if record.offset() % 50 == 0 && fastrand::bool() {
            Err(lowmark::Failure::defer(ms(5)))
        } else {
            Ok(())
        }
    };
    let member = bounded(s, End::AtStart).with(|builder| {
        builder.lane_by("key", |it| it.key().map(Vec::from)).lane_rate_limit(500).delay(ms(50))
    });
    member
        .start(|consumer| consumer.run_with_output(Output::exactly_once(), forward))
        .result()
        .unwrap();
    (0..2).for_each(|partition| s.until_commit(partition, 300));
    let audit = s.audit_outputs(2, lowmark::Order::Key);
    audit.assert_exactly_once();
    assert_eq!(audit.records, 600);
}

fn caught_up_waits_for_the_last_record_and_its_commit(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "the last record is written for a paused member");
    s.create(2);
    s.fill(0, 20);
    let gate = Gate::default();
    let inner = gate.clone();
    let member = s.member().with(|b| b.commit_interval(HOUR)).run(async move |record: Record| {
        if record.offset() == 19 {
            inner.pass().await;
        }
        Ok(())
    });
    let waiting = s.runtime().spawn(member.control.caught_up());
    until(|| member.partition(0, |it| it.watermark) == Some(19));
    assert!(!waiting.is_finished());
    gate.open();
    answer(s, waiting).unwrap().unwrap();
    assert_eq!(s.committed(0), Some(20));

    member.control.pause();
    s.fill(1, 1);
    let never = member.control.caught_up();
    member.stop();
    assert_eq!(answer(s, never).unwrap_err().kind(), ErrorKind::Stopped);
}
