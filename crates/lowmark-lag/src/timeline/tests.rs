//! Lag in seconds.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::timeline::{OffsetAndTimestamp, Timeline};

const DAY: i64 = 86_400_000;
const NOW: i64 = 20_000 * DAY;

/// Searches a log of offsets and timestamps that was there at the first poll. Returns the age of an
/// offset in milliseconds, and the number of searches.
fn search(log: &[(i64, i64)], offset: i64) -> (Option<i64>, usize) {
    let (mut timeline, mut searches) = (Timeline::default(), 0);
    timeline.is_dense = log.last().unwrap().0 + 1 == log.len() as i64;
    timeline.observe(NOW, log.last().unwrap().0 + 1);
    while let Some(asked) = timeline.next_search(offset, NOW) {
        assert_eq!(timeline.age(offset, NOW), None);
        let found = log.iter().find(|&&(_, time)| time >= asked);
        timeline
            .record_search(asked, found.map(|&(offset, time)| OffsetAndTimestamp { offset, time }));
        searches += 1;
        assert!(searches < 100);
    }
    (age(&timeline, offset, NOW), searches)
}

fn age(timeline: &Timeline, offset: i64, now: i64) -> Option<i64> {
    timeline.age(offset, now).map(|age| age.as_millis() as i64)
}

#[test]
fn a_burst_after_a_quiet_day_is_as_old_as_the_burst() {
    let mut timeline = Timeline::default();
    (0..8640).for_each(|poll| timeline.observe(NOW + poll * 10_000, 100));
    timeline.observe(NOW + DAY, 1_000_000);
    assert_eq!(age(&timeline, 100, NOW + DAY + 20_000), Some(20_000));
    let log = [(0, NOW - DAY), (1, NOW - 20_000), (2, NOW - 20_000)];
    assert_eq!([search(&log, 1).0, search(&log, 0).0], [Some(20_000), Some(DAY)]);
}

#[test]
fn old_records_that_are_written_again_count_from_their_arrival() {
    let mut timeline = Timeline::default();
    timeline.observe(NOW, 10);
    timeline.observe(NOW + 5000, 500);
    assert_eq!(
        (timeline.next_search(10, NOW + 8000), age(&timeline, 10, NOW + 8000)),
        (None, Some(3000))
    );
    // If their arrival was not seen, they count as no older than the record before them.
    let log = [(0, NOW - 60_000), (1, NOW - 3000 * DAY), (2, NOW - 3000 * DAY)];
    assert!(search(&log, 1).0.is_some_and(|age| (54_000..=60_000).contains(&age)));
}

#[test]
fn a_gap_that_compaction_left_has_the_age_of_the_next_record() {
    assert_eq!(search(&[(900, NOW - 30_000)], 10), (Some(30_000), 1));
    assert_eq!(search(&[(3, NOW - 400 * DAY), (900, NOW - 30_000)], 10).0, Some(30_000));
}

#[test]
fn a_log_without_timestamps_has_no_age_and_one_from_the_future_is_new() {
    assert_eq!(search(&[(0, -1), (1, -1)], 1).0, None);
    assert_eq!(search(&[(0, NOW + DAY), (1, NOW + DAY)], 0).0, Some(0));
}

#[test]
fn an_earlier_record_from_the_future_makes_the_age_unknown() {
    let log = [(0, NOW - DAY), (1, NOW + DAY), (2, NOW - 600_000), (3, NOW - 600_000)];
    assert_eq!(search(&log, 2).0, None);
}

#[test]
fn a_log_that_shrinks_forgets_its_past() {
    let mut timeline = Timeline::default();
    [(0, 0), (1, 100), (DAY, 2), (DAY + 1000, 50)]
        .into_iter()
        .for_each(|(at, end)| timeline.observe(NOW + at, end));
    assert_eq!(age(&timeline, 20, NOW + DAY + 5000), Some(4000));
}

#[test]
fn a_week_of_polls_is_thinned_and_stays_within_a_tenth() {
    let (mut timeline, polls) = (Timeline::default(), 7 * 1440);
    (0..=polls).for_each(|minute| timeline.observe(NOW + minute * 60_000, minute));
    assert!(format!("{timeline:?}").matches("offset").count() < 200);
    for offset in 0..polls {
        let (actual, reported) =
            ((polls - offset - 1) * 60_000, age(&timeline, offset, NOW + 7 * DAY).unwrap());
        assert!(
            reported <= actual && actual as f64 <= reported as f64 * 1.1,
            "{reported} for {actual}"
        );
    }
}

