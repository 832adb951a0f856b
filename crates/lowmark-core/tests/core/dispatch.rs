//! Which record gets a slot, and what its settlement does.

use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

#[test]
fn a_slot_goes_to_the_partition_with_the_fewest_running_and_then_the_longest_wait() {
    let pipeline = TestPipeline::new(Limits { concurrency: 3, ..LIMITS });
    (0..3).for_each(|partition| _ = fill(&pipeline, partition, None, 9));
    assert_eq!(pipeline.startable(), 3);
    let partition = |started: &Started| started.attempt.partition().partition();
    let first = pipeline.start_all();
    assert_eq!((offsets(&first), pipeline.startable()), (vec![0, 0, 0], 0));
    first[1].end(DONE);
    assert_eq!(partition(&pipeline.start().unwrap()), partition(&first[1]));
    pipeline.set_concurrency(6);
    let next = Vec::from_iter(pipeline.start_all().iter().map(partition));
    assert_eq!(next, [0, 2, 1].map(|index| partition(&first[index])));
}

#[test]
fn a_busy_lane_has_nothing_to_start() {
    for order in [Order::Key, Order::Partition] {
        let pipeline = TestPipeline::new(Limits { order, ..LIMITS });
        fill(&pipeline, 0, Some("key"), 3);
        assert_eq!((pipeline.start_all().len(), pipeline.startable()), (1, 0));
    }
    let pipeline = TestPipeline::new(LIMITS);
    fill(&pipeline, 0, None, 1);
    assert_eq!((pipeline.start().is_some(), pipeline.startable()), (true, 0));
}

#[test]
fn keys_with_the_same_hash_are_different_lanes() {
    // Among this many, about ten pairs share their 32 bits.
    let keys = 300_000;
    let pipeline = TestPipeline::new(Limits { concurrency: usize::MAX, ..LIMITS });
    let owner = fill(&pipeline, 0, None, 0);
    let mut random = fastrand::Rng::with_seed(1);
    for first in (0..keys).step_by(100) {
        let mut slab = SlabBuilder::new(100, 1600);
        for offset in first..first + 100 {
            let key = random.u128(..).to_ne_bytes();
            slab.push(RawRecord { offset, key: Some(&key), ..RawRecord::default() });
        }
        pipeline.admit(owner, slab.build(name(0), 0));
    }
    assert_eq!(std::iter::from_fn(|| pipeline.start()).count(), keys as usize);
}

#[test]
fn settlements_show_in_the_progress_and_the_counters() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    let owner = fill(&pipeline, 0, None, 6);
    let started = pipeline.start_all();
    let skipped = Settlement::Finished(Outcome::Skipped);
    let settlements = [Settlement::Retry(now), Settlement::Hold, Settlement::Stop, skipped, DONE];
    let settled = started.iter().zip(settlements).map(|(it, how)| it.end_each(&[how]));
    let mut held =
        Vec::from_iter(settled.inspect(|it| assert!(it.counted[0])).flat_map(|it| it.held));
    let figures = |pipeline: &TestPipeline| {
        let progress = pipeline.progress(owner).unwrap();
        (progress.buffered, progress.running, progress.failing, progress.oldest.unwrap())
    };
    assert_eq!(figures(&pipeline), (4, 2, 3, Oldest { timestamp: 1000, failures: 1 }));

    pipeline.handle_timeout(now);
    let again = pipeline.start().unwrap();
    again.end(Settlement::Retry(now));
    pipeline.slots().settle(held.remove(0), Settlement::Finished(Outcome::DeadLettered));
    assert_eq!(figures(&pipeline), (3, 1, 2, Oldest { timestamp: 1000, failures: 2 }));
    let counters =
        Counters { succeeded: 1, skipped: 1, dead_lettered: 1, retries: 2, ..Counters::default() };
    assert_eq!(pipeline.counters(), counters);
}

