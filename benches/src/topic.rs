//! The topics that the workloads read.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use lowmark_testkit::{Admin, Input};
use rustix::time::ClockId;

use crate::json_record;
use crate::meter::{IS_COUNTED, SENT_AT, WAIT_MILLIS, clock};

/// What the busy keys start with.
pub(crate) const BUSY_KEY: &str = "busy";
/// The records that a live topic gets each millisecond.
const LIVE_PER_MILLI: u64 = 10;
/// The producer keeps a delivery report for each record, so a topic is written in chunks of this
/// many.
const CHUNK: u64 = 800_000;

/// The size of the producer's batches, before compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Batches {
    /// What a producer with little traffic or no linger sends.
    Of20Records,
    /// It lies between the defaults of Java's producer, 16 KiB, and librdkafka's, 1 MB.
    Of64KiB,
}

/// What a record holds besides its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueFormat {
    /// Random bytes, after the instructions for the handler. They are not compressed.
    Random,
    /// JSON and two headers, compressed with this codec. They have no instructions.
    Json { codec: &'static str },
}

/// How a topic is filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TopicSpec {
    pub(crate) partitions: u64,
    /// The partitions that have records.
    pub(crate) filled: u64,
    pub(crate) records: u64,
    pub(crate) keys: u64,
    /// Whether the nth key comes 1/n as often as the first. If so, only the first key's handler
    /// time counts towards the utilisation.
    pub(crate) is_skewed: bool,
    /// The number of keys that share three records in ten.
    pub(crate) busy_keys: u64,
    pub(crate) format: ValueFormat,
    pub(crate) value_bytes: usize,
    pub(crate) batches: Batches,
    /// The handler's wait: the usual one, and the one for 1 record in 100.
    pub(crate) millis: [u16; 2],
}

impl TopicSpec {
    pub(crate) fn usual(records: u64, millis: u16) -> Self {
        let (partitions, keys, value_bytes, millis) = (16, 100_000, 100, [millis; 2]);
        Self {
            partitions,
            filled: partitions,
            records,
            keys,
            is_skewed: false,
            busy_keys: 0,
            format: ValueFormat::Random,
            value_bytes,
            batches: Batches::Of64KiB,
            millis,
        }
    }

    pub(crate) fn json(records: u64, codec: &'static str) -> Self {
        Self { format: ValueFormat::Json { codec }, value_bytes: 500, ..Self::usual(records, 0) }
    }

    /// The records whose keys are not busy.
    pub(crate) fn other_records(self) -> u64 {
        (0..self.records).filter(|&number| !self.is_busy(number)).count() as u64
    }

    fn is_busy(self, number: u64) -> bool {
        self.busy_keys > 0 && fastrand::Rng::with_seed(number).u8(..10) < 3
    }

    /// Makes the topic, and returns each partition's end.
    pub(crate) fn create(self, admin: &Admin, topic: &str) -> Result<Vec<i64>> {
        admin.create_topic(topic, self.partitions as i32, &[])?;
        let (mut inputs, mut ends) = (self.inputs(), vec![0; self.partitions as usize]);
        let batch_limit = match self.batches {
            Batches::Of20Records => ("batch.num.messages", "20"),
            Batches::Of64KiB => ("batch.size", "65536"),
        };
        let mut properties = vec![batch_limit, ("linger.ms", "100")];
        if let ValueFormat::Json { codec } = self.format {
            properties.push(("compression.type", codec));
        }
        for first in (0..self.records).step_by(CHUNK as usize) {
            let chunk = inputs.by_ref().take(CHUNK.min(self.records - first) as usize);
            for (partition, ..) in admin.write(topic, chunk, &properties, None)? {
                ends[partition as usize] += 1;
            }
        }
        Ok(ends)
    }

    /// Writes more records at a steady 10,000 a second, each with its time.
    pub(crate) fn feed(self, admin: &Admin, topic: &str, records: u64) -> Result<()> {
        let mut began = None;
        let paced = self.inputs().zip(0..records).map(|(mut input, number)| {
            let since = Duration::from_millis(number / LIVE_PER_MILLI);
            thread::sleep(*began.get_or_insert_with(Instant::now) + since - Instant::now());
            let sent = clock(ClockId::Monotonic).as_nanos() as u64;
            input.payload.get_or_insert_default()[SENT_AT].copy_from_slice(&sent.to_le_bytes());
            input
        });
        admin.write(topic, paced, &[("linger.ms", "1")], None).map(drop)
    }

    /// A key stays in one partition. Without skew, every filled partition gets as many records.
    pub(crate) fn inputs(self) -> impl Iterator<Item = Input> {
        let mut random = fastrand::Rng::with_seed(1);
        let ranks = if self.is_skewed { self.keys } else { 0 };
        let weights = Vec::from_iter((1..=ranks).scan(0.0, |sum, rank| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        }));
        (0..).map(move |number: u64| {
            let key = match weights.last() {
                Some(total) => {
                    let drawn = random.f64() * total;
                    weights.partition_point(|&sum| sum < drawn) as u64
                }
                None => random.u64(..self.keys / self.filled) * self.filled + number % self.filled,
            };
            let input = Input::to((key % self.filled) as i32);
            let input = match self.format {
                ValueFormat::Random => {
                    let mut value = vec![0; self.value_bytes];
                    random.fill(&mut value);
                    let millis = self.millis[usize::from(random.u32(..100) == 0)];
                    value[WAIT_MILLIS].copy_from_slice(&millis.to_le_bytes());
                    value[IS_COUNTED] = u8::from(!self.is_skewed || key == 0);
                    input.payload(value)
                }
                ValueFormat::Json { .. } => Input {
                    headers: json_record::headers(&mut random),
                    ..input.payload(json_record::value(&mut random, self.value_bytes))
                },
            };
            match self.is_busy(number) {
                true => input.key(format!("{BUSY_KEY}-{}", key % self.busy_keys)),
                false => input.key(key),
            }
        })
    }
}
