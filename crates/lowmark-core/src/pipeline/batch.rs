//! Gathering records into batches, and bisecting a batch that fails.

use std::time::{Duration, Instant};

use super::partition::Partition;
use super::window::Place;
use super::{Pipeline, Settlement, Started};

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

    /// Adds up to `most` of a partition's records. Returns `false` if the next one did not fit.
    fn take_from(&mut self, partition: &mut Partition, most: usize, limits: &BatchLimits) -> bool {
        let mut follower = None;
        self.records.reserve(most.min(partition.window.unfinished()));
        for _ in 0..most {
            let Some(id) = follower.or_else(|| partition.take()) else { break };
            let size = partition.window.record(id).size();
            if !self.records.is_empty() && self.bytes + size > limits.bytes {
                partition.put_back(id);
                return false;
            }
            follower = partition.window.cell(id).next;
            partition.occupy(id, Place::Batched);
            self.records.push(partition.started(id));
            self.bytes += size;
        }
        true
    }
}

/// Records that share a slot. They run as one part, or as several after a bisection.
pub struct Batch {
    /// The part to run now is last. Each is sorted by partition and offset.
    parts: Vec<Vec<Started>>,
}

impl Batch {
    /// The records to run now; none when the batch is done.
    pub fn part(&mut self) -> &mut [Started] {
        self.parts.last_mut().map_or(&mut [], Vec::as_mut_slice)
    }

    /// Takes the records out, if they are all in one part.
    pub(super) fn take_if_whole(&mut self) -> Option<Vec<Started>> {
        if self.parts.len() == 1 { self.parts.pop() } else { None }
    }

    /// Splits the current part in two, the older half first.
    pub fn bisect(&mut self) {
        if let Some(mut older) = self.parts.pop() {
            let newer = older.split_off(older.len() / 2);
            self.parts.extend([newer, older].into_iter().filter(|part| !part.is_empty()));
        }
    }
}

impl Pipeline {
    /// Gathers what is ready. If that makes a batch, takes a slot for it.
    pub fn start_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Batch> {
        if self.busy_slots >= self.limits.concurrency {
            return None;
        }
        self.gather(limits, now);
        if !self.open_batch.due {
            return None;
        }
        let mut part = std::mem::take(&mut self.open_batch).records;
        part.sort_by_key(|started| (started.id.owner, started.attempt.offset()));
        for run in part.chunk_by(same_owner) {
            let entry = &mut self.partitions[run[0].id.owner.index as usize];
            entry.batched = 0;
            let window = &mut entry.partition.0.lock().window;
            run.iter().for_each(|it| window.cell_mut(it.id.index).place = Place::Running);
        }
        self.busy_slots += 1;
        Some(Batch { parts: vec![part] })
    }

    /// Settles the current part, with one settlement for each record, and moves on to the next part.
    /// Returns for each settlement whether it counted.
    pub fn settle_part(&mut self, batch: &mut Batch, settlements: &[Settlement]) -> Vec<bool> {
        let part = batch.parts.pop().unwrap_or_default();
        assert_eq!(part.len(), settlements.len());
        let mut counted = Vec::with_capacity(part.len());
        for run in part.chunk_by(same_owner) {
            let Some(index) = self.index(run[0].id.owner) else {
                counted.resize(counted.len() + run.len(), false);
                continue;
            };
            let run = run.iter().zip(&settlements[counted.len()..]);
            self.update(index, |partition| {
                counted
                    .extend(run.map(|(it, &settlement)| partition.settle(it.id.index, settlement)));
            });
        }
        // What was taken back must leave the later parts now, before another slot can start it.
        batch.parts.retain_mut(|part| {
            part.retain(|&Started { id: record, .. }| {
                self.lock(record.owner)
                    .is_some_and(|p| p.window.cell(record.index).place == Place::Running)
            });
            !part.is_empty()
        });
        counted
    }

    /// Each partition in turn gives all that it has ready, so that its lock is taken once.
    fn gather(&mut self, limits: &BatchLimits, now: Instant) {
        let mut batch = std::mem::take(&mut self.open_batch);
        let (was_empty, mut has_space) = (batch.records.is_empty(), true);
        while has_space && batch.records.len() < limits.records && self.has_token() {
            let Some(index) = self.next_partition() else { break };
            let before = batch.records.len();
            let most = (limits.records - before).min(self.tokens());
            has_space = self.update(index, |partition| batch.take_from(partition, most, limits));
            self.partitions[index].batched += batch.records.len() - before;
            self.spend_tokens(batch.records.len() - before);
        }
        if was_empty && !batch.records.is_empty() {
            batch.deadline = Some(now + limits.linger);
        }
        if !has_space || batch.records.len() >= limits.records || batch.bytes >= limits.bytes {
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
            && self.queue.first().is_none()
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

fn same_owner(a: &Started, b: &Started) -> bool {
    a.id.owner == b.id.owner
}
