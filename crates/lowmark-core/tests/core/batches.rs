//! When a batch goes out, and what is in it.

use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

const BATCH: BatchLimits = BatchLimits { records: 4, bytes: 1000, linger: ms(50) };

fn next(pipeline: &TestPipeline, limits: BatchLimits, now: Instant) -> Option<Vec<i64>> {
    pipeline.start_batch(&limits, now).map(|batch| batch.offsets())
}

#[test]
fn records_bytes_and_linger_close_it() {
    let now = Instant::now();
    for (bytes, first) in
        [(1000, vec![0, 1, 2, 3]), (30, vec![0, 1, 2]), (29, vec![0, 1]), (1, vec![0])]
    {
        let pipeline = TestPipeline::new(LIMITS);
        fill(&pipeline, 0, None, 4);
        assert_eq!(next(&pipeline, BatchLimits { bytes, ..BATCH }, now), Some(first));
    }
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 1);
    assert_eq!((next(&pipeline, BATCH, now), pipeline.take_wakeup()), (None, true));
    pipeline.admit(owner, slab(0, 0, None, [1]));
    assert_eq!((next(&pipeline, BATCH, now + ms(49)), pipeline.take_wakeup()), (None, false));
    assert_eq!((pipeline.timeout(), pipeline.startable()), (Some(now + ms(50)), 0));
    assert_eq!(next(&pipeline, BATCH, now + ms(50)), Some(vec![0, 1]));
}

#[test]
fn it_takes_several_records_of_a_lane_and_one_slot() {
    for order in [Order::Key, Order::Partition] {
        let pipeline = TestPipeline::new(Limits { order, concurrency: 1, ..LIMITS });
        fill(&pipeline, 0, Some("key"), 9);
        assert_eq!(next(&pipeline, BATCH, Instant::now()), Some(vec![0, 1, 2, 3]));
        fill(&pipeline, 1, None, 9);
        assert_eq!(next(&pipeline, BATCH, Instant::now()), None);
    }
}

#[test]
fn a_revoke_takes_its_records_out_and_a_shutdown_sends_the_rest() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    let limits = BatchLimits { records: 9, bytes: 41, ..BATCH };
    let [stored, revoked] = [(0, 1), (1, 3)].map(|(p, count)| fill(&pipeline, p, None, count));
    assert_eq!(next(&pipeline, limits, now), None);
    pipeline.drain(revoked);
    pipeline.admit(stored, slab(0, 0, None, 1..4));
    assert_eq!(next(&pipeline, limits, now), None);
    pipeline.admit(stored, slab(0, 0, None, [4]));
    assert_eq!(next(&pipeline, limits, now), Some(vec![0, 1, 2, 3]));
    assert_eq!(next(&pipeline, limits, now), None);
    pipeline.close();
    assert_eq!(next(&pipeline, limits, now), Some(vec![4]));
}

#[test]
fn a_revoke_during_a_shutdown_takes_its_records_out_of_the_short_batch() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    let [_, revoked] = [(0, 1), (1, 2)].map(|(p, count)| fill(&pipeline, p, None, count));
    assert_eq!(next(&pipeline, BATCH, now), None);
    pipeline.close();
    pipeline.drain(revoked);
    assert_eq!(next(&pipeline, BATCH, now), Some(vec![0]));
}

#[test]
fn a_failure_takes_back_the_rest_of_its_lane() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    fill(&pipeline, 0, Some("key"), 6);
    let batch = pipeline.start_batch(&BatchLimits { records: 3, ..BATCH }, now).unwrap();
    let counted =
        batch.end_each(&[Settlement::RetryBatch(now), Settlement::RetryBatch(now), DONE]).counted;
    assert_eq!(counted, [true, false, false]);

    pipeline.handle_timeout(now);
    let limits = BatchLimits { records: 3, ..BATCH };
    let again = pipeline.start_batch(&limits, now).unwrap();
    assert_eq!(Vec::from_iter(again.tickets.take().iter().map(|s| s.attempt.number())), [2, 2, 1]);
}

#[test]
fn it_goes_out_when_only_its_own_end_can_free_the_memory_for_more() {
    let (budget, now) = (Slab::footprint(2, 20), Instant::now());
    let pipeline = TestPipeline::new(Limits { memory_budget: budget, ..LIMITS });
    let owner = fill(&pipeline, 0, None, 2);
    assert_eq!((next(&pipeline, BATCH, now), pipeline.startable()), (None, 0));
    pipeline.intake().want_room(owner, 500);
    assert!(pipeline.startable() > 0);
    assert_eq!(next(&pipeline, BATCH, now), Some(vec![0, 1]));
}
