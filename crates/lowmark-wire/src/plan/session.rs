//! A fetch session (KIP-227). The broker remembers the partitions, so that a request names only
//! those that have changed, and an idle partition costs no bytes.

use std::collections::BTreeMap;

use lowmark_core::TopicPartition;

use super::messages::{FetchRequest, PartitionRequest};

#[derive(Default)]
pub(super) struct FetchSession {
    id: i32,
    /// The epoch of the next request. At 0 it begins a new session, and closes the old one.
    epoch: i32,
    /// What the broker has, once it has taken the last request.
    partitions: BTreeMap<TopicPartition, PartitionRequest>,
}

impl FetchSession {
    /// Reduces a request for all of the session's partitions to the changes.
    pub(super) fn reduce(&mut self, request: &mut FetchRequest) {
        (request.session_id, request.session_epoch) = (self.id, self.epoch);
        let all = request.partitions.iter().map(|it| (it.partition.clone(), it.clone()));
        let mut before = std::mem::replace(&mut self.partitions, all.collect());
        if self.epoch == 0 {
            return;
        }
        request.partitions.retain(|new| match before.remove(&new.partition) {
            Some(old) if old.topic_id != new.topic_id => {
                request.forgotten.push(old);
                true
            }
            old => old.as_ref() != Some(new),
        });
        request.forgotten.extend(before.into_values());
    }

    /// The broker has answered, with 0 if it keeps no session.
    pub(super) fn answered(&mut self, id: i32) {
        let next = self.epoch.checked_add(1).unwrap_or(1);
        (self.id, self.epoch) = (id, if id == 0 { 0 } else { next });
    }

    /// Its id, if the broker keeps one.
    pub(super) fn id(&self) -> Option<i32> {
        (self.id != 0).then_some(self.id)
    }

    /// It is unknown what the broker has, so the next request begins again.
    pub(super) fn reset(&mut self) {
        self.epoch = 0;
    }
}
