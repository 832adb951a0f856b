//! The workloads: their topics, their handler, and who runs them.

use std::fmt;

use clap::ValueEnum;
use lowmark_testkit::Engine;
use serde::{Deserialize, Serialize};

use crate::contender::Contender::{self, *};
use crate::meter::HandlerWork;
use crate::topic::TopicSpec;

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
pub(crate) struct BenchCase {
    pub(crate) name: String,
    pub(crate) contender: Contender,
    pub(crate) topic_spec: TopicSpec,
    /// How many records the contender handles. A slow one handles fewer, and so starts near the
    /// end.
    pub(crate) records: u64,
}

impl Workload {
    /// Returns the cases. The first is the one that the others are compared with.
    pub(crate) fn cases(self) -> Vec<BenchCase> {
        let with_records = |topic_spec: TopicSpec, thousands: &[(Contender, f64)]| {
            let to_case = |&(contender, thousands): &(Contender, f64)| BenchCase {
                name: contender.to_string(),
                contender,
                topic_spec,
                records: (thousands * 1e3) as u64,
            };
            Vec::from_iter(thousands.iter().map(to_case))
        };
        let all = |topic_spec: TopicSpec, contenders: &[Contender]| {
            with_records(
                topic_spec,
                &Vec::from_iter(contenders.iter().map(|&c| (c, topic_spec.records as f64 / 1e3))),
            )
        };
        let named = |name: &str, contender, topic_spec, records| BenchCase {
            name: name.to_owned(),
            contender,
            topic_spec,
            records,
        };
        let standard = TopicSpec::usual(4_000_000, 0);
        match self {
            Self::Noop => with_records(
                TopicSpec::usual(6_400_000, 0),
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
            Self::Io10ms => with_records(
                TopicSpec::usual(480_000, 10),
                &[
                    (Lowmark, 240.),
                    (TaskPerRecord, 240.),
                    (Ruststream, 160.),
                    (ParallelConsumer, 240.),
                    (ParallelConsumerReactor, 240.),
                    (KafkaClients, 480.),
                ],
            ),
            Self::Io100ms => with_records(
                TopicSpec::usual(480_000, 100),
                &[
                    (Lowmark, 400.),
                    (TaskPerRecord, 400.),
                    (Ruststream, 48.),
                    (ParallelConsumerReactor, 320.),
                    (KafkaClients, 480.),
                ],
            ),
            Self::Io1s => with_records(
                TopicSpec { keys: 1_000_000, ..TopicSpec::usual(1_000_000, 1000) },
                &[
                    (Lowmark, 1000.),
                    (Ruststream, 12.8),
                    (ParallelConsumerReactor, 400.),
                    (KafkaClients, 1000.),
                ],
            ),
            Self::Tail => with_records(
                TopicSpec { millis: [5, 500], ..TopicSpec::usual(480_000, 0) },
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
                TopicSpec { is_skewed: true, ..TopicSpec::usual(8_000, 2) },
                &[Lowmark, Ruststream, ParallelConsumer],
            ),
            Self::Cpu => {
                with_records(TopicSpec::usual(48_000, 0), &[(Lowmark, 48.), (BareLoop, 24.)])
            }
            Self::Stuck => {
                let topic_spec = TopicSpec::usual(1_040_000, 5);
                vec![
                    named("one record stuck", LowmarkStuck, topic_spec, topic_spec.records),
                    named("none stuck", Lowmark, topic_spec, topic_spec.records),
                ]
            }
            Self::OneBusy => {
                let among = |partitions| TopicSpec { partitions, filled: 1, ..standard };
                vec![
                    named("beside 63 idle", Lowmark, among(64), standard.records),
                    named("alone", Lowmark, among(1), standard.records),
                ]
            }
            Self::Latency => {
                with_records(TopicSpec::usual(0, 0), &[(Lowmark, 48.), (BareLoop, 48.)])
            }
            Self::Scale => {
                let large = TopicSpec { value_bytes: 100_000, ..TopicSpec::usual(16_000, 0) };
                let wide = TopicSpec { partitions: 1000, filled: 1000, ..standard };
                vec![
                    named("4,000,000 records", Lowmark, standard, standard.records),
                    named("a tenth of the backlog", Lowmark, standard, standard.records / 10),
                    named(
                        "10 × the keys",
                        Lowmark,
                        TopicSpec { keys: 1_000_000, ..standard },
                        standard.records,
                    ),
                    named("1,000 partitions", Lowmark, wide, standard.records),
                    named("100 KB values", Lowmark, large, large.records),
                    named("no traffic", LowmarkIdle, standard, 0),
                ]
            }
            _ => all(
                TopicSpec::usual(if self.is_batched() { 240_000 } else { 12_000 }, 0),
                &[LowmarkSql, WithoutStore, WithoutStoreInTransaction],
            ),
        }
    }

    pub(crate) fn work(self) -> HandlerWork {
        match self {
            Self::Cpu => HandlerWork::SpinCpu,
            Self::Latency => HandlerWork::MeasureLatency,
            _ if self.slots().is_some() => HandlerWork::Wait,
            _ => HandlerWork::Nothing,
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

    /// The number of slots that counts as full utilisation. In `skew` only the hottest key is
    /// counted, and one key can use only one slot.
    pub(crate) fn usable_slots(self) -> Option<usize> {
        if self == Self::Skew { Some(1) } else { self.slots() }
    }

    /// The numbers of finished records between which a case is timed.
    pub(crate) fn window(self, case: &BenchCase) -> (u64, u64) {
        let tenth = case.records / 10;
        match self {
            // The other keys finish long before the hottest, so the whole run is timed.
            Self::Skew => (1, case.records),
            // Records that were sent before the group had formed have waited for it, so they are
            // left out.
            Self::Latency => (3 * tenth, 9 * tenth),
            _ if case.contender.is_on_jvm() => (5 * tenth, 9 * tenth),
            _ => (tenth, 9 * tenth),
        }
    }

    /// The database that the workload writes to.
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
