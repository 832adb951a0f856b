//! Offsets that are kept outside Kafka.

pub(crate) mod backend;
mod client;
mod given_up;
mod memory;
mod plain;

use std::sync::Arc;

pub(crate) use self::client::StoreClient;
pub(crate) use self::given_up::GivenUp;
pub use self::memory::MemoryStore;
pub(crate) use self::plain::Plain;
use crate::{Failure, TopicPartition};

/// A place for offsets outside Kafka; see [`Builder::offset_store`](crate::Builder::offset_store).
///
/// Delivery stays at least once. A member that has lost a partition without knowing it may still
/// save, which moves the offset back and repeats records. For exactly once, use `lowmark-sql`.
///
/// A call that fails, or takes longer than the [hook timeout](crate::Builder::hook_timeout), is
/// repeated and shows in [`Status::problems`](crate::Status::problems). A permanent or fatal
/// [`Failure`] stops the consumer. One consumer makes one save at a time.
///
/// [`MemoryStore`]'s source is the shortest example.
pub trait OffsetStore: Send + Sync + 'static {
    /// What was last saved for these partitions, when they are assigned. Leave out those with
    /// nothing saved: they start from the group's commit in Kafka.
    fn load(
        &self,
        group: &str,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<Vec<StoredOffset>, Failure>> + Send;

    /// Replaces what is saved for these partitions, before each commit. An offset can be lower
    /// than the last, after a topic was recreated or its log was cut.
    fn save(
        &self,
        group: &str,
        offsets: &[StoredOffset],
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<S: OffsetStore> OffsetStore for Arc<S> {
    fn load(
        &self,
        group: &str,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<Vec<StoredOffset>, Failure>> + Send {
        S::load(self, group, partitions)
    }

    fn save(
        &self,
        group: &str,
        offsets: &[StoredOffset],
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        S::save(self, group, offsets)
    }
}

/// One partition's progress in an [`OffsetStore`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset to read.
    pub offset: i64,
    /// Printable ASCII without spaces, to be kept as it is: the checkpoint, and up to 32 bytes
    /// more. It counts only with the offset that it was saved with. If it is dropped, records that
    /// finished beyond the offset run again, and a recreated topic or a cut log can go unnoticed.
    pub metadata: String,
}

impl StoredOffset {
    /// For [`OffsetStore::load`] to return.
    pub fn new(partition: TopicPartition, offset: i64, metadata: impl Into<String>) -> Self {
        Self { partition, offset, metadata: metadata.into() }
    }
}
