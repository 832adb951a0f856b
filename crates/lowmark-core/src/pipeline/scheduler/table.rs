//! The owned partitions, and what follows from their last reports alone.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use ::slab::Slab as Arena;

use crate::TopicPartition;
use crate::pipeline::ids::Owner;
use crate::pipeline::partition::{Backlog, Partition, Summary};
use crate::pipeline::sync::Mutex;
use crate::pipeline::ticket::Counters;

pub(in crate::pipeline) type SharedPartition = Arc<Mutex<Partition>>;

/// What the scheduler knows of a partition without its lock.
pub(in crate::pipeline) struct Entry {
    pub(in crate::pipeline) name: TopicPartition,
    pub(in crate::pipeline) owner: Owner,
    pub(in crate::pipeline) partition: SharedPartition,
    /// The name of its second fetch.
    pub(in crate::pipeline) second_fetch: Option<Owner>,
    /// The workers that have a turn at it.
    pub(super) turns: usize,
    /// Its records in the open batch.
    pub(super) batched: usize,
    summary: Summary,
}

impl Entry {
    pub(in crate::pipeline) fn summary(&self) -> &Summary {
        &self.summary
    }
}

#[derive(Default)]
pub(in crate::pipeline) struct PartitionTable {
    entries: Arena<Entry>,
    /// Each partition's first timer.
    timers: BTreeSet<(Instant, Owner)>,
    /// How many partitions have records that run or can start.
    busy: usize,
    /// Changes whenever a report shows that a handler has succeeded.
    successes: u8,
    /// The totals of the ownerships that have ended.
    past_counters: Counters,
    generation: u32,
}

impl PartitionTable {
    pub(super) fn insert(
        &mut self,
        name: TopicPartition,
        new: impl FnOnce(Owner) -> Partition,
    ) -> Owner {
        let owner = Owner::new(self.entries.vacant_key(), self.next_generation());
        self.entries.insert(Entry {
            name,
            owner,
            partition: Arc::new(Mutex::new(new(owner))),
            second_fetch: None,
            turns: 0,
            batched: 0,
            summary: Summary::default(),
        });
        owner
    }

    /// Its last summary must be that of a released partition.
    pub(super) fn remove(&mut self, owner: Owner, counters: Counters) {
        self.entries.remove(owner.index());
        self.past_counters += counters;
    }

    pub(in crate::pipeline) fn next_generation(&mut self) -> u32 {
        self.generation = self.generation.wrapping_add(1);
        self.generation
    }

    pub(in crate::pipeline) fn get(&self, owner: Owner) -> Option<&Entry> {
        self.at(owner.index()).filter(|entry| entry.owner == owner)
    }

    pub(in crate::pipeline) fn get_mut(&mut self, owner: Owner) -> Option<&mut Entry> {
        self.entries.get_mut(owner.index()).filter(|entry| entry.owner == owner)
    }

    /// The partition with this index, of whichever ownership.
    pub(in crate::pipeline) fn at(&self, index: usize) -> Option<&Entry> {
        self.entries.get(index)
    }

    pub(in crate::pipeline) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    pub(in crate::pipeline) fn owners(&self) -> Vec<Owner> {
        self.iter().map(|entry| entry.owner).collect()
    }

    /// Returns the summary that it replaces, unless it has a later one or the ownership has ended.
    pub(super) fn replace_summary(&mut self, owner: Owner, new: Summary) -> Option<Summary> {
        let entry = self.get_mut(owner).filter(|entry| entry.summary.serial < new.serial)?;
        let old = std::mem::replace(&mut entry.summary, new);
        let is_busy = |it: Summary| usize::from(it.has_work.contains(&true) || it.running > 0);
        self.busy = self.busy - is_busy(old) + is_busy(new);
        self.successes = self.successes.wrapping_add((old.succeeded < new.succeeded).into());
        if old.timeout != new.timeout {
            old.timeout.into_iter().for_each(|at| _ = self.timers.remove(&(at, owner)));
            self.timers.extend(new.timeout.map(|at| (at, owner)));
        }
        Some(old)
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// The partitions whose first timers are due.
    pub(super) fn due(&self, now: Instant) -> Vec<Owner> {
        self.timers.iter().take_while(|(at, _)| *at <= now).map(|&(_, owner)| owner).collect()
    }

    /// It locks each partition in turn.
    pub(super) fn backlog(&self) -> Backlog {
        self.iter().map(|entry| entry.partition.lock().backlog()).sum()
    }

    pub(super) fn busy(&self) -> usize {
        self.busy
    }

    pub(in crate::pipeline) fn successes(&self) -> u8 {
        self.successes
    }

    pub(in crate::pipeline) fn past_counters(&self) -> Counters {
        self.past_counters
    }

    pub(super) fn verify(&self) {
        assert_eq!(self.timers.len(), self.iter().filter_map(|it| it.summary.timeout).count());
        self.iter().for_each(|entry| entry.partition.lock().verify(&entry.summary));
    }
}

impl Index<usize> for PartitionTable {
    type Output = Entry;

    fn index(&self, index: usize) -> &Entry {
        &self.entries[index]
    }
}

impl IndexMut<usize> for PartitionTable {
    fn index_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }
}
