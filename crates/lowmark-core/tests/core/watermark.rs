//! The watermark and the finished spans, against a set of the unfinished offsets.

use std::collections::BTreeSet;

use lowmark_core::{Admitted, Checkpoint, Limits, Order, Position, Span};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::helpers::*;

#[derive(Clone, Debug)]
enum Step {
    /// Records, each after a gap of this length, and whether a new leader wrote them.
    Read(Vec<i64>, bool),
    Skip(i64),
    Finish(Vec<prop::sample::Index>),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let gaps = vec(prop_oneof![8 => Just(0), 1 => 1..4i64], 1..=128);
    let step = prop_oneof![
        2 => (gaps, prop::bool::weighted(0.3)).prop_map(|(gaps, new)| Step::Read(gaps, new)),
        1 => (0..5i64).prop_map(Step::Skip),
        3 => vec(any::<prop::sample::Index>(), 0..150).prop_map(Step::Finish),
    ];
    vec(step, 0..10)
}

fn covered(spans: &[Span]) -> Vec<i64> {
    spans.iter().flat_map(|span| span.start..span.end).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn they_agree_with_a_set(steps in steps(), huge: bool, limit in 16..60usize) {
        let pipeline = TestPipeline::new(Limits { concurrency: usize::MAX, ..LIMITS });
        let (mut read, mut epoch) = (i64::from(huge) << 33, 0);
        let owner = pipeline.own(name(0), Position::at(read), Vec::new());
        let (mut unfinished, mut epochs, mut running) = (BTreeSet::new(), Vec::new(), Vec::new());
        for step in steps {
            match step {
                Step::Read(gaps, new_leader) => {
                    epoch += i32::from(new_leader);
                    let offsets = Vec::from_iter(gaps.iter().map(|gap| {
                        read += gap + 1;
                        read - 1
                    }));
                    unfinished.extend(&offsets);
                    epochs.extend(offsets.iter().map(|&offset| (offset, epoch)));
                    pipeline.admit(owner, slab(0, epoch, None, offsets));
                    running.extend(pipeline.start_all());
                }
                Step::Skip(gap) => {
                    read += gap;
                    pipeline.intake().advance(owner, read);
                }
                Step::Finish(choices) => for choice in choices.iter().take(running.len()) {
                    let started = running.swap_remove(choice.index(running.len()));
                    unfinished.remove(&started.attempt.record().offset);
                    started.end(DONE);
                }
            }

            let offset = unfinished.first().copied().unwrap_or(read);
            let epoch = epochs.iter().rfind(|record| record.0 < offset).map_or(-1, |r| r.1);
            let progress = pipeline.progress(owner).unwrap();
            prop_assert_eq!(progress.watermark, Position { offset, epoch });
            prop_assert_eq!((progress.read.offset, progress.buffered), (read, unfinished.len()));
            prop_assert_eq!(pipeline.usage().memory == 0, unfinished.is_empty());

            let finished = pipeline.finished(owner, usize::MAX);
            // A gap between two unfinished records need not be claimed.
            let is_record = |at: &i64| epochs.binary_search_by_key(at, |record| record.0).is_ok();
            let matters = |at: &i64| is_record(at) || unfinished.range(at..).next().is_none();
            let expected = (offset..read).filter(|at| matters(at) && !unfinished.contains(at));
            let claimed = covered(&finished).into_iter().filter(matters);
            prop_assert_eq!(Vec::from_iter(claimed), Vec::from_iter(expected));
            prop_assert_eq!(&pipeline.finished(owner, 3)[..], &finished[..finished.len().min(3)]);
            prop_assert!(finished.is_sorted_by(|a, b| a.end < b.start || a.epoch != b.epoch));
            for &(offset, epoch) in &epochs {
                let span = finished.get(finished.partition_point(|span| span.end <= offset));
                prop_assert!(span.is_none_or(|span| offset < span.start || span.epoch == epoch));
            }

            let checkpoint = Checkpoint { offset, order: Order::Key, topic_id: None, finished, lanes: Vec::new(), notes: Default::default() };
            let cut = Checkpoint::decode(checkpoint.encode(limit).text.as_bytes());
            let claimed = cut.map_or_else(|_| Vec::new(), |cut| covered(&cut.finished));
            prop_assert!(claimed.iter().all(|offset| !unfinished.contains(offset)));
        }
    }
}

#[test]
fn gaps_cost_nothing() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 0);
    pipeline.admit(owner, slab(0, 0, None, [0, 2, 4, 6]));
    let started = pipeline.start_all();
    let watermarks = [0, 1, 3, 2].map(|index| {
        started[index].end(DONE);
        pipeline.progress(owner).unwrap().watermark.offset
    });
    assert_eq!(watermarks, [2, 4, 4, 7]);
}

#[test]
fn memory_follows_the_unfinished_records_and_not_the_distance() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 1);
    let _stuck = pipeline.start();
    let pass = |from: i64| {
        allocation_counter::measure(|| {
            for offset in from..from + 500 {
                pipeline.admit(owner, slab(0, 0, Some(&offset.to_string()), [offset]));
                let started = pipeline.start().unwrap();
                started.end(DONE);
            }
        })
    };
    pass(1);
    assert_eq!(pass(501).bytes_current, 0);
    assert_eq!(pipeline.finished(owner, 9), [span(1, 1001)]);
}

#[test]
fn a_repeat_is_dropped_and_a_new_leaders_is_refused() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 4);
    assert_eq!(pipeline.admit(owner, slab(0, 0, None, 1..3)), Admitted::Yes);
    assert_eq!(pipeline.admit(owner, slab(0, 0, None, 2..6)), Admitted::Yes);
    assert_eq!(pipeline.admit(owner, slab(0, 1, None, 5..8)), Admitted::Diverged);
    assert_eq!(offsets(&pipeline.start_all()), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn restored_spans_are_carried_and_then_skipped_until_an_epoch_disproves_them() {
    let pipeline = TestPipeline::new(LIMITS);
    let restored = vec![span(1, 3), span(5, 8), span(9, 10)];
    let owner = pipeline.own(name(0), Position::at(0), restored.clone());
    assert_eq!(pipeline.finished(owner, 9), restored);
    assert_eq!(pipeline.admit(owner, slab(0, 0, None, 0..6)), Admitted::Yes);
    assert_eq!(pipeline.finished(owner, 9), restored);
    assert_eq!(pipeline.admit(owner, slab(0, 1, None, 6..10)), Admitted::CheckpointDisproved(6));
    assert_eq!(pipeline.finished(owner, 9), [span(1, 3), span(5, 6)]);
    assert_eq!(offsets(&pipeline.start_all()), [0, 3, 4, 6, 7, 8, 9]);
}

#[test]
fn the_watermark_keeps_the_epoch_of_the_record_before_it() {
    let pipeline = TestPipeline::new(LIMITS);
    let owner = fill(&pipeline, 0, None, 1);
    let first = pipeline.start().unwrap();
    first.end(DONE);
    (1..4).for_each(|epoch| _ = pipeline.admit(owner, slab(0, epoch, None, [epoch.into()])));
    assert_eq!(pipeline.progress(owner).unwrap().watermark, Position { offset: 1, epoch: 0 });
}
