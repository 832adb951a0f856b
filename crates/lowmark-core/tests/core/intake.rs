//! Back-pressure.

use lowmark_core::*;

use crate::helpers::*;

/// Admits one record that counts as `bytes`.
fn admit(pipeline: &mut Pipeline, owner: Owner, offset: i64, bytes: usize) {
    let payload = vec![0; bytes - Slab::footprint(1, 0)];
    let mut slab = SlabBuilder::new(1, payload.len());
    slab.push(RawRecord { offset, payload: Some(&payload), ..RawRecord::default() });
    pipeline.admit(owner, slab.build(pipeline.partition(owner).unwrap().clone(), 0));
}

#[test]
fn one_partition_can_use_all_of_the_pool_but_the_others_minimums() {
    let mut pipeline = Pipeline::new(Limits { memory_budget: 16_000, ..LIMITS });
    let [busy, other] = [0, 1].map(|partition| fill(&mut pipeline, partition, None, 0));
    assert_eq!(pipeline.room(busy), Some(Room { records: 16_384, bytes: 15_000, empty: true }));
    admit(&mut pipeline, busy, 0, 14_500);
    assert_eq!(pipeline.memory(), 14_500);
    assert_eq!(pipeline.room(busy), Some(Room { records: 16_383, bytes: 500, empty: false }));
    assert_eq!(pipeline.room(other), Some(Room { records: 16_384, bytes: 1500, empty: true }));
    let spare = [busy, other].map(|owner| pipeline.spare_room(owner).unwrap().bytes);
    assert_eq!(spare, [0, 1500]);

    pipeline.want_room(busy, 500);
    assert_eq!(pipeline.take_resumable(), [busy]);
    pipeline.want_room(busy, 501);
    assert_eq!(pipeline.take_resumable(), []);
    pipeline.release(other);
    assert_eq!(pipeline.take_resumable(), [busy]);
    pipeline.drain(busy);
    assert_eq!(pipeline.room(busy), None);
}

#[test]
fn freed_memory_goes_first_to_the_partition_that_holds_the_least() {
    let mut pipeline = Pipeline::new(Limits { memory_budget: 24_000, ..LIMITS });
    let owners = [0, 1, 2].map(|partition| fill(&mut pipeline, partition, None, 0));
    for (owner, bytes) in owners.into_iter().zip([14_000, 6000, 4000]) {
        admit(&mut pipeline, owner, 0, bytes);
    }
    owners[1..].iter().for_each(|&owner| pipeline.want_room(owner, 2000));
    assert!(pipeline.take_wakeup(), "the driver must look for memory to reclaim");
    pipeline.handle_timeout(std::time::Instant::now());
    assert_eq!((pipeline.take_wakeup(), pipeline.take_resumable()), (false, vec![]));
    let started = start_all(&mut pipeline);
    end(&mut pipeline, started.iter().find(|it| it.id.owner() == owners[0]).unwrap(), DONE);
    assert_eq!((pipeline.take_wakeup(), pipeline.take_resumable()), (true, vec![owners[2]]));
    assert_eq!((pipeline.take_wakeup(), pipeline.take_resumable()), (true, vec![owners[1]]));
    assert!(!pipeline.take_wakeup());
}

#[test]
fn records_that_do_not_fit_are_taken_only_up_to_a_limit() {
    let mut pipeline = Pipeline::new(Limits { memory_budget: 1000, ..LIMITS });
    let owners = [0, 1, 2].map(|partition| fill(&mut pipeline, partition, None, 0));
    for &owner in &owners[..2] {
        assert!(pipeline.room(owner).unwrap().empty);
        admit(&mut pipeline, owner, 0, 8 << 20);
    }
    assert!(!pipeline.room(owners[2]).unwrap().empty);
    pipeline.want_room(owners[2], 8 << 20);
    assert!(pipeline.take_wakeup(), "the driver must look for memory to reclaim");
    pipeline.handle_timeout(std::time::Instant::now());
    assert_eq!((pipeline.take_wakeup(), pipeline.take_resumable()), (false, vec![]));
    let first = pipeline.start().unwrap();
    end(&mut pipeline, &first, DONE);
    assert_eq!((pipeline.take_wakeup(), pipeline.take_resumable()), (true, vec![owners[2]]));
}

