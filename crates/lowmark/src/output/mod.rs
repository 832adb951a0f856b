//! Outputs to Kafka: their settings, what a handler sends, and the thread that writes it.

mod handler;
mod message;
mod writer;

use std::time::Duration;

use lowmark_core::{OutputMode, hash_key};
use lowmark_kafka::{ConsumerConfig, Properties};
use lowmark_wire::{ProduceConfig, Purpose, TransactionConfig};

pub use self::handler::{BatchOutputHandler, OutputHandler};
pub(crate) use self::handler::{ManyWithOutput, OneWithOutput};
pub use self::message::{BatchOutbox, Message, Outbox};
pub(crate) use self::writer::OutputWriter;
use crate::settings::{Settings, require};
use crate::{Error, ErrorKind};

/// The commit interval of exactly-once outputs, unless the user sets one. Readers see an output only
/// when its transaction is committed.
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(100);
/// After a crash, the next owner and `read_committed` readers wait up to this long for the open
/// transaction. Handlers run outside the transactions, so it need not allow for them. It must outlast a
/// coordinator's failover, 9 s by default, or the successor aborts a commit that its forerunner may have begun.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(20);

/// How a handler's outputs are written; see
/// [`Consumer::run_with_output`](crate::Consumer::run_with_output).
///
/// The producer takes the consumer's brokers and credentials. It compresses with lz4, and gives a key
/// the partition that the Java client would.
#[derive(Clone, Debug)]
#[must_use]
pub struct Output {
    pub(crate) mode: OutputMode,
    properties: Properties,
}

impl Output {
    /// Outputs are written as soon as their handler has returned, and a record is finished when its
    /// outputs are acknowledged. A crash or a failed write can repeat them.
    pub fn at_least_once() -> Self {
        Self { mode: OutputMode::AtLeastOnce, properties: Properties::default() }
    }

    /// Outputs and dead letters are written in transactions, with the offsets of their records. A
    /// `read_committed` reader sees each record's outputs once, all or none of them, and a lane's in
    /// order. The handler itself can run more than once.
    ///
    /// The commit interval is 100 ms unless it is set. It needs Kafka 2.5 or later.
    pub fn exactly_once() -> Self {
        Self { mode: OutputMode::ExactlyOnce, ..Self::at_least_once() }
    }

    /// Sets a property of the producer, by librdkafka's name. One that would break a guarantee, or have no
    /// effect, is refused when the consumer is run.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.properties.set(name, value);
        self
    }

    pub(crate) fn commit_interval(&self, settings: &Settings) -> Option<Duration> {
        let is_default = self.mode == OutputMode::ExactlyOnce && !settings.has_commit_interval;
        settings
            .member
            .commit_interval
            .map(|set| if is_default { TRANSACTION_INTERVAL } else { set })
    }

    /// Checks that it can keep its promise with the consumer's settings.
    pub(crate) fn check(
        &self,
        settings: &Settings,
        consumer: &ConsumerConfig,
        has_store: bool,
    ) -> Result<ProduceConfig, Error> {
        let has_transactions = self.mode == OutputMode::ExactlyOnce;
        let has_letter_properties =
            settings.dead_letter.as_ref().is_some_and(|to| to.properties.iter().next().is_some());
        for (is_used, what) in [
            (
                has_store,
                "an offset_store: partitions would start from offsets that are outside the transactions",
            ),
            (
                !consumer.reads_committed(),
                "isolation.level=read_uncommitted: aborted records would get outputs, and a new owner would not wait for an open transaction",
            ),
            (
                settings.member.commit_interval.is_none(),
                "manual_commits: outputs leave only in commits, so those must follow when the memory fills",
            ),
            (
                settings.limits.lanes.latest_only,
                "latest_only: a record and those that it supersedes may not fit in one transaction's checkpoint",
            ),
            (
                has_letter_properties,
                "a DeadLetter's own properties: letters go through the output's producer, so set them there",
            ),
        ] {
            require(
                !has_transactions || !is_used,
                format!("Output::exactly_once cannot be used with {what}"),
            )?;
        }
        let purpose = match self.mode {
            OutputMode::AtLeastOnce => Purpose::Outputs,
            OutputMode::ExactlyOnce => Purpose::Transactions(TransactionConfig {
                id: transactional_id(settings),
                timeout: TRANSACTION_TIMEOUT,
                group: settings.group.clone(),
                instance_id: settings.properties.get("group.instance.id").map(str::to_owned),
                has_fixed_partitions: !settings.sources.fixed.is_empty(),
            }),
        };
        ProduceConfig::new(purpose, consumer.connecting(), self.properties.iter())
            .map_err(|error| Error::new(ErrorKind::Config, format!("outputs: {error}")))
    }
}

/// It starts with the group's name, so that one prefixed ACL covers all members.
///
/// The group's generation fences a subscribed member, so a random id is safe. A static member keeps its
/// id, so that its restart ends the open transaction at once. Only the id fences fixed partitions.
fn transactional_id(Settings { group, sources, properties, .. }: &Settings) -> String {
    let fixed =
        Vec::from_iter(sources.fixed.iter().map(|it| format!("{} {}", it.topic(), it.partition())));
    match properties.get("group.instance.id") {
        _ if !fixed.is_empty() => format!("{group}-{:016x}", hash_key(fixed.join(",").as_bytes())),
        Some(instance) => format!("{group}-{instance}"),
        // fastrand's seed comes from the time and the thread, which two containers can share.
        None => format!(
            "{group}-{:016x}",
            std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
        ),
    }
}
