//! A downstream that cannot take all that the slots send.

use std::ops::Range;

use lowmark_core::{Class, Limits};

use super::downstream::Kind;
use super::group::{History, Own, Run};
use super::shown;
use crate::helpers::ms;

#[track_caller]
fn check(history: &History, seconds: Range<usize>, capacity: f64) {
    let (used, failed) = (history.done_rate(seconds.clone()) / capacity, history.failed(seconds));
    assert!(used >= 0.9 && failed <= 0.1, "{used:.2} of the capacity is used, {failed:.2} fails");
    assert_eq!(history.given_up, []);
}

fn halving(kind: fn(usize) -> Kind, members: usize, seconds: u64) -> Run {
    let mut run = Run { members, ..Run::new(kind(200), 2 * seconds) };
    run.downstream.kinds.push((ms(1000 * seconds), kind(100)));
    run.downstream.latency = ms(100);
    run.downstream.timeout = ms(400);
    run
}

#[test]
fn one_that_refuses_is_kept_busy_and_seldom_refuses() {
    for members in [1, 4] {
        let history = shown(&halving(Kind::Refuses, members, 20));
        check(&history, 2..20, 2000.0);
        check(&history, 20..40, 1000.0);
    }
}

#[test]
fn one_that_serves_callers_who_have_left_does_not_collapse() {
    for members in [1, 4] {
        let history = shown(&halving(Kind::Queues, members, 30));
        check(&history, 10..30, 2000.0);
        check(&history, 30..60, 1000.0);
    }
}

#[test]
fn a_pool_is_kept_busy_and_seldom_times_out() {
    for members in [1, 4] {
        let mut run = Run { members, ..Run::new(Kind::Pool(10), 60) };
        (run.downstream.latency, run.downstream.timeout) = (ms(20), ms(1000));
        check(&shown(&run), 5..60, 500.0);
    }
}

/// It is gunicorn with one sync worker, behind the relay's defaults.
#[test]
fn one_worker_behind_a_long_timeout_runs_at_its_speed() {
    let mut run = Run::new(Kind::Queues(1), 900);
    run.limits = Limits { concurrency: 256, ..run.limits };
    run.downstream.latency = ms(150);
    check(&shown(&run), 120..900, 1.0 / 0.15);
}

fn rate_limited(kind: Kind, members: usize, refusal: Class, seconds: u64) -> History {
    let mut run = Run { members, ..Run::new(kind, seconds) };
    (run.downstream.latency, run.downstream.refusal) = (ms(5), refusal);
    shown(&run)
}

const REFUSALS: [Class; 3] = [Class::Defer(ms(1000)), Class::RetryAfter(ms(1000)), Class::Retry];

#[test]
fn a_rate_limit_is_found() {
    for (members, refusal) in [1, 4, 1].into_iter().zip(REFUSALS) {
        check(&rate_limited(Kind::Bucket(100.0), 1, refusal, 90), 30..90, 100.0);
        check(&rate_limited(Kind::Bucket(2000.0), members, refusal, 15), 5..15, 2000.0);
    }
}

/// A quota for each second refuses nothing until it is used up, and members of 25 calls a second have little evidence.
#[test]
fn a_quota_and_a_small_shared_rate_are_found_less_closely() {
    let cases = [(Kind::Window(100), 1), (Kind::Window(100), 4), (Kind::Bucket(100.0), 4)];
    for ((kind, members), refusal) in
        cases.into_iter().flat_map(|it| REFUSALS.map(|refusal| (it, refusal)))
    {
        let history = rate_limited(kind, members, refusal, 90);
        let (rate, failed) = (history.done_rate(10..90), history.failed(10..90));
        assert!(rate >= 90.0 && failed <= 0.2, "{rate} a second, and {failed:.2} fails");
    }
}

#[test]
fn a_low_rate_limit_is_found() {
    check(&rate_limited(Kind::Bucket(5.0), 1, REFUSALS[1], 300), 100..300, 5.0);
}

