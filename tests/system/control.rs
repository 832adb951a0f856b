//! Pausing, concurrency, the rate limit and the status.

use std::time::Instant;

use lowmark::{Record, State, TopicPartition};
use lowmark_testkit::{Input, Scenario, on_both, on_embedded, until, until_eq};

use crate::helpers::*;

on_both!(pauses_hold_everything_or_chosen_partitions, the_status_names_the_stuck_record);
on_embedded!(
    concurrency_can_be_raised_and_lowered,
    the_rate_limit_is_never_exceeded,
    the_rate_limit_holds_in_every_window
);

fn pauses_hold_everything_or_chosen_partitions(s: &Scenario) {
    s.create(2);
    let member = s.member().paused().run(succeed);
    let second = [TopicPartition::new(&s.topic, 1)];
    let write_and_expect = |buffered: [usize; 2]| {
        s.write([Input::to(0), Input::to(1)]);
        until_eq(|| [0, 1].map(|n| member.partition(n, |p| Some(p.buffered))), buffered.map(Some));
    };
    write_and_expect([1, 1]);
    member.control.resume_partitions(second.clone());
    write_and_expect([2, 0]);
    s.until_commit(1, 2);
    assert_eq!(s.calls(0), [0; 0]);

    member.control.resume();
    member.control.pause_partitions(second);
    write_and_expect([0, 1]);
    s.until_commit(0, 3);
    assert_eq!([0, 1].map(|n| member.partition(n, |p| Some(p.paused))), [Some(false), Some(true)]);
    assert_eq!(s.calls(1), [0, 1]);

    member.control.resume();
    s.until_commit(1, 3);
    member.stop();
}

fn the_status_names_the_stuck_record(s: &Scenario) {
    s.create(1);
    let an_hour_ago = std::time::UNIX_EPOCH.elapsed().unwrap() - HOUR;
    s.write(vec![Input { timestamp: Some(an_hour_ago.as_millis() as i64), ..Input::to(0) }; 10]);
    let member = s.member().run(stuck_on(|record| record.offset() == 3));
    until_eq(
        || member.partition(0, |p| Some((p.committed, p.buffered, p.failing))),
        Some((Some(3), 1, 1)),
    );
    until(|| member.control.status().last_commit.is_some());

    let status = member.control.status();
    assert!(status.is_ready() && status.last_broker_contact.is_some() && status.memory > 0);
    let partition = &status.partitions[0];
    assert_eq!((partition.watermark, partition.lag, partition.lead), (Some(3), Some(7), Some(3)));
    let oldest = partition.oldest_unfinished.unwrap();
    assert_eq!((oldest.offset, oldest.failures), (3, 1));
    assert!((HOUR..2 * HOUR).contains(&oldest.age.unwrap()));

    let control = member.control.clone();
    member.stop();
    futures::executor::block_on(control.stopped());
    assert_eq!((control.status().state, control.status().is_ready()), (State::Stopped, false));
}

fn concurrency_can_be_raised_and_lowered(s: &Scenario) {
    s.create(1);
    s.fill(0, 20);
    let (first, rest) = (lowmark_testkit::Gate::default(), lowmark_testkit::Gate::default());
    let gates = (first.clone(), rest.clone());
    let member = s.member().with(|b| b.concurrency(2)).run(async move |record: Record| {
        if record.offset() < 8 { &gates.0 } else { &gates.1 }.pass().await;
        Ok(())
    });
    until_eq(|| s.calls(0), all(0..2));
    member.control.set_concurrency(8).unwrap();
    until_eq(|| s.calls(0), all(0..8));
    member.control.set_concurrency(3).unwrap();
    first.open();
    s.until_commit(0, 8);
    until_eq(|| (s.calls(0), member.control.status().busy_slots), (all(0..11), 3));
    assert!(member.control.set_concurrency(0).is_err());
    rest.open();
    s.until_commit(0, 20);
    member.stop();
}

fn the_rate_limit_is_never_exceeded(s: &Scenario) {
    s.create(1);
    s.fill(0, 200);
    let member = s.member().paused().with(|b| b.rate_limit(200)).run(succeed);
    until_eq(|| member.partition(0, |p| Some(p.buffered)), Some(200));
    let start = Instant::now();
    member.control.resume();
    s.until_commit(0, 200);
    // All but a burst of 11 wait for their turn.
    assert!(start.elapsed() >= ms(189 * 5));
    member.stop();
}

/// A loaded machine can bring starts closer together than they were allowed, but only by so many:
/// each slot may have taken its turn before the window, and two refills that ran late may each add
/// a burst for time that passed before the window. So the bound holds under any load.
fn the_rate_limit_holds_in_every_window(s: &Scenario) {
    const PER_SECOND: u32 = 200;
    const SLOTS: usize = 4;
    const BURST: usize = 11;
    s.create(1);
    s.fill(0, 300);
    let (starts, recorded) = SharedList::new();
    let member = s.member().with(|b| b.rate_limit(PER_SECOND).concurrency(SLOTS));
    let member = member.run(async move |_: Record| {
        recorded.push(Instant::now());
        Ok(())
    });
    s.until_commit(0, 300);
    // An idle second must not be saved up for the next records.
    let idle_since = Instant::now();
    until(|| idle_since.elapsed() > ms(1000));
    s.fill(0, 300);
    s.until_commit(0, 600);
    member.stop();

    let mut starts = starts.all();
    starts.sort();
    assert_eq!(starts.len(), 600);
    for (first, start) in starts.iter().enumerate() {
        for (count, end) in (1..).zip(&starts[first..]) {
            let window = *end - *start;
            let earned = (window.as_secs_f64() * f64::from(PER_SECOND)).ceil() as usize;
            assert!(count <= earned + 3 * BURST + SLOTS, "{count} starts within {window:?}");
        }
    }
}
