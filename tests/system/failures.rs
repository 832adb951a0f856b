//! Retries, limits, timeouts, panics, and failures that stop the consumer.

use std::io;
use std::time::Instant;

use lowmark::{Decision, ErrorKind, Failure, Record, TopicPartition};
use lowmark_testkit::{Scenario, logged, on_both, on_embedded, until, until_eq};

use crate::helpers::*;

on_both!(a_hang_times_out_and_is_retried, a_panic_is_retried);
on_embedded!(
    an_error_that_panics_when_it_is_displayed_is_a_failed_attempt,
    a_failing_record_is_visible_without_a_flood,
    back_off_holds_no_slot_and_retry_after_is_obeyed,
    a_permanent_failure_stops_the_consumer,
    used_up_attempts_stop_the_consumer,
    used_up_attempts_can_be_skipped,
    a_fatal_failure_stops_whatever_the_policy,
    on_failure_sees_the_error_and_decides,
    a_broken_on_failure_loses_nothing,
    a_blocking_thread_learns_of_its_timeout,
    retries_leave_nothing_behind,
);

fn is_first_try_at_3(record: &Record) -> bool {
    (record.offset(), record.attempt()) == (3, 1)
}

fn a_hang_times_out_and_is_retried(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let (_closed, handler) = holding(is_first_try_at_3);
    let member = s.member().with(|b| b.handler_timeout(ms(300))).run(handler);
    s.until_commit(0, 10);
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(logged(&[&s.group, "offset=3", "did not finish within 300ms"]).len(), 1);
}

fn a_panic_is_retried(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let member = s.member().run(async |record: Record| {
        assert!(!is_first_try_at_3(&record), "the handler's own bug");
        Ok(())
    });
    s.until_commit(0, 10);
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(logged(&[&s.group, "panicked: the handler's own bug"]).len(), 1);
}

fn a_failing_record_is_visible_without_a_flood(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    let member = s.member().with(|b| b.backoff(ms(0), ms(0)));
    let member = member.run(async |_: Record| Err("the database\nis down".into()));
    until(|| member.partition(0, |p| Some(p.oldest_unfinished?.failures)) > Some(1000));
    assert_eq!(member.partition(0, |p| Some(p.failing)), Some(1));
    member.stop();
    let lines = logged(&[&s.group, &s.topic, "partition=0", "offset=0", "the database is down"]);
    assert!((1..30).contains(&lines.len()), "{lines:#?}");
}

fn back_off_holds_no_slot_and_retry_after_is_obeyed(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let (calls, inner) = SharedList::new();
    let member = s.member().with(|b| b.concurrency(1)).run(async move |record: Record| {
        inner.push((record.offset(), Instant::now()));
        match (record.offset(), record.attempt()) {
            (0, _) => Err(Failure::retry_after("later", std::time::Duration::MAX)),
            (1, 1) => Err(Failure::retry_after("soon", ms(400))),
            _ => Ok(()),
        }
    });
    s.until_checkpoint(0, 0, [1, 2]);
    member.stop();
    let times =
        Vec::from_iter(calls.all().into_iter().filter(|call| call.0 == 1).map(|call| call.1));
    assert!(times[1] - times[0] >= ms(400));
    assert_eq!(s.calls(0), [0, 1, 1, 2]);
}

/// One lane of five records, whose offset 2 fails like this.
fn fail_at_2(s: &Scenario, failure: fn() -> Failure) -> impl lowmark::Handler + use<> {
    s.create(1);
    s.write(keyed(["a"; 5]));
    async move |record: Record| if record.offset() == 2 { Err(failure()) } else { Ok(()) }
}

fn a_permanent_failure_stops_the_consumer(s: &Scenario) {
    let handler = fail_at_2(s, || Failure::permanent(io::Error::other("bad order")));
    let error = s.member().run(handler).result().unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("{}[0] offset 2 failed on attempt 1: bad order", s.topic)
    );
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Handler, Some(2)));
    assert_eq!(error.partition(), Some(&TopicPartition::new(&s.topic, 0)));
    assert!(error.failure().unwrap().downcast_ref::<io::Error>().is_some());
    assert_eq!((s.committed(0), s.calls(0)), (Some(2), all(0..3)));
}

fn used_up_attempts_stop_the_consumer(s: &Scenario) {
    let handler = fail_at_2(s, || "down".into());
    let error = s.member().with(|b| b.max_attempts(3)).run(handler).result().unwrap_err();
    assert!(error.to_string().ends_with("offset 2 failed on attempt 3: down"), "{error}");
    assert_eq!((s.committed(0), s.calls(0)), (Some(2), vec![0, 1, 2, 2, 2]));
}

