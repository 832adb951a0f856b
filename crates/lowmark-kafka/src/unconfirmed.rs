//! Under `group.protocol=consumer`, the last assignment, until the broker surely knows it is taken.
//!
//! After a failed heartbeat the client reports what it had before an unanswered assignment. If the
//! broker wants some of that assignment back, it takes this as their release, raises the member's
//! epoch and gives them to another. The client still reports an ordinary revoke, right after the answer.

use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;

/// A revoke this soon after the answer, in a later epoch, is taken for such a one. If it is not,
/// this much work runs again.
const DOUBTED_FOR: Duration = Duration::from_secs(3);

pub(crate) struct Unconfirmed {
    partitions: Vec<TopicPartition>,
    epoch: i32,
    answered_at: Option<Instant>,
}

impl Unconfirmed {
    pub(crate) fn new(mut partitions: Vec<TopicPartition>, epoch: i32) -> Self {
        partitions.sort();
        Self { partitions, epoch, answered_at: None }
    }

    pub(crate) fn answered(&mut self, now: Instant) {
        self.answered_at = Some(now);
    }

    /// The broker would have waited for any partition from an earlier assignment.
    pub(crate) fn was_given_away(
        &self,
        revoked: &[TopicPartition],
        epoch: i32,
        now: Instant,
    ) -> bool {
        epoch != self.epoch
            && self.answered_at.is_none_or(|at| now < at + DOUBTED_FOR)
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
        assert!(!assignment.was_given_away(&all[..1], 8, now + DOUBTED_FOR));
    }
}
