//! The workloads: their topics, their handler, and who runs them.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::broker::Listener;
use crate::case::{BenchCase, Setup};
use crate::contender::Contender::{self, *};
use crate::meter::HandlerWork;
use crate::sql::Database;
use crate::topic::TopicSpec;
use crate::{awaiting, width};

/// Eight tenths of these are timed, which takes about 2 s at 6,000,000 records a second.
const NOOP_RECORDS: u64 = 16_000_000;
/// The JVM has compiled its hot code after half of a run, or at the latest after this many records.
const JVM_WARM_UP: u64 = 3_200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Workload {
    /// The handler does nothing.
    Noop,
    /// The handler reads the value and awaits once: on the defaults, and with each rule.
    Await,
    /// The same handler, on JSON with headers: in each codec, in small and large batches.
    Json,
    /// The same handler, on one partition, 64 keys, 1,000 partitions and 100 KB values.
    Shapes,
    /// The handler does nothing with batches of 500.
    NoopBatch,
    /// The handler does nothing, over TLS.
    NoopTls,
    /// The handler does nothing, on one worker thread and on two.
    NoopThreads,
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
    /// 1 s in 1,000,000 slots, with 10,000,000 keys.
    #[value(name = "io-1s-million")]
    #[serde(rename = "io-1s-million")]
    Io1sMillion,
    /// 50 ms in 256 slots, with a backlog in 200 partitions. It counts the bytes received.
    Backlog,
    /// 5 ms, but 500 ms for 1 record in 100, in 1,000 slots.
    Tail,
    /// Zipf keys, 2 ms in 1,000 slots.
    Skew,
    /// 100 µs of CPU.
    Cpu,
    /// A key with 30% of the records fails. Then the process is killed, mended and restarted.
    DeadKey,
    /// A key with 30% of the records takes 2 ms, and the others nothing.
    HotKey,
    /// 10,000 records a second, as they arrive.
    Latency,
    /// Less backlog, more keys, and no traffic.
    Scale,
    /// One output for each record, with a handler that does nothing else.
    Output,
    /// The same, with JSON, which compresses.
    OutputJson,
    /// `output` with the handler of `tail`.
    OutputTail,
    /// One insert into PostgreSQL for each record.
    SqlPostgres,
    /// The same, in batches of 100.
    SqlPostgresBatch,
    /// One insert into MySQL for each record.
    SqlMysql,
    /// The same, in batches of 100.
    SqlMysqlBatch,
    /// `Control`'s queries and each command. It needs the `lowmark` binary, so it runs only if named.
    WidthCalls,
    /// Every way to run records. It too runs only if named.
    Width,
}

