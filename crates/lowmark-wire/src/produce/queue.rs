//! One partition's outputs in a write: how they are cut into batches, and what each reply leads to.
//!
//! One batch is in flight at a time. With several, a later one could be stored before an earlier one that is
//! refused, because a partition that does not know the producer takes any sequence number (KIP-360).

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;
use lowmark_core::{Backoff, TopicPartition};

use super::clock::Clock;
use super::codec::Codec;
use super::deliveries::{Deliveries, Refusal};
use super::destinations::Destinations;
use super::errors::{BatchError, explain};
use super::identity::Identity;
use super::messages::{Batch, BatchReply, Item};
use crate::config::ProduceConfig;

/// The wait while the coordinator ends the last transaction, which takes it a few milliseconds.
pub(super) const TOO_EARLY: Backoff =
    Backoff { first: Duration::from_millis(1), cap: Duration::from_millis(50) };
/// The wait after a try that has made the running records begin again.
const AFTER_LOST_OWNERSHIPS: Duration = Duration::from_secs(30);

/// What a write's queues read and change.
pub(super) struct Context<'a> {
    pub(super) config: &'a ProduceConfig,
    pub(super) destinations: &'a mut Destinations,
    pub(super) identity: &'a mut Identity,
    pub(super) deliveries: &'a mut Deliveries,
    pub(super) clock: &'a mut Clock,
}

impl Context<'_> {
    pub(super) fn has_kip_890(&self) -> bool {
        self.identity.producer().is_some_and(|it| it.has_kip_890)
    }

    /// Without KIP-890 the next transaction has the same epoch, so a batch in doubt could join it.
    pub(super) fn doubt_ends_epoch(&self) -> bool {
        self.config.transaction.is_some() && !self.has_kip_890()
    }
}

/// What a queue's step means for the rest of its write.
#[must_use]
pub(super) enum Effect {
    None,
    /// The partition is given up, and its outputs wait.
    GaveUp,
    /// Nothing more can be written under this epoch.
    EpochEnded {
        why: String,
        was_first_batch: bool,
    },
}

pub(super) struct Queue {
    partition: TopicPartition,
    /// Those that are neither written nor given up.
    items: VecDeque<Item>,
    /// The timestamp of those whose handler has set none.
    stamp: i64,
    /// The length and codec of the batch in flight.
    in_flight: Option<(usize, Codec)>,
    /// The length of a batch that may have been stored. Only the same one may have its sequence number.
    in_doubt: Option<usize>,
    /// So many of the first items have an invalid one among them. They are halved until that is alone.
    suspects: usize,
    /// Whether an earlier write has given the partition up. It then gets one try.
    is_probe: bool,
    /// How many outputs are acknowledged.
    written: usize,
    /// The tries that have failed in a row, and since when it has made no progress.
    failures: u32,
    failing_since: Option<Instant>,
    retry_at: Option<Instant>,
}

