//! Giving records to slots, and taking their results.

use std::cmp::Reverse;
use std::time::Instant;

use super::partition::RunState;
use super::rate::Rate;
use super::window::Place;
use super::{Pipeline, RecordId, Started};

/// How a record came to be finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The handler returned `Ok`.
    Succeeded,
    /// The user's policy skipped it.
    Skipped,
    /// The dead-letter topic acknowledged it.
    DeadLettered,
}

/// What becomes of a started record. Unless it is finished, the later records of its lane in the
/// same batch are taken back too, and their settlements are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// It is finished.
    Finished(Outcome),
    /// It failed, and runs again from this time on.
    Retry(Instant),
    /// It failed, and keeps its lane until it is settled again: after its dead letter or its
    /// marker is written.
    Hold,
    /// It failed, and does not run again in this ownership.
    Stop,
    /// Its attempt was cancelled, and does not count.
    PutBack,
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
    /// Failed attempts that are to be repeated.
    pub retries: u64,
}

impl Pipeline {
    /// The number of slots that could be given work now. It may be too high, never too low.
    #[inline]
    pub fn startable(&self) -> usize {
        let has_work = self.open_batch.is_due() || self.queue.first().is_some() && self.has_token();
        if has_work { self.limits.concurrency.saturating_sub(self.busy_slots) } else { 0 }
    }

    /// The slots in use.
    pub fn busy_slots(&self) -> usize {
        self.busy_slots
    }

    /// Takes a slot and a record to run in it: the lowest ready offset of the partition with the
    /// fewest running.
    pub fn start(&mut self) -> Option<Started> {
        if self.busy_slots >= self.limits.concurrency || !self.has_token() {
            return None;
        }
        let record = self.take()?;
        self.occupy(record, Place::Running);
        self.busy_slots += 1;
        Some(self.partitions[record.owner.index as usize].started(record.index))
    }

    /// Gives a slot back, once the handler's future has been dropped.
    #[inline]
    pub fn free_slot(&mut self) {
        self.busy_slots -= 1;
    }

    /// Reports what became of a record. Returns whether the settlement counted: it does not after
    /// the record was taken back, or its ownership was aborted.
    pub fn settle(&mut self, record: RecordId, settlement: Settlement) -> bool {
        let RecordId { owner, index: id } = record;
        let Some(partition) = self.get_mut(owner) else { return false };
        match partition.window.cell(id).place {
            // An earlier record of its lane failed in the same batch, so this one was taken back. Its
            // own attempt failed too, and counts.
            Place::Waiting if matches!(settlement, Settlement::Retry(_)) => {
                partition.count_failure(id);
                return false;
            }
            Place::Waiting | Place::Batched => return false,
            Place::Running => {}
            Place::Held => partition.held -= 1,
        }
        let counts = partition.state != RunState::Aborted;
        match settlement {
            _ if !counts => partition.recall(id),
            Settlement::Finished(outcome) => {
                partition.finish(id);
                *match outcome {
                    Outcome::Succeeded => &mut self.counters.succeeded,
                    Outcome::Skipped => &mut self.counters.skipped,
                    Outcome::DeadLettered => &mut self.counters.dead_lettered,
                } += 1;
            }
            Settlement::PutBack => partition.put_back(id),
            Settlement::Retry(_) | Settlement::Hold | Settlement::Stop => {
                partition.count_failure(id);
                partition.recall(id);
                if settlement == Settlement::Hold {
                    partition.occupy(id, Place::Held);
                    partition.held += 1;
                } else if let Settlement::Retry(at) = settlement {
                    self.wakeup |= self.retries.peek().is_none_or(|first| at < first.0.0);
                    self.retries.push(Reverse((at, record)));
                    self.counters.retries += 1;
                }
            }
        }
        self.refresh(owner.index as usize);
        counts
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        let retry = self.retries.peek().map(|first| first.0.0);
        let refill = self.rate.as_ref().and_then(Rate::timeout);
        [retry, refill, self.open_batch.timeout()].into_iter().flatten().min()
    }

    /// Ends the back-offs and the linger that are due, and refills the rate limit.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&Reverse((_, record))) = self.retries.peek().filter(|first| first.0.0 <= now)
        {
            self.retries.pop();
            let partition = &mut self.partitions[record.owner.index as usize];
            partition.lanes.make_ready(&partition.window, record.index);
            self.refresh(record.owner.index as usize);
        }
        if let Some(rate) = &mut self.rate {
            rate.refill(now);
        }
        self.open_batch.handle_timeout(now);
    }

    #[inline]
    pub(super) fn has_token(&self) -> bool {
        self.rate.as_ref().is_none_or(Rate::has_token)
    }

    /// Finds the next record. The caller occupies it or puts it back.
    pub(super) fn take(&mut self) -> Option<RecordId> {
        loop {
            let index = self.queue.first()?;
            let partition = &mut self.partitions[index];
            if let Some(id) = partition.lanes.take(&mut partition.window) {
                return Some(RecordId { owner: partition.owner, index: id });
            }
            self.refresh(index);
        }
    }

    pub(super) fn occupy(&mut self, record: RecordId, place: Place) {
        let index = record.owner.index as usize;
        self.served += 1;
        self.partitions[index].last_served = self.served;
        self.partitions[index].occupy(record.index, place);
        self.wakeup |= self.rate.as_mut().is_some_and(Rate::spend);
        self.refresh(index);
    }
}
