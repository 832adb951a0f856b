//! Lag, rates and verdicts.

use std::time::{Duration, Instant};

use lowmark_core::lag::{
    History, Offsets, Presence, Sight, Thresholds, Trend, Verdict, unfinished_lag,
};
use lowmark_core::{Checkpoint, Order};

use crate::helpers::span;

fn offsets(committed: impl Into<Option<i64>>, start: i64, stable: i64, end: i64) -> Offsets {
    let mut offsets = Offsets::default();
    offsets.committed = committed.into();
    (offsets.log_start, offsets.stable, offsets.log_end) = (Some(start), Some(stable), Some(end));
    offsets
}

fn seconds(seconds: u64) -> Option<Duration> {
    Some(Duration::from_secs(seconds))
}

struct Watch {
    history: History,
    began: Instant,
    sight: Sight,
    limits: Thresholds,
}

impl Watch {
    fn new(presence: Presence) -> Self {
        let sight =
            Sight { offsets: Offsets::default(), presence, age: seconds(0), time_left: None };
        Self {
            history: History::default(),
            began: Instant::now(),
            sight,
            limits: Thresholds::default(),
        }
    }

    fn see(&mut self, second: u64, offsets: Offsets) -> Trend {
        self.sight.offsets = offsets;
        self.history.observe(self.began + Duration::from_secs(second), &self.sight, &self.limits)
    }

    fn at(&mut self, second: u64, committed: i64, end: i64) -> Verdict {
        self.see(second, offsets(committed, 0, end, end)).verdict
    }

    /// Looks every ten seconds, and returns the last trend.
    fn follow(&mut self, until: u64, offsets: impl Fn(i64) -> Offsets) -> Trend {
        (0..=until)
            .step_by(10)
            .map(|at| self.see(at, offsets(at as i64)))
            .fold(Trend::default(), |_, last| last)
    }
}

#[test]
fn lag_is_only_what_is_there_to_read() {
    let figures = |o: Offsets| [o.lag(), o.readable(), o.lead(), o.lost()];
    assert_eq!(figures(offsets(40, 10, 100, 100)), [60, 60, 30, 0].map(Some));
    assert_eq!(figures(offsets(None, 0, 1000, 1000)), [None; 4]);
    assert_eq!(figures(offsets(None, 7, 7, 7)), [Some(0), Some(0), None, None]);
    assert_eq!(figures(offsets(10, 1000, 1000, 1000)), [0, 0, 0, 990].map(Some));
    assert_eq!(figures(offsets(200, 0, 200, 300)), [100, 0, 200, 0].map(Some));
    assert_eq!(figures(offsets(110, 0, 100, 100)), [0, 0, 110, 0].map(Some));
    assert!(
        offsets(110, 0, 100, 100).is_beyond_end() && !offsets(100, 0, 100, 100).is_beyond_end()
    );
}

#[test]
fn a_checkpoint_says_how_much_of_the_lag_is_unfinished() {
    let finished = vec![span(11, 20), span(30, 90)];
    let text =
        Checkpoint { offset: 10, order: Order::Key, topic_id: None, finished }.encode(4096).text;
    let unfinished = |offsets: Offsets| unfinished_lag(&offsets, text.as_bytes());
    assert_eq!(unfinished(offsets(10, 0, 100, 100)), Some(21));
    assert_eq!(unfinished(offsets(10, 25, 100, 100)), Some(15));
    assert_eq!(unfinished(offsets(9, 0, 100, 100)), None);
    assert_eq!(unfinished(offsets(10, 0, 80, 80)), None);
    assert_eq!(unfinished_lag(&offsets(10, 0, 100, 100), b"another client's"), None);
}

#[test]
fn a_stall_counts_from_the_first_record_after_a_quiet_hour() {
    for (presence, verdict) in [
        (Presence::Members, Verdict::Stalled),
        (Presence::Nobody, Verdict::Stopped),
        (Presence::Standalone, Verdict::Stopped),
    ] {
        let mut watch = Watch::new(presence);
        assert_eq!(watch.follow(3600, |_| offsets(5, 0, 5, 5)).verdict, Verdict::Ok);
        assert_eq!(
            [3601, 3660, 3661].map(|at| watch.at(at, 5, 6)),
            [Verdict::Ok, Verdict::Ok, verdict]
        );
        assert_eq!(watch.at(3662, 6, 7), Verdict::Ok);
    }
}

