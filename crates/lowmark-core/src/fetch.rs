//! What a fetcher is asked and what it gives. A fetcher reads partitions from given positions, and
//! knows nothing of groups.

use std::sync::Arc;

use crate::{ClientError, Owner, Position, Slab, TopicId, TopicPartition};

/// The result of a search for truncations: for each position, the first offset to read from it on.
pub type FirstOffsets = Vec<(TopicPartition, Result<i64, ClientError>)>;

/// A partition to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The ownership that takes the records.
    pub owner: Owner,
    /// The partition.
    pub partition: TopicPartition,
    /// The position of the first record.
    pub from: Position,
    /// The epoch of the leader whose log that position was checked against, if it is known.
    pub leader_epoch: i32,
    /// The topic that the position belongs to, if its id is known.
    pub topic_id: Option<TopicId>,
}

/// What a read found.
pub struct Read {
    /// Records, in the order they came. Offsets can repeat from one slab to the next.
    pub slabs: Vec<Arc<Slab>>,
    /// What comes after them.
    pub next: Next,
}

/// Why a read ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// There may be more.
    More,
    /// There is no more until the fetcher names the ownership as readable.
    Empty,
    /// The next record needs this many bytes of room.
    NeedsRoom(usize),
    /// Every record before this offset has been delivered. There may be more.
    End(i64),
    /// The read position must be checked: the log may be truncated, expired or recreated.
    /// Nothing more comes until the fetch is started again.
    OutOfRange,
    /// Records could not be decoded. Nothing more comes, because going on would skip them.
    Unreadable(String),
}
