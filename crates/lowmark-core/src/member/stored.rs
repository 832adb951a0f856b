//! How much of a commit or a store's progress holds for the log that was found.

use super::queries::{LookupResult, Reset, differ};
use crate::marks::{Mark, mark};
use crate::{
    Checkpoint, Limits, NO_EPOCH, Notes, Order, Position, Restored, Span, Stored, StoredCommit,
    StoredProgress, TopicId, Unusable,
};

/// Reads what earlier ownerships have left, as far as this consumer can trust it.
pub(super) struct Restorer {
    order: Order,
    lane_name: Option<u64>,
    /// The ids of the topics whose offsets are valid in the topics that it reads.
    mirrored: Vec<TopicId>,
}

/// What earlier ownerships have left for a partition.
pub(super) struct Earlier {
    /// `None` if nothing is stored.
    pub(super) position: Option<Position>,
    /// The topic that the offsets belong to.
    pub(super) topic_id: Option<TopicId>,
    pub(super) restored: Result<Restored, Unusable>,
    pub(super) origin: Origin,
}

/// Where a position was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// In a topic of this name, on this cluster as far as is known.
    Here,
    /// In a topic of which the log is a mirror, with the same offsets under other leader epochs.
    MirroredTopic,
    /// On another cluster. A tool such as MirrorMaker 2 has translated the offset of the group's commit,
    /// and has left the metadata as it is.
    OtherCluster,
}

impl Restorer {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { order: limits.order, lane_name: limits.lanes.name, mirrored: Vec::new() }
    }

    pub(super) fn adopt_mirrors(&mut self, first_ids: Vec<TopicId>) {
        self.mirrored = first_ids;
    }

    pub(super) fn order(&self) -> Order {
        self.order
    }

    /// Reads what the store has, or else the group's commit.
    pub(super) fn read(&self, stored: Option<&Stored>, found: &LookupResult) -> Earlier {
        let position = stored.map(Stored::position).or(found.commit.as_ref().map(|it| it.position));
        let (topic_id, restored) = match (stored, &found.commit) {
            (Some(Stored::Leased(_, saved)), _) => (saved.topic_id, Ok(saved.restored())),
            (Some(Stored::Commit(commit)), _) | (None, Some(commit)) => {
                self.read_checkpoint(commit, found)
            }
            (None, None) => (None, Ok(Restored::default())),
        };
        let without_epoch = position.map(|it| Position::at(it.offset));
        let mut earlier = Earlier { position, topic_id, restored, origin: Origin::Here };
        if self.is_mirror(topic_id, found) {
            earlier.restored.iter_mut().for_each(|restored| forget_epochs(&mut restored.spans));
            return Earlier { position: without_epoch, origin: Origin::MirroredTopic, ..earlier };
        }
        if let Some(copied) = self.copied_checkpoint(found).filter(|_| stored.is_none()) {
            let restored = match copied.finished.is_empty() {
                true => Ok(Restored::default()),
                false => Err(Unusable::OtherCluster),
            };
            return Earlier {
                position: without_epoch,
                topic_id: None,
                restored,
                origin: Origin::OtherCluster,
            };
        }
        if topic_id.is_none() && found.leader_epoch != NO_EPOCH {
            // An epoch that this log has never had is another topic's, and would hide the next truncation.
            earlier.position.iter_mut().for_each(|it| it.epoch = it.epoch.min(found.leader_epoch));
        }
        earlier
    }

    /// The topic id and what is finished in a commit's metadata.
    fn read_checkpoint(
        &self,
        commit: &StoredCommit,
        found: &LookupResult,
    ) -> (Option<TopicId>, Result<Restored, Unusable>) {
        if commit.metadata.is_empty() {
            return (None, Ok(Restored::default()));
        }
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
        match checkpoint.check(commit.position.offset, self.order, self.lane_name, log_end) {
            Err(Unusable::BeyondEnd) if can_be_checked => {
                mark(Mark::CheckpointCutToLog);
                (checkpoint.topic_id, Ok(Restored::from(checkpoint).below(log_end)))
            }
            Err(Unusable::OtherOffset) => (None, Err(Unusable::OtherOffset)),
            checked => (checkpoint.topic_id, checked.map(|()| checkpoint.into())),
        }
    }

    /// The checkpoint of the group's commit, if that was copied from another cluster.
    fn copied_checkpoint(&self, found: &LookupResult) -> Option<Checkpoint> {
        found.checkpoint().filter(|it| {
            is_other_cluster(it.topic_id, &it.notes, found) && !self.is_mirror(it.topic_id, found)
        })
    }

    /// The offset below which the group's commit has every record as finished, for a member that does not
    /// have the partition.
    pub(super) fn committed_below(&self, found: &LookupResult) -> i64 {
        let earlier = self.read(None, found);
        let Some(position) = earlier.position else { return found.log.bounds.start };
        let reset = earlier.find_reset(found).filter(|_| earlier.origin == Origin::Here);
        reset.and_then(Reset::to).unwrap_or(position.offset)
    }

    /// Whether a store has replaced markers beyond `start` with the entries of another `lane_by`. No
    /// record there can then be told from those that were applied.
    pub(super) fn has_other_lanes(&self, progress: &StoredProgress, start: Position) -> bool {
        progress.saved.checkpoint.as_ref().is_some_and(|saved| {
            saved.notes.lane_name != self.lane_name
                && saved.finished.last().is_some_and(|last| last.end > start.offset)
        })
    }

    /// Whether the address now leads to another cluster than the one with this topic and these notes.
    pub(super) fn has_moved(
        &self,
        topic_id: Option<TopicId>,
        notes: &Notes,
        found: &LookupResult,
    ) -> bool {
        self.is_mirror(topic_id, found) || is_other_cluster(topic_id, notes, found)
    }

    /// Whether the log that was found is a mirror of the topic with this id.
    fn is_mirror(&self, topic_id: Option<TopicId>, found: &LookupResult) -> bool {
        differ(topic_id, found.log.topic_id)
            && topic_id.is_some_and(|id| self.mirrored.contains(&id))
    }
}