#[test]
fn only_a_nearer_retry_or_the_end_of_a_drain_wakes_the_driver() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    let owner = fill(&pipeline, 0, None, 7);
    let started = pipeline.start_all();
    let wakes = |pipeline: &TestPipeline, index: usize, settlement| {
        started[index].end(settlement);
        pipeline.take_wakeup()
    };
    assert!(!wakes(&pipeline, 0, DONE));
    let retries = [(1, 5), (2, 9), (3, 5), (4, 2)];
    let woken =
        retries.map(|(index, wait)| wakes(&pipeline, index, Settlement::Retry(now + ms(wait))));
    assert_eq!((woken, pipeline.timeout()), ([true, false, false, true], Some(now + ms(2))));
    pipeline.drain(owner);
    assert_eq!([5, 6].map(|index| wakes(&pipeline, index, DONE)), [false, true]);
}

#[test]
fn an_abort_cancels_and_waits_for_no_dead_letter() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 2);
    let started = pipeline.start_all();
    let held = started[0].end_each(&[Settlement::Hold]).held.remove(0);
    pipeline.abort(owner);
    pipeline.drain(owner);
    assert!(started[1].attempt.is_aborted() && started[1].attempt.is_cancelled());
    assert_eq!(pipeline.progress(owner).unwrap().running, 1);
    assert!(!pipeline.slots().settle(held, DONE) && !started[1].end(DONE));
    let progress = pipeline.progress(owner).unwrap();
    assert_eq!((progress.watermark.offset, progress.running), (0, 0));
}

#[test]
fn pauses_cover_later_assignments() {
    let pipeline = TestPipeline::new(LIMITS);
    pipeline.set_all_paused(true);
    pipeline.set_paused(vec![name(1)], false);
    (0..2).for_each(|partition| _ = fill(&pipeline, partition, None, 1));
    assert_eq!([0, 1].map(|partition| pipeline.is_paused(&name(partition))), [true, false]);
    assert_eq!(pipeline.start_all().len(), 1);
    pipeline.set_all_paused(false);
    assert_eq!(pipeline.start_all().len(), 1);
}

#[test]
fn the_rate_holds_and_a_rest_saves_only_a_twentieth_of_a_second() {
    for (rate, ticks) in [(20, 20), (1000, 200)] {
        let pipeline = TestPipeline::new(Limits { rate: Some(rate), concurrency: 9999, ..LIMITS });
        fill(&pipeline, 0, None, 2000);
        let began = Instant::now();
        assert_eq!((pipeline.start_all().len(), pipeline.take_wakeup()), (1, true));
        pipeline.handle_timeout(began);
        let (mut now, mut started) = (began, 0);
        for _ in 0..ticks {
            assert_eq!(pipeline.startable(), 0);
            now = pipeline.timeout().unwrap();
            pipeline.handle_timeout(now);
            started += pipeline.start_all().len() as u32;
            assert!(!pipeline.take_wakeup());
        }
        assert_eq!((now - began, started), (ms(1000), rate));
        pipeline.handle_timeout(now + ms(9000));
        assert_eq!(pipeline.timeout(), None);
        assert_eq!(pipeline.start_all().len() as u32, 1 + rate / 20);
    }
}

fn place(started: &Started) -> (i32, i64) {
    (started.attempt.partition().partition(), started.attempt.offset())
}

/// The partitions of a worker's next records, as runs.
fn runs(pipeline: &TestPipeline, pace: Pace, records: usize) -> Vec<(i32, usize)> {
    let mut partitions = Vec::new();
    let mut worker = pipeline.start_at(pace);
    while let Some(started) = worker.filter(|_| partitions.len() < records) {
        partitions.push(place(&started).0);
        worker = pipeline.go_on(started, pace);
    }
    partitions.chunk_by(i32::eq).map(|run| (run[0], run.len())).collect()
}

#[test]
fn a_quick_worker_stays_for_a_turn_and_a_slow_one_makes_way_at_once() {
    for (is_quick, turn) in [(true, 128), (false, 1)] {
        let pipeline = TestPipeline::new(Limits { concurrency: 1, ..LIMITS });
        (0..2).for_each(|partition| _ = fill(&pipeline, partition, None, 500));
        assert_eq!(runs(&pipeline, pace(is_quick), 3 * turn), [(0, turn), (1, turn), (0, turn)]);
    }
}

