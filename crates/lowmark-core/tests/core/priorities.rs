//! How topics with priorities share the slots and the rate.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use lowmark_core::*;

use crate::helpers::*;

fn with_weights(limits: Limits, weights: &[(&str, u32)]) -> TestPipeline {
    let pipeline = TestPipeline::new(limits);
    pipeline.set_priorities(
        weights.iter().map(|&(topic, weight)| (topic.to_owned(), weight)).collect(),
    );
    pipeline
}

fn add(pipeline: &TestPipeline, topic: &str, partitions: i32, records: i64) {
    for partition in 0..partitions {
        let name = TopicPartition::new(topic, partition);
        let owner = pipeline.own(name.clone(), Position::at(0), Vec::new());
        for first in (0..records).step_by(128) {
            let mut slab = SlabBuilder::new(0, 0);
            (first..records.min(first + 128))
                .for_each(|offset| slab.push(RawRecord { offset, ..RawRecord::default() }));
            pipeline.admit(owner, slab.build(name.clone(), 0));
        }
    }
}

fn topic(started: &Started) -> String {
    started.attempt.partition().topic().to_owned()
}

fn count(topics: impl IntoIterator<Item = String>) -> Vec<usize> {
    let mut counts = BTreeMap::<String, usize>::new();
    topics.into_iter().for_each(|topic| *counts.entry(topic).or_default() += 1);
    counts.into_values().collect()
}

/// The topics of so many starts, as the workers finish one after another.
fn run(
    pipeline: &TestPipeline,
    workers: &mut VecDeque<Started>,
    starts: usize,
    is_quick: bool,
) -> Vec<String> {
    let next = |_| {
        let next = pipeline.go_on(workers.pop_front().unwrap(), pace(is_quick)).unwrap();
        let topic = topic(&next);
        workers.push_back(next);
        topic
    };
    (0..starts).map(next).collect()
}

#[test]
fn slots_follow_the_weights_however_many_partitions_a_topic_has() {
    let pipeline = with_weights(Limits { concurrency: 120, ..LIMITS }, &[("a", 10)]);
    add(&pipeline, "a", 1, 500);
    add(&pipeline, "b", 10, 100);
    add(&pipeline, "c", 10, 100);
    assert_eq!(count(pipeline.start_all().iter().map(topic)), [100, 10, 10]);
}

#[test]
fn starts_follow_the_weights_and_no_topic_starves() {
    for (concurrency, is_quick) in [(1, false), (2, false), (30, false), (1, true)] {
        let pipeline = with_weights(Limits { concurrency, ..LIMITS }, &[("a", 10)]);
        add(&pipeline, "a", 1, 30_000);
        add(&pipeline, "b", 8, 1000);
        let counts = count(run(&pipeline, &mut pipeline.start_all().into(), 22_000, is_quick));
        assert!((1750..=2250).contains(&counts[1]), "{counts:?} with {concurrency} slots");
    }
}

#[test]
fn an_urgent_record_waits_for_one_slot() {
    let pipeline = with_weights(Limits { concurrency: 8, ..LIMITS }, &[("urgent", 10)]);
    add(&pipeline, "backlog", 50, 100);
    let mut workers = pipeline.start_all().into();
    run(&pipeline, &mut workers, 1000, false);
    add(&pipeline, "urgent", 1, 5);
    let topics = run(&pipeline, &mut workers, 6, false);
    assert_eq!((&*topics[0], count(topics.clone())), ("urgent", vec![1, 5]));
}

#[test]
fn a_topic_saves_nothing_up_while_it_is_idle() {
    let pipeline = with_weights(Limits { concurrency: 1, ..LIMITS }, &[("urgent", 3)]);
    add(&pipeline, "backlog", 1, 2000);
    let mut workers = pipeline.start_all().into();
    run(&pipeline, &mut workers, 1000, false);
    add(&pipeline, "urgent", 1, 1000);
    assert_eq!(count(run(&pipeline, &mut workers, 40, false)), [10, 30]);
}

#[test]
fn slow_records_of_a_lesser_topic_do_not_gather_the_slots() {
    let pipeline = with_weights(Limits { concurrency: 22, ..LIMITS }, &[("a", 10)]);
    add(&pipeline, "a", 1, 5000);
    add(&pipeline, "b", 1, 5000);
    let (mut quick, mut hung): (VecDeque<_>, VecDeque<_>) =
        pipeline.start_all().into_iter().partition(|it| topic(it) == "a");
    for _ in 0..2000 {
        let next = pipeline.go_on(quick.pop_front().unwrap(), pace(false)).unwrap();
        if topic(&next) == "a" { &mut quick } else { &mut hung }.push_back(next);
    }
    assert_eq!(hung.len(), 2);
}

#[test]
fn the_rate_follows_the_weights() {
    let pipeline = with_weights(Limits { rate: Some(100), ..LIMITS }, &[("a", 4)]);
    add(&pipeline, "a", 1, 1000);
    add(&pipeline, "b", 20, 100);
    let (now, mut topics) = (Instant::now(), Vec::new());
    for tick in 0..500 {
        pipeline.handle_timeout(now + ms(10 * tick));
        for started in pipeline.start_all() {
            topics.push(topic(&started));
            started.end(DONE);
        }
    }
    assert_eq!(count(topics), [400, 100]);
}

#[test]
fn batches_follow_the_weights() {
    let pipeline = with_weights(Limits { concurrency: 1, ..LIMITS }, &[("a", 4)]);
    add(&pipeline, "a", 1, 1000);
    add(&pipeline, "b", 20, 100);
    let limits = BatchLimits { records: 10, bytes: usize::MAX, linger: ms(0) };
    let next = |_| {
        let batch = pipeline.start_batch(&limits, Instant::now()).unwrap();
        batch.end(DONE);
        topic(&batch)
    };
    assert_eq!(count((0..50).map(next)), [40, 10]);
}
