//! The memory for queued outputs, and how it slows the partitions down.
//!
//! Outputs that a write can take free their memory by themselves, so while there are too many of
//! them, no record starts. Outputs that are held back wait for other records. While there are too
//! many of those, their partitions start only the records before them.

use super::output_queue::Selection;
use super::partition::Partition;
use super::pool::MemoryPool;
use super::{Owner, Pipeline};
use crate::marks::{Mark, mark, mark_if};
use crate::{Delivery, Outputs, RefusedRecord};

/// The queued outputs of all partitions.
pub(super) struct OutputMemory {
    /// Their part of the budget. It is 0 if no outputs are used.
    size: usize,
    /// The bytes that a write can take.
    pub(super) writable: usize,
    pub(super) held_back: usize,
    /// A write is due from so many writable bytes on.
    due_at: usize,
    /// No record starts from so many writable bytes on.
    full_at: usize,
    /// Whether a write is in flight, whose end will wake the driver anyway.
    pub(super) is_writing: bool,
}

impl OutputMemory {
    pub(super) const UNUSED: Self = Self {
        size: 0,
        writable: 0,
        held_back: 0,
        due_at: usize::MAX,
        full_at: usize::MAX,
        is_writing: false,
    };

    pub(super) fn is_used(&self) -> bool {
        self.size > 0
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.writable >= self.full_at
    }

    /// Replaces one partition's writable and held-back bytes. Returns whether to wake the driver.
    #[inline]
    pub(super) fn change(&mut self, before: (usize, usize), now: (usize, usize)) -> bool {
        self.writable = self.writable - before.0 + now.0;
        self.held_back = self.held_back - before.1 + now.1;
        now.0 > before.0 && self.writable >= self.due_at && !self.is_writing
    }
}

impl Pipeline {
    /// Makes every record finish through its outputs, which get a third of the memory. Returns the
    /// most bytes for one write. No partition may be owned yet.
    pub(crate) fn use_outputs(&mut self, writes_at_once: bool) -> usize {
        let size = (self.limits.memory_budget / 3).max(4);
        self.memory = MemoryPool::new(self.limits.memory_budget.saturating_sub(size).max(1));
        let due_at = if writes_at_once { 1 } else { size / 4 };
        self.outputs = OutputMemory { size, due_at, full_at: size / 4 * 3, ..OutputMemory::UNUSED };
        self.restrict_workers();
        size / 2
    }

    /// Whether these ownerships have enough outputs for a write to begin without a timer.
    pub(crate) fn is_write_due(&self, owners: impl Iterator<Item = Owner>) -> bool {
        let OutputMemory { writable, due_at, .. } = self.outputs;
        let entries = owners.filter_map(|owner| Some(&self.partitions[self.index(owner)?]));
        let is_due = writable >= due_at
            && entries.map(|entry| entry.output_bytes.0).sum::<usize>() >= due_at;
        mark_if(writable >= due_at && !is_due, Mark::OutputsOfOtherPartitions);
        is_due
    }

    /// Whether records wait because outputs are not written fast enough.
    pub(crate) fn are_outputs_full(&self) -> bool {
        self.outputs.is_full()
    }

    pub(crate) fn output_memory(&self) -> usize {
        self.outputs.writable + self.outputs.held_back
    }

    /// An ownership's records for a write of about `most_bytes`. The partitions share the write as
    /// they share the writable outputs.
    pub(crate) fn select(&self, owner: Owner, most_bytes: usize, only_tried: bool) -> Selection {
        let Some(partition) = self.lock(owner) else { return Selection::default() };
        let share = match self.outputs.writable {
            all if all <= most_bytes && self.outputs.held_back == 0 => usize::MAX,
            all => {
                let part = partition.outputs.bytes as f64 / all.max(1) as f64;
                ((most_bytes as f64 * part.min(1.0)) as usize).max(1)
            }
        };
        partition.outputs.select(share, only_tried)
    }

    /// Gives each selected record's offset, outputs and bytes, for a write.
    pub(crate) fn take_selected(
        &mut self,
        owner: Owner,
        selection: &Selection,
        add: impl FnMut(i64, Outputs, usize),
    ) {
        if let Some(index) = self.index(owner) {
            self.update_in_plan(index, |partition| partition.outputs.take(selection, add));
        }
    }

    /// Ends the planning of a write, and limits the partitions that hold outputs back.
    pub(crate) fn write_planned(&mut self, is_writing: bool) {
        self.outputs.is_writing = is_writing;
        let is_limited = self.outputs.held_back >= self.outputs.size / 4;
        let holding =
            self.partitions.iter().filter(|(_, it)| it.output_bytes.1 > 0 || it.is_limited);
        for index in Vec::from_iter(holding.map(|(index, _)| index)) {
            self.partitions[index].is_limited = is_limited;
            self.update_in_plan(index, |partition| {
                let from = partition.outputs.held_back.from;
                partition.outputs.start_below = from.filter(|_| is_limited);
                // Records that were read again can be ready ahead of earlier ones that have joined no lane.
                if partition.outputs.start_below.is_some() {
                    mark(Mark::HeldOutputs);
                    partition.lanes.join_fresh(&mut partition.window);
                }
                // The held-back records may be what fills the memory that a parked lane waits for.
                partition.catch_up.is_due |=
                    from.is_some() && std::mem::take(&mut partition.catch_up.waits);
            });
        }
    }

    /// Takes in the results of an ownership's part of a write. Returns the records that were refused.
    pub(crate) fn outputs_written<'a>(
        &mut self,
        owner: Owner,
        deliveries: impl Iterator<Item = (i64, &'a Delivery)>,
    ) -> Vec<RefusedRecord> {
        let Some(index) = self.index(owner) else { return Vec::new() };
        self.update(index, |partition| partition.outputs_written(deliveries))
    }

    pub(crate) fn write_ended(&mut self) {
        self.outputs.is_writing = false;
    }

    /// A drained partition wakes the driver at each update, and a plan would then follow a plan.
    fn update_in_plan(&mut self, index: usize, change: impl FnOnce(&mut Partition)) {
        let had_wakeup = self.wakeup;
        self.update(index, change);
        self.wakeup =
            had_wakeup || !self.catch_ups_due.is_empty() || !self.resolve_steps.is_empty();
    }
}