impl Workload {
    /// Returns the cases. The first is the one that the others are compared with.
    pub(crate) fn cases(self) -> Vec<BenchCase> {
        let noop = TopicSpec::usual(NOOP_RECORDS, 0);
        let standard = TopicSpec::usual(12_000_000, 0);
        let lowmark = |name, topic_spec| BenchCase::new(Lowmark, topic_spec).named(name);
        match self {
            Self::Noop => [
                whole_topic(
                    noop,
                    &[
                        Lowmark,
                        LowmarkWithoutSubscriber,
                        LowmarkWithoutMetrics,
                        FranzGo,
                        KafkaClientsPoll,
                        KafkaClients,
                    ],
                ),
                last_records(
                    noop,
                    &[
                        (BareLoop, 6_400_000),
                        (Krafka, 6_400_000),
                        (TaskPerRecord, 1_200_000),
                        (SyncCommit, 1_200_000),
                        (Barrier, 1_600_000),
                        (Ruststream, 1_600_000),
                        (ParallelConsumer, 480_000),
                        (ParallelConsumerReactor, 480_000),
                    ],
                ),
            ]
            .concat(),
            Self::Await => awaiting::rules(noop),
            Self::Json => awaiting::json(),
            Self::Shapes => awaiting::shapes(),
            Self::NoopBatch => whole_topic(noop, &[LowmarkBatch, Lowmark, BareLoop]),
            Self::NoopTls => [Lowmark, BareLoop]
                .map(|contender| BenchCase {
                    listener: Listener::Tls,
                    ..BenchCase::new(contender, noop)
                })
                .into(),
            Self::NoopThreads => vec![
                BenchCase { threads: Some(1), ..lowmark("1 worker thread", noop) },
                BenchCase { threads: Some(2), ..lowmark("2 worker threads", noop) },
            ],
            Self::Io10ms => last_records(
                TopicSpec::usual(480_000, 10),
                &[
                    (Lowmark, 240_000),
                    (TaskPerRecord, 240_000),
                    (Ruststream, 160_000),
                    (ParallelConsumer, 240_000),
                    (ParallelConsumerReactor, 240_000),
                    (KafkaClients, 480_000),
                ],
            ),
            Self::Io100ms => last_records(
                TopicSpec::usual(480_000, 100),
                &[
                    (Lowmark, 400_000),
                    (TaskPerRecord, 400_000),
                    (Ruststream, 48_000),
                    (ParallelConsumerReactor, 320_000),
                    (KafkaClients, 480_000),
                ],
            ),
            Self::Io1s => last_records(
                TopicSpec { keys: 1_000_000, ..TopicSpec::usual(1_000_000, 1000) },
                &[
                    (Lowmark, 1_000_000),
                    (Ruststream, 12_800),
                    (ParallelConsumerReactor, 400_000),
                    (KafkaClients, 1_000_000),
                ],
            ),
            Self::Io1sMillion => {
                let topic_spec =
                    TopicSpec { keys: 10_000_000, ..TopicSpec::usual(10_000_000, 1000) };
                vec![
                    lowmark("the default budget", topic_spec),
                    BenchCase {
                        memory_budget: 2 << 30,
                        ..lowmark("a budget of 2 GiB", topic_spec)
                    },
                ]
            }
            Self::Backlog => {
                let small =
                    TopicSpec { partitions: 200, filled: 200, ..TopicSpec::usual(8_000_000, 50) };
                let large = TopicSpec { records: 200_000, value_bytes: 10_000, ..small };
                let case = |name, topic_spec| BenchCase {
                    records: 100_000,
                    stops_early: true,
                    listener: Listener::Counted,
                    ..lowmark(name, topic_spec)
                };
                vec![
                    case("100-byte values", small),
                    BenchCase { memory_budget: 16 << 20, ..case("a budget of 16 MiB", small) },
                    case("10 KB values", large),
                ]
            }
            Self::Tail => last_records(
                TopicSpec { millis: [5, 500], ..TopicSpec::usual(480_000, 0) },
                &[
                    (Lowmark, 480_000),
                    (TaskPerRecord, 480_000),
                    (SyncCommit, 320),
                    (Barrier, 8_000),
                    (Ruststream, 48_000),
                    (ParallelConsumerReactor, 240_000),
                ],
            ),
            Self::Skew => whole_topic(
                TopicSpec { is_skewed: true, ..TopicSpec::usual(8_000, 2) },
                &[Lowmark, Ruststream, ParallelConsumer],
            ),
            Self::Cpu => {
                last_records(TopicSpec::usual(48_000, 0), &[(Lowmark, 48_000), (BareLoop, 24_000)])
            }
            Self::DeadKey | Self::HotKey => {
                // The busy keys' values are ten times the budget.
                let (memory_budget, usual) = (32 << 20, TopicSpec::usual(11_200_000, 0));
                let one = TopicSpec { partitions: 1, filled: 1, busy_keys: 1, ..usual };
                let case = |contender, name, topic_spec| BenchCase {
                    memory_budget,
                    listener: Listener::Counted,
                    ..BenchCase::new(contender, topic_spec).named(name)
                };
                let healthy = case(LowmarkHealthyKey, "the key takes no time", one);
                if self == Self::HotKey {
                    let large = TopicSpec { records: 112_000, value_bytes: 10_000, ..one };
                    let hot = |name, topic_spec| case(LowmarkHotKey, name, topic_spec);
                    return vec![healthy, hot("it takes 2 ms", one), hot("10 KB values", large)];
                }
                let absent = TopicSpec { records: one.records / 10 * 7, busy_keys: 0, ..one };
                vec![
                    healthy,
                    case(LowmarkDeadKey, "it fails", one),
                    case(LowmarkDeadKey, "100 keys fail", TopicSpec { busy_keys: 100, ..one }),
                    case(LowmarkHealthyKey, "it has no records", absent),
                ]
            }
            Self::Latency => {
                last_records(TopicSpec::usual(0, 0), &[(Lowmark, 48_000), (BareLoop, 48_000)])
            }
            Self::Scale => {
                let idle = BenchCase::new(LowmarkIdle, standard).named("no traffic");
                vec![
                    lowmark("12,000,000 records", standard),
                    BenchCase {
                        records: standard.records / 10,
                        ..lowmark("a tenth of the backlog", standard)
                    },
                    lowmark("10 × the keys", TopicSpec { keys: 1_000_000, ..standard }),
                    BenchCase { records: 0, listener: Listener::Counted, ..idle },
                ]
            }
            Self::Output => last_records(
                TopicSpec::usual(3_200_000, 0),
                &[
                    (LowmarkExactlyOnce, 3_200_000),
                    (LowmarkAtLeastOnce, 3_200_000),
                    (RdkafkaProducer, 3_200_000),
                    (KafkaStreams, 3_200_000),
                    (ParallelConsumerTransactional, 160_000),
                ],
            ),
            Self::OutputJson => {
                let topic_spec = TopicSpec::json(1_200_000, "lz4");
                let setup = Setup { writes_json: true, ..Setup::default() };
                [LowmarkExactlyOnce, LowmarkAtLeastOnce, RdkafkaProducer, KafkaStreams]
                    .map(|it| BenchCase { setup: setup.clone(), ..BenchCase::new(it, topic_spec) })
                    .into()
            }
            Self::OutputTail => last_records(
                TopicSpec { millis: [5, 500], ..TopicSpec::usual(480_000, 0) },
                &[
                    (LowmarkExactlyOnce, 480_000),
                    (LowmarkAtLeastOnce, 480_000),
                    (ParallelConsumerTransactional, 48_000),
                    (ParallelConsumerTransactionalEager, 160_000),
                    (KafkaStreams, 8_000),
                ],
            ),
            Self::SqlPostgres => inserts(Database::Postgres, false),
            Self::SqlPostgresBatch => inserts(Database::Postgres, true),
            Self::SqlMysql => inserts(Database::MySql, false),
            Self::SqlMysqlBatch => inserts(Database::MySql, true),
            Self::WidthCalls => width::calls::cases(),
            Self::Width => width::cases(),
        }
    }

