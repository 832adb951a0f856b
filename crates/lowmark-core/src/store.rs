//! What a store outside Kafka keeps, and the leases with which a SQL store fences old owners.
//!
//! `docs/architecture.md` has the protocol.

use crate::span::{append_span, merge_spans};
use crate::{Checkpoint, Position, Restored, Span, TopicId};

/// The kinds of store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    /// It keeps commits as Kafka does.
    Plain,
    /// It keeps a marker for each finished record, and takes markers only under a [`Lease`].
    Leased,
}

/// The right to write one partition's progress. The next load or rewind ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    /// Never given out twice, for any partition.
    pub generation: i64,
    /// The store's number for the group's partition.
    pub id: i64,
}

/// Records that a transaction finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    /// The lease of their partition.
    pub lease: Lease,
    /// Their offsets.
    pub span: Span,
    /// The [`serial`](crate::Commit::serial) of the partition's last commit before the transaction
    /// began. Only a later commit's checkpoint can replace the marker.
    pub serial: u64,
}

impl Marker {
    /// One marker for each run of consecutive offsets.
    pub fn merge(mut markers: Vec<Self>) -> Vec<Self> {
        markers.sort_by_key(|marker| (marker.lease, marker.span.start));
        markers.dedup_by(|next, last| {
            last.lease == next.lease && last.serial == next.serial && last.span.join(next.span)
        });
        markers
    }

    /// The leases of sorted markers, each once.
    pub fn leases(markers: &[Self]) -> Vec<Lease> {
        markers.chunk_by(|a, b| a.lease == b.lease).map(|run| run[0].lease).collect()
    }
}

/// A commit as the broker, or a plain store, keeps it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCommit {
    /// Its offset and epoch.
    pub position: Position,
    /// Its metadata, which any client may have written.
    pub metadata: Vec<u8>,
}

/// What a store has for a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(
    clippy::large_enum_variant,
    reason = "there is one for each lookup, and all are of one kind"
)]
pub enum Stored {
    /// From a plain store.
    Commit(StoredCommit),
    /// From a store with leases.
    Leased(Lease, StoredProgress),
}

impl Stored {
    /// Where the partition continues.
    pub fn position(&self) -> Position {
        match self {
            Self::Commit(commit) => commit.position,
            Self::Leased(_, progress) => progress.position,
        }
    }
}

/// A partition's progress in a store with leases.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredProgress {
    /// Everything before it is finished.
    pub position: Position,
    /// The topic that the offsets belong to.
    pub topic_id: Option<TopicId>,
    /// What is finished beyond the position: rising, and not overlapping.
    pub finished: Vec<Span>,
    /// The checkpoint that has replaced other markers.
    pub saved: SavedCheckpoint,
}

/// The last checkpoint with lane entries that a store with leases was given. What it claims is
/// finished, as what the markers claim is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SavedCheckpoint {
    /// The serial of its commit, or 0 if there has been none.
    pub serial: u64,
    /// The checkpoint, unless the watermark has passed it.
    pub checkpoint: Option<Checkpoint>,
}

impl StoredProgress {
    /// Combines a saved watermark with markers in any order. The position moves over the markers
    /// that directly follow it, so that no loss is reported when retention deletes only finished
    /// records.
    ///
    /// Leader epochs never fall along a log, so a marker with an older epoch may be left from before
    /// a truncation. It stays beyond the position until its first record confirms or disproves it.
    pub fn new(mut position: Position, topic_id: Option<TopicId>, mut markers: Vec<Span>) -> Self {
        markers.sort_by_key(|span| span.start);
        let mut finished = Vec::new();
        for span in markers {
            let has_position = (span.start..span.end).contains(&position.offset);
            if finished.is_empty() && has_position && span.epoch >= position.epoch {
                position = Position { offset: span.end, epoch: span.epoch };
            } else {
                append_span(&mut finished, span.starting_at(position.offset));
            }
        }
        Self { position, topic_id, finished, saved: SavedCheckpoint::default() }
    }

    /// What the markers and the checkpoint claim together.
    pub fn restored(&self) -> Restored {
        let markers = self.finished.clone();
        let Some(checkpoint) = &self.saved.checkpoint else {
            let spans = markers.clone();
            return Restored { spans, markers, has_all_lanes: true, ..Restored::default() };
        };
        let spans = merge_spans([&markers[..], &checkpoint.finished].concat());
        Restored { spans, markers, ..checkpoint.clone().into() }
    }
}

/// A change that a store with leases must make before an ownership can begin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreChange {
    /// Add the partition with this progress, unless another member has added it meanwhile.
    Seed(StoredProgress),
    /// Make this rewind, unless the lease has ended. In that case the next owner has seen the same
    /// log, and has made the rewind itself.
    Rewind(Lease, Rewind),
    /// Unless the lease has ended, give the partition this progress's topic id, leader epoch and
    /// checkpoint, and give its markers no epoch. The topic is a mirror of the one before.
    Adopt(Lease, StoredProgress),
}

/// Makes a store forget that records were finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewind {
    /// Markers are void from this offset on.
    pub keep_below: i64,
    /// The new watermark, if the saved one is above `keep_below`. Without its epoch, a second
    /// truncation before the next save would go unnoticed.
    pub to: Position,
    /// The topic that the offsets belong to from then on.
    pub topic_id: Option<TopicId>,
}
