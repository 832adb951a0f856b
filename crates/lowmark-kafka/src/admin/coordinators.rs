//! Which broker keeps which group. The client would ask twice for each group, one after another.

use std::collections::{BTreeMap, BTreeSet};

use lowmark_core::TopicPartition;

use super::Admin;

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