    pub(crate) fn work(self) -> HandlerWork {
        match self {
            Self::Await | Self::Json | Self::Shapes | Self::Width => HandlerWork::Yield,
            Self::Cpu => HandlerWork::SpinCpu,
            Self::Latency => HandlerWork::MeasureLatency,
            _ if self.slots().is_some() => HandlerWork::Wait,
            _ => HandlerWork::Nothing,
        }
    }

    /// The slots, unless the workload leaves them to each contender.
    pub(crate) fn slots(self) -> Option<usize> {
        match self {
            Self::Io10ms | Self::Tail | Self::OutputTail | Self::Skew => Some(1_000),
            Self::Io100ms => Some(10_000),
            Self::Io1s => Some(100_000),
            Self::Io1sMillion => Some(1_000_000),
            Self::Backlog => Some(256),
            _ => None,
        }
    }

    /// The number of slots that counts as full utilisation. In `skew` and `hot-key` only the
    /// hottest key is counted, and one key can use only one slot.
    pub(crate) fn usable_slots(self) -> Option<usize> {
        if matches!(self, Self::Skew | Self::HotKey) { Some(1) } else { self.slots() }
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
            // The first fetches fill the memory budget, and only what follows is a steady state.
            Self::Backlog => (3 * tenth, 9 * tenth),
            _ if case.contender.is_on_jvm() => (JVM_WARM_UP.min(5 * tenth), 9 * tenth),
            _ => (tenth, 9 * tenth),
        }
    }

    pub(crate) fn is_width(self) -> bool {
        matches!(self, Self::Width | Self::WidthCalls)
    }
}

/// The same inserts with the SQL store and without it.
fn inserts(database: Database, is_batched: bool) -> Vec<BenchCase> {
    let topic_spec = TopicSpec::usual(if is_batched { 240_000 } else { 12_000 }, 0);
    let setup = Setup { database: Some(database), is_batched, ..Setup::default() };
    let case =
        |contender| BenchCase { setup: setup.clone(), ..BenchCase::new(contender, topic_spec) };
    [LowmarkSql, WithoutStore, WithoutStoreInTransaction].map(case).into()
}

/// Cases in which each contender handles the whole topic.
fn whole_topic(topic_spec: TopicSpec, contenders: &[Contender]) -> Vec<BenchCase> {
    contenders.iter().map(|&contender| BenchCase::new(contender, topic_spec)).collect()
}

/// Cases in which each contender handles the given number of records, at the topic's end.
fn last_records(topic_spec: TopicSpec, contenders: &[(Contender, u64)]) -> Vec<BenchCase> {
    let case =
        |&(contender, records)| BenchCase { records, ..BenchCase::new(contender, topic_spec) };
    contenders.iter().map(case).collect()
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
