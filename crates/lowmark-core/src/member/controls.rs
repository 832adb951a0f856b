//! The member's interface for the user: what can be changed at run time, and what can be seen.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::{AssignedPartition, Member};
use crate::{
    Counters, LogBounds, Order, Owner, PartitionTable, Progress, RecordId, TopicPartition,
};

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

/// The assigned partitions. Their progress is added without the member, so that a long list does
/// not keep the workers from it.
pub struct Assignment {
    table: PartitionTable,
    partitions: Vec<(PartitionView, Option<Owner>, Option<LogBounds>)>,
}

impl Assignment {
    /// The state of each partition.
    pub fn views(self) -> Vec<PartitionView> {
        let complete = |(view, owner, bounds): (_, Option<Owner>, Option<LogBounds>)| {
            let progress = owner.and_then(|owner| self.table.progress(owner));
            let both = progress.zip(bounds);
            PartitionView {
                progress,
                // The read position may have passed the end that was last described.
                lag: both.map(|(p, log)| (log.end.max(p.read.offset) - p.watermark.offset) as u64),
                lead: both.map(|(p, log)| (p.watermark.offset - log.start).max(0) as u64),
                ..view
            }
        };
        self.partitions.into_iter().map(complete).collect()
    }
}

/// The figures of all partitions together.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The number of slots.
    pub concurrency: usize,
    /// The slots in use.
    pub busy_slots: usize,
    /// The bytes that the decoded records and the queued outputs count against the budget.
    pub memory: usize,
    /// The queued outputs' part of those.
    pub output_memory: usize,
    /// Whether no record starts until outputs are written.
    pub are_outputs_full: bool,
}

/// # Changes
impl Member {
    /// Pauses or resumes every partition, also those assigned later.
    pub fn set_all_paused(&mut self, paused: bool) {
        self.pipeline.set_all_paused(paused);
    }

    /// Pauses or resumes some partitions, assigned or not.
    pub fn set_paused(&mut self, partitions: Vec<TopicPartition>, paused: bool) {
        self.pipeline.set_paused(partitions, paused);
    }

    /// Changes the number of slots. Work that runs is left to finish.
    pub fn set_concurrency(&mut self, concurrency: usize) {
        self.pipeline.set_concurrency(concurrency);
    }

    /// Limits the number of slots, whatever is set now or later.
    pub fn cap_concurrency(&mut self, most: usize) {
        self.pipeline.cap_concurrency(most);
    }

    /// Ends every back-off and deferral.
    pub fn retry_now(&mut self) {
        self.pipeline.retry_now();
        self.pipeline.request_wakeup();
    }

    /// Keeps the text of a failure, for a record whose settlement has just counted and left it unfinished.
    pub fn note_error(&self, record: RecordId, text: &Arc<str>) {
        self.pipeline.note_error(record, text);
    }

    /// Says what the wall clock shows at `now`. Call it before the first event, and then now and again.
    pub fn set_clock(&mut self, now: Instant, wall: SystemTime) {
        self.pipeline.set_clock(now, wall);
    }

    /// Notes how many finished offsets a partition's checkpoint had no room for.
    pub fn set_cut_offsets(&mut self, partition: &TopicPartition, offsets: u64) {
        if let Some(assigned) = self.assigned.get_mut(partition) {
            assigned.cut_offsets = offsets;
        }
    }

    /// Starts no more records. Any thread may call it ahead of
    /// [`Event::Shutdown`](super::Event::Shutdown), which waits for the driver.
    pub fn stop_starting(&mut self) {
        self.pipeline.close();
    }
}

/// # Status
impl Member {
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

    /// Whether it commits without being asked.
    pub fn has_commit_timer(&self) -> bool {
        self.settings.commit_interval.is_some()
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

    /// The assigned partitions that have parked lanes.
    pub fn with_parked_lanes(&self) -> Vec<TopicPartition> {
        let is_parked = |assigned: &AssignedPartition| {
            assigned.owner().and_then(|it| self.pipeline.first_parked(it))
        };
        let parked = self.assigned.iter().filter(|(_, assigned)| is_parked(assigned).is_some());
        parked.map(|(partition, _)| partition.clone()).collect()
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
                paused: self.pipeline.is_paused(partition),
                cut_offsets: assigned.cut_offsets,
                unreadable: assigned.unreadable().map(|it| it.why.clone()),
            };
            let start = |log: LogBounds| log.start.max(assigned.tombstones_from.unwrap_or(0));
            (
                view,
                assigned.owner(),
                assigned.bounds.map(|log| LogBounds { start: start(log), ..log }),
            )
        };
        Assignment {
            table: self.table().clone(),
            partitions: self.assigned.iter().map(view).collect(),
        }
    }

    /// The slots and the memory.
    pub fn usage(&self) -> Usage {
        Usage {
            concurrency: self.pipeline.limits().concurrency,
            busy_slots: self.pipeline.busy_slots(),
            memory: self.pipeline.memory() + self.pipeline.output_memory(),
            output_memory: self.pipeline.output_memory(),
            are_outputs_full: self.pipeline.are_outputs_full(),
        }
    }

    /// The totals since the member was made.
    pub fn counters(&self) -> Counters {
        self.pipeline.counters()
    }
}
