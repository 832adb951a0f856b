//! Finds partitions that a classic group has left without a member.
//!
//! Only the group's leader turns a new partition into a rebalance, and a static member that restarts
//! gets its old assignment back without one. So what is added while the leader is away, or named for
//! the first time by a restarted member, would stay unread. A static member therefore looks at the
//! whole group after each assignment.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use lowmark_core::TopicPartition;
use lowmark_kafka::Lookup;
use parking_lot::Mutex;

use super::{Driver, Plan, names};
use crate::{Error, ErrorKind};

/// What the driver and the lookup thread share of the search.
pub(super) struct Overlooked {
    is_possible: bool,
    topics: BTreeSet<String>,
    is_wanted: AtomicBool,
    found: Mutex<Vec<TopicPartition>>,
}

impl Overlooked {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            is_possible: plan.config.is_classic_and_static(),
            topics: plan.settings.sources.topics.clone(),
            is_wanted: AtomicBool::new(false),
            found: Mutex::default(),
        }
    }

    pub(super) fn assigned(&self) {
        self.found.lock().clear();
        self.is_wanted.store(self.is_possible, Ordering::Relaxed);
    }

    /// Looks if a look is due. It stays due until the group has answered, and is stable.
    pub(super) fn look(&self, lookup: &Lookup, group: &str) {
        if self.is_wanted.swap(false, Ordering::Relaxed) {
            match lookup.overlooked(group, &self.topics) {
                Ok(Some(partitions)) => *self.found.lock() = partitions,
                Ok(None) | Err(_) => self.is_wanted.store(true, Ordering::Relaxed),
            }
        }
    }
}

impl Driver<'_> {
    /// Makes the group rebalance, but not twice for the same partitions: an assignor may want no more.
    pub(super) fn rejoin_for_overlooked(&mut self) {
        let is_settled = self.shared.core.lock().member.is_settled();
        if !is_settled || self.consumer.is_rebalancing() {
            return;
        }
        let found = std::mem::take(&mut *self.lookups.overlooked.found.lock());
        if found.is_empty() || found == self.rejoined_for {
            return;
        }
        let group = &self.shared.group;
        tracing::warn!(target: "lowmark", group, "no member has {}: rebalancing", names(&found));
        self.rejoined_for = found;
        let rejoined = self.consumer.rejoin(&self.plan.settings.sources.subscription());
        if let Some(error) = rejoined.err().filter(|_| !self.consumer.is_dead()) {
            self.shared.fail(Error::new(ErrorKind::Client, format!("cannot rejoin: {error}")));
        }
    }
}
