//! Back-pressure.

use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

/// In bytes, on up to two threads. A partition that has had no record counts each as 112 bytes.
const READ_AHEAD: usize = 8 << 20;

/// Admits one record that counts as `bytes`.
fn admit(pipeline: &TestPipeline, owner: Owner, offset: i64, bytes: usize) {
    let payload = vec![0; bytes - Slab::footprint(1, 0)];
    let mut slab = SlabBuilder::new(1, payload.len());
    slab.push(RawRecord { offset, payload: Some(&payload), ..RawRecord::default() });
    pipeline.admit(owner, slab.build(pipeline.partition(owner).unwrap().clone(), 0));
}

#[test]
fn one_partition_can_use_all_of_the_pool_but_the_others_minimums() {
    let pipeline = TestPipeline::new(Limits { memory_budget: 16_000, ..LIMITS });
    let [busy, other] = [0, 1].map(|partition| fill(&pipeline, partition, None, 0));
    assert_eq!(
        pipeline.intake().room(busy, Instant::now()),
        Some(Room { records: READ_AHEAD / 112, bytes: 15_000, empty: true })
    );
    admit(&pipeline, busy, 0, 14_500);
    assert_eq!(pipeline.usage().memory, 14_500);
    assert_eq!(
        pipeline.intake().room(busy, Instant::now()),
        Some(Room { records: 577, bytes: 500, empty: false })
    );
    assert_eq!(
        pipeline.intake().room(other, Instant::now()),
        Some(Room { records: READ_AHEAD / 112, bytes: 1500, empty: true })
    );
    let spare = [busy, other].map(|owner| pipeline.intake().spare_room(owner).unwrap().bytes);
    assert_eq!(spare, [0, 1500]);

    pipeline.intake().want_room(busy, 500);
    assert_eq!(pipeline.intake().take_resumable(), [busy]);
    pipeline.intake().want_room(busy, 501);
    assert_eq!(pipeline.intake().take_resumable(), []);
    pipeline.release(other);
    assert_eq!(pipeline.intake().take_resumable(), [busy]);
    pipeline.drain(busy);
    assert_eq!(pipeline.intake().room(busy, Instant::now()), None);
}

#[test]
fn freed_memory_goes_first_to_the_partition_that_holds_the_least() {
    let pipeline = TestPipeline::new(Limits { memory_budget: 24_000, ..LIMITS });
    let owners = [0, 1, 2].map(|partition| fill(&pipeline, partition, None, 0));
    for (owner, bytes) in owners.into_iter().zip([14_000, 6000, 4000]) {
        admit(&pipeline, owner, 0, bytes);
    }
    owners[1..].iter().for_each(|&owner| pipeline.intake().want_room(owner, 2000));
    assert!(pipeline.take_wakeup(), "the driver must look for memory to reclaim");
    pipeline.handle_timeout(std::time::Instant::now());
    assert_eq!((pipeline.take_wakeup(), pipeline.intake().take_resumable()), (false, vec![]));
    let started = pipeline.start_all();
    started.iter().find(|it| it.owner == owners[0]).unwrap().end(DONE);
    assert_eq!(
        (pipeline.take_wakeup(), pipeline.intake().take_resumable()),
        (true, vec![owners[2]])
    );
    assert_eq!(
        (pipeline.take_wakeup(), pipeline.intake().take_resumable()),
        (true, vec![owners[1]])
    );
    assert!(!pipeline.take_wakeup());
}

#[test]
fn records_that_do_not_fit_are_taken_only_up_to_a_limit() {
    let pipeline = TestPipeline::new(Limits { memory_budget: 1000, ..LIMITS });
    let owners = [0, 1, 2].map(|partition| fill(&pipeline, partition, None, 0));
    for &owner in &owners[..2] {
        assert!(pipeline.intake().room(owner, Instant::now()).unwrap().empty);
        admit(&pipeline, owner, 0, 8 << 20);
    }
    assert!(!pipeline.intake().room(owners[2], Instant::now()).unwrap().empty);
    pipeline.intake().want_room(owners[2], 8 << 20);
    assert!(pipeline.take_wakeup(), "the driver must look for memory to reclaim");
    pipeline.handle_timeout(std::time::Instant::now());
    assert_eq!((pipeline.take_wakeup(), pipeline.intake().take_resumable()), (false, vec![]));
    let first = pipeline.start().unwrap();
    first.end(DONE);
    assert_eq!(
        (pipeline.take_wakeup(), pipeline.intake().take_resumable()),
        (true, vec![owners[2]])
    );
}

#[test]
fn fetched_bytes_are_given_up_only_for_an_idle_slot_or_by_a_partition_that_only_fails() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 10);
    let retry = Settlement::Retry(std::time::Instant::now() + ms(1000));
    let answers = [retry, retry, retry, DONE].map(|settlement| {
        let started = pipeline.start().unwrap();
        started.end(settlement);
        pipeline.intake().should_free_fetched(owner)
    });
    assert_eq!(answers, [false, false, true, false]);
    pipeline.start_all();
    assert!(pipeline.intake().should_free_fetched(owner));
    pipeline.set_concurrency(6);
    assert!(!pipeline.intake().should_free_fetched(owner));
}

