//! The workloads: their topics, their handler, and who runs them.

use std::fmt;

use clap::ValueEnum;
use lowmark_testkit::Engine;
use serde::{Deserialize, Serialize};

use crate::contender::Contender::{self, *};
use crate::meter::Work;
use crate::topic::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Workload {
    /// The handler does nothing.
    Noop,
    /// 10 ms in 1,000 slots.
    #[value(name = "io-10ms")]
    #[serde(rename = "io-10ms")]
    Io10ms,
    /// 100 ms in 10,000 slots.
    #[value(name = "io-100ms")]
    #[serde(rename = "io-100ms")]
    Io100ms,
    /// 1 s in 100,000 slots, with 1,000,000 keys.
    #[value(name = "io-1s")]
    #[serde(rename = "io-1s")]
    Io1s,
    /// 5 ms, but 500 ms for 1 record in 100, in 1,000 slots.
    Tail,
    /// Zipf keys, 2 ms in 1,000 slots.
    Skew,
    /// 100 µs of CPU.
    Cpu,
    /// 5 ms in 1,000 slots. One record never finishes, and a kill follows a million more.
    Stuck,
    /// One full partition beside 63 idle ones.
    OneBusy,
    /// 10,000 records a second, as they arrive.
    Latency,
    /// More backlog, keys, partitions and bytes, and no traffic.
    Scale,
    /// One insert into PostgreSQL for each record.
    SqlPostgres,
    /// The same, in batches of 100.
    SqlPostgresBatch,
    /// One insert into MySQL for each record.
    SqlMysql,
    /// The same, in batches of 100.
    SqlMysqlBatch,
}

/// A row of a workload's table.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) contender: Contender,
    pub(crate) shape: Shape,
    /// How many it handles. A slow contender starts near the topic's end.
    pub(crate) records: u64,
}

