//! The list of stuck records, and an operator's decisions about them.

use lowmark::{
    Batching, Decision, ErrorKind, Failure, MemoryStore, Order, Outbox, Output, Record, Resolution,
    TopicPartition,
};
use lowmark_testkit::{
    Guarantee, Input, Running, Scenario, letter_topic, logged, on_both, on_embedded, on_kafka,
    send_outputs, until, until_eq,
};
use rdkafka::Message;
use rdkafka::message::Headers;

use crate::helpers::*;

on_both!(
    a_record_that_backs_off_is_listed_and_skipped,
    a_record_that_hangs_is_listed_and_dead_lettered
);
on_embedded!(
    each_refusal_says_why_and_changes_nothing,
    a_retry_ends_one_back_off_or_all,
    a_deferred_record_is_listed,
    the_rest_of_a_hanging_batch_runs_again,
    the_head_of_a_parked_lane_is_skipped_and_the_lane_goes_on,
    a_skip_is_saved_in_an_offset_store,
);
on_kafka!(decisions_are_committed_in_the_transaction);

/// The checkers do not hear of a decision, so a record that it finishes is exempt.
fn resolve(s: &Scenario, member: &Running, offset: i64, decision: Decision) -> Resolution {
    if decision != Decision::Retry {
        s.exempt(0, offset..offset + 1);
    }
    answer(s, member.control.resolve(TopicPartition::new(&s.topic, 0), offset, decision)).unwrap()
}

fn stuck(member: &Running) -> Vec<i64> {
    member.control.stuck().iter().map(|record| record.offset).collect()
}

fn a_record_that_backs_off_is_listed_and_skipped(s: &Scenario) {
    let scrape = scraper(s);
    s.create(1);
    s.write(keyed(["a", "b", "a", "a", "b"]));
    let member = s.member().run(stuck_on(|record| record.offset() == 0));
    s.until_checkpoint(0, 0, [1, 4]);
    until_eq(|| stuck(&member), [0]);
    let record = member.control.stuck().remove(0);
    assert_eq!(
        (record.key.as_deref(), record.attempts, record.last_error.as_deref(), record.behind),
        (Some(&b"a"[..]), 1, Some("stuck"), 2)
    );
    assert!(record.next_attempt > Some(HOUR / 2) && record.running_for.is_none());

    assert_eq!(resolve(s, &member, 0, Decision::Skip), Resolution::Done);
    s.until_commit(0, 5);
    until_eq(
        || (scrape("resolved_records_total", ""), scrape("records_total", "skipped")),
        (Some(1.0), Some(1.0)),
    );
    assert_eq!((stuck(&member), s.calls(0)), (vec![], all(0..5)));
    assert_eq!(logged(&[&s.group, "WARN", "offset=0", "at an operator's request"]).len(), 1);
    assert_eq!(resolve(s, &member, 0, Decision::Skip), Resolution::AlreadyFinished);
    member.stop();
}

fn a_deferred_record_is_listed(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a", "a"]));
    let member = s.member().run(async |record: Record| match record.offset() {
        0 => Err(Failure::defer(HOUR)),
        _ => Ok(()),
    });
    until_eq(|| stuck(&member), [0]);
    let record = member.control.stuck().remove(0);
    assert!(record.attempts == 0 && record.next_attempt > Some(HOUR / 2), "{record:?}");
    assert_eq!(resolve(s, &member, 0, Decision::Skip), Resolution::Done);
    s.until_commit(0, 2);
    member.stop();
}

fn a_record_that_hangs_is_listed_and_dead_lettered(s: &Scenario) {
    s.create(1);
    s.create_topic(&letter_topic(&s.topic), 1, &[]);
    s.write(keyed(["a", "a", "a"]));
    let (_gate, handler) = holding(|record| record.offset() == 1);
    let member = s.member().with(|b| b.dead_letter(letter_topic(&s.topic))).run(handler);
    until_eq(|| stuck(&member), [1]);
    assert!(member.control.stuck()[0].running_for >= Some(ms(1000)));

    assert_eq!(resolve(s, &member, 1, Decision::DeadLetter), Resolution::Done);
    let letters = s.admin.read(&letter_topic(&s.topic), 0).unwrap();
    let mut headers = letters[0].headers().unwrap().iter();
    assert!(letters.len() == 1 && headers.any(|it| it.value == Some(b"resolved by an operator")));
    s.until_commit(0, 3);
    member.stop();
    assert_eq!(s.calls(0), all(0..3));
}

