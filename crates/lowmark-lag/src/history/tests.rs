//! Lag, rates and verdicts.

use std::time::{Duration, Instant};

use lowmark_core::{Checkpoint, LaneEntry, Order, Span};

use crate::history::{LagHistory, LagObservation, MemberPresence, Trend};
use crate::offsets::{CheckpointedLag, Offsets};
use crate::verdict::{Thresholds, Verdict};

fn span(start: i64, end: i64) -> Span {
    Span { start, end, epoch: 0 }
}

fn offsets(committed: impl Into<Option<i64>>, start: i64, stable: i64, end: i64) -> Offsets {
    Offsets {
        committed: committed.into(),
        log_start: Some(start),
        stable: Some(stable),
        log_end: Some(end),
    }
}

fn unfinished_lag(offsets: &Offsets, metadata: &[u8]) -> Option<u64> {
    CheckpointedLag::new(offsets, metadata).map(|lag| lag.unfinished)
}

fn seconds(seconds: u64) -> Option<Duration> {
    Some(Duration::from_secs(seconds))
}

struct PolledPartition {
    history: LagHistory,
    began: Instant,
    observation: LagObservation,
    thresholds: Thresholds,
}

impl PolledPartition {
    fn new(presence: MemberPresence) -> Self {
        let observation = LagObservation {
            offsets: Offsets::default(),
            checkpoint: None,
            presence,
            age: seconds(0),
            time_left: None,
        };
        Self {
            history: LagHistory::default(),
            began: Instant::now(),
            observation,
            thresholds: Thresholds::default(),
        }
    }

    fn poll(&mut self, second: u64, offsets: Offsets) -> Trend {
        self.observation.offsets = offsets;
        self.history.observe(
            self.began + Duration::from_secs(second),
            &self.observation,
            &self.thresholds,
        )
    }

    fn verdict_at(&mut self, second: u64, committed: i64, end: i64) -> Verdict {
        self.poll(second, offsets(committed, 0, end, end)).verdict
    }

    /// Polls every ten seconds, and returns the last trend.
    fn poll_until(&mut self, until: u64, offsets: impl Fn(i64) -> Offsets) -> Trend {
        (0..=until)
            .step_by(10)
            .map(|at| self.poll(at, offsets(at as i64)))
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
    let text = Checkpoint {
        offset: 10,
        order: Order::Key,
        topic_id: None,
        finished,
        lanes: Vec::new(),
        notes: Default::default(),
    }
    .encode(4096)
    .text;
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
        (MemberPresence::Members, Verdict::Stalled),
        (MemberPresence::NoMembers, Verdict::Stopped),
        (MemberPresence::Standalone, Verdict::Stopped),
    ] {
        let mut partition = PolledPartition::new(presence);
        assert_eq!(partition.poll_until(3600, |_| offsets(5, 0, 5, 5)).verdict, Verdict::Ok);
        assert_eq!(
            [3601, 3660, 3661].map(|at| partition.verdict_at(at, 5, 6)),
            [Verdict::Ok, Verdict::Ok, verdict]
        );
        assert_eq!(partition.verdict_at(3662, 6, 7), Verdict::Ok);
    }
}

#[test]
fn a_first_poll_says_only_what_it_can_know() {
    for (presence, age, verdict) in [
        (MemberPresence::Members, 5, Verdict::Ok),
        (MemberPresence::Members, 600, Verdict::Unknown),
        (MemberPresence::Standalone, 600, Verdict::Unknown),
        (MemberPresence::NoMembers, 600, Verdict::Stopped),
    ] {
        let mut partition = PolledPartition::new(presence);
        partition.observation.age = seconds(age);
        let trend = partition.poll(0, offsets(5, 0, 9, 9));
        assert_eq!(
            (trend.verdict, trend.consume_rate, trend.time_to_catch_up),
            (verdict, None, None)
        );
    }
    let no_commit = PolledPartition::new(MemberPresence::Members).poll(0, offsets(None, 0, 9, 9));
    assert_eq!((no_commit.verdict, no_commit.time_lag), (Verdict::Unknown, None));
}

#[test]
fn an_open_transaction_or_a_tolerated_marker_is_no_stall() {
    let trend = PolledPartition::new(MemberPresence::Members)
        .poll_until(600, |_| offsets(200, 0, 200, 300));
    assert_eq!(
        (trend.verdict, &*trend.reason),
        (Verdict::Ok, "100 offsets are behind an open transaction")
    );
    let mut partition = PolledPartition::new(MemberPresence::Members);
    partition.thresholds.tolerated_lag = 1;
    assert_eq!(partition.poll_until(600, |_| offsets(9, 0, 10, 10)).verdict, Verdict::Ok);
}

