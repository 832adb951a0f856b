//! What can be seen of a member.

use std::sync::Arc;

use super::assigned::AssignedPartition;
use super::partitions::AssignedPartitions;
use crate::{Lease, LogBounds, Owner, Pipeline, Progress, TopicPartition};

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
    pub(super) fn new(
        assigned: &AssignedPartitions,
        pipeline: Pipeline,
        state: State,
        has_commit_timer: bool,
    ) -> Self {
        let publish = |(name, partition): (&TopicPartition, &AssignedPartition)| Published {
            view: PartitionView {
                partition: name.clone(),
                progress: None,
                committed: partition.committed(),
                lag: None,
                lead: None,
                paused: false,
                cut_offsets: partition.cut_offsets(),
                unreadable: partition.why_unreadable(),
            },
            owner: partition.owner(),
            lease: partition.lease(),
            bounds: partition.safe_bounds(),
        };
        Self {
            pipeline,
            state,
            has_commit_timer,
            partitions: assigned.iter().map(publish).collect(),
        }
    }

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

    /// Whether each one's commit is at its watermark, with no record beyond that which may have finished.
    pub fn is_committed(&self) -> bool {
        self.views().iter().all(|PartitionView { progress, committed, .. }| {
            progress
                .is_none_or(|it| *committed == Some(it.watermark.offset) && it.watermark == it.read)
        })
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
