//! Failures that say nothing about the downstream's load must not cost speed.

use lowmark_core::Class;

use super::downstream::Kind;
use super::group::{Own, Run};
use super::shown;
use crate::helpers::ms;

const AT_ONCE: Own = Own::FailsAtOnce(Class::Retry);

#[track_caller]
fn check(own: fn(u64, u32, &mut fastrand::Rng) -> Own, change: fn(&mut Run)) {
    let mut run = Run { own, max_attempts: None, ..Run::new(Kind::Unlimited, 30) };
    run.limits.concurrency = 100;
    change(&mut run);
    let history = shown(&run);
    let ratio = history.done_rate(0..run.seconds as usize)
        / run.unthrottled().run().done_rate(0..run.seconds as usize);
    assert!(ratio >= 0.97, "it has {ratio:.3} of the rate of a fixed limit");
    assert_eq!(history.outages, 0);
}

#[test]
fn a_long_tail() {
    check(
        |_, _, random| if random.u8(..100) == 0 { AT_ONCE } else { Own::Good },
        |it| it.downstream.has_long_tail = true,
    );
}

#[test]
fn a_dead_key() {
    check(
        |number, _, _| if number % 100_000 == 7 { AT_ONCE } else { Own::Good },
        |it| it.keys = 100_000,
    );
}

#[test]
fn a_dead_tenant_with_a_third_of_the_records() {
    check(|number, _, _| if number % 3 == 0 { AT_ONCE } else { Own::Good }, |_| {});
    check(|number, _, _| if number % 3 == 0 { Own::FailsLate } else { Own::Good }, |_| {});
    check(
        |number, _, _| if number % 3 == 0 { AT_ONCE } else { Own::Good },
        |it| it.max_attempts = Some(1),
    );
    check(
        |number, _, _| if number % 3 == 0 { AT_ONCE } else { Own::Good },
        |it| it.limits.concurrency = 300,
    );
}

#[test]
fn a_dead_tenant_whose_records_come_in_bursts() {
    check(
        |number, _, _| if number / 100 % 3 == 1 { AT_ONCE } else { Own::Good },
        |it| it.max_attempts = Some(3),
    );
    check(
        |number, _, _| if number / 2000 % 3 == 1 { AT_ONCE } else { Own::Good },
        |it| it.max_attempts = Some(3),
    );
}

#[test]
fn a_tenant_that_is_told_to_wait() {
    check(
        |number, _, _| {
            if number % 3000 < 40 { Own::FailsAtOnce(Class::Defer(ms(1000))) } else { Own::Good }
        },
        |it| it.keys = 3000,
    );
}

#[test]
fn calls_that_fail_by_chance() {
    check(|_, _, random| if random.u8(..20) == 0 { AT_ONCE } else { Own::Good }, |_| {});
    check(
        |_, _, random| if random.u8(..20) == 0 { Own::FailsLate } else { Own::Good },
        |it| it.members = 4,
    );
    check(|_, _, random| if random.u8(..10) == 0 { Own::FailsLate } else { Own::Good }, |_| {});
    check(|_, _, random| if random.u8(..5) == 0 { AT_ONCE } else { Own::Good }, |_| {});
    check(
        |_, _, random| if random.bool() { Own::FailsLate } else { Own::Good },
        |it| it.seconds = 60,
    );
}

#[test]
fn permanent_failures() {
    check(
        |number, _, _| {
            if number / 1000 % 2 == 0 { Own::FailsAtOnce(Class::Permanent) } else { Own::Good }
        },
        |_| {},
    );
}

/// It looks like an outage until the first retries, which costs a few seconds once.
#[test]
fn every_first_attempt_fails() {
    check(
        |_, attempt, _| if attempt == 1 { Own::FailsLate } else { Own::Good },
        |it| it.seconds = 120,
    );
}

#[test]
fn a_dead_tenant_beside_calls_that_take_a_minute() {
    check(
        |number, _, _| if number % 3 == 0 { AT_ONCE } else { Own::Good },
        |it| {
            (it.downstream.latency, it.traffic, it.seconds, it.limits.concurrency) =
                (ms(60_000), Some(2.0), 200, 1000);
        },
    );
}