#[test]
fn reading_stays_a_little_ahead_of_starting() {
    // Only the neighbours that have work count. The last slab's records count as 124 bytes each.
    for (neighbours, each, read_ahead, room) in
        [(63, 0, READ_AHEAD / 124, 8192), (7, 9, READ_AHEAD / 8 / 124, 6342), (999, 9, 256, 192)]
    {
        let pipeline = TestPipeline::new(LIMITS);
        let records = (read_ahead - room + 2) as i64;
        let last_slab = (records - 128).max(0)..records;
        let owner = fill(&pipeline, 0, None, last_slab.start);
        pipeline.admit(owner, slab(0, 0, None, last_slab));
        (1..=neighbours).for_each(|partition| _ = fill(&pipeline, partition, None, each));
        assert_eq!(pipeline.intake().room(owner, Instant::now()), None);
        let mut started = 0;
        while pipeline.intake().take_resumable().is_empty() {
            let job = pipeline.start().unwrap();
            started += usize::from(job.attempt.partition().partition() == 0);
            job.end(DONE);
        }
        assert_eq!(
            (started, pipeline.intake().room(owner, Instant::now()).unwrap().records),
            (2, room)
        );
    }
}

#[test]
fn the_read_ahead_is_shared_by_the_busy_partitions() {
    let pipeline = TestPipeline::new(LIMITS);
    let [idle, busy, leaving] =
        [(0, 0), (1, 5), (2, 1)].map(|(p, count)| fill(&pipeline, p, None, count));
    (3..20).for_each(|partition| _ = fill(&pipeline, partition, None, 0));
    let jobs = pipeline.start_all();
    assert_eq!(
        (jobs.len(), pipeline.intake().room(idle, Instant::now()).unwrap().records),
        (6, READ_AHEAD / 2 / 112)
    );
    for job in jobs.iter().filter(|job| job.attempt.partition().partition() == 1) {
        job.end(DONE);
    }
    assert_eq!(
        pipeline.intake().room(busy, Instant::now()).unwrap().records,
        READ_AHEAD / (Slab::footprint(5, 50) / 5)
    );
    pipeline.release(leaving);
    fill(&pipeline, 20, None, 1);
    assert_eq!(pipeline.intake().room(idle, Instant::now()).unwrap().records, READ_AHEAD / 112);
    fill(&pipeline, 21, None, 1);
    pipeline.set_paused(vec![name(21)], true);
    assert_eq!(pipeline.intake().room(idle, Instant::now()).unwrap().records, READ_AHEAD / 112);
}

#[test]
fn latest_only_reads_far_ahead_only_once_its_handlers_are_slow() {
    let lanes = LaneRules { latest_only: true, ..LaneRules::NONE };
    let (pipeline, now) = (TestPipeline::new(Limits { lanes, ..LIMITS }), Instant::now());
    pipeline.set_clock(now, std::time::UNIX_EPOCH);
    let owner = fill(&pipeline, 0, None, 64_000);
    let _running = pipeline.start_all();
    assert_eq!(pipeline.intake().room(owner, now), None);
    pipeline.handle_timeout(now + ms(20));
    assert_eq!(pipeline.intake().take_resumable(), [owner]);
    assert!(pipeline.intake().room(owner, now).unwrap().records > 60_000);
}

#[test]
fn a_paused_partition_is_hardly_read() {
    let pipeline = TestPipeline::new(LIMITS);
    pipeline.set_all_paused(true);
    let owner = fill(&pipeline, 0, None, 0);
    assert_eq!(pipeline.intake().room(owner, Instant::now()).unwrap().records, 256);
}

#[test]
fn a_stuck_partition_lane_is_not_read_for() {
    let pipeline = TestPipeline::new(Limits { order: Order::Partition, ..LIMITS });
    let owner = fill(&pipeline, 0, None, 64_000);
    assert_eq!(
        (pipeline.start_all().len(), pipeline.intake().room(owner, Instant::now())),
        (1, None)
    );
}

#[test]
fn reading_waits_for_a_lanes_queue_only_while_that_moves() {
    for moves in [true, false] {
        let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
        let owner = fill(&pipeline, 0, Some("key"), 60_000);
        let mut worker = pipeline.start_all().remove(0);
        assert_eq!(pipeline.intake().room(owner, now), None);
        assert_eq!(pipeline.timeout(), Some(now + ms(20)));
        if moves {
            while pipeline.intake().take_resumable().is_empty() {
                worker = pipeline.go_on(worker, pace(true)).unwrap();
            }
        } else {
            pipeline.handle_timeout(now + ms(20));
            assert_eq!(pipeline.intake().take_resumable(), [owner]);
        }
        let room = pipeline.intake().room(owner, now).unwrap().records;
        assert_eq!((room < 10_000, pipeline.timeout()), (moves, None), "{room}");
    }
}