#[test]
fn a_quick_worker_prefers_its_threads_shard_and_leaves_no_partition_out_for_long() {
    let pipeline = TestPipeline::around(Pipeline::new(LIMITS), 2);
    (0..2).for_each(|partition| _ = fill(&pipeline, partition, None, 40_000));
    // Partition 0 is in the worker's shard, and has two of these slots.
    let _others = [pipeline.start(), pipeline.start(), pipeline.start()];
    assert_eq!(runs(&pipeline, pace(true), 35_000)[..2], [(0, 255 * 128), (1, 24)]);
}

#[test]
fn a_quick_worker_that_is_moved_to_another_thread_changes_its_shard() {
    let pipeline = TestPipeline::around(Pipeline::new(LIMITS), 2);
    (0..2).for_each(|partition| _ = fill(&pipeline, partition, None, 500));
    let _one_each = [pipeline.start(), pipeline.start()];
    let mut worker = pipeline.start_at(pace(true)).unwrap();
    for thread in [0, 1, 1, 0] {
        worker = pipeline.go_on(worker, Pace { quick_on: Some(thread), ..pace(true) }).unwrap();
        assert_eq!(place(&worker).0, i32::from(thread));
    }
}

#[test]
fn the_scheduler_hears_of_freed_memory_within_a_turn() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, Some("key"), 1);
    pipeline.admit(owner, slab(0, 0, Some("key"), 1..3));
    let second = pipeline.go_on(pipeline.start().unwrap(), pace(true)).unwrap();
    assert_eq!((place(&second), pipeline.usage().memory), ((0, 1), Slab::footprint(2, 26)));
    pipeline.release(owner);
    assert!(pipeline.go_on(second, pace(true)).is_none());
    assert_eq!((pipeline.progress(owner), pipeline.counters().succeeded), (None, 1));
}

#[test]
fn a_turn_does_not_go_on_past_a_pause_a_revoke_or_a_limit() {
    let changes: [fn(&Pipeline, Owner); 6] = [
        |pipeline, _| pipeline.set_all_paused(true),
        |pipeline, _| pipeline.set_concurrency(1),
        |pipeline, _| pipeline.close(),
        Pipeline::drain,
        Pipeline::abort,
        Pipeline::release,
    ];
    for change in changes {
        let pipeline = TestPipeline::new(Limits { concurrency: 2, ..LIMITS });
        let owner = fill(&pipeline, 0, None, 9);
        let worker = pipeline.go_on(pipeline.start_all().remove(0), pace(true)).unwrap();
        change(&pipeline, owner);
        assert!(pipeline.go_on(worker, pace(true)).is_none());
        assert_eq!(pipeline.usage().busy_slots, 1);
    }
}

#[test]
fn tokens_that_a_turn_holds_make_no_burst_larger_and_are_not_lost() {
    let pipeline = TestPipeline::new(Limits { rate: Some(2000), concurrency: 2, ..LIMITS });
    let now = Instant::now();
    fill(&pipeline, 0, None, 1000);
    [now, now + ms(1000)].into_iter().for_each(|now| pipeline.handle_timeout(now));
    let slow = pipeline.start().unwrap();
    [now + ms(1000), now + ms(9000)].into_iter().for_each(|now| pipeline.handle_timeout(now));
    let burst = || runs(&pipeline, pace(true), 1000)[0].1;
    let without_lent = burst();
    slow.end(DONE);
    assert_eq!((without_lent, burst()), (78, 23));
}

#[test]
fn quick_handlers_take_only_the_slots_that_they_can_use_until_they_turn_slow() {
    let pipeline = TestPipeline::new(Limits { concurrency: 500, ..LIMITS });
    fill(&pipeline, 0, None, 1000);
    let start_asked = |is_quick| {
        let start = || pipeline.take_worker().then(|| pipeline.start_at(pace(is_quick)));
        Vec::from_iter(std::iter::from_fn(start).flatten())
    };
    pipeline.handle_timeout(Instant::now());
    let quick = start_asked(true).len();
    assert!((64..70).contains(&quick), "{quick}");
    let unasked = std::iter::from_fn(|| pipeline.start_at(pace(true))).count();
    assert_eq!(quick + unasked, 128);

    (0..2).for_each(|_| pipeline.handle_timeout(pipeline.timeout().unwrap()));
    assert_eq!((start_asked(false).len(), pipeline.timeout()), (500 - 128, None));
}
