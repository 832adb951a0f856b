//! Gathering records into batches, and halving a batch that fails.

use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use super::chunk::Place;
use super::lane_rate::BATCH_SLACK;
use super::partition::Partition;
use super::ready::AttemptKind;
use super::{Pipeline, Settlement, Started};

/// A batch that fails as a whole is halved from this failure on, though its records are retried.
const HALVE_AFTER_FAILURES: u32 = 3;

/// When a batch goes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    /// When it has this many records.
    pub records: usize,
    /// When another record would take it past this many bytes.
    pub bytes: usize,
    /// When its first record has waited this long.
    pub linger: Duration,
}

/// The batch that is being filled. Its records hold their lanes, but no slot.
#[derive(Default)]
pub(super) struct OpenBatch {
    records: Vec<Started>,
    kind: AttemptKind,
    /// The least limit of its records whose batches were halved.
    limit: Option<NonZeroU16>,
    bytes: usize,
    deadline: Option<Instant>,
    due: bool,
}

impl OpenBatch {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.due
    }

    pub(super) fn flush(&mut self) {
        self.due = !self.records.is_empty();
        self.deadline = None;
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.flush();
        }
    }

    /// How many more records it takes.
    fn space(&self, limits: &BatchLimits) -> usize {
        let most = self.limit.map_or(limits.records, |limit| usize::from(limit.get()));
        most.saturating_sub(self.records.len())
    }

    /// Adds up to `most` of a partition's records. Returns `false` if the next one did not fit.
    fn take_from(&mut self, partition: &mut Partition, most: usize, limits: &BatchLimits) -> bool {
        let mut follower = None;
        if let Some(rate) = partition.rules.as_mut().and_then(|rules| rules.rate.as_mut()) {
            rate.slack = BATCH_SLACK;
        }
        self.records.reserve(most.min(partition.window.unfinished()));
        for _ in 0..most {
            let Some(id) = follower.or_else(|| partition.take(self.kind)) else { break };
            let size = partition.window.record(id).size();
            let limit = self.limit.into_iter().chain(partition.window.cell(id).batch_limit).min();
            if !self.records.is_empty() && self.bytes + size > limits.bytes
                || limit.is_some_and(|limit| self.records.len() >= usize::from(limit.get()))
            {
                partition.put_back(id);
                return false;
            }
            self.limit = limit;
            partition.occupy(id, Place::Batched);
            partition.count_start(id);
            follower = partition.window.cell(id).next.filter(|&next| partition.may_follow(next));
            self.records.push(partition.started(id));
            self.bytes += size;
        }
        true
    }
}

impl Pipeline {
    /// Gathers what is ready. If that makes a batch, takes a slot for it. Its records are sorted by
    /// partition and offset.
    pub fn start_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Vec<Started>> {
        if self.busy_slots >= self.limits.concurrency {
            return None;
        }
        self.note_time(now);
        self.gather(limits, now);
        if !self.open_batch.due {
            return None;
        }
        let mut batch = std::mem::take(&mut self.open_batch).records;
        batch.sort_by_key(|started| (started.id.owner, started.attempt.offset()));
        for run in batch.chunk_by(same_owner) {
            let entry = &mut self.partitions[run[0].id.owner.index as usize];
            entry.batched = 0;
            let window = &mut entry.partition.0.lock().window;
            run.iter().for_each(|it| window.cell_mut(it.id.index).place = Place::Running);
        }
        self.busy_slots += 1;
        Some(batch)
    }

    /// Settles a batch, with one settlement for each record. Returns for each whether it counted.
    pub fn settle_batch(&mut self, batch: &[Started], settlements: &[Settlement]) -> Vec<bool> {
        assert_eq!(batch.len(), settlements.len());
        let has_failed = matches!(settlements[0], Settlement::RetryBatch(_) | Settlement::Halve(_));
        let is_halved = matches!(settlements[0], Settlement::Halve(_))
            || has_failed && self.keeps_failing(batch);
        let limit = half(batch).filter(|_| is_halved);
        let (mut counted, successes) = (Vec::with_capacity(batch.len()), self.successes);
        for run in batch.chunk_by(same_owner) {
            let Some(index) = self.index(run[0].id.owner) else {
                counted.resize(counted.len() + run.len(), false);
                continue;
            };
            let settlements = &settlements[counted.len()..];
            self.update(index, |partition| {
                let settle = |(it, &settlement): (&Started, _)| {
                    partition.settle(it.id.index, settlement, &it.outputs)
                };
                counted.extend(run.iter().zip(settlements).map(settle));
                for record in run.iter().filter(|_| has_failed) {
                    let cell = partition.window.cell_mut(record.id.index);
                    (cell.batch_limit, cell.successes_seen) =
                        (limit.or(cell.batch_limit), successes);
                }
            });
        }
        counted
    }