#[test]
fn rates_give_the_time_to_catch_up() {
    let backlog = |t| offsets(30 * t, 0, 20_000 + 10 * t, 20_000 + 10 * t);
    let trend = PolledPartition::new(MemberPresence::Members).poll_until(600, backlog);
    assert_eq!((trend.consume_rate, trend.produce_rate), (Some(30.0), Some(10.0)));
    assert_eq!((trend.time_to_catch_up, trend.verdict), (seconds(400), Verdict::Ok));
}

#[test]
fn falling_behind_takes_a_whole_window_of_growth() {
    let losing = |t| offsets(9 * t, 0, 50 + 10 * t, 50 + 10 * t);
    assert_eq!(
        PolledPartition::new(MemberPresence::Members).poll_until(290, losing).verdict,
        Verdict::Ok
    );
    let trend = PolledPartition::new(MemberPresence::Members).poll_until(300, losing);
    assert_eq!((trend.verdict, trend.time_to_catch_up), (Verdict::FallingBehind, None));
    // It commits every 40 s, and never has a lag of 0 at a poll.
    let sawtooth = |t: i64| offsets(t / 40 * 400, 0, 5 + 10 * t, 5 + 10 * t);
    for until in [600, 610, 620, 630] {
        assert_eq!(
            PolledPartition::new(MemberPresence::Members).poll_until(until, sawtooth).verdict,
            Verdict::Ok
        );
    }
}

#[test]
fn a_rewind_and_a_loss_are_remembered_for_a_window() {
    let mut partition = PolledPartition::new(MemberPresence::Members);
    partition.verdict_at(0, 100, 100);
    let trend = partition.poll(10, offsets(20, 0, 100, 100));
    assert_eq!((&*trend.reason, trend.consume_rate), ("the commit fell from 100 to 20", None));
    assert_eq!(
        [310, 311].map(|at| partition.verdict_at(at, 100, 100)),
        [Verdict::Rewound, Verdict::Ok]
    );

    assert_eq!(partition.poll(400, offsets(100, 150, 200, 200)).verdict, Verdict::LostData);
    let later = [700, 701].map(|at| partition.poll(at, offsets(200, 150, 200, 200)).verdict);
    assert_eq!(later, [Verdict::LostData, Verdict::Ok]);
    assert_eq!(partition.poll(710, offsets(200, 0, 9, 9)).verdict, Verdict::AboutToLoseData);
}

