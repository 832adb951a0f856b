//! How much of a commit or a store's progress holds for the log that was found.

use super::locate::find_reset;
use super::queries::differ;
use super::start::forget_epochs;
use super::{Fault, LookupResult, Member, Reset};
use crate::marks::{Mark, mark};
use crate::{
    Checkpoint, NO_EPOCH, Notes, Order, Position, Restored, Stored, StoredCommit, StoredProgress,
    TopicId, TopicPartition, Unusable,
};

impl Member {
    /// Whether a store has replaced markers beyond `start` with the entries of another `lane_by`. No
    /// record there can then be told from those that were applied.
    pub(super) fn has_other_lanes(&self, stored: Option<&Stored>, start: Position) -> bool {
        let Some(Stored::Leased(_, progress)) = stored else { return false };
        progress.saved.checkpoint.as_ref().is_some_and(|saved| {
            saved.notes.lane_name != self.lane_name()
                && saved.finished.last().is_some_and(|last| last.end > start.offset)
        })
    }

    /// Why exactly-once outputs cannot start from what was restored. Other metadata that cannot be
    /// used means that the offset was set from outside, or the log was truncated. That is reported.
    pub(super) fn find_transaction_fault(
        &self,
        partition: &TopicPartition,
        restored: &Result<Restored, Unusable>,
        found: &LookupResult,
    ) -> Option<Fault> {
        let why = match restored {
            _ if !self.is_transactional() => return None,
            // librdkafka leaves the generation out before Kafka 2.5 (KIP-447), and does not say so.
            // A topic id shows Kafka 2.8 or later.
            _ if found.log.topic_id.is_none() => return Some(Fault::OldBroker),
            Ok(it) if !it.lanes.is_empty() && self.order() != Order::Key => Unusable::NeedsKeyOrder,
            Err(
                why @ (Unusable::UnknownVersion
                | Unusable::Damaged
                | Unusable::LooserOrder
                | Unusable::OtherLanes),
            ) => *why,
            _ => return None,
        };
        Some(Fault::CheckpointNeeded(partition.clone(), why))
    }

    /// The topic id and what is finished in a commit's metadata.
    pub(super) fn read_checkpoint(
        &self,
        commit: &StoredCommit,
        found: &LookupResult,
    ) -> (Option<TopicId>, Result<Restored, Unusable>) {
        if commit.metadata.is_empty() {
            return (None, Ok(Restored::default()));
        }
        let order = (self.order(), self.lane_name());
        let checkpoint = match Checkpoint::decode(&commit.metadata) {
            Ok(checkpoint) => checkpoint,
            Err(why) => return (None, Err(why)),
        };
        // A mirror may be behind, which says nothing against the checkpoint.
        let is_mirror = self.is_mirror(checkpoint.topic_id, found);
        let log_end = if is_mirror { i64::MAX } else { found.log.bounds.end };
        // Reading compares each span's epoch with its records', so what a truncation has left still counts.
        let can_be_checked = checkpoint.topic_id.is_some_and(|id| found.log.topic_id == Some(id))
            && checkpoint.finished.iter().all(|span| span.epoch != NO_EPOCH);
        match checkpoint.check(commit.position.offset, order, log_end) {
            Err(Unusable::BeyondEnd) if can_be_checked => {
                mark(Mark::CheckpointCutToLog);
                (checkpoint.topic_id, Ok(Restored::from(checkpoint).below(log_end)))
            }
            Err(Unusable::OtherOffset) => (None, Err(Unusable::OtherOffset)),
            checked => (checkpoint.topic_id, checked.map(|()| checkpoint.into())),
        }
    }

    /// Whether a tool such as MirrorMaker 2 has copied the group's commit from another cluster. It
    /// translates the offset, and leaves the metadata as it is.
    pub(super) fn has_copied_commit(&self, found: &LookupResult) -> bool {
        found.commit.as_ref().and_then(checkpoint_of).is_some_and(|it| {
            is_other_cluster(it.topic_id, &it.notes, found) && !self.is_mirror(it.topic_id, found)
        })
    }

    /// The offset below which the group's commit has every record as finished, for a member that does not
    /// have the partition.
    pub(super) fn committed_below(&self, found: &LookupResult) -> i64 {
        let Some(commit) = &found.commit else { return found.log.bounds.start };
        let (topic_id, _) = self.read_checkpoint(commit, found);
        if self.is_mirror(topic_id, found) || self.has_copied_commit(found) {
            return commit.position.offset;
        }
        match find_reset(commit.position.offset, topic_id, found) {
            Some(
                Reset::Expired { to, .. }
                | Reset::Truncated { to, .. }
                | Reset::Recreated { to, .. },
            ) => to,
            Some(Reset::Compacted { .. }) | None => commit.position.offset,
        }
    }

    /// Whether the log that was found is a mirror of the topic with this id.
    pub(super) fn is_mirror(&self, topic_id: Option<TopicId>, found: &LookupResult) -> bool {
        differ(topic_id, found.log.topic_id)
            && topic_id.is_some_and(|id| self.mirrored.contains(&id))
    }
}

/// A store's progress in a topic, for the mirror of that topic.
pub(super) fn adopted(mut progress: StoredProgress, found: &LookupResult) -> StoredProgress {
    (progress.topic_id, progress.position.epoch) = (found.log.topic_id, found.leader_epoch);
    forget_epochs(&mut progress.finished);
    if let Some(checkpoint) = &mut progress.saved.checkpoint {
        forget_epochs(&mut checkpoint.finished);
    }
    progress
}

pub(super) fn checkpoint_of(commit: &StoredCommit) -> Option<Checkpoint> {
    Checkpoint::decode(&commit.metadata).ok()
}

/// Whether the log that was found is on another cluster than the topic with this id and these notes.
pub(super) fn is_other_cluster(
    topic_id: Option<TopicId>,
    notes: &Notes,
    found: &LookupResult,
) -> bool {
    differ(topic_id, found.log.topic_id) && differ(notes.cluster, found.cluster)
}
