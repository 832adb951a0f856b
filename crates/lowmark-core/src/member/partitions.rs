//! The partitions that the group has assigned to a member.

use std::collections::BTreeMap;
use std::ops::{Deref, Index, IndexMut};

use super::assigned::AssignedPartition;
use crate::{Owner, TopicPartition};

#[derive(Default)]
pub(super) struct AssignedPartitions(BTreeMap<TopicPartition, AssignedPartition>);

impl AssignedPartitions {
    pub(super) fn add(&mut self, name: TopicPartition) {
        self.0.insert(name, AssignedPartition::new());
    }

    /// Returns the partition's ownership, which is still to be released.
    #[must_use]
    pub(super) fn remove(&mut self, name: &TopicPartition) -> Option<Owner> {
        self.0.remove(name)?.owner()
    }

    /// Another member may have these partitions, as far as they are assigned.
    pub(super) fn lose(&mut self, names: &[TopicPartition]) {
        for name in names {
            if let Some(partition) = self.0.get_mut(name) {
                partition.lose();
            }
        }
    }

    pub(super) fn get_mut(&mut self, name: &TopicPartition) -> Option<&mut AssignedPartition> {
        self.0.get_mut(name)
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut AssignedPartition> {
        self.0.values_mut()
    }

    pub(super) fn iter_mut(
        &mut self,
    ) -> impl Iterator<Item = (&TopicPartition, &mut AssignedPartition)> {
        self.0.iter_mut()
    }

    pub(super) fn owner(&self, name: &TopicPartition) -> Option<Owner> {
        self.0.get(name)?.owner()
    }

    pub(super) fn owners(&self, names: &[TopicPartition]) -> impl Iterator<Item = Owner> {
        names.iter().filter_map(|name| self.owner(name))
    }

    /// Whether a partition is assigned, and lost.
    pub(super) fn is_lost(&self, name: &TopicPartition) -> bool {
        self.0.get(name).is_some_and(AssignedPartition::is_lost)
    }

    /// Whether a partition is assigned, and not lost.
    pub(super) fn is_kept(&self, name: &TopicPartition) -> bool {
        self.0.get(name).is_some_and(|partition| !partition.is_lost())
    }

    /// Whether this ownership of a partition goes on, and is not lost.
    pub(super) fn holds(&self, name: &TopicPartition, owner: Owner) -> bool {
        self.0.get(name).is_some_and(|it| it.kept_owner() == Some(owner))
    }
}

impl Deref for AssignedPartitions {
    type Target = BTreeMap<TopicPartition, AssignedPartition>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Index<&TopicPartition> for AssignedPartitions {
    type Output = AssignedPartition;

    fn index(&self, name: &TopicPartition) -> &AssignedPartition {
        self.get(name).expect("the partition is assigned")
    }
}

impl IndexMut<&TopicPartition> for AssignedPartitions {
    fn index_mut(&mut self, name: &TopicPartition) -> &mut AssignedPartition {
        self.get_mut(name).expect("the partition is assigned")
    }
}
