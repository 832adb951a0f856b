//! The records in memory: which run next, which are finished, and how many more may be read.

mod batch;
mod dispatch;
mod intake;
mod lanes;
mod partition;
mod queue;
mod rate;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Instant;

use ::slab::Slab as Arena;

use self::batch::OpenBatch;
pub use self::batch::{Batch, BatchLimits};
pub use self::dispatch::{Counters, Outcome, Settlement};
pub use self::intake::Room;
use self::lanes::Lanes;
pub use self::partition::Started;
use self::partition::{Partition, RunState};
use self::queue::PartitionQueue;
use self::rate::Rate;
pub use self::window::Admitted;
use self::window::{Id, Window};
use crate::{Order, Position, Span, TopicPartition};

/// Names one ownership of a partition. It is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    index: u32,
    generation: u32,
}

/// Names a started record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    owner: Owner,
    index: Id,
}

impl RecordId {
    pub(crate) fn owner(self) -> Owner {
        self.owner
    }
}

/// The settings of a [`Pipeline`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What a lane is.
    pub order: Order,
    /// The number of slots.
    pub concurrency: usize,
    /// The bytes of slabs that may be held, shared evenly among the partitions.
    pub memory_budget: usize,
    /// The most attempts to start per second.
    pub rate: Option<u32>,
}

/// How far one ownership has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The lowest unfinished offset, or else the read position.
    pub watermark: Position,
    /// Where reading goes on.
    pub read: Position,
    /// The unfinished records in memory.
    pub buffered: usize,
    /// Those of them that are with a worker or on their way to the dead-letter topic.
    pub running: usize,
    /// Those of them that have failed.
    pub failing: usize,
    /// Whether reading waits for room.
    pub full: bool,
    /// The record that holds the watermark.
    pub oldest: Option<Oldest>,
}

/// The record that holds a watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oldest {
    /// Its timestamp; negative if it has none.
    pub timestamp: i64,
    /// Its failed attempts.
    pub failures: u32,
}

/// The unfinished records of all owned partitions, and the slots that run them.
pub struct Pipeline {
    limits: Limits,
    partitions: Arena<Partition>,
    generation: u32,
    queue: PartitionQueue,
    /// How many partitions have records that run or can start.
    busy_partitions: usize,
    /// Counts the records that have started, to tell which partition has waited longest.
    served: u64,
    busy_slots: usize,
    most_slots: usize,
    rate: Option<Rate>,
    retries: BinaryHeap<Reverse<(Instant, RecordId)>>,
    open_batch: OpenBatch,
    /// Whether a partition is paused, unless it is among the exceptions.
    paused: bool,
    pause_exceptions: BTreeSet<TopicPartition>,
    closed: bool,
    counters: Counters,
    /// Partitions that were full and have room again.
    resumable: Vec<Owner>,
    /// Whether the driver has something to do.
    wakeup: bool,
}