impl Queue {
    pub(super) fn new(
        partition: TopicPartition,
        items: Vec<Item>,
        stamp: i64,
        destinations: &Destinations,
    ) -> Self {
        let topic = destinations.topics.get(partition.topic());
        Self {
            is_probe: topic.outage(partition.partition()).is_some(),
            partition,
            items: items.into(),
            stamp,
            in_flight: None,
            in_doubt: None,
            suspects: 0,
            written: 0,
            failures: 0,
            failing_since: None,
            retry_at: None,
        }
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    pub(super) fn is_done(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn is_probe(&self) -> bool {
        self.is_probe
    }

    pub(super) fn written(&self) -> usize {
        self.written
    }

    /// Whether the partition's next sequence number is unknown.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.in_doubt.is_some()
    }

    /// The broker that can be sent its next batch now. It gives up if it has had none for too long.
    pub(super) fn plan(&mut self, context: &mut Context<'_>) -> Result<i32, Effect> {
        if self.is_done() || self.in_flight.is_some() || !context.clock.has_reached(self.retry_at) {
            return Err(Effect::None);
        }
        let leader = context.destinations.leader(&self.partition);
        let why = match &leader {
            Ok(broker) if context.destinations.brokers.is_open(*broker) => return Ok(*broker),
            Ok(_) => "its leader has not answered",
            Err(why) => why,
        };
        let since = *self.failing_since.get_or_insert(context.clock.now());
        if context.clock.has_reached(since + context.config.delivery_timeout) {
            return Err(self.give_up(why, context));
        }
        leader.map_err(|_| Effect::None)
    }

    /// The next batch, and its bytes. One record, or a batch in doubt, can be larger than `most_bytes`.
    pub(super) fn next_batch(&self, most_bytes: usize, context: &Context<'_>) -> (usize, usize) {
        if let Some(length) = self.in_doubt {
            return (length, self.bytes(length));
        }
        let topic = context.destinations.topics.get(self.partition.topic());
        let most_bytes = most_bytes.min(topic.batch_bytes());
        let most_records = match self.suspects {
            0 => context.config.batch_records,
            suspects => suspects.div_ceil(2),
        };
        let (mut length, mut bytes) = (0, 0);
        for item in self.items.iter().take(most_records) {
            if length > 0 && bytes + item.batch_bytes() > most_bytes {
                break;
            }
            (length, bytes) = (length + 1, bytes + item.batch_bytes());
        }
        (length, bytes)
    }

    pub(super) fn send(&mut self, length: usize, context: &Context<'_>) -> Batch {
        let codec = context.destinations.topics.get(self.partition.topic()).codec();
        self.in_flight = Some((length, codec));
        self.failing_since.get_or_insert(context.clock.now());
        Batch {
            partition: self.partition.clone(),
            sequence: context.identity.sequence(&self.partition),
            codec,
            items: self.items.range(..length).copied().collect(),
        }
    }

    pub(super) fn answered(&mut self, reply: &BatchReply, context: &mut Context<'_>) -> Effect {
        let (length, codec) = self.in_flight.take().expect("a reply follows a batch");
        let Some(code) = reply.error else { return self.acknowledged(length, context) };
        let bytes = self.bytes(length);
        let topic = context.destinations.topics.get_mut(self.partition.topic());
        match BatchError::of(code) {
            BatchError::Duplicate if self.is_in_doubt() => {
                return self.acknowledged(length, context);
            }
            BatchError::Duplicate | BatchError::Epoch => {
                self.in_doubt = Some(length);
                let was_first_batch = context.identity.sequence(&self.partition) == 0;
                let why = format!("{}: {}", self.partition, explain(code));
                return Effect::EpochEnded { why, was_first_batch };
            }
            // Other records with this sequence number would pass for a repeat of the batch in doubt.
            BatchError::TooLarge | BatchError::InvalidRecord | BatchError::InternalTopic
                if self.is_in_doubt() =>
            {
                return self.give_up(&explain(code), context);
            }
            BatchError::TooLarge if length > 1 => topic.shrink_batches(bytes),
            BatchError::TooLarge => {
                topic.note_large_record();
                let bytes = self.items[0].size as usize;
                self.refuse(|index| index == 0, Refusal::TooLarge { bytes }, context);
            }
            BatchError::InvalidRecord => {
                return self.find_invalid(length, code, &reply.invalid, context);
            }
            BatchError::InternalTopic => self.refuse(|_| true, Refusal::TopicName, context),
            BatchError::Codec if codec != Codec::None => {
                if topic.codec() != Codec::None {
                    let name = self.partition.topic();
                    tracing::warn!(target: "lowmark", "the topic {name:?} refuses {codec:?}, so its records are not compressed");
                }
                topic.stop_compressing();
            }
            BatchError::Forbidden => return self.give_up(&explain(code), context),
            BatchError::TooEarly => return self.retry(&explain(code), TOO_EARLY, context),
            BatchError::Codec | BatchError::Rejected => {
                return self.failed(&explain(code), context);
            }
            BatchError::InDoubt => {
                self.in_doubt = Some(length);
                context.destinations.mark_stale();
                return self.failed(&explain(code), context);
            }
        }
        Effect::None
    }

    /// Notes that the batch in flight has no reply.
    pub(super) fn unanswered(
        &mut self,
        why: &str,
        was_sent: bool,
        context: &mut Context<'_>,
    ) -> Effect {
        let (length, _) = self.in_flight.take().expect("a failure follows a batch");
        if !was_sent {
            return self.failed(why, context);
        }
        self.in_doubt = Some(length);
        // A broker answers a request that is too large only by closing the connection.
        let why = &match self.bytes(length) {
            bytes if bytes <= context.config.request_bytes => why.to_owned(),
            bytes => format!(
                "{why}; are an output's {bytes} bytes over the broker's socket.request.max.bytes?"
            ),
        };
        if context.doubt_ends_epoch() {
            self.give_up(why, context)
        } else {
            self.failed(why, context)
        }
    }

    /// Makes the outputs that are left wait.
    pub(super) fn give_up(&mut self, why: &str, context: &mut Context<'_>) -> Effect {
        let (pause, now) = (self.pause(context), context.clock.now());
        let why = context.destinations.give_up(&self.partition, why, pause, now);
        self.items.drain(..).for_each(|item| context.deliveries.wait(item.record, &why));
        Effect::GaveUp
    }

    /// Leaves the outputs that are left to another write, unless a batch is in flight.
    pub(super) fn stop(&mut self, deliveries: &mut Deliveries) {
        if self.in_flight.is_none() {
            deliveries.fail(self.items.drain(..));
        }
    }

    /// The least wait until the partition's next try. Each try holds up all other outputs, so it grows with the cost.
    fn pause(&self, context: &Context<'_>) -> Duration {
        let Some(since) = self.failing_since.filter(|_| self.is_probe) else {
            return Duration::ZERO;
        };
        let is_fixed =
            context.config.transaction.as_ref().is_some_and(|it| it.has_fixed_partitions);
        if is_fixed && self.is_in_doubt() && context.doubt_ends_epoch() {
            return AFTER_LOST_OWNERSHIPS;
        }
        (context.clock.now() - since) * 2
    }

    fn acknowledged(&mut self, length: usize, context: &mut Context<'_>) -> Effect {
        let topic = context.destinations.topics.get_mut(self.partition.topic());
        topic.accepted(self.partition.partition(), self.bytes(length), context.config);
        context.identity.advance(&self.partition, length);
        self.items.drain(..length);
        self.suspects = self.suspects.saturating_sub(length);
        self.written += length;
        (self.in_doubt, self.is_probe) = (None, false);
        (self.failures, self.failing_since) = (0, None);
        Effect::None
    }

    fn failed(&mut self, why: &str, context: &mut Context<'_>) -> Effect {
        if self.is_probe || self.failures >= context.config.retries {
            return self.give_up(why, context);
        }
        self.retry(why, context.config.client.retry_backoff, context)
    }

    fn retry(&mut self, why: &str, backoff: Backoff, context: &mut Context<'_>) -> Effect {
        let now = context.clock.now();
        if now >= *self.failing_since.get_or_insert(now) + context.config.delivery_timeout {
            return self.give_up(why, context);
        }
        self.failures = self.failures.saturating_add(1);
        self.retry_at = Some(now + backoff.delay(self.failures, 0.0));
        Effect::None
    }

    fn find_invalid(
        &mut self,
        length: usize,
        code: Code,
        named: &[usize],
        context: &mut Context<'_>,
    ) -> Effect {
        let mut is_invalid = vec![length == 1; length];
        named.iter().filter(|&&index| index < length).for_each(|&index| is_invalid[index] = true);
        if !is_invalid.contains(&true) {
            self.suspects = length;
            return Effect::None;
        }
        if code == Code::InvalidTimestamp {
            for (is_invalid, item) in is_invalid.iter_mut().zip(&self.items) {
                *is_invalid &= item.timestamp != self.stamp;
            }
            if !is_invalid.contains(&true) {
                return self.give_up(&explain(code), context);
            }
        }
        self.refuse(|index| is_invalid.get(index) == Some(&true), Refusal::Invalid(code), context);
        Effect::None
    }

    fn refuse(
        &mut self,
        is_refused: impl Fn(usize) -> bool,
        refusal: Refusal,
        context: &mut Context<'_>,
    ) {
        let mut indexes = 0..;
        self.items.retain(|item| {
            let is_refused = indexes.next().is_some_and(&is_refused);
            if is_refused {
                context.deliveries.refuse(item.record, self.partition.topic(), refusal);
            }
            !is_refused
        });
        self.suspects = 0;
        if context.config.stops_at_refusal {
            self.stop(context.deliveries);
        }
    }

    fn bytes(&self, length: usize) -> usize {
        self.items.range(..length).map(|item| item.batch_bytes()).sum()
    }

    pub(super) fn verify(&self) {
        let sent = self.in_flight.map(|(length, _)| length);
        assert!(sent.is_none_or(|length| (1..=self.items.len()).contains(&length)));
        assert!(
            sent.zip(self.in_doubt).is_none_or(|(a, b)| a == b),
            "a batch in doubt has changed"
        );
    }
}
