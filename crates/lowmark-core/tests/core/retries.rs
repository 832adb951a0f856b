//! How retries share with first attempts, and how a failing batch is halved.

use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

const BATCH: BatchLimits = BatchLimits { records: 500, bytes: usize::MAX, linger: ms(50) };

/// Runs for a virtual minute under a rate limit. Returns the first attempts and the retries.
fn starts_under_rate_limit(rate: u32, fails: fn(i64) -> bool) -> [u32; 2] {
    let (pipeline, start) =
        (TestPipeline::new(Limits { rate: Some(rate), ..LIMITS }), Instant::now());
    fill(&pipeline, 0, None, 20_000);
    let mut starts = [0; 2];
    for now in (0..6000).map(|step| start + ms(10 * step)) {
        pipeline.handle_timeout(now);
        while let Some(started) = pipeline.start() {
            starts[usize::from(started.attempt.number() > 1)] += 1;
            let fails = fails(started.attempt.offset());
            started.end(if fails { Settlement::Retry(now) } else { DONE });
        }
    }
    starts
}

#[test]
fn each_kind_gets_half_of_a_rate_limit() {
    let [first, retries] = starts_under_rate_limit(100, |offset| offset % 20 == 0);
    assert!(first.abs_diff(3000) <= 2 && retries.abs_diff(3000) <= 2, "{first} {retries}");
    let [first, retries] = starts_under_rate_limit(10, |offset| offset < 600);
    assert!(first.abs_diff(300) <= 2 && retries.abs_diff(300) <= 2, "{first} {retries}");
}

#[test]
fn the_slower_kind_keeps_only_half_of_the_slots() {
    for slow_attempt in [1, 2] {
        let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
        fill(&pipeline, 0, None, 10_000);
        for _ in 0..3000 {
            let started = pipeline.start().unwrap();
            started.end(Settlement::Retry(now));
        }
        pipeline.handle_timeout(now);
        for _ in 0..1000 {
            let started = pipeline.start().unwrap();
            if started.attempt.number() != slow_attempt {
                started.end(DONE);
            }
        }
        assert_eq!(pipeline.usage().busy_slots, LIMITS.concurrency / 2);
    }
}

#[test]
fn the_halves_of_a_batch_wait_for_their_back_off_and_a_pause() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    fill(&pipeline, 0, None, 500);
    let batch = pipeline.start_batch(&BATCH, now).unwrap();
    batch.end(Settlement::Halve(now + ms(100)));
    pipeline.handle_timeout(now + ms(99));
    assert_eq!(pipeline.startable(), 0);
    pipeline.set_all_paused(true);
    pipeline.handle_timeout(now + ms(100));
    assert_eq!(pipeline.startable(), 0);

    pipeline.set_all_paused(false);
    for half in [0..250, 250..500] {
        let batch = pipeline.start_batch(&BATCH, now + ms(100)).unwrap();
        assert_eq!((batch.offsets(), batch.attempt.number()), (half.collect(), 1));
    }
}

/// Runs batches for 100 virtual seconds. Returns their sizes in the last second, and the records
/// that were started in all.
fn run_batches(pipeline: &TestPipeline, fails: fn(i64) -> bool) -> (Vec<usize>, usize) {
    let (start, mut sizes, mut records) = (Instant::now(), Vec::new(), 0);
    for step in 0..10_000 {
        let now = start + ms(10 * step);
        pipeline.handle_timeout(now);
        while let Some(batch) = pipeline.start_batch(&BATCH, now) {
            sizes.extend((step >= 9900).then_some(batch.offsets().len()));
            records += batch.offsets().len();
            let result = if batch.offsets().into_iter().any(fails) {
                Settlement::RetryBatch(now + ms(1000))
            } else {
                DONE
            };
            batch.end(result);
        }
    }
    (sizes, records)
}

#[test]
fn a_batch_that_keeps_failing_is_halved_until_its_bad_records_are_alone() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 500);
    let (sizes, _) = run_batches(&pipeline, |offset| offset == 321);
    assert_eq!((sizes, pipeline.finished(owner, 9)), (vec![1], vec![span(322, 500)]));

    let pipeline = TestPipeline::new(Limits { order: Order::Partition, ..LIMITS });
    let owner = fill(&pipeline, 0, None, 500);
    let (sizes, _) = run_batches(&pipeline, |offset| offset == 200);
    assert_eq!((sizes, pipeline.progress(owner).unwrap().watermark.offset), (vec![1], 200));
}

#[test]
fn in_an_outage_only_the_batch_with_the_oldest_record_is_halved() {
    let pipeline = TestPipeline::new(LIMITS);
    fill(&pipeline, 0, None, 2000);
    let (sizes, _) = run_batches(&pipeline, |_| true);
    assert!(sizes.len() <= 14 && sizes.iter().sum::<usize>() == 2000, "{sizes:?}");
}

#[test]
fn halves_count_against_the_rate_limit() {
    let pipeline = TestPipeline::new(Limits { rate: Some(100), ..LIMITS });
    fill(&pipeline, 0, None, 500);
    let (_, records) = run_batches(&pipeline, |_| true);
    assert!((9000..=10_006).contains(&records), "{records}");
}

#[test]
fn a_retry_and_a_first_attempt_share_no_batch() {
    let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
    let owner = fill(&pipeline, 0, None, 2);
    let limits = BatchLimits { records: 4, linger: ms(0), ..BATCH };
    let batch = pipeline.start_batch(&limits, now).unwrap();
    batch.end(Settlement::Retry(now));
    pipeline.admit(owner, slab(0, 0, None, 2..8));
    pipeline.handle_timeout(now);
    let limits = BatchLimits { records: 4, ..BATCH };
    let batches = std::iter::from_fn(|| pipeline.start_batch(&limits, now).map(|it| it.offsets()));
    assert_eq!(Vec::from_iter(batches), [vec![0, 1], vec![2, 3, 4, 5]]);
}
