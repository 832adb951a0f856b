//! Back-pressure.

use lowmark_core::*;

use crate::helpers::*;

#[test]
fn the_budget_is_shared_evenly_and_again_after_a_release() {
    let mut pipeline = Pipeline::new(Limits { memory_budget: 2000, ..LIMITS });
    let [first, second] = [(0, 2), (1, 0)].map(|(p, count)| fill(&mut pipeline, p, None, count));
    let held = Slab::footprint(2, 20);
    assert_eq!(pipeline.memory(), held);
    assert_eq!(
        pipeline.room(first),
        Some(Room { records: 65_534, bytes: 1000 - held, empty: false })
    );
    assert_eq!(pipeline.room(second), Some(Room { records: 65_536, bytes: 1000, empty: true }));

    pipeline.want_room(first, 1000 - held);
    assert_eq!(pipeline.take_resumable(), [first]);
    pipeline.want_room(first, 1001 - held);
    assert_eq!(pipeline.take_resumable(), []);
    pipeline.release(second);
    assert_eq!(pipeline.take_resumable(), [first]);
    pipeline.drain(first);
    assert_eq!(pipeline.room(first), None);
}

#[test]
fn reading_stays_a_little_ahead_of_starting() {
    // Only the neighbours that have work count.
    for (neighbours, each, low, room) in
        [(63, 0, 63_488, 2048), (31, 9, 1024, 1024), (999, 9, 128, 128)]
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
    assert_eq!((jobs.len(), pipeline.room(idle).unwrap().records), (6, 32_768));
    for job in jobs.iter().filter(|job| job.attempt.partition().partition() == 1) {
        pipeline.settle(job.id, Settlement::Finished(Outcome::Succeeded));
    }
    assert_eq!(pipeline.room(busy).unwrap().records, 65_536);
    pipeline.release(leaving);
    fill(&mut pipeline, 20, None, 1);
    assert_eq!(pipeline.room(idle).unwrap().records, 65_536);
    fill(&mut pipeline, 21, None, 1);
    pipeline.set_paused(vec![name(21)], true);
    assert_eq!(pipeline.room(idle).unwrap().records, 65_536);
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
    let owner = fill(&mut pipeline, 0, None, 64_000);
    assert_eq!((start_all(&mut pipeline).len(), pipeline.room(owner)), (1, None));
}