#[test]
fn a_few_slots_are_found() {
    for slots in [1, 3, 20] {
        check(&shown(&Run::new(Kind::Refuses(slots), 120)), 10..120, slots as f64 * 20.0);
    }
}

#[test]
fn batches_are_throttled_too() {
    let mut run = Run { batch: Some(10), ..Run::new(Kind::Refuses(20), 30) };
    run.limits.concurrency = 100;
    check(&shown(&run), 2..30, 4000.0);
}

#[test]
fn the_capacity_is_found_beside_failures_that_do_not_depend_on_the_load() {
    let mut run = Run::new(Kind::Refuses(200), 30);
    run.own = |_, _, random| if random.u8(..20) == 0 { Own::FailsLate } else { Own::Good };
    let history = shown(&run);
    let (used, failed) = (history.done_rate(0..30) / 4000.0, history.failed(2..30));
    assert!(used >= 0.9 && failed <= 0.15, "{used:.2} of the capacity is used, {failed:.2} fails");
}

#[test]
fn the_capacity_is_found_beside_a_dead_tenant_whose_records_are_given_up() {
    let mut run = Run { max_attempts: Some(2), ..Run::new(Kind::Refuses(100), 30) };
    run.own =
        |number, _, _| if number % 30 == 0 { Own::FailsAtOnce(Class::Retry) } else { Own::Good };
    let history = shown(&run);
    assert!(history.done_rate(5..30) >= 1700.0);
    assert!(history.given_up.len() > 1000 && history.given_up.iter().all(|it| it % 30 == 0));
}

#[test]
fn the_limit_ends_when_the_downstream_has_grown() {
    let mut run = Run::new(Kind::Refuses(20), 15);
    run.downstream.kinds.push((ms(5000), Kind::Unlimited));
    run.limits.concurrency = 200;
    let history = shown(&run);
    assert!(history.seconds[4].throttled.is_some() && history.seconds[10].throttled.is_none());
}

#[test]
fn the_limit_ends_when_the_backlog_is_gone() {
    let mut run = Run { traffic: Some(100.0), ..Run::new(Kind::Refuses(20), 40) };
    run.downstream.down = ms(0)..ms(10_000);
    let history = shown(&run);
    assert!(history.seconds[12].throttled.is_some() && history.seconds[39].throttled.is_none());
}

#[test]
fn a_downstream_that_has_become_slower_keeps_its_slots() {
    let mut run = Run::new(Kind::Refuses(100), 60);
    let it = &mut run.downstream;
    (it.latency, it.timeout, it.hangs, it.down, it.slows_at) =
        (ms(100), ms(1000), true, ms(3000)..ms(6000), ms(7500));
    check(&shown(&run), 40..60, 250.0);
}

#[test]
fn members_share_a_rate_limit_that_halves() {
    let mut run = Run { members: 4, ..Run::new(Kind::Bucket(2000.0), 40) };
    run.downstream.kinds.push((ms(20_000), Kind::Bucket(1000.0)));
    run.downstream.refusal = Class::Defer(ms(1000));
    let history = shown(&run);
    check(&history, 2..20, 2000.0);
    check(&history, 20..40, 1000.0);
}

/// It is the relay's defaults with a small backlog, from their first call on.
#[test]
fn a_quota_refuses_fewer_calls_than_it_takes_from_the_start() {
    for (latency, clock) in
        [1, 10, 40, 150].into_iter().flat_map(|it| (0..20).map(move |at| (ms(it), ms(50 * at))))
    {
        let mut run = Run { records: 1900, ..Run::new(Kind::Window(100), 25) };
        run.limits.concurrency = 256;
        let it = &mut run.downstream;
        (it.latency, it.refusal_time, it.clock, it.refusal) =
            (latency, latency, clock, Class::Defer(ms(1000)));
        let history = shown(&run);
        assert!(history.ended.is_some() && history.failed(0..25) < 0.5, "{latency:?}, {clock:?}");
    }
}
