//! `lane_by`, `lane_rate_limit`, `latest_only`, `delay` and deferrals.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use lowmark::{Batching, Builder, End, Failure, Handler, Record};
use lowmark_testkit::{
    Gate, Guarantee, Input, Scenario, letter_topic, logged, on_both, on_embedded, until, until_eq,
};
use rdkafka::Message;
use rdkafka::message::Headers;

use crate::helpers::*;

on_both!(
    a_tenants_records_run_in_order_whatever_their_keys,
    a_dead_tenant_is_parked_and_a_restart_repeats_nothing,
    another_lane_by_repeats_work_and_skips_none,
    superseded_records_are_not_committed_before_their_successor,
    a_delay_counts_from_the_timestamp_or_else_from_now,
);
on_embedded!(
    lane_by_may_take_tokios_blocking_locks,
    a_panic_in_lane_by_fails_that_record_alone,
    a_lane_by_that_panics_on_every_record_stops_the_consumer,
    a_lane_keeps_to_its_rate_without_failing,
    a_tenant_that_waits_for_its_rate_takes_no_slot_and_little_memory,
    a_tenant_that_is_deferred_takes_no_slot_and_little_memory,
    a_delayed_backlog_takes_no_slot_and_stays_in_the_budget,
    a_deferral_is_no_failed_attempt,
    all_rules_hold_together_in_batches,
);

const BUDGET: usize = 256 << 10;
/// The records that were read add to the table of a rate limit when they start.
const RATE_TABLE: usize = BUDGET / 2;
const RECORDS: i64 = 9000;
const HEALTHY: usize = RECORDS as usize * 2 / 3;

/// Tenant 0 has every third record. No two records have the same key.
fn write_tenants(s: &Scenario, count: i64) {
    s.create(1);
    let tenant = |n: i64| if n % 3 == 0 { 0 } else { n };
    s.write(keyed((0..count).map(|n| format!("tenant-{}/{n}", tenant(n)))));
}

fn is_big(record: &Record) -> bool {
    record.offset() % 3 == 0
}

/// Gives tenant 0's records this result, and counts those of the others.
fn counting(big: fn() -> Result<(), Failure>) -> (impl Fn() -> usize, impl Handler) {
    let others = Arc::new(AtomicUsize::new(0));
    let counted = others.clone();
    let handler = async move |record: Record| {
        others.fetch_add(usize::from(!is_big(&record)), Ordering::Relaxed);
        if is_big(&record) { big() } else { Ok(()) }
    };
    (move || counted.load(Ordering::Relaxed), handler)
}

fn a_tenants_records_run_in_order_whatever_their_keys(s: &Scenario) {
    s.create(1);
    s.write(keyed((0..1000).map(|n| format!("tenant-{}/{n}", n % 7))));
    let member = s.member().by_tenant("tenant").run(async |record: Record| {
        tokio::time::sleep(ms(fastrand::Rng::with_seed(record.offset() as u64).u64(..3))).await;
        if (record.offset() % 50, record.attempt()) == (0, 1) { Err("once".into()) } else { Ok(()) }
    });
    s.until_commit(0, 1000);
    member.stop();
}

fn leave_a_dead_tenant(s: &Scenario) {
    write_tenants(s, RECORDS);
    let (others, handler) = counting(|| Err(Failure::retry_after("down", HOUR)));
    let member = s.member().by_tenant("tenant").memory_budget(BUDGET, 0).run(handler);
    until_eq(others, HEALTHY);
    member.stop();
    assert_eq!((s.committed(0), s.committed_lanes(0)), (Some(0), 1));
}

fn a_dead_tenant_is_parked_and_a_restart_repeats_nothing(s: &Scenario) {
    leave_a_dead_tenant(s);
    let (others, handler) = counting(|| Ok(()));
    let member = s.member().by_tenant("tenant").memory_budget(BUDGET, 0).run(handler);
    s.until_commit(0, RECORDS);
    member.stop();
    assert_eq!(others(), 0);
}

/// Under the new function, the lane entry of tenant 0 would match no record.
fn another_lane_by_repeats_work_and_skips_none(s: &Scenario) {
    s.disable_checker(Guarantee::NoNeedlessReplay, "other lanes cannot trust the checkpoint");
    leave_a_dead_tenant(s);
    let (others, handler) = counting(|| Ok(()));
    let by_third = |record: &Record| is_big(record).then_some("big");
    let member = s.member().with(|builder| builder.lane_by("size", by_third)).run(handler);
    s.until_commit(0, RECORDS);
    member.stop();
    assert_eq!(others(), HEALTHY);
    assert_eq!(logged(&[&s.group, "WARN", "lane_by"]).len(), 1);
}

