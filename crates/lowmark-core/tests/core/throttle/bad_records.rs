//! Bad records are still given up, and no good one with them.

use lowmark_core::Class;

use super::downstream::Kind;
use super::group::{Own, Run};
use super::shown;

macro_rules! bad_if {
    ($is_bad:expr) => {
        |number, _, _| if $is_bad(number) { Own::FailsAtOnce(Class::Retry) } else { Own::Good }
    };
}

fn log_of(records: u64, own: fn(u64, u32, &mut fastrand::Rng) -> Own) -> Run {
    let mut run = Run { records, own, max_attempts: Some(3), ..Run::new(Kind::Unlimited, 60) };
    run.limits.concurrency = 256;
    run
}

#[track_caller]
fn check(run: &Run, within_seconds: u64) {
    let mut history = shown(run);
    let is_bad =
        |&number: &u64| !matches!((run.own)(number, 1, &mut fastrand::Rng::new()), Own::Good);
    history.given_up.sort_unstable();
    assert!(history.ended.is_some_and(|at| at.as_secs() < within_seconds), "{:?}", history.ended);
    assert!(history.given_up == Vec::from_iter((0..run.records).filter(is_bad)));
}

#[test]
fn many() {
    for keys in [u64::MAX, 100] {
        check(&Run { keys, ..log_of(2000, bad_if!(|it| it % 10 == 3)) }, 10);
        check(&Run { keys, ..log_of(2000, bad_if!(|it| it % 11 < 6)) }, 15);
    }
    check(&log_of(5000, bad_if!(|it| it % 10 != 3)), 10);
}

#[test]
fn in_a_run() {
    check(&log_of(2000, bad_if!(|it| (500..800).contains(&it))), 5);
    check(&log_of(12_000, bad_if!(|it| (1000..11_000).contains(&it))), 10);
    check(&log_of(3000, bad_if!(|it| it < 2000)), 10);
    check(&Run { partitions: 1, ..log_of(3000, bad_if!(|it| it < 2900)) }, 10);
}

#[test]
fn last_in_the_log() {
    for keys in [u64::MAX, 100] {
        check(&Run { keys, ..log_of(2000, bad_if!(|it| it >= 1999)) }, 5);
        check(&Run { keys, ..log_of(2000, bad_if!(|it| it >= 1950)) }, 20);
        check(&Run { keys, ..log_of(2000, bad_if!(|it| it >= 1800)) }, 20);
    }
}

#[test]
fn a_few_alone() {
    check(&log_of(20, bad_if!(|_| true)), 2);
}

#[test]
fn after_a_run_that_was_taken_for_an_outage() {
    let run = Run { traffic: Some(50.0), ..log_of(501, bad_if!(|it| it < 500)) };
    check(&run, 25);
}

#[test]
fn in_batches() {
    check(&Run { batch: Some(50), ..log_of(5000, bad_if!(|it| it % 100 == 3)) }, 30);
    check(&Run { batch: Some(500), ..log_of(500, bad_if!(|it| it == 250)) }, 30);
}

#[test]
fn in_an_overload() {
    let mut run = log_of(10_000, bad_if!(|it| it % 50 == 3));
    run.downstream.kinds[0].1 = Kind::Refuses(50);
    check(&run, 30);
}

#[test]
fn a_handful_get_no_more_attempts_than_the_policy_gives() {
    let history =
        shown(&log_of(40, |number, _, _| if number % 2 == 0 { Own::FailsLate } else { Own::Good }));
    assert_eq!(history.seconds.iter().map(|it| it.failed).sum::<u64>(), 20 * 3);
}
