//! The partitions as they are reached without the [`Pipeline`](super::Pipeline), and so without the
//! lock around it: by a worker with a quick handler, by the status and by the metrics.
//!
//! Whoever holds a partition's lock takes no other lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::chunk::Place;
use super::partition::Partition;
use super::ready::AttemptKind;
use super::{Outcome, Owner, Progress, Settlement, Started, Stuck};

/// The owned partitions. Clones share them.
#[derive(Clone, Default)]
pub struct PartitionTable(Arc<Table>);

#[derive(Default)]
struct Table {
    partitions: DashMap<Owner, PartitionHandle, RandomState>,
    /// Set while only the pipeline may start records: under a rate limit or rules of lanes, with
    /// outputs, and while more slots are in use than the concurrency allows.
    is_restricted: AtomicBool,
}

/// One partition with its lock.
#[derive(Clone)]
pub struct PartitionHandle(pub(super) Arc<Mutex<Partition>>);

/// The result of [`PartitionTable::finish_and_continue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continued {
    /// The record is finished, and the slot holds the partition's next record.
    Started,
    /// The record is finished, and the pipeline must be told with
    /// [`refresh`](super::Pipeline::refresh).
    Finished,
    /// Nothing was done. The record must be settled with the pipeline.
    Refused,
}

impl PartitionTable {
    /// How far an ownership has come, unless it has ended.
    pub fn progress(&self, owner: Owner) -> Option<Progress> {
        // The table's entry stays locked, so that the ownership cannot end meanwhile.
        self.0.partitions.get(&owner).map(|partition| partition.0.lock().progress())
    }

    /// Notes which records run now, to find those that run for long. Call it about once a second.
    pub fn sample_running(&self, now: Instant) {
        self.0.partitions.iter().for_each(|partition| partition.0.lock().sample_running(now));
    }

    /// Each partition's oldest records that have failed, or have been running for long.
    pub fn stuck(&self, now: Instant) -> Vec<Stuck> {
        self.0.partitions.iter().flat_map(|partition| partition.0.lock().stuck(now)).collect()
    }

    /// Finishes a record whose handler has succeeded, and replaces it with the next record of the
    /// same partition. `cached` saves a worker the lookup while it stays with one partition.
    ///
    /// It starts a record only if that changes nothing that the pipeline keeps track of: the
    /// partition's running records of each kind, its memory, and whether it must be read again.
    #[inline]
    pub fn finish_and_continue(
        &self,
        cached: &mut Option<(Owner, PartitionHandle)>,
        record: &mut Started,
    ) -> Continued {
        if self.0.is_restricted.load(Ordering::Relaxed) {
            return Continued::Refused;
        }
        let owner = record.id.owner;
        if cached.as_ref().is_none_or(|(known, _)| *known != owner) {
            *cached = self.0.partitions.get(&owner).map(|partition| (owner, partition.clone()));
        }
        let Some((_, partition)) = cached else { return Continued::Refused };
        let mut partition = partition.0.lock();
        if !partition.may_start() {
            return Continued::Refused;
        }
        let (bytes, retries) = (partition.window.bytes(), partition.in_slots[1]);
        partition.finish(record.id.index, Outcome::Succeeded);
        if (partition.window.bytes(), partition.in_slots[1]) != (bytes, retries)
            || partition.catch_up.is_due
            || partition.has_work(AttemptKind::Retry)
        {
            return Continued::Finished;
        }
        let Some(id) = partition.take(AttemptKind::First) else { return Continued::Finished };
        if partition.needs_refill() {
            partition.put_back(id);
            return Continued::Finished;
        }
        partition.occupy(id, Place::Running);
        record.id.index = id;
        partition.window.replace_attempt(id, &mut record.attempt);
        Continued::Started
    }

    /// Finishes a batch whose handler has succeeded. Returns the ownerships that the pipeline must be told
    /// of with [`refresh`](super::Pipeline::refresh), and for each record whether it counted.
    pub fn finish_batch(&self, records: &[Started]) -> (Vec<Owner>, Vec<bool>) {
        let (mut owners, mut counted) = (Vec::new(), Vec::with_capacity(records.len()));
        for run in records.chunk_by(|a, b| a.id.owner == b.id.owner) {
            let Some(partition) = self.0.partitions.get(&run[0].id.owner) else {
                counted.resize(counted.len() + run.len(), false);
                continue;
            };
            let mut partition = partition.0.lock();
            let settle =
                |it: &Started| partition.settle(it.id.index, Settlement::SUCCEEDED, &it.outputs);
            counted.extend(run.iter().map(settle));
            owners.push(run[0].id.owner);
        }
        (owners, counted)
    }

    pub(super) fn insert(&self, partition: Partition) -> PartitionHandle {
        let owner = partition.owner;
        let handle = PartitionHandle(Arc::new(Mutex::new(partition)));
        self.0.partitions.insert(owner, handle.clone());
        handle
    }

    pub(super) fn remove(&self, owner: Owner) {
        self.0.partitions.remove(&owner);
    }

    /// Every worker reads the flag for every record, so it is written only when it changes.
    #[inline]
    pub(super) fn restrict(&self, is_restricted: bool) {
        if self.0.is_restricted.load(Ordering::Relaxed) != is_restricted {
            self.0.is_restricted.store(is_restricted, Ordering::Relaxed);
        }
    }
}
