//! A consumer's state at one moment.

use std::time::{Duration, Instant, SystemTime};

use lowmark_core::{PartitionView, Throttled, Usage};

use crate::record::system_time;
#[cfg(feature = "serde")]
use crate::serialize;
use crate::{State, TopicPartition};

/// What [`Control::status`](crate::Control::status) returns. With the feature `serde` it is `Serialize`, with
/// times as seconds before now.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Status {
    /// What the consumer is doing.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize::state"))]
    pub state: State,
    /// The trouble that it is waiting out, such as an unreachable broker or a dead-letter topic
    /// that refuses a record. The wording may change between releases.
    pub problems: Vec<String>,
    /// When a broker last answered. An idle consumer asks every few seconds.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "seconds_since_broker_contact", serialize_with = "serialize::since")
    )]
    pub last_broker_contact: Option<Instant>,
    /// When a commit was last acknowledged.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "seconds_since_commit", serialize_with = "serialize::since")
    )]
    pub last_commit: Option<Instant>,
    /// The number of slots.
    pub concurrency: usize,
    /// How many of them may be in use. It is lower while the downstream is overloaded, and 0 while it gets only probes.
    pub limit: usize,
    /// Why the downstream gets fewer calls than the settings allow, if it does.
    pub throttle: Option<Throttle>,
    /// The slots in use.
    pub busy_slots: usize,
    /// The bytes that count against the memory budget.
    pub memory: usize,
    /// The assigned partitions, in order.
    pub partitions: Vec<PartitionStatus>,
    /// The outputs, once a consumer that has them runs.
    pub output: Option<OutputStatus>,
}

/// How lowmark protects the downstream at present; see [`Builder::throttle_on_failure`](crate::Builder::throttle_on_failure).
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Throttle {
    /// Why.
    pub reason: ThrottleReason,
    /// The most calls that start each second, unless they are only probes. A batch is one call.
    pub calls_per_second: Option<f64>,
}

/// Why the downstream gets fewer calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum ThrottleReason {
    /// It has failed under more calls, has only just begun to fail them all, or has been down and gets more step by step.
    Overload,
    /// Every call has failed for over a second.
    Outage,
}

impl Throttle {
    /// It, and the limit on the slots.
    pub(crate) fn of(usage: &Usage) -> (Option<Self>, usize) {
        let (reason, calls_per_second, slots) = match usage.throttled {
            None => return (None, usage.concurrency),
            Some(Throttled::Overload { slots, rate }) => {
                (ThrottleReason::Overload, Some(rate), slots)
            }
            Some(Throttled::Doubt) => (ThrottleReason::Overload, None, 0),
            Some(Throttled::Outage { .. }) => (ThrottleReason::Outage, None, 0),
        };
        (Some(Self { reason, calls_per_second }), slots.min(usage.concurrency))
    }
}

/// A consumer's outputs. The totals count from its start.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct OutputStatus {
    /// The transactional id, if they are exactly once.
    pub transactional_id: Option<String>,
    /// The bytes that queued outputs count against the memory budget.
    pub memory: usize,
    /// Whether no record starts until queued outputs are written.
    pub is_full: bool,
    /// The outputs that were acknowledged, or with transactions committed.
    pub written: u64,
    /// The transactions that were committed.
    pub committed_transactions: u64,
    /// Those that were aborted. Their outputs are sent again.
    pub aborted_transactions: u64,
    /// Those whose result was unknown. The partitions then started again from the group's commits.
    pub unknown_transactions: u64,
}

impl OutputStatus {
    pub(crate) fn new(transactional_id: Option<String>) -> Self {
        Self { transactional_id, ..Self::default() }
    }
}

impl Status {
    /// Whether the consumer has joined its group and is not stopping. A member with no partitions
    /// is ready.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Running | State::Rebalancing)
    }
}

/// One assigned partition. What is not known yet is `None`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The partition.
    #[cfg_attr(feature = "serde", serde(flatten, serialize_with = "serialize::partition"))]
    pub partition: TopicPartition,
    /// The lowest unfinished offset, or else the next to read.
    pub watermark: Option<i64>,
    /// The group's committed offset.
    pub committed: Option<i64>,
    /// Log end − watermark.
    pub lag: Option<u64>,
    /// Watermark − log start. Near zero, retention is about to delete unfinished records. While lanes are
    /// parked, a compacted log counts as starting at its first record within `delete.retention.ms`.
    pub lead: Option<u64>,
    /// The unfinished records in memory.
    pub buffered: usize,
    /// Those of them that have failed at least once.
    pub failing: usize,
    /// Those of them that have run, and whose outputs are not written yet.
    pub queued: usize,
    /// The keys that are so far behind that most of their records were dropped from memory, to be
    /// read again when they move.
    pub parked_lanes: usize,
    /// About how many records that is. They are unfinished, and not counted in `buffered`.
    pub parked_records: u64,
    /// Whether it has no new record that could start, and no room in the memory budget to read more.
    pub waits_for_room: bool,
    /// About how many finished records the last checkpoint had no room for. The partition's next
    /// owner would run them again.
    pub cut_records: u64,
    /// Whether [`Control`](crate::Control) has paused it.
    pub paused: bool,
    /// The record that holds the watermark.
    pub oldest_unfinished: Option<OldestUnfinished>,
    /// The attempt that has been running for longest, if that is a second or more.
    pub longest_attempt: Option<LongestAttempt>,
}

/// The attempt that has been running for longest in a partition. Attempts are looked at once a second.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LongestAttempt {
    /// Its record's offset.
    pub offset: i64,
    /// The least time that it has taken so far.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "running_seconds", serialize_with = "serialize::duration")
    )]
    pub running_for: Duration,
}

/// The record that holds a partition's watermark.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct OldestUnfinished {
    /// Its offset.
    pub offset: i64,
    /// The time since its timestamp, if it has one.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "age_seconds", serialize_with = "serialize::seconds")
    )]
    pub age: Option<Duration>,
    /// Its failed attempts.
    pub failures: u32,
}

impl PartitionStatus {
    pub(crate) fn new(view: PartitionView, now: SystemTime) -> Self {
        let PartitionView {
            partition, progress, committed, lag, lead, paused, cut_offsets, ..
        } = view;
        let oldest_unfinished = progress.and_then(|progress| {
            let oldest = progress.oldest?;
            let age =
                system_time(oldest.timestamp).map(|t| now.duration_since(t).unwrap_or_default());
            Some(OldestUnfinished {
                offset: progress.watermark.offset,
                age,
                failures: oldest.failures,
            })
        });
        let is_running = progress.is_some_and(|progress| progress.running > 0);
        let longest_attempt = progress
            .and_then(|progress| progress.longest_attempt)
            .map(|it| LongestAttempt { offset: it.offset, running_for: it.since.elapsed() })
            .filter(|it| it.running_for >= Duration::from_secs(1) && is_running);
        Self {
            partition,
            watermark: progress.map(|progress| progress.watermark.offset),
            committed,
            lag,
            lead,
            buffered: progress.map_or(0, |progress| progress.buffered),
            failing: progress.map_or(0, |progress| progress.failing),
            queued: progress.map_or(0, |progress| progress.queued),
            parked_lanes: progress.map_or(0, |progress| progress.parked_lanes),
            parked_records: progress.map_or(0, |progress| progress.parked_records),
            waits_for_room: progress.is_some_and(|progress| progress.waits_for_room),
            cut_records: cut_offsets,
            paused,
            oldest_unfinished,
            longest_attempt,
        }
    }
}
