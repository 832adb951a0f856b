//! The store that lasts as long as its process.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Failure, OffsetStore, StoredOffset, TopicPartition};

/// An [`OffsetStore`] in memory, for tests. Its clones are the same store.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore(Arc<Mutex<BTreeMap<(String, TopicPartition), StoredOffset>>>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// What is saved for a partition.
    pub fn get(&self, group: &str, partition: &TopicPartition) -> Option<StoredOffset> {
        self.0.lock().get(&(group.to_owned(), partition.clone())).cloned()
    }

    /// Replaces what is saved for a partition. A consumer reads it at its next assignment.
    pub fn set(&self, group: &str, offset: StoredOffset) {
        self.0.lock().insert((group.to_owned(), offset.partition.clone()), offset);
    }
}

impl OffsetStore for MemoryStore {
    async fn load(
        &self,
        group: &str,
        partitions: &[TopicPartition],
    ) -> Result<Vec<StoredOffset>, Failure> {
        Ok(partitions.iter().filter_map(|partition| self.get(group, partition)).collect())
    }

    async fn save(&self, group: &str, offsets: &[StoredOffset]) -> Result<(), Failure> {
        offsets.iter().for_each(|offset| self.set(group, offset.clone()));
        Ok(())
    }
}
