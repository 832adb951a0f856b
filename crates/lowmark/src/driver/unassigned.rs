//! Finds partitions that a classic group has left without a member.
//!
//! Only the group's leader starts a rebalance for a new partition, and a static member that restarts
//! gets its old assignment back without a rebalance (KIP-345, and KIP-814 for the leader). So a
//! partition that is added while the leader is away would stay unread, and so would a topic that a
//! restarted member names for the first time. A static member therefore describes the whole group
//! after each assignment.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use lowmark_core::TopicPartition;
use lowmark_kafka::{ConsumerConfig, LookupClient};
use parking_lot::Mutex;

/// The state of the search, which the driver and the lookup thread share.
pub(super) struct UnassignedPartitions {
    is_classic_and_static: bool,
    topics: BTreeSet<String>,
    is_due: AtomicBool,
    found: Mutex<Vec<TopicPartition>>,
}

impl UnassignedPartitions {
    pub(super) fn new(config: &ConsumerConfig, topics: BTreeSet<String>) -> Self {
        let (is_due, found) = Default::default();
        Self { is_classic_and_static: config.is_classic_and_static(), topics, is_due, found }
    }

    /// Forgets what was found, and makes a search due.
    pub(super) fn search_again(&self) {
        self.found.lock().clear();
        self.is_due.store(self.is_classic_and_static, Ordering::Relaxed);
    }

    /// Searches if a search is due. It stays due until the group has answered and is stable.
    pub(super) fn search(&self, lookup: &LookupClient, group: &str) {
        if self.is_due.swap(false, Ordering::Relaxed) {
            match lookup.unassigned_partitions(group, &self.topics) {
                Ok(Some(partitions)) => *self.found.lock() = partitions,
                Ok(None) | Err(_) => self.is_due.store(true, Ordering::Relaxed),
            }
        }
    }

    pub(super) fn take_found(&self) -> Vec<TopicPartition> {
        std::mem::take(&mut self.found.lock())
    }
}
