//! Which broker keeps which group.
//!
//! Finding that out is not left to librdkafka, which frees a request twice and aborts the process
//! if the request times out and the coordinator then comes back. A request goes to the likely
//! coordinator, or else to every broker: all but the coordinator refuse it.

use std::collections::{BTreeMap, BTreeSet};

use lowmark_core::TopicPartition;
use rdkafka::bindings as sys;

use super::{Admin, Operation, unanswered};
use crate::ffi::{Event, Queue};
use crate::{Cause, Error};

const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// Fewer groups are not worth a look at that topic.
const MANY: usize = 16;

impl Admin {
    /// The groups by their likely coordinator: the leader of their partition of the offsets topic.
    /// It is unknown if the user may not describe that. A broker refuses a group that is not its own.
    pub(super) fn by_coordinator<'a>(
        &self,
        names: &'a BTreeSet<String>,
    ) -> BTreeMap<Option<i32>, Vec<&'a str>> {
        let topics = (names.len() >= MANY).then(|| self.topics([OFFSETS_TOPIC]).ok()).flatten();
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

    pub(super) fn brokers(&self) -> Result<Vec<i32>, Error> {
        Ok(self.metadata(false, self.timeout)?.brokers)
    }

    /// Sends a request about groups to each broker that may be their coordinator.
    pub(super) fn send_to_each(
        &self,
        operation: Operation,
        brokers: &[i32],
        send: impl Fn(*mut sys::rd_kafka_AdminOptions_t),
    ) {
        for &broker in brokers {
            self.send(operation, Some(broker), &send);
        }
    }

    /// The coordinator's answer among those to so many requests, without waiting for the rest.
    pub(super) fn coordinators_answer<T>(
        &self,
        queue: &Queue,
        requests: usize,
        read: impl Fn(&Event<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut answer = Err(unanswered());
        for _ in 0..requests {
            answer = self.receive(queue).and_then(|event| read(&event));
            if !may_pass(&answer) {
                break;
            }
        }
        answer
    }
}

/// It is also how a broker refuses a group that is not its own.
pub(super) fn may_pass<T>(answer: &Result<T, Error>) -> bool {
    answer.as_ref().is_err_and(|error| error.cause == Cause::Transient)
}

/// The size of Java's hash code, as the broker takes it.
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