#[test]
fn a_first_look_says_only_what_it_can_know() {
    for (presence, age, verdict) in [
        (Presence::Members, 5, Verdict::Ok),
        (Presence::Members, 600, Verdict::Unknown),
        (Presence::Standalone, 600, Verdict::Unknown),
        (Presence::Nobody, 600, Verdict::Stopped),
    ] {
        let mut watch = Watch::new(presence);
        watch.sight.age = seconds(age);
        let trend = watch.see(0, offsets(5, 0, 9, 9));
        assert_eq!(
            (trend.verdict, trend.consume_rate, trend.time_to_catch_up),
            (verdict, None, None)
        );
    }
    let no_commit = Watch::new(Presence::Members).see(0, offsets(None, 0, 9, 9));
    assert_eq!((no_commit.verdict, no_commit.time_lag), (Verdict::Unknown, None));
}

#[test]
fn an_open_transaction_or_a_tolerated_marker_is_no_stall() {
    let trend = Watch::new(Presence::Members).follow(600, |_| offsets(200, 0, 200, 300));
    assert_eq!(
        (trend.verdict, &*trend.reason),
        (Verdict::Ok, "100 offsets are behind an open transaction")
    );
    let mut watch = Watch::new(Presence::Members);
    watch.limits.tolerated_lag = 1;
    assert_eq!(watch.follow(600, |_| offsets(9, 0, 10, 10)).verdict, Verdict::Ok);
}

#[test]
fn rates_give_the_time_to_catch_up() {
    let backlog = |t| offsets(30 * t, 0, 20_000 + 10 * t, 20_000 + 10 * t);
    let trend = Watch::new(Presence::Members).follow(600, backlog);
    assert_eq!((trend.consume_rate, trend.produce_rate), (Some(30.0), Some(10.0)));
    assert_eq!((trend.time_to_catch_up, trend.verdict), (seconds(400), Verdict::Ok));
}

#[test]
fn falling_behind_takes_a_whole_window_of_growth() {
    let losing = |t| offsets(9 * t, 0, 50 + 10 * t, 50 + 10 * t);
    assert_eq!(Watch::new(Presence::Members).follow(290, losing).verdict, Verdict::Ok);
    let trend = Watch::new(Presence::Members).follow(300, losing);
    assert_eq!((trend.verdict, trend.time_to_catch_up), (Verdict::FallingBehind, None));
    // It commits every 40 s, and never has a lag of 0 at a look.
    let sawing = |t: i64| offsets(t / 40 * 400, 0, 5 + 10 * t, 5 + 10 * t);
    for until in [600, 610, 620, 630] {
        assert_eq!(Watch::new(Presence::Members).follow(until, sawing).verdict, Verdict::Ok);
    }
}

#[test]
fn a_rewind_and_a_loss_are_remembered_for_a_window() {
    let mut watch = Watch::new(Presence::Members);
    watch.at(0, 100, 100);
    let trend = watch.see(10, offsets(20, 0, 100, 100));
    assert_eq!((&*trend.reason, trend.consume_rate), ("the commit fell from 100 to 20", None));
    assert_eq!([310, 311].map(|at| watch.at(at, 100, 100)), [Verdict::Rewound, Verdict::Ok]);

    assert_eq!(watch.see(400, offsets(100, 150, 200, 200)).verdict, Verdict::LostData);
    let later = [700, 701].map(|at| watch.see(at, offsets(200, 150, 200, 200)).verdict);
    assert_eq!(later, [Verdict::LostData, Verdict::Ok]);
    assert_eq!(watch.see(710, offsets(200, 0, 9, 9)).verdict, Verdict::AboutToLoseData);
}

#[test]
fn retention_by_age_warns_before_the_first_deletion() {
    for (retention, age, left, warns) in
        [(86_400, 84_000, 2400, true), (86_400, 80_000, 6400, false), (600, 70, 530, false)]
    {
        let mut watch = Watch::new(Presence::Members);
        (watch.sight.time_left, watch.sight.age) = (seconds(retention - age), seconds(age));
        let trend = watch.see(0, offsets(5, 0, 9, 9));
        assert_eq!(
            (trend.time_to_loss, trend.verdict == Verdict::AboutToLoseData),
            (seconds(left), warns)
        );
    }
}

