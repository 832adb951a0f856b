//! What a look at a cluster finds.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{GroupMember, GroupState, Offsets, Protocol, TopicPartition, Totals, Trend, Verdict};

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
    /// Why there may be more groups than these.
    pub problems: Vec<String>,
}

/// One group.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupLag {
    /// Its `group.id`, which may have any character.
    pub name: String,
    /// What it is doing.
    pub state: GroupState,
    /// How it assigns partitions.
    pub protocol: Protocol,
    /// Its members. Consumers that assign their own partitions are none.
    pub members: Vec<Arc<GroupMember>>,
    /// The partitions that it has committed or is assigned, in order.
    pub partitions: Vec<PartitionLag>,
    /// Why it could not be looked up.
    pub problem: Option<String>,
    pub(crate) is_standalone: bool,
}

/// One of a group's partitions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionLag {
    /// The partition.
    pub partition: TopicPartition,
    /// The commit and the log, and from them the lag and the lead.
    pub offsets: Offsets,
    /// The leader epoch that was committed with the offset.
    pub leader_epoch: Option<i32>,
    /// The member that has it.
    pub member: Option<Arc<GroupMember>>,
    /// For a lowmark group: the part of the lag that its checkpoint does not have as finished.
    pub unfinished: Option<u64>,
    /// What a [`Monitor`](crate::Monitor) makes of it; nothing is known without one.
    pub trend: Trend,
    /// Why its log could not be looked up.
    pub problem: Option<String>,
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

impl PartitionLag {
    /// A partition of which only the offsets are known, to test code that reads reports.
    pub fn new(partition: TopicPartition, offsets: Offsets) -> Self {
        let trend = Trend::default();
        Self {
            partition,
            offsets,
            leader_epoch: None,
            member: None,
            unfinished: None,
            trend,
            problem: None,
        }
    }

    /// For a lowmark group: the offset of the record that holds the watermark, if later ones have
    /// finished.
    pub fn held_by(&self) -> Option<i64> {
        self.offsets
            .committed
            .filter(|_| self.unfinished.is_some() && self.unfinished < self.offsets.lag())
    }
}
