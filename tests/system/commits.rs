//! The three ways to commit, and commits that fail.

use std::sync::{Arc, OnceLock};

use futures::executor::block_on;
use lowmark::{Control, ErrorKind, Record, TopicPartition};
use lowmark_testkit::{Scenario, on_both, on_embedded, until, until_eq};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr::*};

use crate::helpers::*;

on_both!(on_request_awaited_or_not);
on_embedded!(
    a_refused_commit_is_reported_and_repeated,
    an_error_code_from_the_future_is_a_failure,
    a_handler_can_await_a_commit,
    an_outage_is_visible_and_waited_out,
    an_idle_partition_is_committed_again,
    the_test_kit_waits_for_a_slow_brokers_commit,
);

fn on_request_awaited_or_not(s: &Scenario) {
    s.create(1);
    s.fill(0, 5);
    let (reports, inner) = SharedList::new();
    let report = move |result: Result<lowmark::Committed, _>| {
        inner.push(all(result.unwrap().offsets.into_values()))
    };
    let member = s.member().with(|b| b.manual_commits().on_commit(report)).run(succeed);
    until_eq(|| member.partition(0, |p| p.watermark), Some(5));
    assert_eq!(s.committed(0), None);

    let committed = block_on(member.control.commit()).unwrap();
    assert_eq!(committed.offsets[&TopicPartition::new(&s.topic, 0)], 5);
    assert_eq!(s.committed(0), Some(5));

    s.fill(0, 2);
    until_eq(|| member.partition(0, |p| p.watermark), Some(7));
    drop(member.control.commit());
    until_eq(|| reports.all(), [[5], [7]]);

    s.fill(0, 1);
    until_eq(|| member.partition(0, |p| p.watermark), Some(8));
    let control = member.control.clone();
    member.stop();
    assert_eq!(reports.all(), [[5], [7], [8]]);
    assert_eq!(block_on(control.commit()).unwrap_err().kind(), ErrorKind::Stopped);
}

fn a_refused_commit_is_reported_and_repeated(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let (reports, inner) = SharedList::new();
    let report = move |result: Result<_, _>| inner.push(result.is_ok());
    let member = s.member().with(|b| b.manual_commits().on_commit(report)).run(succeed);
    until_eq(|| member.partition(0, |p| p.watermark), Some(10));
    s.embedded().fail_next(RDKafkaApiKey::OffsetCommit, &[RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS]);
    let error = block_on(member.control.commit()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Commit);
    assert!(error.to_string().contains("rebalance in progress"), "{error}");
    s.until_commit(0, 10);
    until_eq(|| reports.all(), [false, true]);
    member.stop();
}

fn a_handler_can_await_a_commit(s: &Scenario) {
    s.create(1);
    s.write(keyed(["a"; 3]));
    let control = Arc::new(OnceLock::<Control>::new());
    let ((seen, inner), handle) = (SharedList::new(), control.clone());
    let member = s.member().paused().with(|b| b.manual_commits()).run(async move |_: Record| {
        inner.push(all(handle.get().unwrap().commit().await?.offsets.into_values()));
        Ok(())
    });
    control.set(member.control.clone()).unwrap();
    member.control.resume();
    until_eq(|| seen.all(), [[0], [1], [2]]);
    member.stop();
}

fn an_outage_is_visible_and_waited_out(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let (gate, handler) = holding(|record| record.offset() == 5);
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0])).run(handler);
    let offsets = || member.partition(0, |p| p.watermark.zip(p.committed));
    s.until_checkpoint(0, 5, 6..10);
    until_eq(offsets, Some((5, 5)));
    s.embedded().set_up(false).unwrap();
    gate.open();
    until(|| member.has_problem(&s.brokers));
    until_eq(offsets, Some((10, 5)));
    let status = member.control.status();

    s.embedded().set_up(true).unwrap();
    s.until_commit(0, 10);
    until_eq(|| member.control.status().problems, [""; 0]);
    until(|| member.control.status().last_broker_contact > status.last_broker_contact);
    member.stop();
}

/// The broker expires a commit that is older than its retention, unless a subscription holds it.
fn an_idle_partition_is_committed_again(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0])).run(succeed);
    until_eq(|| member.partition(0, |p| p.committed), Some(10));
    let last_commit = member.control.status().last_commit;
    until(|| member.control.status().last_commit > last_commit);
    assert_eq!(s.committed(0), Some(10));
    member.stop();
}

/// Other tests assert on `committed`, so it must never give what the observer saw earlier.
fn the_test_kit_waits_for_a_slow_brokers_commit(s: &Scenario) {
    s.create(1);
    s.seed_commit(0, 1, "");
    s.until_commit(0, 1);
    s.embedded().set_delay(ms(1500)).unwrap();
    s.seed_commit(0, 2, "");
    assert_eq!(s.committed(0), Some(2));
}

fn an_error_code_from_the_future_is_a_failure(s: &Scenario) {
    s.create(1);
    let member = s.member().with(|b| b.manual_commits()).run(succeed);
    until_eq(|| member.partitions(), [0]);
    // A request commits nothing while `on_assign` runs.
    until_eq(|| member.control.status().state, lowmark::State::Running);
    for code in [98, 135, 136, 9999] {
        s.embedded().fail_next_with(RDKafkaApiKey::OffsetCommit, &[code]);
        assert_eq!(block_on(member.control.commit()).unwrap_err().kind(), ErrorKind::Commit);
        block_on(member.control.commit()).unwrap();
    }
    member.stop();
}

#[test]
fn a_loop_of_requests_commits_nothing_during_on_revoke_and_holds_up_no_shutdown() {
    Scenario::run(lowmark_testkit::Broker::embedded(), |s| {
        s.disable_checker(lowmark_testkit::Guarantee::NoNeedlessReplay, "its hook records nothing");
        s.create(1);
        let (entered, leave) = (lowmark_testkit::Gate::default(), lowmark_testkit::Gate::default());
        let (inner_entered, inner_leave) = (entered.clone(), leave.clone());
        let hook = async move |_| {
            inner_entered.open();
            inner_leave.pass().await;
            Ok(())
        };
        let member = s.bare_member().with(|b| b.partitions(&s.topic, [0]).manual_commits());
        let member = member.with(|b| b.on_revoke(hook)).run(succeed);
        s.fill(0, 3);
        until_eq(|| member.partition(0, |p| p.watermark), Some(3));
        member.control.shutdown();
        lowmark_testkit::until(|| entered.is_open());
        let committed = futures::executor::block_on(member.control.commit()).unwrap();
        assert_eq!((committed.offsets.len(), s.committed(0)), (0, None));

        let control = member.control.clone();
        let requests = std::thread::spawn(move || {
            while control.status().state != lowmark::State::Stopped {
                drop(control.commit());
            }
        });
        leave.open();
        member.stop();
        requests.join().unwrap();
        assert_eq!(s.committed(0), Some(3));
    });
}