#[test]
fn retention_by_size_is_timed_from_one_deletion_to_another() {
    // A segment of 2,000 goes every 100 s, and the group reads 10 a second.
    let log = |t: i64| offsets(10_000 + 10 * t, t / 100 * 2000, 50_000 + 20 * t, 50_000 + 20 * t);
    let follow = |until| {
        let mut watch = Watch::new(Presence::Members);
        watch.sight.age = seconds(2000);
        watch.follow(until, log)
    };
    assert_eq!(follow(150).time_to_loss, None);
    assert_eq!(
        (follow(200).time_to_loss, follow(200).verdict),
        (seconds(800), Verdict::AboutToLoseData)
    );
}

#[test]
fn only_an_empty_log_is_judged_without_all_offsets() {
    let mut unreachable = Offsets::default();
    unreachable.committed = Some(5);
    for (offsets, verdict, reason, time) in [
        (offsets(None, 7, 7, 7), Verdict::Ok, "nothing to read", seconds(0)),
        (offsets(None, 0, 9, 9), Verdict::Unknown, "no commit", None),
        (unreachable, Verdict::Unknown, "the log could not be looked up", None),
    ] {
        let trend = Watch::new(Presence::Members).see(0, offsets);
        assert_eq!((trend.verdict, &*trend.reason), (verdict, reason));
        assert_eq!((trend.time_lag, trend.time_to_catch_up), (time, time));
    }
}

#[test]
fn a_standstill_has_rates_of_zero_and_a_cut_log_has_none() {
    let mut watch = Watch::new(Presence::Members);
    let trend = watch.follow(20, |_| offsets(5, 0, 90, 90));
    assert_eq!((trend.consume_rate, trend.produce_rate), (Some(0.0), Some(0.0)));
    assert_eq!(trend.time_to_catch_up, None);
    assert_eq!(watch.see(30, offsets(5, 0, 50, 50)).produce_rate, None);
}

#[test]
fn rates_cover_one_window_in_few_looks_however_often_those_come() {
    // The group reads 10 a second, and 20 after the first hour.
    let read = |t: i64| offsets(10 * t + 10 * (t - 3600).max(0), 0, 1 << 30, 1 << 30);
    for (step, until) in [(1, 3920), (10, 3920), (600, 4200)] {
        let mut watch = Watch::new(Presence::Members);
        let trends = (0..=until).step_by(step).map(|at| watch.see(at, read(at as i64)));
        let rates = Vec::from_iter(trends.map(|trend| trend.consume_rate));
        assert_eq!(rates.last(), Some(&Some(20.0)), "every {step} s");
        let halfway = rates[3750 / step].unwrap();
        assert!(step == 600 || (14.5..=15.0).contains(&halfway), "{halfway} every {step} s");
        assert!(format!("{:?}", watch.history).matches("readable").count() <= 26);
    }
}

#[test]
fn retention_by_size_goes_by_the_last_eight_deletions() {
    // A segment goes every 100 s: of 9,000 up to 1,000 s, and then of 1,000.
    let start = |t: i64| t / 100 * 1000 + t.min(1000) / 100 * 8000;
    let log = |t| offsets(200_000, start(t), 300_000, 300_000);
    let left = |until| Watch::new(Presence::Members).follow(until, log).time_to_loss;
    assert!(left(1600) < seconds(5000));
    assert_eq!(left(1700), seconds(10_300));
}

#[test]
fn a_steady_lag_is_ok_and_the_reason_says_what_was_seen() {
    let mut watch = Watch::new(Presence::Members);
    assert_eq!(watch.see(0, offsets(0, 0, 50, 50)).reason, "nothing has waited for long");
    let trend = watch.follow(600, |t| offsets(10 * t, 0, 50 + 10 * t, 50 + 10 * t));
    assert_eq!((trend.verdict, &*trend.reason), (Verdict::Ok, "reading"));
    watch.limits.tolerated_lag = 1;
    assert_eq!(watch.see(610, offsets(6099, 0, 6100, 6100)).reason, "nothing to read");
}

#[test]
fn a_verdict_has_a_name_for_programs_and_words_for_people() {
    let verdict = Verdict::AboutToLoseData;
    assert_eq!(verdict.name(), "about_to_lose_data");
    assert_eq!(format!("{verdict:>19}"), " about to lose data");
}
