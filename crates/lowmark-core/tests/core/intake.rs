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
        Some(Room { records: 4094, bytes: 1000 - held, empty: false })
    );
    assert_eq!(pipeline.room(second), Some(Room { records: 4096, bytes: 1000, empty: true }));

    pipeline.want_room(first, 1000 - held);
    assert_eq!(pipeline.take_roomy(), [first]);
    pipeline.want_room(first, 1001 - held);
    assert_eq!(pipeline.take_roomy(), []);
    pipeline.release(second);
    assert_eq!(pipeline.take_roomy(), [first]);
    pipeline.drain(first);
    assert_eq!(pipeline.room(first), None);
}

#[test]
fn reading_stays_a_little_ahead_of_starting() {
    for (partitions, half) in [(1, 2048), (32, 1024), (1000, 128)] {
        let mut pipeline = Pipeline::new(LIMITS);
        (1..partitions).for_each(|partition| _ = fill(&mut pipeline, partition, None, 0));
        let owner = fill(&mut pipeline, 0, None, half + 2);
        assert_eq!(pipeline.room(owner), None);
        let mut start = || (pipeline.start().is_some(), pipeline.take_roomy());
        assert_eq!([start(), start()], [(true, vec![]), (true, vec![owner])]);
        assert_eq!(pipeline.room(owner).unwrap().records, half as usize);
    }
}

#[test]
fn a_stuck_partition_lane_is_not_read_for() {
    let mut pipeline = Pipeline::new(Limits { order: Order::Partition, ..LIMITS });
    let owner = fill(&mut pipeline, 0, None, 3000);
    assert_eq!((start_all(&mut pipeline).len(), pipeline.room(owner)), (1, None));
}