#[test]
fn fetched_bytes_are_given_up_only_for_an_idle_slot_or_by_a_partition_that_only_fails() {
    let mut pipeline = Pipeline::new(LIMITS);
    let owner = fill(&mut pipeline, 0, None, 10);
    let retry = Settlement::Retry(std::time::Instant::now() + ms(1000));
    let answers = [retry, retry, retry, DONE].map(|settlement| {
        let started = pipeline.start().unwrap();
        end(&mut pipeline, &started, settlement);
        pipeline.should_free_fetched(owner)
    });
    assert_eq!(answers, [false, false, true, false]);
    start_all(&mut pipeline);
    assert!(pipeline.should_free_fetched(owner));
    pipeline.set_concurrency(6);
    assert!(!pipeline.should_free_fetched(owner));
}

#[test]
fn reading_stays_a_little_ahead_of_starting() {
    // Only the neighbours that have work count.
    for (neighbours, each, low, room) in
        [(63, 0, 14_336, 2048), (7, 9, 1024, 1024), (999, 9, 128, 128)]
    {
        let mut pipeline = Pipeline::new(LIMITS);
        let owner = fill(&mut pipeline, 0, None, low + 2);
        (1..=neighbours).for_each(|partition| _ = fill(&mut pipeline, partition, None, each));
        assert_eq!(pipeline.room(owner), None);
        let mut started = 0;
        while pipeline.take_resumable().is_empty() {
            let job = pipeline.start().unwrap();
            started += usize::from(job.attempt.partition().partition() == 0);
            pipeline.settle(job.id, Settlement::Finished(Outcome::Succeeded));
            pipeline.free_slot();
        }
        assert_eq!((started, pipeline.room(owner).unwrap().records), (2, room));
    }
}

#[test]
fn the_read_ahead_is_shared_by_the_busy_partitions() {
    let mut pipeline = Pipeline::new(LIMITS);
    let [idle, busy, leaving] =
        [(0, 0), (1, 5), (2, 1)].map(|(p, count)| fill(&mut pipeline, p, None, count));
    (3..20).for_each(|partition| _ = fill(&mut pipeline, partition, None, 0));
    let jobs = start_all(&mut pipeline);
    assert_eq!((jobs.len(), pipeline.room(idle).unwrap().records), (6, 8192));
    for job in jobs.iter().filter(|job| job.attempt.partition().partition() == 1) {
        pipeline.settle(job.id, Settlement::Finished(Outcome::Succeeded));
    }
    assert_eq!(pipeline.room(busy).unwrap().records, 16_384);
    pipeline.release(leaving);
    fill(&mut pipeline, 20, None, 1);
    assert_eq!(pipeline.room(idle).unwrap().records, 16_384);
    fill(&mut pipeline, 21, None, 1);
    pipeline.set_paused(vec![name(21)], true);
    assert_eq!(pipeline.room(idle).unwrap().records, 16_384);
}

#[test]
fn a_paused_partition_is_hardly_read() {
    let mut pipeline = Pipeline::new(LIMITS);
    pipeline.set_all_paused(true);
    let owner = fill(&mut pipeline, 0, None, 0);
    assert_eq!(pipeline.room(owner).unwrap().records, 256);
}

#[test]
fn a_stuck_partition_lane_is_not_read_for() {
    let mut pipeline = Pipeline::new(Limits { order: Order::Partition, ..LIMITS });
    let owner = fill(&mut pipeline, 0, None, 16_000);
    assert_eq!((start_all(&mut pipeline).len(), pipeline.room(owner)), (1, None));
}
