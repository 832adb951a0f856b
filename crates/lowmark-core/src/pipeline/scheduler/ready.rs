//! Which partition gets the next free slot.
//!
//! The partitions are dealt into shards, one for each of the runtime's threads. A worker with a quick
//! handler prefers its thread's shard, so that a partition's state stays in one core's cache.

use std::collections::{BTreeMap, BTreeSet};

use super::priorities::{Priorities, Topic};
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
    topic: Topic,
}

/// For each shard, a queue for each kind of attempt.
type Queues = Vec<[BTreeSet<Rank>; 2]>;

/// The partitions that have records to start, by their indexes in the scheduler.
pub(super) struct ReadyPartitions {
    /// Those of each of the priorities' classes.
    queues: Vec<Queues>,
    priorities: Priorities,
    partitions: Vec<Known>,
    /// For each kind, the partitions in its queues.
    ready: [usize; 2],
    turns: u64,
    last_probed: [usize; 2],
}

impl ReadyPartitions {
    pub(super) fn new(shards: usize, weights: &BTreeMap<String, u32>) -> Self {
        let priorities = Priorities::new(weights);
        Self {
            queues: vec![vec![Default::default(); shards]; priorities.classes()],
            priorities,
            partitions: Vec::new(),
            ready: [0; 2],
            turns: 0,
            last_probed: [0; 2],
        }
    }

    /// The shard of the partition or the thread with this number.
    pub(super) fn shard_of(&self, number: usize) -> usize {
        number % self.queues[0].len()
    }

    /// For each kind of attempt, whether any partition has one ready.
    pub(super) fn kinds(&self) -> [bool; 2] {
        self.ready.map(|partitions| partitions > 0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ready == [0; 2]
    }

    /// The lowest load among the partitions that have first attempts ready. While topics of several priorities have, it
    /// is 0, so that each slot is given out anew.
    pub(super) fn least_load(&self) -> Option<usize> {
        let mut firsts = self.queues.iter().filter_map(|queues| first(queues, AttemptKind::First));
        firsts.next().map(|rank| if firsts.next().is_some() { 0 } else { rank.load })
    }

    pub(super) fn add(&mut self, index: usize, topic: &str) {
        if self.partitions.len() <= index {
            self.partitions.resize(index + 1, Known::default());
        }
        let rank = Rank { index, ..Rank::default() };
        self.partitions[index] =
            Known { rank, has_work: [false; 2], topic: self.priorities.topic(topic) };
    }

    pub(super) fn set(&mut self, index: usize, has_work: [bool; 2], load: usize) {
        let known = self.partitions[index];
        self.replace(Known { rank: Rank { load, ..known.rank }, has_work, ..known });
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.set(index, [false; 2], 0);
    }

    /// Counts records that have started in a partition against its topic's priority.
    pub(super) fn count_starts(&mut self, index: usize, records: usize) {
        if self.queues.len() > 1 {
            let is_ready =
                |class: usize| self.queues[class].iter().flatten().any(|it| !it.is_empty());
            self.priorities.count_starts(self.partitions[index].topic.class, records, is_ready);
        }
    }

    /// Chooses, in the topics whose turn it is, the partition with the lowest load, and among those the one that has waited longest. It
    /// chooses within `shard`, if that has work and no other partition goes without.
    pub(super) fn choose(&mut self, kind: AttemptKind, shard: Option<usize>) -> Option<usize> {
        let queues = match &self.queues[..] {
            [only] => only,
            all => &all[self.priorities.choose(|class| first(&all[class], kind).is_some())?],
        };
        let first = first(queues, kind)?;
        let can_wait = first.load > 0 && self.turns - first.served < MOST_TURNS_MISSED;
        let shard = shard.filter(|_| can_wait).map(|shard| &queues[shard]);
        let chosen = shard.and_then(|shard| shard[kind as usize].first().copied()).unwrap_or(first);
        self.turns += 1;
        let rank = Rank { served: self.turns, load: chosen.load + 1, ..chosen };
        self.replace(Known { rank, ..self.partitions[chosen.index] });
        Some(chosen.index)
    }

    /// Chooses the partitions in turn, whatever their load and whatever is chosen for the other kind.
    pub(super) fn choose_for_probe(&mut self, kind: AttemptKind) -> Option<usize> {
        let (last, all) = (&mut self.last_probed[kind as usize], self.partitions.len());
        let mut indexes = (1..=all).map(|step| (*last + step) % all);
        *last = indexes.find(|&index| self.partitions[index].has_work[kind as usize])?;
        Some(*last)
    }

    fn replace(&mut self, new: Known) {
        let (index, shard) = (new.rank.index, self.shard_of(new.rank.index));
        let old = std::mem::replace(&mut self.partitions[index], new);
        let is_ready = [old, new].map(|it| it.has_work != [false; 2]);
        self.priorities.change(new.topic, [old.rank.load, new.rank.load], is_ready);
        for (kind, queue) in self.queues[new.topic.class][shard].iter_mut().enumerate() {
            if (old.rank, old.has_work[kind]) != (new.rank, new.has_work[kind]) {
                self.ready[kind] -= usize::from(old.has_work[kind] && queue.remove(&old.rank));
                self.ready[kind] += usize::from(new.has_work[kind] && queue.insert(new.rank));
            }
        }
    }

    pub(super) fn verify(&self) {
        for kind in 0..2 {
            let queued: usize = self.queues.iter().flatten().map(|shard| shard[kind].len()).sum();
            let known = self.partitions.iter().filter(|it| it.has_work[kind]).count();
            assert_eq!([queued, known], [self.ready[kind]; 2]);
        }
    }
}

fn first(queues: &Queues, kind: AttemptKind) -> Option<Rank> {
    queues.iter().filter_map(|shard| shard[kind as usize].first()).min().copied()
}
