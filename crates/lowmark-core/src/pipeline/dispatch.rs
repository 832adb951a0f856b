//! Giving records to slots, and taking their results.

use std::ops::AddAssign;
use std::time::Instant;

use super::chunk::Place;
use super::rate::Rate;
use super::ready::AttemptKind;
use super::{Pipeline, RecordId, Started};
use crate::Outputs;

/// How a record came to be finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The handler returned `Ok`.
    Succeeded,
    /// The user's policy skipped it.
    Skipped,
    /// The dead-letter topic acknowledged it.
    DeadLettered,
    /// A later record of its key stands for it, under `latest_only`.
    Superseded,
}

/// What becomes of a started record, as [`decide`](crate::decide) says it. Unless it is finished, the
/// later records of its lane in the same batch are taken back with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// It is finished.
    Finished(Outcome),
    /// It failed, and runs again from this time on.
    Retry(Instant),
    /// Its batch failed as a whole, and runs again from this time on. That is not its own failure.
    RetryBatch(Instant),
    /// Its batch runs again from this time on in two halves, which wait for slots, pauses and the rate
    /// limit as any others do. The attempt does not count.
    Halve(Instant),
    /// It runs again from this time on, and its attempt does not count.
    Defer(Instant),
    /// It failed, and keeps its lane until it is settled again: after its dead letter or its
    /// marker is written.
    Hold,
    /// It failed, and does not run again in this ownership.
    Stop,
    /// It runs again when it is its turn, and its attempt does not count.
    PutBack,
}

impl Settlement {
    /// Its handler returned `Ok`.
    pub const SUCCEEDED: Self = Self::Finished(Outcome::Succeeded);
}

/// Totals since the pipeline was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Records whose handler returned `Ok`.
    pub succeeded: u64,
    /// Records that were skipped.
    pub skipped: u64,
    /// Records that the dead-letter topic acknowledged.
    pub dead_lettered: u64,
    /// Records that finished with a later one of their lane, and did not run.
    pub superseded: u64,
    /// Attempts that the handler deferred.
    pub deferrals: u64,
    /// Failed attempts that are to be repeated.
    pub retries: u64,
    /// Records that were dropped from memory when their lanes were parked.
    pub parked: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.succeeded += other.succeeded;
        self.skipped += other.skipped;
        self.dead_lettered += other.dead_lettered;
        self.superseded += other.superseded;
        self.deferrals += other.deferrals;
        self.retries += other.retries;
        self.parked += other.parked;
    }
}

impl Pipeline {
    /// The number of slots that could be given work now. It may be too high, never too low.
    #[inline]
    pub fn startable(&self) -> usize {
        let has_work = self.open_batch.is_due() || !self.ready.is_empty() && self.has_token();
        if has_work { self.limits.concurrency.saturating_sub(self.busy_slots) } else { 0 }
    }

    /// The slots in use.
    pub fn busy_slots(&self) -> usize {
        self.busy_slots
    }

    /// Takes a slot and a record to run in it: of the kind of attempt whose turn it is, the lowest
    /// ready offset of the partition with the fewest running.
    pub fn start(&mut self) -> Option<Started> {
        if self.busy_slots >= self.limits.concurrency || !self.has_token() {
            return None;
        }
        loop {
            let kind = self.ready.next_kind(self.busy_slots, self.limits.concurrency)?;
            let index = self.next_partition(kind)?;
            let started = self.update(index, |partition| {
                let id = partition.take(kind)?;
                partition.occupy(id, Place::Running);
                partition.count_start(id);
                Some(partition.started(id))
            });
            if started.is_some() {
                self.busy_slots += 1;
                self.count_starts(kind, 1);
                return started;
            }
        }
    }

    /// Gives a slot back, once the handler's future has been dropped.
    #[inline]
    pub fn free_slot(&mut self) {
        self.busy_slots -= 1;
        self.restrict_workers();
    }

    /// Reports what became of a record. Returns whether the settlement counted: it does not after
    /// the record was taken back, or its ownership was aborted.
    pub fn settle(&mut self, record: RecordId, settlement: Settlement) -> bool {
        self.settle_with(record, settlement, &Outputs::default())
    }

    /// The same, for a record that has outputs. If it is finished, that counts once they are written.
    pub fn settle_with(&mut self, record: RecordId, how: Settlement, outputs: &Outputs) -> bool {
        let Some(index) = self.index(record.owner) else { return false };
        self.update(index, |partition| partition.settle(record.index, how, outputs))
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        let mut totals = self.counters;
        self.partitions.iter().for_each(|(_, entry)| totals += entry.partition.0.lock().counters);
        totals
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        let retry = self.retries.first().map(|&(at, _)| at);
        let refill = self.rate.as_ref().and_then(Rate::timeout);
        [retry, refill, self.open_batch.timeout(), self.reclaim.paused_until]
            .into_iter()
            .flatten()
            .min()
    }

    /// Ends the back-offs and the linger that are due, refills the rate limit, and frees memory.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.note_time(now);
        while let Some(&(_, index)) = self.retries.first().filter(|&&(at, _)| at <= now) {
            self.update(index, |partition| partition.end_backoffs(now));
        }
        if let Some(rate) = &mut self.rate {
            rate.refill(now);
        }
        self.open_batch.handle_timeout(now);
        self.reclaim(now);
    }

    #[inline]
    pub(super) fn has_token(&self) -> bool {
        self.tokens() > 0
    }

    /// How many records the rate limit and the queued outputs let start now.
    #[inline]
    pub(super) fn tokens(&self) -> usize {
        if self.outputs.is_full() { 0 } else { self.rate.as_ref().map_or(usize::MAX, Rate::tokens) }
    }

    #[inline]
    pub(super) fn count_starts(&mut self, kind: AttemptKind, records: usize) {
        self.ready.count_starts(kind, records);
        self.wakeup |= records > 0 && self.rate.as_mut().is_some_and(|rate| rate.spend(records));
    }

    /// The partition whose turn it is. It goes behind those that have as many running records.
    #[inline]
    pub(super) fn next_partition(&mut self, kind: AttemptKind) -> Option<usize> {
        let index = self.ready.first(kind)?;
        self.served += 1;
        self.partitions[index].last_served = self.served;
        Some(index)
    }
}
