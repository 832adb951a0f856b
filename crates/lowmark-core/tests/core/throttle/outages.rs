//! A downstream that is down for a minute.

use lowmark_core::{Class, Limits, Order};

use super::downstream::Kind;
use super::group::{History, Own, Run};
use super::shown;
use crate::helpers::ms;

fn with_outage(kind: Kind) -> Run {
    let mut run = Run::new(kind, 72);
    (run.downstream.latency, run.downstream.down) = (ms(100), ms(5000)..ms(65_000));
    run
}

#[track_caller]
fn check(run: &Run, rate: f64) -> History {
    let history = shown(run);
    let (calls, recovered) = (history.call_rate(6..65), history.done_rate(69..70) / rate);
    assert!(
        calls <= 20.0 && recovered >= 0.8,
        "{calls} calls a second, then {recovered} of the rate"
    );
    assert_eq!((&*history.given_up, history.outages), (&[][..], run.members));
    history
}

#[test]
fn it_gets_a_few_calls_and_no_record_is_given_up() {
    for members in [1, 4] {
        check(&Run { members, ..with_outage(Kind::Refuses(100)) }, 1000.0);
    }
}

#[test]
fn without_the_throttle_good_records_are_given_up() {
    let run = Run { keys: 1000, ..with_outage(Kind::Refuses(100)) };
    assert!(run.unthrottled().run().given_up.len() > 500);
}

#[test]
fn a_downstream_without_a_limit_gets_every_slot_again() {
    for keys in [u64::MAX, 1000] {
        let mut run = Run { keys, max_attempts: Some(2), ..with_outage(Kind::Unlimited) };
        run.limits.concurrency = 400;
        assert!(check(&run, 4000.0).seconds[71].throttled.is_none());
    }
}

#[test]
fn calls_that_hang_make_an_outage() {
    let mut run = with_outage(Kind::Unlimited);
    (run.limits.concurrency, run.downstream.hangs, run.downstream.timeout) = (400, true, ms(2000));
    check(&run, 4000.0);
}

#[test]
fn few_lanes_show_it_too() {
    let mut run = with_outage(Kind::Unlimited);
    run.limits = Limits { order: Order::Partition, ..run.limits };
    check(&run, 40.0);
}

#[test]
fn batches_wait_it_out() {
    for keys in [u64::MAX, 200] {
        let mut run = Run { batch: Some(100), keys, ..with_outage(Kind::Unlimited) };
        run.limits.concurrency = 4;
        let rate = Run { seconds: 5, ..run.clone() }.run().done_rate(1..5);
        check(&run, rate);
    }
}

#[test]
fn a_topic_with_little_traffic_shows_it_too() {
    for rate in [1.0, 20.0, 500.0] {
        check(&Run { traffic: Some(rate), ..with_outage(Kind::Unlimited) }, rate);
    }
}

#[test]
fn records_that_failed_by_chance_before_it_are_not_given_up() {
    let mut run = with_outage(Kind::Unlimited);
    run.limits.concurrency = 200;
    run.own = |_, _, random| {
        if random.u8(..20) == 0 { Own::FailsAtOnce(Class::Retry) } else { Own::Good }
    };
    check(&run, 2000.0);
}

#[test]
fn a_small_backlog_waits_for_its_end() {
    let mut run = Run { records: 100, max_attempts: Some(3), ..with_outage(Kind::Unlimited) };
    run.downstream.down.start = ms(0);
    let history = shown(&run);
    assert!(history.given_up.is_empty() && history.ended.is_some_and(|at| at < ms(68_000)));
}

#[test]
fn one_success_in_it_gives_no_blocked_lanes_up() {
    let mut run = Run { keys: 400, max_attempts: Some(5), ..with_outage(Kind::Unlimited) };
    run.limits.concurrency = 200;
    run.downstream.gap = ms(20_000)..ms(20_130);
    assert_eq!(shown(&run).given_up, []);
}

#[test]
fn a_record_that_needs_no_call_does_not_hide_it() {
    let mut run = Run { keys: 21, partitions: 1, ..with_outage(Kind::Unlimited) };
    run.downstream.down.start = ms(0);
    run.own = |number, _, _| if number == 20 { Own::Ignored } else { Own::Good };
    assert_eq!(shown(&run).given_up, []);
}

#[test]
fn a_pause_at_its_beginning_changes_nothing() {
    let mut run = Run {
        keys: 400,
        max_attempts: Some(3),
        paused: ms(5200)..ms(30_000),
        ..with_outage(Kind::Unlimited)
    };
    run.limits.concurrency = 200;
    check(&run, 2000.0);
}

#[test]
fn calls_that_never_return_do_not_hold_the_rest_up() {
    let mut run = with_outage(Kind::Unlimited);
    run.limits.concurrency = 256;
    run.own =
        |number, _, _| if (12_000..12_040).contains(&number) { Own::Hangs } else { Own::Good };
    check(&run, 2160.0);
}

#[test]
fn it_ends_for_a_member_without_partitions() {
    let history =
        shown(&Run { revoked_at: ms(10_000), seconds: 12, ..with_outage(Kind::Refuses(100)) });
    assert_eq!((history.outages, history.seconds[11].throttled), (1, None));
}

#[test]
fn a_short_one_in_the_last_records_is_waited_out() {
    let mut run = Run { records: 200, max_attempts: Some(3), ..with_outage(Kind::Unlimited) };
    (run.limits.concurrency, run.downstream.down) = (20, ms(150)..ms(12_000));
    let history = shown(&run);
    assert!(history.given_up.is_empty() && history.ended.is_some());
}

#[test]
fn the_limit_comes_back_at_once_unless_the_calls_have_timed_out() {
    let mut run = with_outage(Kind::Refuses(100));
    (run.downstream.hangs, run.downstream.timeout) = (true, ms(70));
    assert!(check(&run, 1000.0).done_rate(66..67) >= 850.0);
}

#[test]
fn a_queue_does_not_collapse_after_it() {
    for members in [1, 4] {
        let mut run = Run { members, seconds: 50, ..Run::new(Kind::Queues(100), 50) };
        (run.downstream.timeout, run.downstream.down) = (ms(200), ms(20_000)..ms(40_000));
        let history = shown(&run);
        assert!(history.done_rate(42..50) >= 1800.0 && history.failed(42..50) <= 0.05);
    }
}