fn lane_by_may_take_tokios_blocking_locks(s: &Scenario) {
    s.create(1);
    s.write(keyed((0..RECORDS).map(|n| n.to_string())));
    let lock = tokio::sync::Mutex::new(());
    let lane = move |record: &Record| {
        let _guard = lock.blocking_lock();
        record.key().map(Vec::from)
    };
    let member = s.member().with(|builder| builder.lane_by("key", lane)).run(succeed);
    s.until_commit(0, RECORDS);
    member.stop();
}

fn a_panic_in_lane_by_fails_that_record_alone(s: &Scenario) {
    s.create(1);
    s.create_topic(&letter_topic(&s.topic), 1, &[]);
    s.admin.write(&s.topic, keyed(["a", "bad", "a", "b"]), &[], None).unwrap();
    let lane = |record: &Record| {
        assert!(record.key() != Some(b"bad"), "no tenant");
        record.key().map(Vec::from)
    };
    s.exempt(0, 0..4);
    let (ran, inner) = SharedList::new();
    let handler = async move |records: Vec<Record>| {
        records.iter().for_each(|record| inner.push(record.offset()));
        Ok(())
    };
    let member = s.member().with(|b| b.lane_by("key", lane).dead_letter(letter_topic(&s.topic)));
    let member = member.start(|consumer| consumer.run_batch(Batching::new(10, ms(20)), handler));
    s.until_commit(0, 4);
    member.stop();
    let (mut ran, letters) = (ran.all(), s.admin.read(&letter_topic(&s.topic), 0).unwrap());
    ran.sort();
    assert_eq!((ran, letters.len()), (vec![0, 2, 3], 1));
    let mut headers = letters[0].headers().unwrap().iter();
    assert!(headers.any(|it| it.value == Some(b"lane_by panicked: no tenant")));
}

fn a_lane_by_that_panics_on_every_record_stops_the_consumer(s: &Scenario) {
    s.create(1);
    s.admin.write(&s.topic, keyed(0..1000), &[], None).unwrap();
    let lane = |_: &Record| -> Option<Vec<u8>> { panic!("no table of tenants") };
    let member = s.member().with(|b| b.lane_by("key", lane).skip_failed().until(End::AtStart));
    let error = member.start(|consumer| consumer.run(succeed)).result().unwrap_err();
    assert!(error.to_string().contains("lane_by"), "{error}");
    assert!(s.committed(0) < Some(100));
}

fn a_lane_keeps_to_its_rate_without_failing(s: &Scenario) {
    s.create(1);
    s.write(keyed((0..40).map(|n| n % 2)));
    let (began, (starts, inner)) = (Instant::now(), SharedList::new());
    let member = s.member().with(|b| b.lane_rate_limit(50).max_attempts(1)).run(
        async move |record: Record| {
            inner.push((record.offset() / 2, began.elapsed()));
            Ok(())
        },
    );
    s.until_commit(0, 40);
    until_eq(|| member.control.status().memory, 0);
    member.stop();
    // Only a lower bound is checked, which no load can break.
    let starts = starts.all();
    assert!(starts.iter().all(|&(turn, at)| at + ms(5) >= ms(20) * turn as u32), "{starts:?}");
    assert_eq!(s.calls(0), all(0..40));
}

fn others_pass_the_big_tenant(
    s: &Scenario,
    settings: fn(Builder) -> Builder,
    big: fn() -> Result<(), Failure>,
) {
    s.disable_checker(Guarantee::NoStall, "the big tenant still waits at the end");
    write_tenants(s, RECORDS);
    let (others, handler) = counting(big);
    let member = s.member().by_tenant("tenant").memory_budget(BUDGET, RATE_TABLE);
    let member =
        member.with(|builder| settings(builder).concurrency(1).max_attempts(1)).run(handler);
    until_eq(others, HEALTHY);
    assert_eq!(member.partition(0, |it| Some((it.parked_lanes, it.failing))), Some((1, 0)));
    // A deferred record is listed, without a failed attempt. One that waits for its rate is not.
    let attempts = Vec::from_iter(member.control.stuck().iter().map(|it| it.attempts));
    assert_eq!(attempts, Vec::from_iter(big().err().map(|_| 0)));
    assert!(s.committed(0) < Some(RECORDS / 2));
    member.stop();
}

fn a_tenant_that_waits_for_its_rate_takes_no_slot_and_little_memory(s: &Scenario) {
    others_pass_the_big_tenant(s, |builder| builder.lane_rate_limit(10), || Ok(()));
}

fn a_tenant_that_is_deferred_takes_no_slot_and_little_memory(s: &Scenario) {
    others_pass_the_big_tenant(s, |builder| builder, || Err(Failure::defer(HOUR)));
}