fn each_refusal_says_why_and_changes_nothing(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a", "b", "a"]));
    let member = s.member().run(stuck_on(|record| record.offset() == 0));
    s.until_checkpoint(0, 0, [1]);
    let ask = |partition, offset, decision| {
        answer(
            s,
            member.control.resolve(TopicPartition::new(&s.topic, partition), offset, decision),
        )
    };
    let skip = |(partition, offset)| ask(partition, offset, Decision::Skip).unwrap();
    use Resolution::*;
    assert_eq!(
        [(0, 1), (0, 2), (0, 3), (1, 0)].map(skip),
        [AlreadyFinished, NotReached, NotReached, NotOwned]
    );
    for decision in [Decision::DeadLetter, Decision::Stop] {
        assert_eq!(ask(0, 0, decision).unwrap_err().kind(), ErrorKind::Config);
    }
    let control = member.control.clone();
    member.stop();
    let late = control.resolve(TopicPartition::new(&s.topic, 0), 0, Decision::Skip);
    assert_eq!(answer(s, late).unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!((s.calls(0), s.committed(0)), (vec![0, 1], Some(0)));
}

fn a_retry_ends_one_back_off_or_all(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let member = s.member().run(stuck_on(|record| record.attempt() == 1));
    until_eq(|| stuck(&member), [0, 1, 2]);
    assert_eq!(resolve(s, &member, 1, Decision::Retry), Resolution::Done);
    s.until_checkpoint(0, 0, [1]);
    member.control.retry_now();
    s.until_commit(0, 3);
    member.stop();
}

fn the_rest_of_a_hanging_batch_runs_again(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a", "b", "b", "c"]));
    let member = s.member().run_batch(Batching::new(4, ms(200)), async |records: Vec<Record>| {
        if records.iter().any(|record| record.offset() == 1) {
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    until(|| s.calls(0).contains(&1));
    assert_eq!(resolve(s, &member, 1, Decision::Skip), Resolution::Done);
    s.until_commit(0, 4);
    member.stop();
    assert_eq!(s.calls(0).iter().filter(|&&offset| offset == 1).count(), 1);
}

fn the_head_of_a_parked_lane_is_skipped_and_the_lane_goes_on(s: &Scenario) {
    s.create(1);
    s.write(keyed((0..9000).map(|n| if n % 3 == 0 { 0 } else { n })));
    let member =
        s.member().memory_budget(256 << 10, 0).run(stuck_on(|record| record.offset() == 0));
    until_eq(|| member.control.stuck().first().map(|record| record.behind), Some(2999));
    assert_eq!(member.partition(0, |it| Some(it.parked_lanes)), Some(1));
    let parked = member.control.resolve(TopicPartition::new(&s.topic, 0), 3000, Decision::Skip);
    assert_eq!(answer(s, parked).unwrap(), Resolution::NotInMemory);
    assert_eq!(resolve(s, &member, 0, Decision::Skip), Resolution::Done);
    s.until_commit(0, 9000);
    member.stop();
    assert_eq!(s.calls(0), all(0..9000));
}

fn a_skip_is_saved_in_an_offset_store(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let store = MemoryStore::default();
    let start = || {
        s.member()
            .with(|b| b.offset_store(store.clone()))
            .run(stuck_on(|record| record.offset() < 2))
    };
    let first = start();
    until_eq(|| stuck(&first), [0, 1]);
    assert_eq!(resolve(s, &first, 1, Decision::Skip), Resolution::Done);
    first.stop();
    let second = start();
    s.write([Input::to(0)]);
    s.until_checkpoint(0, 0, 1..4);
    until_eq(|| s.calls(0), [0, 0, 1, 2, 3]);
    second.stop();
}

fn decisions_are_committed_in_the_transaction(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "the outputs are the judge");
    s.create(1);
    s.create_outputs(&[]);
    s.admin.write(&s.topic, keyed((0..30).map(|n| n % 5)), &[], None).unwrap();
    let handler = async |record: Record, out: &mut Outbox| {
        send_outputs(&record, out);
        match record.offset() {
            1 | 3 => Err(Failure::retry_after("stuck", HOUR)),
            2 => std::future::pending().await,
            _ => Ok(()),
        }
    };
    let member = s.member().with(|builder| builder.dead_letter(letter_topic(&s.topic)));
    let member = member.start(|consumer| consumer.run_with_output(Output::exactly_once(), handler));
    until_eq(|| stuck(&member), [1, 2, 3]);
    // The audit expects no output of offset 3.
    for (offset, decision) in
        [(1, Decision::DeadLetter), (2, Decision::DeadLetter), (3, Decision::Skip)]
    {
        assert_eq!(resolve(s, &member, offset, decision), Resolution::Done);
        until(|| s.committed(0) > Some(offset));
    }
    s.until_commit(0, 30);
    member.stop();
    let audit = s.audit_outputs(1, Order::Key);
    audit.assert_exactly_once();
    assert_eq!(audit.letters.len(), 2);
}
