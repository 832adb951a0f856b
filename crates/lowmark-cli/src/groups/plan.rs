//! The offsets that a reset would commit.

use std::collections::BTreeMap;

use lowmark_lag::TopicPartition;

/// One group's new offset in each partition.
pub(super) type NewOffsets = BTreeMap<TopicPartition, i64>;
/// The new offsets of each group, by its name.
pub(super) type ResetPlans = BTreeMap<String, NewOffsets>;
