//! What changes when a store outside Kafka has the last word on positions.

use std::time::{Duration, Instant};

use super::locate::Lookup;
use super::{Action, Member, Notice, Reset};
use crate::{Amendment, Backoff, Lease, Rewind, Started, StoreKind, TopicId, TopicPartition};

/// The wait before a reload. It grows while reloads follow each other within `STREAK`, so that two
/// consumers that take a partition from each other still get work done.
const RELOAD: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(4) };
const STREAK: Duration = Duration::from_secs(10);

impl Member {
    /// Has partitions loaded from a store, and commits saved there before they go to Kafka.
    pub fn use_store(&mut self, kind: StoreKind) {
        self.store = Some(kind);
    }

    /// The lease of a record's ownership, unless that has ended.
    pub fn lease(&self, record: &Started) -> Option<Lease> {
        let claim = self.claims.get(record.attempt.partition())?;
        claim.lease.filter(|_| claim.owner == Some(record.ticket.owner()))
    }

    /// The leases of all ownerships.
    pub fn leases(&self) -> Vec<Lease> {
        self.claims.values().filter_map(|claim| claim.lease).collect()
    }

    /// Ends the ownerships with these leases at once, and loads their partitions again. It is for
    /// when the store may know more than the pipeline: after a fence, or a commit without an answer.
    pub fn reload(&mut self, leases: &[Lease], now: Instant) {
        let held = self.claims.iter().filter(|(_, c)| c.lease.is_some_and(|l| leases.contains(&l)));
        for partition in Vec::from_iter(held.map(|(partition, _)| partition.clone())) {
            self.disown(&partition, None);
            let reloads = &mut self.claims.get_mut(&partition).expect("it is held").reloads;
            let earlier = reloads.filter(|&(last, _)| now < last + STREAK).map_or(0, |(_, n)| n);
            let (_, count) = *reloads.insert((now, earlier.saturating_add(1)));
            self.locate_by(now + RELOAD.delay(count, 0.0));
            self.notify(Notice::Reloading(partition));
        }
    }

    /// The record at `offset` is not the one that an earlier ownership finished there. The pipeline
    /// has dropped what it had restored from there on, and so must a store with markers.
    pub fn disproved(&mut self, partition: &TopicPartition, offset: i64, now: Instant) {
        let Some(claim) = self.claims.get(partition) else { return };
        if let Some(lease) = claim.lease {
            let rewind = Rewind { keep_below: offset, to: offset, topic_id: claim.topic_id };
            self.amend(partition, Amendment::Rewind(lease, rewind), now);
        }
    }

    /// Has the store changed, and the partition loaded again.
    pub(super) fn amend(&mut self, partition: &TopicPartition, change: Amendment, now: Instant) {
        self.disown(partition, Some(change));
        self.locate_by(now);
    }

    fn disown(&mut self, partition: &TopicPartition, amendment: Option<Amendment>) {
        let Some(claim) = self.claims.get_mut(partition) else { return };
        (claim.lease, claim.acknowledged, claim.owed) = (None, None, None);
        (claim.lookup, claim.amendment) = (Some(Lookup::Wanted), amendment);
        if let Some(owner) = claim.owner.take() {
            self.pipeline.release(owner);
            self.actions.push_back(Action::Interrupt);
        }
    }
}

impl Reset {
    /// What a store must forget, because other records have taken the offsets.
    pub(super) fn rewind(self, topic_id: Option<TopicId>) -> Option<Rewind> {
        match self {
            Self::Expired { .. } => None,
            Self::Truncated { to, .. } => Some(Rewind { keep_below: to, to, topic_id }),
            Self::Recreated { to, .. } => Some(Rewind { keep_below: -1, to, topic_id }),
        }
    }
}
