//! The interface of a fetcher. A fetcher reads partitions from given positions, and knows nothing
//! of groups.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use crate::{ClientError, Owner, Position, Room, Slab, TopicId, TopicPartition};

/// Reads partitions. One thread makes it and calls it, and no call waits for a broker. The fetcher
/// unparks that thread when a partition becomes readable or an error is ready.
pub trait Fetcher {
    /// Reads these partitions from their positions, in place of any earlier fetch of them.
    fn start(&mut self, fetches: Vec<Fetch>) -> Result<(), ClientError>;

    /// Stops reading for these ownerships, and frees what was fetched for them.
    fn stop(&mut self, owners: &[Owner]) -> Result<(), ClientError>;

    /// The ownerships that have become readable since the last call.
    fn take_readable(&mut self) -> BTreeSet<Owner>;

    /// Takes as many records as fit in `room`. An unknown ownership gives [`Next::Empty`].
    fn read(&mut self, owner: Owner, room: Room) -> Read;

    /// Does what is due, and returns the next error that concerns no single partition. Call it after
    /// reading, at the [`timeout`](Self::timeout), and when the thread was unparked.
    fn poll(&mut self, now: Instant) -> Option<ClientError>;

    /// When [`poll`](Self::poll) is next due.
    fn timeout(&self) -> Option<Instant>;

    /// The bytes that it holds or has asked for, as far as they count against the budget.
    fn memory(&self) -> usize {
        0
    }

    /// What keeps it from fetching, unless it reports that as errors.
    fn problem(&self) -> Option<String> {
        None
    }

    /// If a partition cannot be fetched for lack of memory, an ownership that has held its fetched
    /// bytes for long. Read what there is room for, and then [`discard`](Self::discard) the rest.
    fn blocker(&self, _now: Instant) -> Option<Owner> {
        None
    }

    /// Frees what was fetched for an ownership. It is fetched again when it is next read.
    fn discard(&mut self, _owner: Owner) {}
}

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
    /// There is no more until the ownership shows in [`Fetcher::take_readable`].
    Empty,
    /// The next record needs this many bytes of room.
    NeedsRoom(usize),
    /// Every record before this offset has been delivered. There may be more.
    End(i64),
    /// A fetch failed, and the fetcher tries again. There may be more.
    Failed(ClientError),
    /// The read position must be checked: the log may be truncated, expired or recreated.
    /// Nothing more comes until the fetch is started again.
    OutOfRange,
    /// Records could not be decoded. Nothing more comes, because going on would skip them.
    Unreadable(String),
}