/// An error of a tenth of the age would be 17 hours here, which is longer than any warning. So the
/// precision must follow the time that is left.
#[test]
fn near_retention_the_time_that_is_left_is_within_a_tenth() {
    let written = |minute| OffsetAndTimestamp { offset: minute, time: NOW + minute * 60_000 };
    for first_poll in [0, 7 * 1440 - 1] {
        let mut timeline = Timeline::default();
        (timeline.is_dense, timeline.retention) = (true, Some(Duration::from_hours(7 * 24)));
        let minutes = first_poll..=7 * 1440;
        minutes.for_each(|minute| timeline.observe(written(minute).time, minute + 1));
        let now = NOW + 7 * DAY;
        for offset in [1000, 200, 30] {
            while let Some(asked) = timeline.next_search(offset, now) {
                timeline
                    .record_search(asked, Some(written((asked - NOW + 59_999).max(0) / 60_000)));
            }
            let left = timeline.time_left(offset, now).unwrap().as_secs() as i64 / 60;
            assert!((offset..=offset * 11 / 10).contains(&left), "{left} for {offset}");
        }
        timeline.observe(now + 7 * DAY, 99_999);
        assert!(format!("{timeline:?}").matches("Some(OffsetAndTimestamp").count() <= 2);
    }
}

#[test]
fn a_backfill_is_young_and_yet_about_to_be_deleted() {
    for (stamped, left) in [(NOW - DAY + 600_000, 480), (NOW, 86_280)] {
        let mut timeline = Timeline::default();
        (timeline.is_dense, timeline.retention) = (true, Some(Duration::from_hours(24)));
        [0, 50].into_iter().for_each(|end| timeline.observe(NOW, end));
        let now = NOW + 120_000;
        while let Some(asked) = timeline.next_search(5, now) {
            timeline.record_search(
                asked,
                Some(OffsetAndTimestamp { offset: 0, time: stamped }).filter(|_| asked <= stamped),
            );
        }
        assert_eq!(age(&timeline, 5, now), Some(120_000));
        let reported = timeline.time_left(5, now).unwrap().as_secs();
        assert!((left..=left * 11 / 10).contains(&reported), "{reported}");
    }
}

/// Searches a log that has a record for each second from `first` on, and is kept for a day. Returns
/// the number of searches.
fn searches(timeline: &mut Timeline, first: i64, offset: i64, now: i64) -> usize {
    (timeline.is_dense, timeline.retention) = (true, Some(Duration::from_hours(24)));
    let search = || {
        let asked = timeline.next_search(offset, now)?;
        let found = (asked - first + 999).max(0) / 1000;
        timeline.record_search(
            asked,
            Some(OffsetAndTimestamp { offset: found, time: first + found * 1000 }),
        );
        Some(())
    };
    std::iter::from_fn(search).take(100).count()
}

#[test]
fn the_broker_is_asked_only_while_the_answer_matters() {
    let mut timeline = Timeline::default();
    [0, 50].into_iter().for_each(|end| timeline.observe(NOW, end));
    let mut ask = |offset, after| searches(&mut timeline, NOW - 50_000, offset, NOW + after);
    assert_eq!([ask(5, 59_999), ask(5, 60_000), ask(7, DAY / 3)], [0, 1, 0]);
    assert!(ask(7, DAY * 2 / 3) > 0);

    // The closer a record is to its deletion, the finer the search, down to a second.
    let counts = [0, 40_000, 4000, 400, 3].map(|offset| {
        let mut timeline = Timeline::default();
        timeline.observe(NOW, 86_400);
        searches(&mut timeline, NOW - DAY, offset, NOW)
    });
    assert!(counts.is_sorted_by(|a, b| a < b), "{counts:?}");
    assert!(
        counts.iter().zip([1, 10, 14, 17, 22]).all(|(&count, most)| count <= most),
        "{counts:?}"
    );
}

#[test]
fn a_search_is_not_repeated_at_the_next_poll() {
    let mut timeline = Timeline::default();
    timeline.observe(NOW, 100_000);
    assert!(searches(&mut timeline, NOW - 100_000_000, 50_000, NOW) > 1);
    timeline.observe(NOW, 100_000);
    assert_eq!(searches(&mut timeline, NOW - 100_000_000, 50_000, NOW), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 128,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_search_is_short_never_too_high_and_within_a_tenth(
        mut ages in prop::collection::vec((0..34u32, 1.0..2.0f64), 1..200),
        choice: prop::sample::Index,
    ) {
        ages.sort_by(|a, b| b.partial_cmp(a).unwrap());
        let times = ages.iter().map(|&(power, factor)| NOW - (factor * (1u64 << power) as f64) as i64);
        let log = Vec::from_iter((0..).zip(times));
        let &(offset, time) = choice.get(&log);
        let (reported, searches) = search(&log, offset);
        let (reported, actual) = (reported.unwrap(), NOW - time);
        prop_assert!(searches <= 12, "{searches} searches");
        prop_assert!(reported <= actual, "{reported} for {actual}");
        prop_assert!(actual as f64 <= reported as f64 * 1.1 + 1000.0, "{reported} for {actual}");
    }
}
