//! Under `group.protocol=consumer` (KIP-848): the last assignment, until the broker surely knows
//! that the member has taken it.
//!
//! After a failed heartbeat, librdkafka sends the broker the partitions that it had before an
//! unanswered assignment (`rd_kafka_cgrp_consumer_group_heartbeat` in rdkafka_cgrp.c). If the broker
//! wants some of the new partitions back, it takes that list as their release, raises the member's
//! epoch, and gives them to another member. The client then reports an ordinary revoke, right after
//! the assignment is answered.

use std::time::{Duration, Instant};

use crate::TopicPartition;

/// A revoke that comes this soon after the answer, in a later epoch, counts as a loss. If it was an
/// ordinary revoke after all, at most this much work runs again.
const CONFIRMED_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Unconfirmed {
    partitions: Vec<TopicPartition>,
    epoch: i32,
    answered_at: Option<Instant>,
}

impl Unconfirmed {
    pub(super) fn new(mut partitions: Vec<TopicPartition>, epoch: i32) -> Self {
        partitions.sort();
        Self { partitions, epoch, answered_at: None }
    }

    pub(super) fn answered(&mut self, now: Instant) {
        self.answered_at = Some(now);
    }

    /// The assignment's epoch, while the broker could still give its partitions away.
    pub(super) fn epoch(&self, now: Instant) -> Option<i32> {
        let is_recent = self.answered_at.is_none_or(|at| now < at + CONFIRMED_AFTER);
        (is_recent && !self.partitions.is_empty()).then_some(self.epoch)
    }

    /// Whether the broker gave the revoked partitions away without waiting. It does that only if
    /// all of them are from this assignment.
    pub(super) fn was_given_away(
        &self,
        revoked: &[TopicPartition],
        epoch: i32,
        now: Instant,
    ) -> bool {
        self.epoch(now).is_some_and(|assigned_in| assigned_in != epoch)
            && revoked.iter().all(|partition| self.partitions.binary_search(partition).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_prompt_revoke_of_new_partitions_in_a_later_epoch_is_a_loss() {
        let (now, all) = (Instant::now(), [2, 1, 0].map(|number| TopicPartition::new("t", number)));
        let mut assignment = Unconfirmed::new(all[..2].to_vec(), 7);
        assignment.answered(now);
        assert!(assignment.was_given_away(&all[..1], 8, now));
        assert!(!assignment.was_given_away(&all[..1], 7, now));
        assert!(!assignment.was_given_away(&all[1..], 8, now));
        assert!(!assignment.was_given_away(&all[..1], 8, now + CONFIRMED_AFTER));
    }
}
