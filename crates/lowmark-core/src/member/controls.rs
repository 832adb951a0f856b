//! The member's interface for the user: what can be changed at run time, and what can be seen.

use super::{Claim, Member};
use crate::{Counters, Order, Progress, TopicPartition};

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
    /// Watermark − log start.
    pub lead: Option<u64>,
    /// Whether the user paused it.
    pub paused: bool,
}

/// The figures of all partitions together.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The number of slots.
    pub concurrency: usize,
    /// The slots in use.
    pub busy_slots: usize,
    /// The bytes that count against the budget.
    pub memory: usize,
    /// The totals since the member was made.
    pub counters: Counters,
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
        } else if !self.joined {
            State::Starting
        } else if self.rebalance.is_some() {
            State::Rebalancing
        } else {
            State::Running
        }
    }

    /// Whether no assignment, revoke or shutdown is under way.
    pub fn is_settled(&self) -> bool {
        self.rebalance.is_none() && !self.pipeline.is_closed()
    }

    /// What a lane is.
    pub fn order(&self) -> Order {
        self.pipeline.limits().order
    }

    /// The assigned partitions.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.claims.keys().cloned().collect()
    }

    /// The state of each assigned partition.
    pub fn partitions(&self) -> Vec<PartitionView> {
        let view = |(partition, claim): (&TopicPartition, &Claim)| {
            let progress = self.progress(claim);
            let both = progress.zip(claim.bounds);
            PartitionView {
                partition: partition.clone(),
                progress,
                committed: claim.committed,
                // The read position may have passed the end that was last described.
                lag: both.map(|(p, log)| (log.end.max(p.read.offset) - p.watermark.offset) as u64),
                lead: both.map(|(p, log)| (p.watermark.offset - log.start).max(0) as u64),
                paused: self.pipeline.is_paused(partition),
            }
        };
        self.claims.iter().map(view).collect()
    }

    /// The slots, the memory and the totals.
    pub fn usage(&self) -> Usage {
        Usage {
            concurrency: self.pipeline.limits().concurrency,
            busy_slots: self.pipeline.busy_slots(),
            memory: self.pipeline.memory(),
            counters: self.pipeline.counters(),
        }
    }
}
