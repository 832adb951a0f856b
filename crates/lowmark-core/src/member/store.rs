//! What a member does when a store outside Kafka decides where its partitions start.

use std::time::{Duration, Instant};

use super::{AssignedPartition, LookupResult, Member, Notice, Reset};
use crate::marks::{Mark, mark};
use crate::{Backoff, Lease, Position, Rewind, StoreChange, StoreKind, TopicPartition};

/// The wait before a reload. It grows while reloads follow each other, so that two consumers that
/// keep taking a partition from each other still get work done.
const RELOAD: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(4) };
/// After this long without a reload, the wait starts from the beginning.
const RELOAD_RESET: Duration = Duration::from_secs(10);

impl Member {
    /// Loads partitions from a store, and saves commits there before they go to Kafka.
    pub fn use_store(&mut self, kind: StoreKind) {
        self.store = Some(kind);
    }

    /// Ends the ownerships with these leases at once, and loads their partitions again.
    pub(super) fn reload(&mut self, leases: &[Lease], now: Instant) {
        let has_one = |assigned: &AssignedPartition| {
            assigned.lease().is_some_and(|lease| leases.contains(&lease))
        };
        let leased = self.assigned.iter().filter(|(_, assigned)| has_one(assigned));
        for partition in Vec::from_iter(leased.map(|(partition, _)| partition.clone())) {
            mark(Mark::Reloaded);
            self.end_for_reload(&partition, None);
            let reloads = &mut self.assigned.get_mut(&partition).expect("it is assigned").reloads;
            let recent = reloads.filter(|&(last, _)| now < last + RELOAD_RESET);
            let count = recent.map_or(1, |(_, count)| count.saturating_add(1));
            *reloads = Some((now, count));
            self.locate_by(now + RELOAD.delay(count, 0.0));
            self.notify(Notice::Reloading(partition));
            self.pipeline.request_wakeup();
        }
    }

    /// The record at `offset` is not the one that an earlier ownership finished there, so the log
    /// was truncated. A store with markers must forget them from there on.
    pub(super) fn void_markers(&mut self, partition: &TopicPartition, offset: i64, now: Instant) {
        let Some(assigned) = self.assigned.get(partition) else { return };
        if let Some(lease) = assigned.lease() {
            // The saved watermark has not passed the record, so it stays, and `to` needs no epoch.
            let to = Position::at(offset);
            let rewind = Rewind { keep_below: offset, to, topic_id: assigned.topic_id };
            self.change_store(partition, StoreChange::Rewind(lease, rewind), now);
        }
    }

    /// Ends a partition's ownership. The next lookup changes the store, and loads it again.
    pub(super) fn change_store(
        &mut self,
        name: &TopicPartition,
        change: StoreChange,
        now: Instant,
    ) {
        self.end_for_reload(name, Some(change));
        self.locate_by(now);
    }

    /// Ends a partition's ownership at once. The partition is then looked up again.
    pub(super) fn end_for_reload(
        &mut self,
        partition: &TopicPartition,
        change: Option<StoreChange>,
    ) {
        self.end_to_restart(partition, change, true);
    }

    /// The same. `is_lost` says whether some of its work is not committed.
    pub(super) fn end_to_restart(
        &mut self,
        partition: &TopicPartition,
        change: Option<StoreChange>,
        is_lost: bool,
    ) {
        if let Some(owner) =
            self.assigned.get_mut(partition).and_then(|assigned| assigned.reload(change))
        {
            self.restart(partition, owner, is_lost);
        }
    }
}

impl Reset {
    /// What a store must forget, because other records now have those offsets.
    pub(super) fn rewind(self, found: &LookupResult) -> Option<Rewind> {
        let (keep_below, offset) = match self {
            Self::Expired { .. } | Self::Compacted { .. } => return None,
            Self::Truncated { to, .. } => (to, to),
            Self::Recreated { to, .. } => (-1, to),
        };
        let to = Position { offset, epoch: found.leader_epoch };
        Some(Rewind { keep_below, to, topic_id: found.log.topic_id })
    }
}
