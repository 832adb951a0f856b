//! Which partitions the user has paused, assigned or not.

use std::collections::BTreeSet;

use crate::TopicPartition;

#[derive(Default)]
pub(in crate::pipeline) struct Pauses {
    /// Whether a partition is paused, unless it is among the exceptions.
    all: bool,
    exceptions: BTreeSet<TopicPartition>,
}

impl Pauses {
    pub(in crate::pipeline) fn set_all(&mut self, is_paused: bool) {
        *self = Self { all: is_paused, exceptions: BTreeSet::new() };
    }

    pub(in crate::pipeline) fn set(&mut self, name: TopicPartition, is_paused: bool) {
        if is_paused == self.all {
            self.exceptions.remove(&name);
        } else {
            self.exceptions.insert(name);
        }
    }

    pub(in crate::pipeline) fn contains(&self, name: &TopicPartition) -> bool {
        self.all != self.exceptions.contains(name)
    }
}