impl Workload {
    /// The first entry is the one that the others are compared with.
    pub(crate) fn entries(self) -> Vec<Entry> {
        let race = |shape: Shape, thousands: &[(Contender, f64)]| {
            let entry = |&(contender, thousands): &(Contender, f64)| Entry {
                name: contender.to_string(),
                contender,
                shape,
                records: (thousands * 1e3) as u64,
            };
            Vec::from_iter(thousands.iter().map(entry))
        };
        let all = |shape: Shape, contenders: &[Contender]| {
            race(
                shape,
                &Vec::from_iter(contenders.iter().map(|&c| (c, shape.records as f64 / 1e3))),
            )
        };
        let case = |name: &str, contender, shape, records| Entry {
            name: name.to_owned(),
            contender,
            shape,
            records,
        };
        let quick = Shape::usual(4_000_000, 0);
        match self {
            Self::Noop => race(
                Shape::usual(6_400_000, 0),
                &[
                    (Lowmark, 6400.),
                    (LowmarkWithoutMetrics, 6400.),
                    (BareLoop, 6400.),
                    (TaskPerRecord, 1200.),
                    (SyncCommit, 1200.),
                    (Barrier, 1600.),
                    (Ruststream, 1600.),
                    (ParallelConsumer, 480.),
                    (ParallelConsumerReactor, 480.),
                    (KafkaClients, 6400.),
                ],
            ),
            Self::Io10ms => race(
                Shape::usual(480_000, 10),
                &[
                    (Lowmark, 240.),
                    (TaskPerRecord, 240.),
                    (Ruststream, 160.),
                    (ParallelConsumer, 240.),
                    (ParallelConsumerReactor, 240.),
                    (KafkaClients, 480.),
                ],
            ),
            Self::Io100ms => race(
                Shape::usual(480_000, 100),
                &[
                    (Lowmark, 400.),
                    (TaskPerRecord, 400.),
                    (Ruststream, 48.),
                    (ParallelConsumerReactor, 320.),
                    (KafkaClients, 480.),
                ],
            ),
            Self::Io1s => race(
                Shape { keys: 1_000_000, ..Shape::usual(1_000_000, 1000) },
                &[
                    (Lowmark, 1000.),
                    (Ruststream, 12.8),
                    (ParallelConsumerReactor, 400.),
                    (KafkaClients, 1000.),
                ],
            ),
            Self::Tail => race(
                Shape { millis: [5, 500], ..Shape::usual(480_000, 0) },
                &[
                    (Lowmark, 480.),
                    (TaskPerRecord, 480.),
                    (SyncCommit, 0.32),
                    (Barrier, 8.),
                    (Ruststream, 48.),
                    (ParallelConsumerReactor, 240.),
                ],
            ),
            Self::Skew => all(
                Shape { is_skewed: true, ..Shape::usual(8_000, 2) },
                &[Lowmark, Ruststream, ParallelConsumer],
            ),
            Self::Cpu => race(Shape::usual(48_000, 0), &[(Lowmark, 48.), (BareLoop, 24.)]),
            Self::Stuck => {
                let shape = Shape::usual(1_040_000, 5);
                vec![
                    case("one record stuck", LowmarkStuck, shape, shape.records),
                    case("none stuck", Lowmark, shape, shape.records),
                ]
            }
            Self::OneBusy => {
                let among = |partitions| Shape { partitions, filled: 1, ..quick };
                vec![
                    case("beside 63 idle", Lowmark, among(64), quick.records),
                    case("alone", Lowmark, among(1), quick.records),
                ]
            }
            Self::Latency => race(Shape::usual(0, 0), &[(Lowmark, 48.), (BareLoop, 48.)]),
            Self::Scale => {
                let large = Shape { value_bytes: 100_000, ..Shape::usual(16_000, 0) };
                let wide = Shape { partitions: 1000, filled: 1000, ..quick };
                vec![
                    case("4,000,000 records", Lowmark, quick, quick.records),
                    case("a tenth of the backlog", Lowmark, quick, quick.records / 10),
                    case(
                        "10 × the keys",
                        Lowmark,
                        Shape { keys: 1_000_000, ..quick },
                        quick.records,
                    ),
                    case("1,000 partitions", Lowmark, wide, quick.records),
                    case("100 KB values", Lowmark, large, large.records),
                    case("no traffic", LowmarkIdle, quick, 0),
                ]
            }
            _ => all(
                Shape::usual(if self.is_batched() { 240_000 } else { 12_000 }, 0),
                &[LowmarkSql, WithoutStore, WithoutStoreInTransaction],
            ),
        }
    }

    pub(crate) fn work(self) -> Work {
        match self {
            Self::Cpu => Work::Burn,
            Self::Latency => Work::Stamp,
            _ if self.slots().is_some() => Work::Wait,
            _ => Work::Nothing,
        }
    }

    /// The slots, unless the workload leaves them to each contender.
    pub(crate) fn slots(self) -> Option<usize> {
        match self {
            Self::Io10ms | Self::Tail | Self::Skew | Self::Stuck => Some(1_000),
            Self::Io100ms => Some(10_000),
            Self::Io1s => Some(100_000),
            _ => None,
        }
    }

    /// The slots that the utilisation is a share of. The hottest key can use one.
    pub(crate) fn usable_slots(self) -> Option<usize> {
        if self == Self::Skew { Some(1) } else { self.slots() }
    }

    /// The numbers of finished records between which an entry is timed.
    pub(crate) fn window(self, entry: &Entry) -> (u64, u64) {
        let tenth = entry.records / 10;
        match self {
            // The other keys finish long before the hottest.
            Self::Skew => (1, entry.records),
            // What was sent before the group had formed has waited.
            Self::Latency => (3 * tenth, 9 * tenth),
            _ if entry.contender.is_on_jvm() => (5 * tenth, 9 * tenth),
            _ => (tenth, 9 * tenth),
        }
    }

    /// The database that it writes to.
    pub(crate) fn engine(self) -> Option<Engine> {
        match self {
            Self::SqlPostgres | Self::SqlPostgresBatch => Some(Engine::Postgres),
            Self::SqlMysql | Self::SqlMysqlBatch => Some(Engine::MySql),
            _ => None,
        }
    }

    pub(crate) fn is_batched(self) -> bool {
        matches!(self, Self::SqlPostgresBatch | Self::SqlMysqlBatch)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