fn used_up_attempts_can_be_skipped(s: &Scenario) {
    let handler = fail_at_2(s, || "down".into());
    let member = s.member().with(|b| b.max_attempts(2).skip_failed()).run(handler);
    s.until_commit(0, 5);
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 2, 3, 4]);
    assert_eq!(logged(&[&s.group, "offset=2", "is skipped"]).len(), 1);
}

fn a_fatal_failure_stops_whatever_the_policy(s: &Scenario) {
    let handler = fail_at_2(s, || {
        anyhow::Error::new(Failure::fatal("no disk").into_error()).context("saving").into()
    });
    let member = s.member().with(|b| b.dead_letter("letters").on_failure(|_, _, _| Decision::Skip));
    let error = member.run(handler).result().unwrap_err();
    assert!(error.failure().unwrap().is_fatal());
    assert!(error.to_string().ends_with("saving: no disk"), "{error}");
    assert_eq!(s.committed(0), Some(2));
}

fn on_failure_sees_the_error_and_decides(s: &Scenario) {
    let handler = fail_at_2(s, || Failure::permanent(io::Error::from(io::ErrorKind::NotFound)));
    let (member, (seen, inner)) = (s.member(), SharedList::new());
    let recorder = member.recorder.clone();
    let decide = move |record: &Record, failure: &Failure, decision| {
        inner.push((failure.downcast_ref::<io::Error>().unwrap().kind(), decision));
        recorder
            .decided(record, if record.attempt() == 1 { Decision::Retry } else { Decision::Skip })
    };
    let member = member.with(|b| b.on_failure(decide)).run(handler);
    s.until_commit(0, 5);
    member.stop();
    assert_eq!(seen.all(), [(io::ErrorKind::NotFound, Decision::Stop); 2]);
}

fn a_broken_on_failure_loses_nothing(s: &Scenario) {
    let handler = std::sync::Arc::new(fail_at_2(s, || "down".into()));
    type Decide = fn(&Record, &Failure, Decision) -> Decision;
    let cases: [(Decide, _); 2] = [
        (|_, _, _| Decision::DeadLetter, "no dead-letter topic is set"),
        (|_, _, _| panic!("a bug"), "on_failure panicked: a bug"),
    ];
    for (decide, reason) in cases {
        let member = s.bare_member().with(|b| b.partitions(&s.topic, [0]).on_failure(decide));
        let error = member.run(handler.clone()).result().unwrap_err();
        assert!(error.to_string().ends_with(reason), "{error}");
        assert_eq!(s.committed(0), Some(2));
    }
}

fn a_blocking_thread_learns_of_its_timeout(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    let (seen, inner) = SharedList::new();
    let member =
        s.member().with(|b| b.handler_timeout(ms(200))).run(async move |record: Record| {
            if record.attempt() > 1 {
                assert!(!record.is_cancelled());
                return Ok(());
            }
            let inner = inner.clone();
            let work = move || {
                until(|| record.is_cancelled());
                inner.push("stopped");
            };
            Ok(tokio::task::spawn_blocking(work).await?)
        });
    s.until_commit(0, 1);
    until_eq(|| seen.all(), ["stopped"]);
    member.stop();
    assert_eq!(s.calls(0), [0, 0]);
}

fn retries_leave_nothing_behind(s: &Scenario) {
    s.create(1);
    s.fill(0, 200);
    let member = s
        .member()
        .memory_budget(32 << 10, 0)
        .with(|b| b.backoff(ms(0), ms(0)).throttle_on_failure(false));
    let member = member
        .run(async |r: Record| if r.attempt() <= 1000 { Err("again".into()) } else { Ok(()) });
    s.until_commit(0, 200);
    let held = |it: lowmark::Status| (it.memory, it.busy_slots, it.partitions[0].failing);
    until_eq(|| held(member.control.status()), (0, 0, 0));
    member.stop();
}

fn an_error_that_panics_when_it_is_displayed_is_a_failed_attempt(s: &Scenario) {
    #[derive(Debug)]
    struct Unprintable;
    impl std::error::Error for Unprintable {}
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("a bug")
        }
    }
    s.create(1);
    s.fill(0, 2);
    let member = s.member().with(|b| b.concurrency(1)).run(async |record: Record| {
        if record.attempt() == 1 { Err(Unprintable.into()) } else { Ok(()) }
    });
    s.until_commit(0, 2);
    member.stop();
    assert_eq!(s.calls(0), [0, 0, 1, 1]);
}
