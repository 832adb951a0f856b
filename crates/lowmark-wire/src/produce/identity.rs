//! The producer's id and epoch, and each partition's sequence number under them.

use foldhash::HashMap;
use lowmark_core::TopicPartition;

use super::messages::ProducerId;

#[derive(Default)]
pub(super) struct Identity {
    producer: Option<ProducerId>,
    /// The number of each partition's next record.
    sequences: HashMap<TopicPartition, i32>,
    /// The transactions in a row that have cost it its epoch.
    losses: u32,
}

impl Identity {
    pub(super) fn producer(&self) -> Option<ProducerId> {
        self.producer
    }

    /// With `None`, nothing is written until InitProducerId has given a new epoch.
    pub(super) fn set(&mut self, producer: Option<ProducerId>) {
        if std::mem::replace(&mut self.producer, producer) != producer {
            self.sequences.clear();
        }
    }

    /// Goes on after a transaction. Returns how many before it, in a row, have also left it without an epoch.
    pub(super) fn follow(&mut self, next: Option<ProducerId>) -> u32 {
        self.set(next);
        self.losses = if next.is_some() { 0 } else { self.losses.saturating_add(1) };
        self.losses.saturating_sub(1)
    }

    /// A producer without a transactional id raises its epoch by itself (KIP-360). Unlike a new id, that
    /// makes a partition refuse a late batch once it has a newer one.
    pub(super) fn raise_epoch(&mut self) {
        let raise = |old: ProducerId| Some(ProducerId { epoch: old.epoch.checked_add(1)?, ..old });
        self.set(self.producer.and_then(raise));
    }

    pub(super) fn sequence(&self, partition: &TopicPartition) -> i32 {
        self.sequences.get(partition).copied().unwrap_or(0)
    }

    /// The number after the largest is 0.
    pub(super) fn advance(&mut self, partition: &TopicPartition, records: usize) {
        let next = self.sequence(partition).wrapping_add(records as i32) & i32::MAX;
        self.sequences.insert(partition.clone(), next);
    }
}
