//! Many records that fail: their retries share with first attempts.

use lowmark::{Batching, Failure, Record};
use lowmark_testkit::{Guarantee, Scenario, logged, on_embedded, until, until_eq};

use crate::helpers::*;

on_embedded!(
    retries_leave_half_of_a_rate_limit_to_first_attempts,
    a_batch_with_one_bad_record_is_halved_until_that_is_named,
    the_halves_of_a_batch_wait_for_a_pause,
);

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
