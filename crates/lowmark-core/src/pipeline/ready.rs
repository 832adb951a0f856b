//! Whether the next slot goes to a first attempt or to a retry, and of which partition.

use super::chunk::Cell;
use super::queue::PartitionQueue;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum AttemptKind {
    #[default]
    First,
    Retry,
}

impl AttemptKind {
    pub(super) const ALL: [Self; 2] = [Self::First, Self::Retry];

    #[inline]
    pub(super) fn of(cell: &Cell) -> Self {
        if cell.is_retry() { Self::Retry } else { Self::First }
    }
}

/// The partitions that have records to start. While both kinds of attempt are ready, each gets half
/// of the slots and half of the starts at least, and so half of a rate limit.
#[derive(Default)]
pub(super) struct ReadyPartitions {
    queues: [PartitionQueue; 2],
    /// For each kind, the records that are in slots or in the open batch.
    running: [usize; 2],
    /// The retries less the first attempts that have started by turns.
    balance: isize,
}

impl ReadyPartitions {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queues.iter().all(|queue| queue.first().is_none())
    }

    #[inline]
    pub(super) fn first(&self, kind: AttemptKind) -> Option<usize> {
        self.queues[kind as usize].first()
    }

    pub(super) fn has_first_attempts(&self, partition: usize) -> bool {
        self.queues[AttemptKind::First as usize].contains(partition)
    }

    #[inline]
    pub(super) fn queue(&mut self, kind: AttemptKind) -> &mut PartitionQueue {
        &mut self.queues[kind as usize]
    }

    pub(super) fn remove(&mut self, partition: usize) {
        self.queues.iter_mut().for_each(|queue| queue.remove(partition));
    }

    #[inline]
    pub(super) fn change_running(&mut self, before: [usize; 2], after: [usize; 2]) {
        self.running = [0, 1].map(|kind| self.running[kind] - before[kind] + after[kind]);
    }

    /// The kind whose turn it is, unless nothing is ready.
    #[inline]
    pub(super) fn next_kind(&self, busy_slots: usize, concurrency: usize) -> Option<AttemptKind> {
        // A slot can hold a batch, so a kind's slots are estimated from its part of the records.
        let has_half_of_the_slots = |kind: AttemptKind| {
            let (own, all) = (self.running[kind as usize], self.running[0] + self.running[1]);
            own > 0 && 2 * busy_slots as u128 * own as u128 >= concurrency as u128 * all as u128
        };
        Some(match AttemptKind::ALL.map(|kind| self.first(kind).is_some()) {
            [false, false] => return None,
            [true, false] => AttemptKind::First,
            [false, true] => AttemptKind::Retry,
            _ if has_half_of_the_slots(AttemptKind::Retry) => AttemptKind::First,
            _ if has_half_of_the_slots(AttemptKind::First) => AttemptKind::Retry,
            _ if self.balance > 0 => AttemptKind::First,
            _ => AttemptKind::Retry,
        })
    }

    /// Counts records that have started. They count only against a kind that is waiting, and a kind
    /// that goes out of turn, because the other has its slots, owes nothing for it.
    #[inline]
    pub(super) fn count_starts(&mut self, kind: AttemptKind, records: usize) {
        match kind {
            AttemptKind::First if self.balance > 0 => self.balance -= records as isize,
            AttemptKind::Retry if self.balance <= 0 && self.first(AttemptKind::First).is_some() => {
                self.balance += records as isize;
            }
            _ => {}
        }
    }
}
