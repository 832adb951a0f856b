//! Which record gets a slot, and what its settlement does.

use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

#[test]
fn a_slot_goes_to_the_partition_with_the_fewest_running_and_then_the_longest_wait() {
    let mut pipeline = Pipeline::new(Limits { concurrency: 3, ..LIMITS });
    (0..3).for_each(|partition| _ = fill(&mut pipeline, partition, None, 9));
    assert_eq!(pipeline.startable(), 3);
    let partition = |started: &Started| started.attempt.partition().partition();
    let first = start_all(&mut pipeline);
    assert_eq!((offsets(&first), pipeline.startable()), (vec![0, 0, 0], 0));
    end(&mut pipeline, &first[1], DONE);
    assert_eq!(partition(&pipeline.start().unwrap()), partition(&first[1]));
    pipeline.set_concurrency(6);
    let next = Vec::from_iter(start_all(&mut pipeline).iter().map(partition));
    assert_eq!(next, [0, 2, 1].map(|index| partition(&first[index])));
}

#[test]
fn a_busy_lane_has_nothing_to_start() {
    for order in [Order::Key, Order::Partition] {
        let mut pipeline = Pipeline::new(Limits { order, ..LIMITS });
        fill(&mut pipeline, 0, Some("key"), 3);
        assert_eq!((start_all(&mut pipeline).len(), pipeline.startable()), (1, 0));
    }
    let mut pipeline = Pipeline::new(LIMITS);
    fill(&mut pipeline, 0, None, 1);
    assert_eq!((pipeline.start().is_some(), pipeline.startable()), (true, 0));
}

#[test]
fn keys_with_the_same_hash_are_different_lanes() {
    // Among this many, about ten pairs share their 32 bits.
    let keys = 300_000;
    let mut pipeline = Pipeline::new(Limits { concurrency: usize::MAX, ..LIMITS });
    let owner = fill(&mut pipeline, 0, None, 0);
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
    let (mut pipeline, now) = (Pipeline::new(LIMITS), Instant::now());
    let owner = fill(&mut pipeline, 0, None, 6);
    let started = start_all(&mut pipeline);
    let skipped = Settlement::Finished(Outcome::Skipped);
    let settlements = [Settlement::Retry(now), Settlement::Hold, Settlement::Stop, skipped, DONE];
    started
        .iter()
        .zip(settlements)
        .for_each(|(s, settlement)| assert!(end(&mut pipeline, s, settlement)));
    let figures = |pipeline: &Pipeline| {
        let progress = pipeline.progress(owner).unwrap();
        (progress.buffered, progress.running, progress.failing, progress.oldest.unwrap())
    };
    assert_eq!(figures(&pipeline), (4, 2, 3, Oldest { timestamp: 1000, failures: 1 }));

    pipeline.handle_timeout(now);
    let again = pipeline.start().unwrap();
    end(&mut pipeline, &again, Settlement::Retry(now));
    pipeline.settle(started[1].id, Settlement::Finished(Outcome::DeadLettered));
    assert_eq!(figures(&pipeline), (3, 1, 2, Oldest { timestamp: 1000, failures: 2 }));
    let counters =
        Counters { succeeded: 1, skipped: 1, dead_lettered: 1, retries: 2, ..Counters::default() };
    assert_eq!(pipeline.counters(), counters);
}

#[test]
fn only_a_nearer_retry_or_the_end_of_a_drain_wakes_the_driver() {
    let (mut pipeline, now) = (Pipeline::new(LIMITS), Instant::now());
    let owner = fill(&mut pipeline, 0, None, 7);
    let started = start_all(&mut pipeline);
    let wakes = |pipeline: &mut Pipeline, index: usize, settlement| {
        end(pipeline, &started[index], settlement);
        pipeline.take_wakeup()
    };
    assert!(!wakes(&mut pipeline, 0, DONE));
    let retries = [(1, 5), (2, 9), (3, 5), (4, 2)];
    let woken =
        retries.map(|(index, wait)| wakes(&mut pipeline, index, Settlement::Retry(now + ms(wait))));
    assert_eq!((woken, pipeline.timeout()), ([true, false, false, true], Some(now + ms(2))));
    pipeline.drain(owner);
    assert_eq!([5, 6].map(|index| wakes(&mut pipeline, index, DONE)), [false, true]);
}