impl Pipeline {
    /// A pipeline with no partitions.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            partitions: Arena::new(),
            generation: 0,
            queue: PartitionQueue::default(),
            busy_partitions: 0,
            served: 0,
            busy_slots: 0,
            most_slots: usize::MAX,
            rate: limits.rate.map(Rate::new),
            retries: BinaryHeap::new(),
            open_batch: OpenBatch::default(),
            paused: false,
            pause_exceptions: BTreeSet::new(),
            closed: false,
            counters: Counters::default(),
            resumable: Vec::new(),
            wakeup: false,
        }
    }

    /// The settings in force.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Begins an ownership at `start`. Records in `restored` will not run.
    pub fn own(&mut self, name: TopicPartition, start: Position, restored: Vec<Span>) -> Owner {
        self.generation = self.generation.wrapping_add(1);
        let index = self.partitions.vacant_key() as u32;
        let owner = Owner { index, generation: self.generation };
        self.partitions.insert(Partition {
            paused: self.is_paused(&name),
            name,
            owner,
            state: if self.closed { RunState::Draining } else { RunState::Open },
            window: Window::new(start, restored),
            lanes: Lanes::new(self.limits.order),
            running: 0,
            held: 0,
            failing: 0,
            last_served: 0,
            full: None,
            is_busy: false,
        });
        owner
    }

    /// Starts no more records of an ownership, not even in the short batch of a shutdown.
    pub fn drain(&mut self, owner: Owner) {
        if self.get(owner).is_some_and(|partition| partition.state != RunState::Aborted) {
            self.set_state(owner, RunState::Draining);
        }
    }

    /// Cancels an ownership's records. No later result moves its watermark.
    pub fn abort(&mut self, owner: Owner) {
        if let Some(partition) = self.get(owner) {
            partition.window.cancel();
            self.set_state(owner, RunState::Aborted);
        }
    }

    /// Ends an ownership, and frees its records.
    pub fn release(&mut self, owner: Owner) {
        if self.get(owner).is_some() {
            self.abort(owner);
            let released = self.partitions.remove(owner.index as usize);
            self.busy_partitions -= usize::from(released.is_busy);
            self.retries.retain(|Reverse((_, record))| record.owner != owner);
            self.resume_all();
        }
    }

    /// Drains every ownership, present and future. A short batch still goes out.
    pub fn close(&mut self) {
        self.closed = true;
        self.open_batch.flush();
        for (index, partition) in &mut self.partitions {
            if partition.state == RunState::Open {
                partition.state = RunState::Draining;
                self.queue.remove(index);
            }
        }
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Pauses or resumes everything, also what is assigned later.
    pub fn set_all_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.pause_exceptions.clear();
        self.apply_pauses();
    }

    /// Pauses or resumes some partitions, owned or not.
    pub fn set_paused(&mut self, names: Vec<TopicPartition>, paused: bool) {
        for name in names {
            if paused == self.paused {
                self.pause_exceptions.remove(&name);
            } else {
                self.pause_exceptions.insert(name);
            }
        }
        self.apply_pauses();
    }

    /// Whether a partition is paused.
    pub fn is_paused(&self, name: &TopicPartition) -> bool {
        self.paused != self.pause_exceptions.contains(name)
    }

    /// Changes the number of slots. Work that runs is left to finish.
    pub fn set_concurrency(&mut self, concurrency: usize) {
        self.limits.concurrency = concurrency.min(self.most_slots);
    }

    /// Limits the number of slots, whatever is set now or later.
    pub fn cap_concurrency(&mut self, most: usize) {
        self.most_slots = most;
        self.set_concurrency(self.limits.concurrency);
    }

    /// How far an ownership has come, unless it has ended.
    pub fn progress(&self, owner: Owner) -> Option<Progress> {
        let partition @ Partition { window, failing, .. } = self.get(owner)?;
        Some(Progress {
            watermark: window.position(window.watermark()),
            read: window.position(window.read()),
            buffered: window.unfinished(),
            running: partition.draining(),
            failing: *failing,
            full: partition.full.is_some(),
            oldest: window.oldest().map(|id| Oldest {
                timestamp: window.record(id).timestamp,
                failures: window.cell(id).failures,
            }),
        })
    }

    /// The first `most` spans that an ownership has finished from its watermark on.
    pub fn finished(&self, owner: Owner, most: usize) -> Vec<Span> {
        self.get(owner).map_or_else(Vec::new, |partition| partition.window.finished(most))
    }

    /// The partition of an ownership, unless that has ended.
    pub fn partition(&self, owner: Owner) -> Option<&TopicPartition> {
        Some(&self.get(owner)?.name)
    }

    /// Makes the next [`take_wakeup`](Self::take_wakeup) return `true`.
    pub(crate) fn request_wakeup(&mut self) {
        self.wakeup = true;
    }

    /// Whether, since the last call, room appeared, a drain ended or the next timeout moved closer.
    #[inline]
    pub fn take_wakeup(&mut self) -> bool {
        std::mem::take(&mut self.wakeup)
    }

    fn get(&self, owner: Owner) -> Option<&Partition> {
        self.partitions.get(owner.index as usize).filter(|partition| partition.owner == owner)
    }

    fn get_mut(&mut self, owner: Owner) -> Option<&mut Partition> {
        self.partitions.get_mut(owner.index as usize).filter(|partition| partition.owner == owner)
    }

    fn set_state(&mut self, owner: Owner, state: RunState) {
        self.remove_from_batch(owner);
        self.partitions[owner.index as usize].state = state;
        self.refresh(owner.index as usize);
    }

    fn apply_pauses(&mut self) {
        let states: Vec<_> =
            self.partitions.iter().map(|(_, p)| (p.owner, self.is_paused(&p.name))).collect();
        for (owner, paused) in states {
            if paused {
                self.remove_from_batch(owner);
            }
            self.partitions[owner.index as usize].paused = paused;
            self.refresh(owner.index as usize);
        }
    }

    /// Updates a partition's place in the queue after a change, and wakes the driver if the
    /// partition has finished draining or has room again.
    fn refresh(&mut self, index: usize) {
        let partition = &mut self.partitions[index];
        self.busy_partitions -= usize::from(partition.is_busy);
        let has_work = partition.has_work();
        partition.is_busy = has_work || partition.running > 0;
        self.busy_partitions += usize::from(partition.is_busy);
        if has_work {
            self.queue.set(index, partition.running, partition.last_served);
        } else {
            self.queue.remove(index);
            self.wakeup |= partition.state != RunState::Open && partition.draining() == 0;
        }
        if partition.full.is_some() {
            self.check_room(index);
        }
    }
}
