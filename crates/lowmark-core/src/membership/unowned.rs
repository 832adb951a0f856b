//! Decides whether a static member makes its classic group rebalance for partitions without a member.
//!
//! Only the group's leader starts a rebalance for a new partition, and a static member that restarts
//! gets its old assignment back without a rebalance (KIP-345, and KIP-814 for the leader). So a
//! partition that is added while the leader is away would stay unread, and so would a topic that a
//! restarted member subscribes to for the first time.

use std::time::{Duration, Instant};

use crate::TopicPartition;

#[derive(Default)]
pub(super) struct Unowned {
    /// When some were first seen, since the member's last assignment.
    seen_at: Option<Instant>,
    /// Those for which the member last made the group rebalance. It does that only once, because an
    /// assignor may leave partitions out on purpose.
    rebalanced_for: Vec<TopicPartition>,
}

impl Unowned {
    pub(super) fn assigned(&mut self) {
        self.seen_at = None;
    }

    /// Whether to rebalance for these partitions, or `None` until they have had no member for `wait`.
    pub(super) fn need_rebalance(
        &mut self,
        partitions: &[TopicPartition],
        wait: Duration,
        now: Instant,
    ) -> Option<bool> {
        if partitions.is_empty() || partitions == self.rebalanced_for {
            return Some(false);
        }
        if now < *self.seen_at.get_or_insert(now) + wait {
            return None;
        }
        self.rebalanced_for = partitions.to_vec();
        Some(true)
    }
}
