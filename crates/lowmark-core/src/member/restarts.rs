//! The partitions that stay assigned and begin a new ownership: after a seek, a truncation, or a
//! transaction whose result is unknown.
//!
//! Their records may run again, so the user's state for them is out of date. `on_revoke` runs once the old
//! ownership's handlers have ended, `on_assign` once the new position is known, and only then does a
//! record start.

use std::collections::BTreeMap;

use super::partitions::AssignedPartitions;
use crate::{Owner, TopicPartition};

#[derive(Default)]
pub(super) struct Restarts(BTreeMap<TopicPartition, Restart>);

enum Restart {
    BeforeRevoke {
        /// The old ownership, while it has aborted handlers to wait for.
        aborted: Option<Owner>,
        /// Whether it ended without a drain and a commit.
        is_lost: bool,
    },
    BeforeAssign,
}

impl Restarts {
    pub(super) fn begin(
        &mut self,
        partition: TopicPartition,
        aborted: Option<Owner>,
        is_lost: bool,
    ) {
        let earlier = self.0.insert(partition, Restart::BeforeRevoke { aborted, is_lost });
        debug_assert!(earlier.is_none(), "no record starts during a restart");
    }

    pub(super) fn contains(&self, partition: &TopicPartition) -> bool {
        self.0.contains_key(partition)
    }

    pub(super) fn before_revoke(&self) -> impl Iterator<Item = &TopicPartition> {
        self.0.keys().filter(|partition| !self.is_revoked(partition))
    }

    pub(super) fn before_assign(&self) -> impl Iterator<Item = &TopicPartition> {
        self.0.keys().filter(|partition| self.is_revoked(partition))
    }

    /// Whether `on_revoke` has been told of a partition, and `on_assign` has not since.
    pub(super) fn is_revoked(&self, partition: &TopicPartition) -> bool {
        matches!(self.0.get(partition), Some(Restart::BeforeAssign))
    }

    pub(super) fn is_lost(&self, partition: &TopicPartition) -> bool {
        matches!(self.0.get(partition), Some(Restart::BeforeRevoke { is_lost: true, .. }))
    }

    pub(super) fn aborted(&self, partition: &TopicPartition) -> Option<Owner> {
        match self.0.get(partition)? {
            Restart::BeforeRevoke { aborted, .. } => *aborted,
            Restart::BeforeAssign => None,
        }
    }

    /// `on_revoke` begins. Returns the old ownership, if that is still to be released.
    #[must_use]
    pub(super) fn revoke(&mut self, partition: &TopicPartition) -> Option<Owner> {
        let aborted = self.aborted(partition);
        *self.0.get_mut(partition)? = Restart::BeforeAssign;
        aborted
    }

    /// `on_assign` has run, or the partition goes. Returns the same.
    #[must_use]
    pub(super) fn end(&mut self, partition: &TopicPartition) -> Option<Owner> {
        let aborted = self.aborted(partition);
        self.0.remove(partition);
        aborted
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions) {
        for partition in self.0.keys() {
            let assigned = assigned.get(partition).expect("a restart ends with its assignment");
            assert!(!assigned.is_fetching(), "{partition} is read before its on_assign");
            let is_same = self.aborted(partition).is_some_and(|old| assigned.owner() == Some(old));
            assert!(!is_same, "the aborted ownership of {partition} goes on");
        }
    }
}
