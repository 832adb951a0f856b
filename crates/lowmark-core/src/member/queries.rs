//! What a member asks about logs and commits, and what the answers show.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use super::start::{StartFacts, TopicSet};
use crate::{
    Checkpoint, Lease, LogBounds, Position, Rewind, StoreChange, Stored, StoredCommit,
    StoredProgress, TopicId, TopicPartition,
};

/// The [`Rewind::keep_below`] that voids all that a store has.
pub(super) const KEEP_NOTHING: i64 = -1;

/// What to look up about a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    /// Identifies the lookup.
    pub serial: u64,
    /// The partition.
    pub partition: TopicPartition,
    /// The position to check. Without one, fetch the group's commit and check that.
    pub position: Option<Position>,
    /// Whether to find the [`StartFacts`], if there is no commit either.
    pub needs_start: bool,
    /// Whether to find those facts even if there is a commit.
    pub is_seek: bool,
    /// The time to find the first offset for, among those facts.
    pub time: Option<SystemTime>,
    /// What the store is to change before it is read.
    pub store_change: Option<StoreChange>,
    /// What the store has. For a query without a position, the driver fills it in before it asks
    /// Kafka, and it is then checked in place of the group's commit.
    pub stored: Option<Stored>,
}

impl Query {
    /// Asks for the group's commit and the log, outside any ownership.
    pub fn of_commit(partition: TopicPartition) -> Self {
        Self {
            serial: 0,
            partition,
            position: None,
            needs_start: false,
            is_seek: false,
            time: None,
            store_change: None,
            stored: None,
        }
    }

    /// What a store with leases has, with the lease that its load has taken.
    pub(super) fn leased(&self) -> Option<(Lease, &StoredProgress)> {
        let Some(Stored::Leased(lease, progress)) = &self.stored else { return None };
        Some((*lease, progress))
    }

    /// The position to check, unless it is that of the group's commit.
    pub fn known_position(&self) -> Option<Position> {
        self.position.or(self.stored.as_ref().map(Stored::position))
    }
}

/// What a lookup found. The commit is read before the log's bounds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupResult {
    /// The group's commit.
    pub commit: Option<StoredCommit>,
    /// The log.
    pub log: LogState,
    /// The epoch of the partition's present leader.
    pub leader_epoch: i32,
    /// If the log was truncated below the checked position, the first offset that may differ.
    pub diverged_at: Option<i64>,
    /// What the query needs to choose a start.
    pub start: Option<StartFacts>,
    /// A hash of the cluster's id, if it has one.
    pub cluster: Option<u32>,
    /// The topics that the consumer is subscribed to, if it starts at `Latest`.
    pub topics: Option<TopicSet>,
}

impl LookupResult {
    /// The checkpoint of the group's commit, if it has one that can be read.
    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        Checkpoint::decode(&self.commit.as_ref()?.metadata).ok()
    }

    /// Moves a store to an offset of this log. See [`Rewind::keep_below`].
    pub(super) fn rewind(&self, offset: i64, keep_below: i64) -> Rewind {
        let to = Position { offset, epoch: self.leader_epoch };
        Rewind { keep_below, to, topic_id: self.log.topic_id }
    }
}

/// A partition's log at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogState {
    /// Its offsets.
    pub bounds: LogBounds,
    /// Its topic's id, if the broker gives one.
    pub topic_id: Option<TopicId>,
    /// Whether the log is compacted. Only lookups for parked lanes, a commit with lane entries or a position
    /// to check ask for that, and the answer needs `DescribeConfigs`.
    pub compaction: Option<Compaction>,
}

impl LogState {
    /// The reset that is needed, if offset `from` of the topic `topic_id` is no longer in this log.
    pub(super) fn find_reset(
        &self,
        from: i64,
        topic_id: Option<TopicId>,
        diverged_at: Option<i64>,
    ) -> Option<Reset> {
        let LogBounds { start, end } = self.bounds;
        if differ(topic_id, self.topic_id) {
            Some(Reset::Recreated { from, to: start })
        } else if from < start {
            Some(Reset::Expired { from, to: start })
        } else if let Some(cut) = diverged_at.filter(|&cut| cut < from) {
            Some(Reset::Truncated { from, to: cut.max(start) })
        } else if from > end {
            // The truncation point is unknown, so any record may be new.
            Some(Reset::Truncated { from, to: start })
        } else {
            None
        }
    }

    pub(super) fn is_compacted(&self) -> bool {
        matches!(self.compaction, Some(Compaction::On { .. }))
    }
}

/// Whether a log is compacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    /// `cleanup.policy` does not have `compact`.
    Off,
    /// `cleanup.policy` has `compact`.
    On {
        /// The first record that is younger than `delete.retention.ms`. An older tombstone can be removed.
        tombstones_from: i64,
    },
}

/// How a position came to lie outside the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`from` is the old position, `to` the new one")]
pub enum Reset {
    /// Retention deleted unread records.
    Expired { from: i64, to: i64 },
    /// The log was truncated.
    Truncated { from: i64, to: i64 },
    /// The topic is another one of the same name.
    Recreated { from: i64, to: i64 },
    /// Compaction removed at least so many parked tombstones, at this offset or later.
    Compacted { from: i64, records: u64 },
}

impl Reset {
    /// The new position, if it moves.
    pub(super) fn to(self) -> Option<i64> {
        if let Self::Expired { to, .. } = self { Some(to) } else { self.rewritten_from() }
    }

    /// The first offset that may now be another record's.
    pub(super) fn rewritten_from(self) -> Option<i64> {
        match self {
            Self::Truncated { to, .. } | Self::Recreated { to, .. } => Some(to),
            Self::Expired { .. } | Self::Compacted { .. } => None,
        }
    }
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Expired { from, to } => {
                write!(f, "offsets {from} to {} were deleted before they were read", to - 1)
            }
            Self::Compacted { from, records } => write!(
                f,
                "at least {records} of a stuck lane's records from offset {from} on never ran, and are \
                 gone: compaction removes a tombstone after delete.retention.ms (or lane_by has changed \
                 under the same name)"
            ),
            Self::Truncated { from, to } => {
                write!(f, "the log was cut below offset {from}, and may differ from offset {to} on")
            }
            Self::Recreated { from, to } => {
                write!(
                    f,
                    "the topic was recreated since offset {from} was reached, and starts at {to} \
                     (if it is a mirror with the same offsets, give the first topic's id to the \
                     builder's `mirror_of`)"
                )
            }
        }
    }
}

/// The ends of the logs, looked up twice in a row.
///
/// Each member looks them up for itself. With one lookup, two members could each stop a partition just
/// short of where the other waits for it. With two, that would need each one's second lookup to come
/// before the other's first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndOffsets {
    /// The first result: what the member waits for.
    pub goals: BTreeMap<TopicPartition, LogEnd>,
    /// The second: where it stops reading.
    pub stops: BTreeMap<TopicPartition, i64>,
}

/// A log's end at one moment, with what shows a later truncation or recreation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogEnd {
    /// The end offset, with the leader's epoch.
    pub position: Position,
    /// The topic's id.
    pub topic_id: Option<TopicId>,
}

/// How far a group has come in a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupProgress {
    /// The partition no longer exists.
    Deleted,
    /// The partition exists.
    Found {
        /// The log, and the group's commit as checked against it.
        found: Box<LookupResult>,
        /// If the log was truncated below the end that was asked about, the first offset that may differ.
        end_diverged_at: Option<i64>,
        /// The log's end, or under `read_committed` the first offset of an open transaction.
        readable_end: i64,
    },
}

/// Whether both are known, and they differ.
pub(super) fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
