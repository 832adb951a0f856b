//! Many records that fail: their retries share with first attempts, and delay no shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowmark::{Batching, Failure, Record};
use lowmark_testkit::{Guarantee, Scenario, logged, on_embedded, on_kafka, until, until_eq};

use crate::helpers::*;

on_embedded!(
    retries_leave_half_of_a_rate_limit_to_first_attempts,
    a_batch_with_one_bad_record_is_halved_until_that_is_named,
    the_halves_of_a_batch_wait_for_a_pause,
);
on_kafka!(two_million_records_that_back_off_delay_no_shutdown);

/// The first 100 records fail, and are due again at once.
fn retries_leave_half_of_a_rate_limit_to_first_attempts(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "it is stopped early");
    s.create(1);
    s.fill(0, 20_000);
    let (attempts, inner) = SharedList::new();
    let member = s.member().with(|b| b.rate_limit(500).backoff(ms(1), ms(1)));
    let member = member.run(async move |record: Record| {
        inner.push(record.attempt());
        if record.offset() < 100 { Err(Failure::from("never")) } else { Ok(()) }
    });
    until(|| attempts.all().len() >= 1000);
    member.stop();
    let first = attempts.all()[400..1000].iter().filter(|&&attempt| attempt == 1).count();
    assert!((270..=400).contains(&first), "{first} of 600");
}

fn a_batch_with_one_bad_record_is_halved_until_that_is_named(s: &Scenario) {
    s.create(1);
    s.write(keyed(0..500));
    let member = s.member().run_batch(Batching::new(500, HOUR), async |records: Vec<Record>| {
        let is_refused = records.iter().any(|record| record.offset() == 321);
        if is_refused { Err(Failure::from("a constraint is broken")) } else { Ok(()) }
    });
    s.until_checkpoint(0, 321, 322..500);
    until(|| !logged(&[&s.group, "a record failed"]).is_empty());
    member.stop();
    let named = logged(&[&s.group, "a record failed"]);
    assert!(named.iter().all(|line| line.contains("offset=321")), "{named:?}");
    assert!(!logged(&[&s.group, "a batch of 500 records failed"]).is_empty());
}

fn the_halves_of_a_batch_wait_for_a_pause(s: &Scenario) {
    s.create(1);
    s.write(keyed(0..500));
    let (control, inner_control) = SharedList::<lowmark::Control>::new();
    let (sizes, inner_sizes) = SharedList::new();
    let member = s.member().paused().with(|b| b.max_attempts(1).skip_failed());
    let member = member.run_batch(Batching::new(500, HOUR), async move |records: Vec<Record>| {
        inner_sizes.push(records.len());
        if records.len() < 500 {
            return Ok(());
        }
        inner_control.all()[0].pause();
        Err(Failure::retry_after("the database is down", ms(0)))
    });
    control.push(member.control.clone());
    member.control.resume();
    until_eq(|| (sizes.all(), member.control.status().busy_slots), (vec![500], 0));
    // A commit goes through the driver, so it has seen the halves by then.
    futures::executor::block_on(member.control.commit()).unwrap();
    assert_eq!(sizes.all(), [500]);
    member.control.resume();
    s.until_commit(0, 500);
    member.stop();
    assert_eq!(sizes.all(), [500, 250, 250]);
}

/// The `Bounded` checker holds the shutdown to its deadline. The calls are not recorded.
fn two_million_records_that_back_off_delay_no_shutdown(s: &Scenario) {
    s.create(1000);
    for first in (0..1000).step_by(100) {
        let inputs = backlog(first..first + 100, 2000, |input, _| input);
        s.admin.write(&s.topic, inputs, &[], None).unwrap();
    }
    let failed = Arc::new(AtomicUsize::new(0));
    let inner = failed.clone();
    let member = s.member().memory_budget(512 << 20, 0).timeouts(ms(1000), ms(1000));
    let member = member.with(|b| b.commit_interval(ms(1000))).start(|consumer| {
        consumer.run(async move |_: Record| {
            inner.fetch_add(1, Ordering::Relaxed);
            Err(Failure::retry_after("down", HOUR))
        })
    });
    for part in 1..=20 {
        until(|| failed.load(Ordering::Relaxed) >= part * 100_000);
    }
    let failing = || member.control.status().partitions.iter().map(|p| p.failing).sum::<usize>();
    until_eq(failing, 2_000_000);
    member.stop();
}
