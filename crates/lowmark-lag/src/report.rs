//! The lag of a cluster's groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use lowmark_core::TopicPartition;
use lowmark_kafka::admin::{GroupMember, GroupState, Protocol};

use crate::offsets::Offsets;
use crate::partition_lag::PartitionLag;
use crate::totals::Totals;
use crate::verdict::Verdict;

/// The groups of a cluster at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The groups, by name.
    pub groups: Vec<GroupLag>,
    /// The logs that were looked up. They have no commit.
    pub logs: BTreeMap<TopicPartition, Offsets>,
    /// The groups that were asked for by name, and do not exist.
    pub missing_groups: Vec<String>,
    /// Why the list of groups may be incomplete, such as a broker that did not answer.
    pub problems: Vec<String>,
}

/// One group.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupLag {
    /// Its `group.id`, which may have any character.
    pub name: String,
    /// The group's state on its coordinator.
    pub state: GroupState,
    /// How it assigns partitions.
    pub protocol: Protocol,
    /// Its members. Consumers that assign their own partitions are not members.
    pub members: Vec<Arc<GroupMember>>,
    /// The partitions that it has committed or is assigned, in order.
    pub partitions: Vec<PartitionLag>,
    /// Why it could not be looked up.
    pub problem: Option<String>,
    pub(crate) is_standalone: bool,
}

impl GroupLag {
    /// The totals of all its partitions.
    pub fn totals(&self) -> Totals {
        Totals::of(&self.partitions)
    }

    /// Each topic with its totals.
    pub fn topics(&self) -> impl Iterator<Item = (&str, Totals)> {
        let topics = self.partitions.chunk_by(|a, b| a.partition.topic() == b.partition.topic());
        topics.map(|partitions| (partitions[0].partition.topic(), Totals::of(partitions)))
    }

    /// The verdict of its worst partition, and the reason.
    pub fn verdict(&self) -> (Verdict, String) {
        let worst = self.partitions.iter().max_by_key(|p| (p.trend.verdict, p.offsets.lag()));
        match (&self.problem, worst) {
            (Some(problem), _) => (Verdict::Unknown, problem.clone()),
            (None, None) => (Verdict::Unknown, "no commit".to_owned()),
            (None, Some(PartitionLag { trend, .. })) if trend.verdict == Verdict::Ok => {
                (Verdict::Ok, trend.reason.clone())
            }
            (None, Some(PartitionLag { partition, trend, .. })) => {
                (trend.verdict, format!("{partition}: {}", trend.reason))
            }
        }
    }
}
