//! Which partition gets the next free slot.
//!
//! The partitions are dealt into shards, one for each of the runtime's threads. A worker with a quick
//! handler prefers its thread's shard, so that a partition's state stays in one core's cache.

use std::collections::BTreeSet;

use crate::pipeline::ticket::AttemptKind;

/// A partition that has been passed over for so many turns gets the next one, whatever its shard.
const MOST_TURNS_MISSED: u64 = 256;

/// The lowest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// The slots that it has, or with batches its running records.
    load: usize,
    /// The count of all turns at its last one.
    served: u64,
    index: usize,
}

#[derive(Clone, Copy, Default)]
struct Known {
    rank: Rank,
    has_work: [bool; 2],
}

/// The partitions that have records to start, by their indexes in the scheduler.
pub(super) struct ReadyPartitions {
    /// For each shard, a queue for each kind of attempt.
    shards: Vec<[BTreeSet<Rank>; 2]>,
    partitions: Vec<Known>,
    /// For each kind, the partitions in its queues.
    ready: [usize; 2],
    turns: u64,
}

impl ReadyPartitions {
    pub(super) fn new(shards: usize) -> Self {
        Self {
            shards: vec![Default::default(); shards],
            partitions: Vec::new(),
            ready: [0; 2],
            turns: 0,
        }
    }

    /// The shard of the partition or the thread with this number.
    pub(super) fn shard_of(&self, number: usize) -> usize {
        number % self.shards.len()
    }

    /// For each kind of attempt, whether any partition has one ready.
    pub(super) fn kinds(&self) -> [bool; 2] {
        self.ready.map(|partitions| partitions > 0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ready == [0; 2]
    }

    /// The lowest load among the partitions that have first attempts ready.
    pub(super) fn least_load(&self) -> Option<usize> {
        self.first(AttemptKind::First).map(|rank| rank.load)
    }

    pub(super) fn set(&mut self, index: usize, has_work: [bool; 2], load: usize) {
        if self.partitions.len() <= index {
            self.partitions.resize(index + 1, Known::default());
        }
        let rank = Rank { load, index, ..self.partitions[index].rank };
        self.replace(Known { rank, has_work });
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.replace(Known { rank: Rank { index, ..Rank::default() }, has_work: [false; 2] });
    }

    /// Chooses the partition with the lowest load, and among those the one that has waited longest. It
    /// chooses within `shard`, if that has work and no other partition goes without.
    pub(super) fn choose(&mut self, kind: AttemptKind, shard: Option<usize>) -> Option<usize> {
        let first = self.first(kind)?;
        let can_wait = first.load > 0 && self.turns - first.served < MOST_TURNS_MISSED;
        let shard = shard.filter(|_| can_wait).map(|shard| &self.shards[shard]);
        let chosen = shard.and_then(|shard| shard[kind as usize].first().copied()).unwrap_or(first);
        self.turns += 1;
        let rank = Rank { served: self.turns, load: chosen.load + 1, ..chosen };
        self.replace(Known { rank, ..self.partitions[chosen.index] });
        Some(chosen.index)
    }

    fn first(&self, kind: AttemptKind) -> Option<Rank> {
        self.shards.iter().filter_map(|shard| shard[kind as usize].first()).min().copied()
    }

    fn replace(&mut self, new: Known) {
        let (index, shard) = (new.rank.index, self.shard_of(new.rank.index));
        let old = std::mem::replace(&mut self.partitions[index], new);
        for (kind, queue) in self.shards[shard].iter_mut().enumerate() {
            if (old.rank, old.has_work[kind]) != (new.rank, new.has_work[kind]) {
                self.ready[kind] -= usize::from(old.has_work[kind] && queue.remove(&old.rank));
                self.ready[kind] += usize::from(new.has_work[kind] && queue.insert(new.rank));
            }
        }
    }

    pub(super) fn verify(&self) {
        for kind in 0..2 {
            let queued: usize = self.shards.iter().map(|shard| shard[kind].len()).sum();
            let known = self.partitions.iter().filter(|it| it.has_work[kind]).count();
            assert_eq!([queued, known], [self.ready[kind]; 2]);
        }
    }
}