impl Earlier {
    /// One past the last offset that it knows of.
    pub(super) fn end(&self) -> Option<i64> {
        let last = self.restored.as_ref().ok().and_then(|restored| restored.spans.last());
        self.position.map(|it| it.offset).max(last.map(|span| span.end))
    }

    /// The reset that is needed, if the position is no longer in the log.
    pub(super) fn find_reset(&self, found: &LookupResult) -> Option<Reset> {
        let from = self.position?.offset;
        match self.origin {
            Origin::Here => found.log.find_reset(from, self.topic_id, found.diverged_at),
            // The lookup has checked another topic's leader epoch against this log.
            Origin::MirroredTopic | Origin::OtherCluster => found.log.find_reset(from, None, None),
        }
    }
}

/// A store's progress in a topic, for the mirror of that topic.
pub(super) fn adopted(mut progress: StoredProgress, found: &LookupResult) -> StoredProgress {
    progress.topic_id = found.log.topic_id;
    progress.position.epoch = found.leader_epoch;
    forget_epochs(&mut progress.finished);
    if let Some(checkpoint) = &mut progress.saved.checkpoint {
        forget_epochs(&mut checkpoint.finished);
    }
    progress
}

/// A span without an epoch fits any record.
fn forget_epochs(spans: &mut [Span]) {
    spans.iter_mut().for_each(|span| span.epoch = NO_EPOCH);
}

/// Whether the log that was found is on another cluster than the topic with this id and these notes.
fn is_other_cluster(topic_id: Option<TopicId>, notes: &Notes, found: &LookupResult) -> bool {
    differ(topic_id, found.log.topic_id) && differ(notes.cluster, found.cluster)
}