fn a_delayed_backlog_takes_no_slot_and_stays_in_the_budget(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "no record is due");
    write_tenants(s, RECORDS);
    let member = s
        .member()
        .by_tenant("tenant")
        .memory_budget(BUDGET, 0)
        .with(|b| b.delay(HOUR))
        .run(succeed);
    until(|| member.control.status().memory > BUDGET / 8);
    // A worker that is woken has a slot while it looks for a record.
    until_eq(|| member.control.status().busy_slots, 0);
    assert!(member.control.status().is_ready());
    member.stop();
    assert!(s.calls(0).is_empty());
}

fn a_deferral_is_no_failed_attempt(s: &Scenario) {
    let scrape = scraper(s);
    s.create(1);
    s.write(keyed(["a", "a"]));
    let (attempts, inner) = SharedList::new();
    let member = s.member().with(|b| b.max_attempts(1)).run(async move |record: Record| {
        inner.push((record.offset(), record.attempt()));
        if inner.all().len() <= 3 { Err(Failure::defer(ms(10))) } else { Ok(()) }
    });
    s.until_commit(0, 2);
    until_eq(|| scrape("deferrals_total", ""), Some(3.0));
    member.stop();
    assert_eq!(attempts.all(), [(0, 1), (0, 1), (0, 1), (0, 1), (1, 1)]);
    assert_eq!(logged(&[&s.group, "failed"]), [""; 0]);
}

fn superseded_records_are_not_committed_before_their_successor(s: &Scenario) {
    let scrape = scraper(s);
    s.create(1);
    s.expect_latest_only(0);
    s.write(keyed(["a", "b", "a", "b", "a", "c"]));
    let start = |buffered, handler| {
        let member = s.member().with(Builder::latest_only).paused().run(stuck_on(handler));
        until_eq(|| member.partition(0, |it| Some(it.buffered)), Some(buffered));
        member.control.resume();
        member
    };
    let first = start(6, |record| record.offset() == 4);
    s.until_checkpoint(0, 0, [1, 3, 5]);
    until_eq(|| scrape("records_total", "superseded"), Some(1.0));
    first.stop();
    assert_eq!(s.calls(0), [3, 4, 5]);

    let second = start(3, |_| false);
    s.until_commit(0, 6);
    second.stop();
    assert_eq!(s.calls(0), [3, 4, 4, 5]);
}

fn a_delay_counts_from_the_timestamp_or_else_from_now(s: &Scenario) {
    s.create(1);
    s.allow_wait(HOUR / 2);
    let (began, delay) = (SystemTime::now(), ms(1500));
    let at = |time: SystemTime| {
        let timestamp = Some(time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
        Input { timestamp, ..Input::to(0) }
    };
    s.write([at(began + HOUR / 2), at(began), at(began - HOUR)]);
    // Under this delay, only its timestamp can make a record due.
    let first = s.member().with(|b| b.delay(HOUR / 2)).run(succeed);
    s.until_checkpoint(0, 0, [2]);
    first.stop();
    assert_eq!(s.calls(0), [2]);

    let restarted = SystemTime::now();
    let (starts, inner) = SharedList::new();
    let member =
        s.member().with(|b| b.delay(delay).concurrency(1)).run(async move |record: Record| {
            inner.push((record.offset(), SystemTime::now()));
            Ok(())
        });
    s.until_commit(0, 3);
    member.stop();
    let starts = starts.all();
    // The record from the future waits from when it was seen.
    let due = [restarted + delay, began + delay];
    assert!(starts.iter().all(|&(offset, at)| at + ms(1) >= due[offset as usize]), "{starts:?}");
}

fn all_rules_hold_together_in_batches(s: &Scenario) {
    s.create(1);
    s.expect_latest_only(0);
    let write = |offsets: std::ops::Range<i64>| {
        s.write(keyed(offsets.map(|n| format!("tenant-{}/{n}", n % 11))))
    };
    let mended = Gate::default();
    let start = || {
        let mended = mended.clone();
        let member = s.member().by_tenant("tenant").memory_budget(BUDGET, RATE_TABLE);
        let member = member.with(|b| b.latest_only().lane_rate_limit(200).delay(ms(30)));
        member.run_batch(Batching::new(4, ms(2)), async move |records: Vec<Record>| {
            let mut failed = lowmark::FailedRecords::new();
            for record in records.iter().filter(|it| it.offset() % 11 == 0 && !mended.is_open()) {
                failed.push(
                    record,
                    if fastrand::bool() { Failure::defer(ms(5)) } else { "down".into() },
                );
            }
            failed.into_result()
        })
    };
    write(0..4000);
    let first = start();
    until(|| s.calls(0).contains(&3999));
    first.stop();
    let second = start();
    write(4000..6000);
    mended.open();
    s.until_commit(0, 6000);
    second.stop();
    let mut ran = s.calls(0);
    ran.dedup();
    assert!(ran.len() < 3000, "{} records ran", ran.len());
}
