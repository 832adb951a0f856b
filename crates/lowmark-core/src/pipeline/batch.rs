//! Gathering records into batches, and bisecting a batch that fails.

use std::time::{Duration, Instant};

use super::window::Place;
use super::{Owner, Pipeline, RecordId, Settlement, Started};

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
    records: Vec<RecordId>,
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
        let mut part = Vec::with_capacity(self.open_batch.records.len());
        for RecordId { owner, index: id } in std::mem::take(&mut self.open_batch).records {
            let partition = &mut self.partitions[owner.index as usize];
            partition.window.cell_mut(id).place = Place::Running;
            part.push(partition.started(id));
        }
        part.sort_by_cached_key(|started| (started.id.owner, started.attempt.record().offset));
        self.busy_slots += 1;
        Some(Batch { parts: vec![part] })
    }

    /// Settles the current part, with one settlement for each record, and moves on to the next part.
    /// Returns for each settlement whether it counted.
    pub fn settle_part(&mut self, batch: &mut Batch, settlements: &[Settlement]) -> Vec<bool> {
        let part = batch.parts.pop().unwrap_or_default();
        assert_eq!(part.len(), settlements.len());
        let counted = part
            .iter()
            .zip(settlements)
            .map(|(started, &settlement)| self.settle(started.id, settlement))
            .collect();
        // What was taken back must leave the later parts now, before another slot can start it.
        batch.parts.retain_mut(|part| {
            part.retain(|&Started { id: record, .. }| {
                self.get(record.owner)
                    .is_some_and(|p| p.window.cell(record.index).place == Place::Running)
            });
            !part.is_empty()
        });
        counted
    }

    fn gather(&mut self, limits: &BatchLimits, now: Instant) {
        let mut follower = None;
        while self.open_batch.records.len() < limits.records && self.has_token() {
            let Some(record) = follower.or_else(|| self.take()) else { break };
            let partition = &mut self.partitions[record.owner.index as usize];
            let size = partition.window.record(record.index).size();
            if self.open_batch.records.is_empty() {
                self.open_batch.deadline = Some(now + limits.linger);
            } else if self.open_batch.bytes + size > limits.bytes {
                partition.put_back(record.index);
                self.refresh(record.owner.index as usize);
                return self.open_batch.flush();
            }
            follower =
                partition.window.cell(record.index).next.map(|id| RecordId { index: id, ..record });
            self.open_batch.records.push(record);
            self.open_batch.bytes += size;
            self.occupy(record, Place::Batched);
        }
        if self.open_batch.records.len() >= limits.records || self.open_batch.bytes >= limits.bytes
        {
            self.open_batch.flush();
        }
        self.open_batch.handle_timeout(now);
        self.wakeup |= self.open_batch.deadline == Some(now + limits.linger);
    }

    /// Takes an ownership's records out of the batch that is being gathered.
    pub(super) fn remove_from_batch(&mut self, owner: Owner) {
        let partition = &mut self.partitions[owner.index as usize];
        for RecordId { index: id, .. } in
            self.open_batch.records.extract_if(.., |t| t.owner == owner)
        {
            self.open_batch.bytes -= partition.window.record(id).size();
            partition.put_back(id);
        }
        if self.open_batch.records.is_empty() {
            self.open_batch = OpenBatch::default();
        }
    }
}
