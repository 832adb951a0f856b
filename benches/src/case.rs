//! A row of a workload's table: one contender, on one topic, with its settings.

use serde::{Deserialize, Serialize};

use crate::broker::Listener;
use crate::contender::Contender;
use crate::rule::Rule;
use crate::sql::Database;
use crate::topic::TopicSpec;
use crate::width::runs::FAILS_EVERY;

/// lowmark's default. The runs set it too, so that the memory bound is that of the budget in force.
const DEFAULT_MEMORY_BUDGET: usize = 256 << 20;

/// A case's settings for the contenders that are part of `lowmark-bench`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) rules: Vec<Rule>,
    /// Whether a contender that writes outputs or rows takes its records in batches.
    pub(crate) is_batched: bool,
    /// Whether `rdkafka-producer` writes JSON, and not random bytes.
    pub(crate) writes_json: bool,
    /// Where a contender inserts its rows.
    pub(crate) database: Option<Database>,
}

#[derive(Clone)]
pub(crate) struct BenchCase {
    pub(crate) name: String,
    pub(crate) contender: Contender,
    pub(crate) topic_spec: TopicSpec,
    /// How many records the contender handles. A slow one handles fewer, and so starts near the end.
    pub(crate) records: u64,
    /// Whether it starts at the log's start instead, and stops with the rest of the log unread.
    pub(crate) stops_early: bool,
    pub(crate) listener: Listener,
    /// tokio's worker threads. `None` is one for each core.
    pub(crate) threads: Option<usize>,
    /// lowmark's `memory_budget`, in bytes.
    pub(crate) memory_budget: usize,
    pub(crate) setup: Setup,
    /// The name of the case that its time is divided by, in the tables of width.
    pub(crate) base: Option<String>,
    /// Whether its rate includes the consumer's start and shutdown.
    pub(crate) is_timed_whole: bool,
    /// Whether it runs only if `--contenders` names its contender.
    pub(crate) is_optional: bool,
}

impl BenchCase {
    /// A case that is named after its contender, and handles the whole topic.
    pub(crate) fn new(contender: Contender, topic_spec: TopicSpec) -> Self {
        Self {
            name: contender.to_string(),
            contender,
            topic_spec,
            records: topic_spec.records,
            stops_early: false,
            listener: Listener::Plaintext,
            threads: None,
            memory_budget: DEFAULT_MEMORY_BUDGET,
            setup: Setup::default(),
            base: None,
            is_timed_whole: false,
            is_optional: false,
        }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub(crate) fn with_rules(mut self, rules: &[Rule]) -> Self {
        self.setup.rules = rules.into();
        self
    }

    /// The fewest records that it must write to its output topic, if it has one.
    pub(crate) fn outputs(&self) -> Option<u64> {
        use Contender::*;
        match self.contender {
            LowmarkExactlyOnce
            | LowmarkAtLeastOnce
            | RdkafkaProducer
            | KafkaStreams
            | ParallelConsumerTransactional
            | ParallelConsumerTransactionalEager => Some(self.records),
            LowmarkDeadLettering => Some(self.records / FAILS_EVERY),
            _ => None,
        }
    }

    /// Divides its records and its topic's, keeping the same number in each filled partition.
    pub(crate) fn shrink(&mut self, divisor: u64) {
        let filled = self.topic_spec.filled;
        for records in [&mut self.records, &mut self.topic_spec.records] {
            *records = records.div_ceil(divisor).next_multiple_of(filled);
        }
    }

    /// The most resident memory that lowmark may use: 1.25 × `memory_budget` + 48 MiB.
    pub(crate) fn memory_bound_mebibytes(&self) -> Option<f64> {
        let budget = self.memory_budget as f64 / f64::from(1 << 20);
        self.contender.is_lowmark().then_some(1.25 * budget + 48.0)
    }
}
