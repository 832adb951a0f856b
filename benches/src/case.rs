//! A row of a workload's table: one contender, on one topic, with its settings.

use crate::broker::Listener;
use crate::contender::Contender;
use crate::rule::Rule;
use crate::topic::TopicSpec;

/// lowmark's default. The runs set it too, so that the memory bound is that of the budget in force.
const DEFAULT_MEMORY_BUDGET: usize = 256 << 20;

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
    pub(crate) rules: Vec<Rule>,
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
            rules: Vec::new(),
            is_optional: false,
        }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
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