#[test]
fn retention_by_age_warns_before_the_first_deletion() {
    for (retention, age, left, warns) in
        [(86_400, 84_000, 2400, true), (86_400, 80_000, 6400, false), (600, 70, 530, false)]
    {
        let mut partition = PolledPartition::new(MemberPresence::Members);
        (partition.observation.time_left, partition.observation.age) =
            (seconds(retention - age), seconds(age));
        let trend = partition.poll(0, offsets(5, 0, 9, 9));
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
    let poll_until = |until| {
        let mut partition = PolledPartition::new(MemberPresence::Members);
        partition.observation.age = seconds(2000);
        partition.poll_until(until, log)
    };
    assert_eq!(poll_until(150).time_to_loss, None);
    assert_eq!(
        (poll_until(200).time_to_loss, poll_until(200).verdict),
        (seconds(800), Verdict::AboutToLoseData)
    );
}

#[test]
fn only_an_empty_log_gets_a_verdict_without_all_offsets() {
    let unreachable = Offsets { committed: Some(5), ..Offsets::default() };
    for (offsets, verdict, reason, time) in [
        (offsets(None, 7, 7, 7), Verdict::Ok, "nothing to read", seconds(0)),
        (offsets(None, 0, 9, 9), Verdict::Unknown, "no commit", None),
        (unreachable, Verdict::Unknown, "the log could not be looked up", None),
    ] {
        let trend = PolledPartition::new(MemberPresence::Members).poll(0, offsets);
        assert_eq!((trend.verdict, &*trend.reason), (verdict, reason));
        assert_eq!((trend.time_lag, trend.time_to_catch_up), (time, time));
    }
}

#[test]
fn an_idle_group_has_rates_of_zero_and_a_truncated_log_has_none() {
    let mut partition = PolledPartition::new(MemberPresence::Members);
    let trend = partition.poll_until(20, |_| offsets(5, 0, 90, 90));
    assert_eq!((trend.consume_rate, trend.produce_rate), (Some(0.0), Some(0.0)));
    assert_eq!(trend.time_to_catch_up, None);
    assert_eq!(partition.poll(30, offsets(5, 0, 50, 50)).produce_rate, None);
}

#[test]
fn rates_cover_one_window_in_few_samples_however_often_it_polls() {
    // The group reads 10 a second, and 20 after the first hour.
    let read = |t: i64| offsets(10 * t + 10 * (t - 3600).max(0), 0, 1 << 30, 1 << 30);
    for (step, until) in [(1, 3920), (10, 3920), (600, 4200)] {
        let mut partition = PolledPartition::new(MemberPresence::Members);
        let trends = (0..=until).step_by(step).map(|at| partition.poll(at, read(at as i64)));
        let rates = Vec::from_iter(trends.map(|trend| trend.consume_rate));
        assert_eq!(rates.last(), Some(&Some(20.0)), "every {step} s");
        let halfway = rates[3750 / step].unwrap();
        assert!(step == 600 || (14.5..=15.0).contains(&halfway), "{halfway} every {step} s");
        assert!(format!("{:?}", partition.history).matches("readable").count() <= 26);
    }
}

#[test]
fn retention_by_size_goes_by_the_last_eight_deletions() {
    // A segment goes every 100 s: of 9,000 up to 1,000 s, and then of 1,000.
    let start = |t: i64| t / 100 * 1000 + t.min(1000) / 100 * 8000;
    let log = |t| offsets(200_000, start(t), 300_000, 300_000);
    let left =
        |until| PolledPartition::new(MemberPresence::Members).poll_until(until, log).time_to_loss;
    assert!(left(1600) < seconds(5000));
    assert_eq!(left(1700), seconds(10_300));
}

#[test]
fn a_steady_lag_is_ok_and_the_reason_says_what_was_seen() {
    let mut partition = PolledPartition::new(MemberPresence::Members);
    assert_eq!(partition.poll(0, offsets(0, 0, 50, 50)).reason, "nothing has waited for long");
    let trend = partition.poll_until(600, |t| offsets(10 * t, 0, 50 + 10 * t, 50 + 10 * t));
    assert_eq!((trend.verdict, &*trend.reason), (Verdict::Ok, "reading"));
    partition.thresholds.tolerated_lag = 1;
    assert_eq!(partition.poll(610, offsets(6099, 0, 6100, 6100)).reason, "nothing to read");
}

#[test]
fn a_verdict_has_a_name_for_programs_and_words_for_people() {
    let verdict = Verdict::AboutToLoseData;
    assert_eq!(verdict.name(), "about_to_lose_data");
    assert_eq!(format!("{verdict:>19}"), " about to lose data");
}

/// Polls a group whose commit stands at 10, and one of whose keys has three records in ten and is
/// stuck. The functions give the offset that it has reached, and the log's end, at each second.
fn poll_stuck_key(reached: fn(i64) -> i64, end: fn(i64) -> i64) -> Trend {
    let mut partition = PolledPartition::new(MemberPresence::Members);
    let poll = |second: i64| {
        let (reached, offsets) = (reached(second), offsets(10, 0, end(second), end(second)));
        let lanes = vec![LaneEntry { hash: 1, from: 10, records: (reached as u64 - 10) * 3 / 10 }];
        let finished = vec![span(10, reached)];
        let checkpoint = Checkpoint {
            offset: 10,
            order: Order::Key,
            topic_id: None,
            finished,
            lanes,
            notes: Default::default(),
        };
        let text = checkpoint.encode(4096).text;
        partition.observation.checkpoint = CheckpointedLag::new(&offsets, text.as_bytes());
        partition.poll(second as u64, offsets)
    };
    (0..=120).step_by(10).map(poll).fold(Trend::default(), |_, last| last)
}

#[test]
fn a_group_that_works_beside_stuck_records_is_held_and_has_its_true_rate() {
    let working = poll_stuck_key(|second| 1010 + 100 * second, |second| 50_010 + 100 * second);
    assert_eq!((working.verdict, working.consume_rate), (Verdict::Held, Some(70.0)));
    assert!(working.reason.ends_with("and 52900 have not"), "{}", working.reason);
    assert_eq!(working.time_to_catch_up, None);

    let has_read_all = poll_stuck_key(|_| 1010, |_| 1012);
    assert_eq!((has_read_all.verdict, has_read_all.consume_rate), (Verdict::Held, Some(0.0)));
    let blocked = poll_stuck_key(|second| 1010 + 100 * second.min(30), |second| 5000 + second);
    assert_eq!(blocked.verdict, Verdict::Stalled);
}
