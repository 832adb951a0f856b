//! The records in memory: which run next, which are finished, and how many more may be read.

mod batch;
mod dispatch;
mod intake;
mod lanes;
mod partition;
mod rate;
mod turns;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Instant;

use ::slab::Slab as Arena;

use self::batch::Gathering;
pub use self::batch::{Batch, BatchLimits};
pub use self::dispatch::{Counters, Outcome, Verdict};
pub use self::intake::Room;
use self::lanes::Lanes;
pub use self::partition::Started;
use self::partition::{Partition, Stage};
use self::rate::Rate;
use self::turns::Turns;
pub use self::window::Admitted;
use self::window::{Id, Window};
use crate::{Order, Position, Span, TopicPartition};

/// Names one ownership of a partition. It is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    index: u32,
    generation: u32,
}

/// Names a started record within its ownership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    owner: Owner,
    id: Id,
}

impl Ticket {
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
    turns: Turns,
    /// How many partitions have records that run or can start.
    busy_partitions: usize,
    served: u64,
    busy_slots: usize,
    most_slots: usize,
    rate: Option<Rate>,
    retries: BinaryHeap<Reverse<(Instant, Ticket)>>,
    gathering: Gathering,
    /// Whether a partition is paused, unless it is among the exceptions.
    paused: bool,
    pause_exceptions: BTreeSet<TopicPartition>,
    closed: bool,
    counters: Counters,
    /// Partitions that were full and have room again.
    roomy: Vec<Owner>,
    attention: bool,
}

impl Pipeline {
    /// A pipeline with no partitions.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            partitions: Arena::new(),
            generation: 0,
            turns: Turns::default(),
            busy_partitions: 0,
            served: 0,
            busy_slots: 0,
            most_slots: usize::MAX,
            rate: limits.rate.map(Rate::new),
            retries: BinaryHeap::new(),
            gathering: Gathering::default(),
            paused: false,
            pause_exceptions: BTreeSet::new(),
            closed: false,
            counters: Counters::default(),
            roomy: Vec::new(),
            attention: false,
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
            stage: if self.closed { Stage::Draining } else { Stage::Open },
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

    /// Starts no more records of an ownership.
    pub fn drain(&mut self, owner: Owner) {
        if self.get(owner).is_some_and(|partition| partition.stage == Stage::Open) {
            self.set_stage(owner, Stage::Draining);
        }
    }

    /// Cancels an ownership's records. No later result moves its watermark.
    pub fn abort(&mut self, owner: Owner) {
        if let Some(partition) = self.get(owner) {
            partition.window.cancel();
            self.set_stage(owner, Stage::Aborted);
        }
    }

    /// Ends an ownership, and frees its records.
    pub fn release(&mut self, owner: Owner) {
        if self.get(owner).is_some() {
            self.abort(owner);
            let released = self.partitions.remove(owner.index as usize);
            self.busy_partitions -= usize::from(released.is_busy);
            self.retries.retain(|Reverse((_, ticket))| ticket.owner != owner);
            self.share_again();
        }
    }

    /// Drains every ownership, present and future. A short batch still goes out.
    pub fn close(&mut self) {
        self.closed = true;
        self.gathering.flush();
        for (index, partition) in &mut self.partitions {
            if partition.stage == Stage::Open {
                partition.stage = Stage::Draining;
                self.turns.remove(index);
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
            running: partition.awaited(),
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

    /// Whether, since the last call, room appeared, a drain ended or the next timeout moved closer.
    #[inline]
    pub fn take_attention(&mut self) -> bool {
        std::mem::take(&mut self.attention)
    }

    fn get(&self, owner: Owner) -> Option<&Partition> {
        self.partitions.get(owner.index as usize).filter(|partition| partition.owner == owner)
    }

    fn get_mut(&mut self, owner: Owner) -> Option<&mut Partition> {
        self.partitions.get_mut(owner.index as usize).filter(|partition| partition.owner == owner)
    }

    fn set_stage(&mut self, owner: Owner, stage: Stage) {
        self.ungather(owner);
        self.partitions[owner.index as usize].stage = stage;
        self.review(owner.index as usize);
    }

    fn apply_pauses(&mut self) {
        let states: Vec<_> =
            self.partitions.iter().map(|(_, p)| (p.owner, self.is_paused(&p.name))).collect();
        for (owner, paused) in states {
            if paused {
                self.ungather(owner);
            }
            self.partitions[owner.index as usize].paused = paused;
            self.review(owner.index as usize);
        }
    }

    /// Brings a partition's turn up to date after a change, and notices what the driver waits for.
    fn review(&mut self, index: usize) {
        let partition = &mut self.partitions[index];
        self.busy_partitions -= usize::from(partition.is_busy);
        let has_work = partition.has_work();
        partition.is_busy = has_work || partition.running > 0;
        self.busy_partitions += usize::from(partition.is_busy);
        if has_work {
            self.turns.set(index, partition.running, partition.last_served);
        } else {
            self.turns.remove(index);
            self.attention |= partition.stage != Stage::Open && partition.awaited() == 0;
        }
        if partition.full.is_some() {
            self.notice_room(index);
        }
    }
}
