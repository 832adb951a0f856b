//! What decides where a partition starts when nothing is stored for it.

use crate::{Checkpoint, StoredCommit};

/// What decides the start of a partition that has no commit, under another start than the earliest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StartFacts {
    /// The log's end, or under `read_committed` the first offset of an open transaction.
    pub readable_end: i64,
    /// The first offset from the query's time on, if there is one.
    pub at_time: Option<i64>,
    /// Whether the query's time has not come yet.
    pub is_early: bool,
    /// The number of the topic's partitions.
    pub partitions: i32,
    /// See [`first_new_partition`].
    pub first_new: Option<i32>,
    /// See [`TopicSet::has_new_topic`].
    pub is_new_topic: bool,
}

/// A subscription, and the topics that it had at one moment. Checkpoints keep the set with which the
/// group began, to tell a topic that was created since from one that is still to get its first commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicSet {
    /// A hash of the names and patterns that were subscribed to.
    pub subscription: u32,
    /// A hash of the topics' names and ids, or 0 if those are not known.
    pub topics: u32,
}

impl TopicSet {
    /// Whether a topic of this set that has no commit is newer than the group, by the commits of the
    /// others. A topic that the subscription has just begun to name or match is not.
    pub fn has_new_topic<'a>(
        self,
        is_named: bool,
        commits: impl IntoIterator<Item = &'a StoredCommit>,
    ) -> bool {
        let mut is_new = false;
        for commit in commits {
            let Ok(checkpoint) = Checkpoint::decode(&commit.metadata) else { continue };
            match checkpoint.notes.first_topics {
                // The members of a new group commit side by side.
                Some(first) if first == self => return false,
                Some(first) => is_new |= first.subscription == self.subscription,
                // Releases up to 0.2.0 do not say what they subscribed to.
                None => is_new |= !is_named,
            }
        }
        is_new
    }

    /// What a partition's next checkpoints say, if its last one had `committed`.
    pub(super) fn after(self, committed: Option<Self>) -> Self {
        match committed {
            None => self.without_topics(),
            Some(first) if first.subscription == self.subscription => first,
            Some(_) => self,
        }
    }

    pub(super) fn without_topics(self) -> Self {
        Self { topics: 0, ..self }
    }
}

/// From the group's commits for a topic: the number from which a partition without a commit was added
/// after the group began to read the topic.
///
/// lowmark commits every start at `Latest` at once, so any commit of its own shows that. But the
/// members of a new group make those commits side by side, and so each says how many partitions the
/// topic had then.
pub fn first_new_partition<'a>(commits: impl IntoIterator<Item = &'a StoredCommit>) -> Option<i32> {
    let own = commits.into_iter().filter_map(|commit| Checkpoint::decode(&commit.metadata).ok());
    own.map(|checkpoint| checkpoint.notes.first_partitions).min()
}

/// The start of a partition for which nothing is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChosenStart {
    pub(super) offset: i64,
    /// See [`Notes::first_partitions`](crate::Notes::first_partitions).
    pub(super) first_partitions: i32,
    /// See [`Notes::first_topics`](crate::Notes::first_topics).
    pub(super) first_topics: Option<TopicSet>,
}