    /// Whether a batch that has failed as a whole seems to fail for a record of its own: it has failed
    /// several times, and something else has succeeded since the last time. There may be nothing else
    /// to run, so the batch with a partition's oldest record needs no such success. In an outage that
    /// adds a few batches for each partition, and not one for each record.
    fn keeps_failing(&self, batch: &[Started]) -> bool {
        batch.chunk_by(same_owner).any(|run| {
            let Some(partition) = self.lock(run[0].id.owner) else { return false };
            let oldest = partition.window.oldest();
            run.iter().map(|record| record.id.index).any(|id| {
                let cell = partition.window.cell(id);
                let first = partition.superseded_by(id).first().unwrap_or(&id);
                cell.failures >= HALVE_AFTER_FAILURES - 1
                    && (cell.successes_seen != self.successes || oldest == Some(*first))
            })
        })
    }

    /// Each partition in turn gives all that it has ready, so that its lock is taken once. First
    /// attempts and retries go in separate batches, so that a failing batch spoils no new records.
    fn gather(&mut self, limits: &BatchLimits, now: Instant) {
        let mut batch = std::mem::take(&mut self.open_batch);
        let (was_empty, mut has_space) = (batch.records.is_empty(), true);
        while has_space && batch.space(limits) > 0 && self.has_token() {
            if batch.records.is_empty() {
                let kind = self.ready.next_kind(self.busy_slots, self.limits.concurrency);
                batch.kind = kind.unwrap_or_default();
            }
            let Some(index) = self.next_partition(batch.kind) else {
                // The other kind must not wait for the linger, and nor must the half of a batch.
                has_space = self.ready.is_empty() && batch.limit.is_none();
                break;
            };
            let (before, most) = (batch.records.len(), batch.space(limits).min(self.tokens()));
            has_space = self.update(index, |partition| batch.take_from(partition, most, limits));
            self.partitions[index].batched += batch.records.len() - before;
            self.count_starts(batch.kind, batch.records.len() - before);
        }
        if was_empty && !batch.records.is_empty() {
            batch.deadline = Some(now + limits.linger);
        }
        if !has_space || batch.space(limits) == 0 || batch.bytes >= limits.bytes {
            batch.flush();
        }
        batch.handle_timeout(now);
        self.open_batch = batch;
        self.flush_if_it_cannot_grow();
        self.wakeup |= was_empty && self.open_batch.deadline.is_some();
    }

    /// Ends the linger if a partition waits for memory that only this batch can free.
    pub(super) fn flush_if_it_cannot_grow(&mut self) {
        let waits_for_batch = |index: usize| {
            let entry = &self.partitions[index];
            entry.batched > 0
                && !self.memory.has_needed_room(index)
                && entry.partition.0.lock().running == entry.batched
        };
        if self.open_batch.deadline.is_some()
            && self.ready.is_empty()
            && self.memory.waiting().any(waits_for_batch)
        {
            self.open_batch.flush();
        }
    }

    /// Takes a partition's records out of the batch that is being gathered.
    pub(super) fn remove_from_batch(&mut self, index: usize) {
        let entry = &mut self.partitions[index];
        if std::mem::take(&mut entry.batched) == 0 {
            return;
        }
        let mut partition = entry.partition.0.lock();
        for started in self.open_batch.records.extract_if(.., |it| it.id.owner == entry.owner) {
            self.open_batch.bytes -= started.attempt.record().size();
            partition.put_back(started.id.index);
        }
        if self.open_batch.records.is_empty() {
            self.open_batch = OpenBatch::default();
        }
    }
}

fn half(batch: &[Started]) -> Option<NonZeroU16> {
    NonZeroU16::new(batch.len().div_ceil(2).try_into().unwrap_or(u16::MAX))
}

fn same_owner(a: &Started, b: &Started) -> bool {
    a.id.owner == b.id.owner
}
