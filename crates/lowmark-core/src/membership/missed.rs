//! Under `group.protocol=consumer` (KIP-848): an assignment that never reached the client.
//!
//! The broker sends an assignment once, and again only in answer to a full heartbeat. librdkafka sends
//! none after a timeout (`rd_kafka_cgrp_handle_ConsumerGroupHeartbeat` in rdkafka_cgrp.c). The member
//! then keeps partitions that another one waits for, or lacks some that the broker has given it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Membership;
use crate::TopicPartition;

/// An assignment that is not lost is reported this soon: after a heartbeat, and a request for its
/// topics' names.
const REPORTED_WITHIN: Duration = Duration::from_secs(5);

/// What the broker has said of the member and its group, since a time.
pub(super) struct Doubt {
    listed: BTreeSet<TopicPartition>,
    is_stable: bool,
    since: Instant,
}

impl Membership {
    /// Takes the partitions that the broker lists for this member, and whether the group is stable. Call
    /// it after a heartbeat without an answer, and again for as long as it returns `true`. If an
    /// assignment seems lost, the client is replaced.
    ///
    /// Newer brokers list a partition until its revoke is confirmed. A lost revoke then shows only as a
    /// group that stays unstable for longer than `longest_revoke`. If another member is the cause of
    /// that, this one has drained and committed for nothing.
    #[must_use]
    pub fn compare_assignment(
        &mut self,
        listed: &BTreeSet<TopicPartition>,
        is_stable: bool,
        longest_revoke: Duration,
        now: Instant,
    ) -> bool {
        let wait = match (*listed == self.held, is_stable) {
            _ if self.is_rebalancing() => return true,
            (true, true) => {
                self.doubt = None;
                return false;
            }
            (false, true) => REPORTED_WITHIN,
            (_, false) => REPORTED_WITHIN + longest_revoke,
        };
        // The time starts again when the group changes, because the client may not have heard yet.
        self.doubt.take_if(|doubt| doubt.listed != *listed || doubt.is_stable != is_stable);
        let new = || Doubt { listed: listed.clone(), is_stable, since: now };
        if now < self.doubt.get_or_insert_with(new).since + wait {
            return true;
        }
        self.replace(now);
        false
    }
}
