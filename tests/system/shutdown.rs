//! Stopping, in time, whatever the handlers and the broker do.

use std::fs;
use std::process::Command;
use std::time::Duration;

use lowmark::{Consumer, ErrorKind, Record, State};
use lowmark_testkit::{Broker, Gate, Guarantee, Scenario, on_both, on_embedded, until, until_eq};

use crate::helpers::*;

on_both!(running_records_drain_and_no_more_start, the_drain_deadline_aborts_the_rest);
on_embedded!(
    it_ends_with_the_broker_gone,
    a_driver_that_misses_the_deadline_is_an_error,
    dropping_the_future_aborts_and_commits,
    the_handler_is_dropped_afterwards
);

fn running_records_drain_and_no_more_start(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "it stops early");
    s.create(1);
    s.fill(0, 10);
    let ((gate, handler), signal) = (holding(|_| true), Gate::default());
    let inner = signal.clone();
    let member =
        s.member().with(|b| b.concurrency(4).shutdown_on(async move { inner.pass().await }));
    let member = member.run(handler);
    until_eq(|| s.calls(0), all(0..4));
    signal.open();
    until_eq(|| member.control.status().state, State::Stopping);
    gate.open();
    member.result().unwrap();
    assert_eq!((s.committed(0), s.calls(0)), (Some(4), all(0..4)));
}

fn the_drain_deadline_aborts_the_rest(s: &Scenario) {
    s.create(1);
    s.fill(0, 5);
    let (held, inner) = SharedList::new();
    let member = s.member().timeouts(ms(200), ms(5000)).with(|b| b.manual_commits());
    let member = member.run(async move |record: Record| {
        if record.offset() == 2 {
            inner.push(record);
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    until_eq(|| (s.calls(0).len(), held.all().len()), (5, 1));
    assert!(!held.all()[0].is_cancelled());
    let control = member.control.clone();
    member.stop();
    assert!(held.all()[0].is_cancelled());
    assert_eq!(control.status().busy_slots, 0);
    s.until_checkpoint(0, 2, [3, 4]);
}

fn it_ends_with_the_broker_gone(s: &Scenario) {
    s.create(1);
    s.fill(0, 5);
    let (_closed, handler) = holding(|record| record.offset() == 4);
    let member = s.member().timeouts(ms(300), ms(5000)).with(|b| b.manual_commits());
    let member = member.with(|b| b.set("session.timeout.ms", 60_000)).run(handler);
    until_eq(|| member.partition(0, |p| p.watermark), Some(4));
    s.embedded().set_up(false).unwrap();
    let error = member.shut_down().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Commit, "{error}");
}

fn a_driver_that_misses_the_deadline_is_an_error(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    let [reached, released] = [(); 2].map(|()| Gate::default());
    let gates = (reached.clone(), released.clone());
    // `lane_by` runs on the driver thread.
    let lane = move |record: &Record| {
        if record.offset() == 1 {
            gates.0.open();
            futures::executor::block_on(gates.1.pass());
        }
        None::<Vec<u8>>
    };
    let member = s.bare_member().timeouts(ms(0), ms(100));
    let member = member.with(|b| b.topic(&s.topic).manual_commits().lane_by("blocks", lane));
    let member = member.run(succeed);
    until_eq(|| member.partition(0, |p| p.watermark), Some(1));
    s.fill(0, 1);
    until(|| reached.is_open());
    let result = member.shut_down();
    released.open();
    assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Commit));
    s.disable_checker(Guarantee::NoStall, "it stops early");
}

fn dropping_the_future_aborts_and_commits(s: &Scenario) {
    s.create(1);
    s.fill(0, 5);
    let (_closed, handler) = holding(|record| record.offset() == 3);
    let member =
        s.member().timeouts(ms(200_000), ms(5000)).with(|b| b.manual_commits()).run(handler);
    until_eq(|| member.partition(0, |p| Some((p.watermark, p.buffered))), Some((Some(3), 1)));
    member.abandon();
    s.until_checkpoint(0, 3, [4]);
}

fn the_handler_is_dropped_afterwards(s: &Scenario) {
    s.create(1);
    let consumer = Consumer::builder(&s.brokers, &s.group).topic(&s.topic).build().unwrap();
    let control = consumer.control();
    let state = std::sync::Arc::new(control.clone());
    let weak = std::sync::Arc::downgrade(&state);
    let run = s.runtime().spawn(consumer.run(async move |_: Record| {
        state.pause();
        Ok(())
    }));
    until(|| control.status().is_ready());
    control.shutdown();
    s.runtime().block_on(run).unwrap().unwrap();
    until_eq(|| weak.strong_count(), 0);
}

/// It looks at all threads of a process, so it runs itself in a new one.
#[test]
fn no_thread_is_left_after_a_close_timeout_that_has_already_passed() {
    const NAME: &str = "shutdown::no_thread_is_left_after_a_close_timeout_that_has_already_passed";
    if !std::env::args().any(|argument| argument == NAME) {
        let alone = Command::new(std::env::current_exe().unwrap()).args([NAME, "--exact"]).output();
        let alone = alone.unwrap();
        return assert!(alone.status.success(), "{}", String::from_utf8_lossy(&alone.stdout));
    }
    Scenario::run(Broker::embedded(), |s| {
        s.create(1);
        s.fill(0, 1);
        let member = s.member().timeouts(ms(0), Duration::from_micros(100)).run(succeed);
        s.until_commit(0, 1);
        // The hook and the last commit may miss so short a deadline.
        _ = member.shut_down();
        let names = || {
            let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
            tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok())
        };
        until_eq(|| names().filter(|name| name.starts_with("lowmark-")).count(), 0);
    });
}
