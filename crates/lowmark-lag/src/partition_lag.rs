//! A group's lag in one partition.

use std::sync::Arc;

use lowmark_core::TopicPartition;
use lowmark_kafka::admin::GroupMember;

use crate::history::Trend;
use crate::offsets::{CheckpointedLag, Offsets};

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
    /// The member that it is assigned to.
    pub member: Option<Arc<GroupMember>>,
    /// For a lowmark group: the part of the lag that its checkpoint does not have as finished.
    pub unfinished: Option<u64>,
    pub(crate) checkpoint: Option<CheckpointedLag>,
    /// The rates and the verdict. Only a [`Monitor`](crate::Monitor) fills them in.
    pub trend: Trend,
    /// Why its log could not be looked up.
    pub problem: Option<String>,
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
            checkpoint: None,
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
