//! Which broker coordinates which group.
//!
//! librdkafka can find the coordinator itself, but it aborts the process if the request times out
//! and the coordinator then comes back: `rd_kafka_admin_coord_request` in rdkafka_admin.c releases
//! the request, and the callback of `rd_kafka_coord_req_fail` in rdkafka_coord.c releases it again.
//! So every request about a group names its broker. It goes to the likely coordinator, or else to
//! every broker, of which all but the coordinator refuse it.

use std::collections::{BTreeMap, BTreeSet};

use lowmark_core::{Cause, ClientError as Error, TopicPartition};

use super::client::Admin;
use crate::ffi::Replies;
use crate::ffi::error::unanswered;

const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// For fewer groups than this, asking every broker is cheaper than describing the offsets topic.
const MIN_GROUPS_TO_ROUTE: usize = 16;

impl Admin {
    /// The groups by their likely coordinator: the leader of their partition of the offsets topic.
    /// The coordinator is `None` if there are few groups, or the user may not describe that topic.
    pub(super) fn by_coordinator<'a>(
        &self,
        names: &'a BTreeSet<String>,
    ) -> BTreeMap<Option<i32>, Vec<&'a str>> {
        let topics = (names.len() >= MIN_GROUPS_TO_ROUTE)
            .then(|| self.topics([OFFSETS_TOPIC]).ok())
            .flatten();
        let topics = topics.unwrap_or_default();
        let count = topics.partitions(OFFSETS_TOPIC).map_or(0, |all| all.len() as i32);
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for name in names {
            let number = hash(name).checked_rem(count);
            let leader = number.and_then(|n| topics.leader(&TopicPartition::new(OFFSETS_TOPIC, n)));
            all.entry(leader).or_default().push(name.as_str());
        }
        all
    }
}

/// The coordinator's reply among those of several brokers, without waiting for the rest.
pub(super) fn coordinator_reply<T>(replies: Replies<T>) -> Result<T, Error> {
    let mut answer = Err(unanswered());
    for reply in replies {
        answer = reply;
        if !is_transient(&answer) {
            break;
        }
    }
    answer
}

/// Whether a later try, or another broker, may succeed. `NOT_COORDINATOR` is such an error.
pub(super) fn is_transient<T>(answer: &Result<T, Error>) -> bool {
    answer.as_ref().is_err_and(|error| error.cause == Cause::Transient)
}

/// The absolute value of Java's `String.hashCode`, from which the broker picks a group's partition.
fn hash(name: &str) -> i32 {
    let add = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    name.encode_utf16().fold(0, add).checked_abs().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_javas() {
        let names = ["hello", "🦀", "billing", "polygenelubricants"];
        assert_eq!(names.map(super::hash), [99_162_322, 1_772_802, 109_829_509, 0]);
    }
}