#[test]
fn an_abort_cancels_and_waits_for_no_dead_letter() {
    let mut pipeline = Pipeline::new(LIMITS);
    let owner = fill(&mut pipeline, 0, None, 2);
    let started = start_all(&mut pipeline);
    end(&mut pipeline, &started[0], Settlement::Hold);
    pipeline.abort(owner);
    pipeline.drain(owner);
    assert!(started[1].attempt.is_aborted() && started[1].attempt.is_cancelled());
    assert_eq!(pipeline.progress(owner).unwrap().running, 1);
    assert!(!pipeline.settle(started[0].id, DONE) && !end(&mut pipeline, &started[1], DONE));
    let progress = pipeline.progress(owner).unwrap();
    assert_eq!((progress.watermark.offset, progress.running), (0, 0));
}

#[test]
fn pauses_cover_later_assignments() {
    let mut pipeline = Pipeline::new(LIMITS);
    pipeline.set_all_paused(true);
    pipeline.set_paused(vec![name(1)], false);
    (0..2).for_each(|partition| _ = fill(&mut pipeline, partition, None, 1));
    assert_eq!([0, 1].map(|partition| pipeline.is_paused(&name(partition))), [true, false]);
    assert_eq!(start_all(&mut pipeline).len(), 1);
    pipeline.set_all_paused(false);
    assert_eq!(start_all(&mut pipeline).len(), 1);
}

#[test]
fn the_rate_holds_and_a_rest_saves_only_a_twentieth_of_a_second() {
    for (rate, ticks) in [(20, 20), (1000, 200)] {
        let mut pipeline = Pipeline::new(Limits { rate: Some(rate), concurrency: 9999, ..LIMITS });
        fill(&mut pipeline, 0, None, 2000);
        let began = Instant::now();
        assert_eq!((start_all(&mut pipeline).len(), pipeline.take_wakeup()), (1, true));
        pipeline.handle_timeout(began);
        let (mut now, mut started) = (began, 0);
        for _ in 0..ticks {
            assert_eq!(pipeline.startable(), 0);
            now = pipeline.timeout().unwrap();
            pipeline.handle_timeout(now);
            started += start_all(&mut pipeline).len() as u32;
            assert!(!pipeline.take_wakeup());
        }
        assert_eq!((now - began, started), (ms(1000), rate));
        pipeline.handle_timeout(now + ms(9000));
        assert_eq!(pipeline.timeout(), None);
        assert_eq!(start_all(&mut pipeline).len() as u32, 1 + rate / 20);
    }
}

#[test]
fn a_worker_goes_on_within_its_partition_until_the_pipeline_must_know() {
    let mut pipeline = Pipeline::new(LIMITS);
    let owner = fill(&mut pipeline, 0, Some("key"), 130);
    let (table, mut cached) = (pipeline.table().clone(), None);
    let mut record = pipeline.start().unwrap();
    for offset in 1..128 {
        assert_eq!(table.finish_and_continue(&mut cached, &mut record), Continued::Started);
        assert_eq!(record.attempt.offset(), offset);
        assert_eq!(table.progress(owner).unwrap().watermark.offset, offset);
    }
    // The last record of a slab frees memory.
    assert_eq!(table.finish_and_continue(&mut cached, &mut record), Continued::Finished);
    pipeline.refresh(owner);
    assert_eq!((pipeline.memory(), pipeline.counters().succeeded), (Slab::footprint(2, 26), 128));
    pipeline.release(owner);
    assert_eq!((table.progress(owner), pipeline.counters().succeeded), (None, 128));
}

#[test]
fn a_worker_may_not_go_on_past_a_pause_a_revoke_or_a_limit() {
    let changes: [fn(&mut Pipeline, Owner); 6] = [
        |pipeline, _| pipeline.set_all_paused(true),
        |pipeline, _| pipeline.set_concurrency(1),
        |pipeline, _| pipeline.close(),
        Pipeline::drain,
        Pipeline::abort,
        Pipeline::release,
    ];
    for change in changes {
        let mut pipeline = Pipeline::new(Limits { concurrency: 2, ..LIMITS });
        let owner = fill(&mut pipeline, 0, None, 9);
        let (table, mut cached) = (pipeline.table().clone(), None);
        let mut record = start_all(&mut pipeline).remove(0);
        assert_eq!(table.finish_and_continue(&mut cached, &mut record), Continued::Started);
        change(&mut pipeline, owner);
        assert_eq!(table.finish_and_continue(&mut cached, &mut record), Continued::Refused);
    }
    let mut pipeline = Pipeline::new(Limits { rate: Some(1000), ..LIMITS });
    fill(&mut pipeline, 0, None, 9);
    let mut record = pipeline.start().unwrap();
    assert_eq!(pipeline.table().finish_and_continue(&mut None, &mut record), Continued::Refused);
}
