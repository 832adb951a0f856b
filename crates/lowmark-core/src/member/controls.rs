//! What can be seen of a member.

use std::sync::Arc;

use super::{AssignedPartition, Member};
use crate::{Lease, LogBounds, Order, Owner, Pipeline, Progress, TopicPartition};

/// What a consumer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has not had its first assignment.
    Starting,
    /// It runs its partitions' records, if it has any partitions.
    Running,
    /// It is taking or giving up partitions.
    Rebalancing,
    /// It is draining, committing and leaving.
    Stopping,
    /// It has ended.
    Stopped,
}

/// An assigned partition, as status and metrics show it.
#[derive(Clone, Debug)]
pub struct PartitionView {
    /// The partition.
    pub partition: TopicPartition,
    /// `None` until its position is known.
    pub progress: Option<Progress>,
    /// The group's commit.
    pub committed: Option<i64>,
    /// Log end − watermark.
    pub lag: Option<u64>,
    /// Watermark − log start. While lanes are parked, a compacted log starts where tombstones are safe.
    pub lead: Option<u64>,
    /// Whether the user paused it.
    pub paused: bool,
    /// The finished offsets that the last checkpoint had no room for.
    pub cut_offsets: u64,
    /// Why a batch cannot be decoded, if reading waits at one.
    pub unreadable: Option<Arc<str>>,
}

/// A member's state and partitions at one moment, for threads other than its driver. What the pipeline
/// knows is added when it is asked for.
pub struct Assignment {
    pipeline: Pipeline,
    state: State,
    has_commit_timer: bool,
    partitions: Vec<Published>,
}

struct Published {
    view: PartitionView,
    owner: Option<Owner>,
    lease: Option<Lease>,
    bounds: Option<LogBounds>,
}

impl Assignment {
    /// What the member is doing.
    pub fn state(&self) -> State {
        if self.pipeline.is_closed() { State::Stopping } else { self.state }
    }

    /// Whether it commits without being asked.
    pub fn has_commit_timer(&self) -> bool {
        self.has_commit_timer
    }

    /// The partitions, in order.
    pub fn names(&self) -> Vec<TopicPartition> {
        self.partitions.iter().map(|it| it.view.partition.clone()).collect()
    }

    /// Those that have parked lanes.
    pub fn with_parked_lanes(&self) -> Vec<TopicPartition> {
        let first_parked = |owner| self.pipeline.read(owner, |it| it.reading().first_parked())?;
        let parked = self.partitions.iter().filter(|it| it.owner.and_then(first_parked).is_some());
        parked.map(|it| it.view.partition.clone()).collect()
    }

    /// Whether each one's position is known.
    pub fn is_located(&self) -> bool {
        self.partitions.iter().all(|it| it.owner.is_some())
    }

    /// The leases of all ownerships.
    pub fn leases(&self) -> Vec<Lease> {
        self.partitions.iter().filter_map(|it| it.lease).collect()
    }

    /// The state of each partition.
    pub fn views(&self) -> Vec<PartitionView> {
        let complete = |Published { view, owner, bounds, .. }: &Published| {
            let progress = owner.and_then(|owner| self.pipeline.progress(owner));
            let both = progress.zip(*bounds);
            PartitionView {
                progress,
                // The read position may have passed the end that was last described.
                lag: both.map(|(p, log)| (log.end.max(p.read.offset) - p.watermark.offset) as u64),
                lead: both.map(|(p, log)| (p.watermark.offset - log.start).max(0) as u64),
                paused: self.pipeline.is_paused(&view.partition),
                ..view.clone()
            }
        };
        self.partitions.iter().map(complete).collect()
    }
}

impl Member {
    /// The records of its partitions. The workers and the user's controls call this, and not the member.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Notes how many finished offsets a partition's checkpoint had no room for.
    pub fn set_cut_offsets(&mut self, partition: &TopicPartition, offsets: u64) {
        if let Some(assigned) = self.assigned.get_mut(partition) {
            assigned.cut_offsets = offsets;
        }
    }

    /// What the member is doing. Only its driver knows when it has stopped.
    pub fn state(&self) -> State {
        if self.pipeline.is_closed() {
            State::Stopping
        } else if !self.rebalances.has_joined() {
            State::Starting
        } else if self.rebalances.is_under_way() {
            State::Rebalancing
        } else {
            State::Running
        }
    }

    /// Whether no assignment, revoke or shutdown is under way.
    pub fn is_settled(&self) -> bool {
        !self.rebalances.is_under_way() && !self.pipeline.is_closed()
    }

    /// What a lane is.
    pub fn order(&self) -> Order {
        self.pipeline.limits().order
    }

    pub(super) fn lane_name(&self) -> Option<u64> {
        self.pipeline.limits().lanes.name
    }

    /// The assigned partitions.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.assigned.keys().cloned().collect()
    }

    /// The assigned partitions, for the status and the metrics.
    pub fn partitions(&self) -> Assignment {
        let view = |(partition, assigned): (&TopicPartition, &AssignedPartition)| {
            let view = PartitionView {
                partition: partition.clone(),
                progress: None,
                committed: assigned.committed,
                lag: None,
                lead: None,
                paused: false,
                cut_offsets: assigned.cut_offsets,
                unreadable: assigned.unreadable().map(|it| it.why.clone()),
            };
            let start = |log: LogBounds| log.start.max(assigned.tombstones_from.unwrap_or(0));
            let bounds = assigned.bounds.map(|log| LogBounds { start: start(log), ..log });
            Published { view, owner: assigned.owner(), lease: assigned.lease(), bounds }
        };
        Assignment {
            pipeline: self.pipeline.clone(),
            state: self.state(),
            has_commit_timer: self.settings.commit_interval.is_some(),
            partitions: self.assigned.iter().map(view).collect(),
        }
    }
}
