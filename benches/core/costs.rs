//! The core's cost per record, with few and with very many unfinished records.

#![allow(missing_docs, reason = "criterion's macros make the public items")]

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use lowmark_core::{
    Checkpoint, Limits, Order, Owner, Pace, ParkingLimits, Pipeline, Position, RawRecord, Slab,
    SlabBuilder, Slot, Span, ThrottleLimits, Ticket, TopicPartition,
};

const UNFINISHED: [usize; 4] = [1_000, 10_000, 100_000, 1_000_000];
const PARTITIONS: usize = 16;

/// A pipeline in which a steady number of records run.
struct SteadyLoad {
    pipeline: Pipeline,
    /// Each partition, with its next offset.
    partitions: Vec<(TopicPartition, Owner, i64)>,
    running: VecDeque<(Slot, Ticket)>,
    keys: u64,
    random: fastrand::Rng,
    slots: lowmark_core::Slots,
    pace: Pace,
}

impl SteadyLoad {
    fn new(order: Order, unfinished: usize) -> Self {
        let limits = Limits {
            order,
            concurrency: usize::MAX,
            memory_budget: usize::MAX,
            rate: None,
            read_ahead: lowmark_core::ReadAheadLimits::DEFAULT,
            parking: ParkingLimits::DEFAULT,
            quick_workers: Limits::QUICK_WORKERS,
            throttle: Some(ThrottleLimits::DEFAULT),
            lanes: lowmark_core::LaneRules::NONE,
        };
        let pipeline = Pipeline::new(limits);
        let names = (0..PARTITIONS as i32).map(|number| TopicPartition::new("t", number));
        let own =
            |name: TopicPartition| (name.clone(), pipeline.own(name, Position::at(0), vec![]), 0);
        let partitions = names.map(own).collect();
        // About one record in ten finds its lane busy.
        let keys = (10 * unfinished / PARTITIONS) as u64;
        let random = fastrand::Rng::with_seed(1);
        let (slots, pace) = (pipeline.slots(), Pace { now: Instant::now(), quick_on: Some(0) });
        let mut load =
            Self { slots, pace, pipeline, partitions, running: VecDeque::new(), keys, random };
        (0..unfinished).for_each(|_| _ = load.start(Slot::default(), None));
        load
    }

    /// Starts a record. Returns the time that went into making slabs, which is not the core's.
    fn start(&mut self, mut slot: Slot, mut finished: Option<Ticket>) -> Duration {
        let mut outside = Duration::ZERO;
        loop {
            self.slots.next(&mut slot, &mut finished, self.pace);
            if let Some(ticket) = finished.take() {
                self.running.push_back((slot, ticket));
                return outside;
            }
            for (name, owner, next) in &mut self.partitions {
                let began = Instant::now();
                let mut slab = SlabBuilder::new(Slab::MAX_RECORDS, 8 * Slab::MAX_RECORDS);
                for _ in 0..Slab::MAX_RECORDS {
                    let key = self.random.u64(..self.keys).to_le_bytes();
                    slab.push(RawRecord { offset: *next, key: Some(&key), ..RawRecord::default() });
                    *next += 1;
                }
                let slab = slab.build(name.clone(), 0);
                outside += began.elapsed();
                self.pipeline.intake().admit(*owner, vec![slab]);
            }
        }
    }

    /// Finishes records, each one of the oldest 256 at random, and starts as many.
    fn replace_records(&mut self, records: u64) -> Duration {
        let (began, mut outside) = (Instant::now(), Duration::ZERO);
        for _ in 0..records {
            let worker = self.running.swap_remove_front(self.random.usize(..256));
            let (slot, ticket) = worker.expect("it runs");
            outside += self.start(slot, Some(ticket));
        }
        began.elapsed() - outside
    }
}

/// Admitting, starting and finishing one record: the watermark alone, and with the lanes.
fn records(criterion: &mut Criterion) {
    for (name, order) in [("watermark", Order::Unordered), ("lanes", Order::Key)] {
        let mut group = criterion.benchmark_group(name);
        for unfinished in UNFINISHED {
            let mut load = SteadyLoad::new(order, unfinished);
            group.bench_function(BenchmarkId::from_parameter(unfinished), |bencher| {
                bencher.iter_custom(|records| load.replace_records(records));
            });
        }
    }
}

/// Encoding and decoding a whole checkpoint with a span after each unfinished record.
fn checkpoints(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("checkpoint");
    for unfinished in UNFINISHED {
        let (mut random, mut end) = (fastrand::Rng::with_seed(1), 0);
        let span = |_| {
            let start = end + 1;
            end = start + random.i64(1..100);
            Span { start, end, epoch: 0 }
        };
        let finished = (0..unfinished).map(span).collect();
        let checkpoint = Checkpoint {
            offset: 0,
            order: Order::Key,
            topic_id: None,
            finished,
            lanes: Vec::new(),
            notes: Default::default(),
        };
        group.throughput(Throughput::Elements(unfinished as u64));
        group.bench_function(BenchmarkId::from_parameter(unfinished), |bencher| {
            bencher.iter(|| {
                let text = black_box(&checkpoint).encode(1 << 30).text;
                Checkpoint::decode(text.as_bytes()).expect("it was just encoded")
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(2));
    targets = records, checkpoints
}
criterion_main!(benches);
