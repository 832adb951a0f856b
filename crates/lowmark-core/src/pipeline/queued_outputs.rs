//! The queued outputs of all partitions, as the driver plans writes of them.

use super::ids::Owner;
use super::locks::Locks;
use super::partition::Selection;
use super::scheduler::{Entry, MemoryPool, OutputMemory};
use crate::marks::{Mark, mark_if};

/// The pipeline as the driver's writes see it.
#[derive(Clone, Copy)]
pub(crate) struct QueuedOutputs<'a>(pub(super) &'a Locks);

impl QueuedOutputs<'_> {
    /// Makes every record finish through its outputs, which get a third of the memory. Returns the
    /// most bytes for one write. No partition may be owned yet.
    pub(crate) fn enable(self, writes_at_once: bool) -> usize {
        let budget = self.0.limits.memory_budget;
        let size = (budget / 3).max(4);
        self.0.schedule(|scheduler| {
            scheduler.memory = MemoryPool::new(budget.saturating_sub(size).max(1));
            scheduler.outputs = OutputMemory::new(size, writes_at_once);
        });
        size / 2
    }

    /// Whether these ownerships have enough outputs for a write to begin without a timer.
    pub(crate) fn is_write_due(self, owners: impl Iterator<Item = Owner>) -> bool {
        self.0.look(|scheduler| {
            if !scheduler.outputs.is_write_due() {
                return false;
            }
            let entries = owners.filter_map(|owner| scheduler.partitions.get(owner));
            let is_due =
                scheduler.outputs.is_enough(entries.map(|it| it.summary().outputs.writable).sum());
            mark_if(!is_due, Mark::OutputsOfOtherPartitions);
            is_due
        })
    }

    /// An ownership's records for a write of about `most_bytes`.
    pub(crate) fn select(self, owner: Owner, most_bytes: usize, only_tried: bool) -> Selection {
        let share = self.0.look(|scheduler| {
            let own = scheduler.partitions.get(owner)?.summary().outputs;
            Some(scheduler.outputs.share_of_write(own, most_bytes))
        });
        let share = if most_bytes == usize::MAX { Some(most_bytes) } else { share };
        let select = |share| self.0.read(owner, |it| it.select_outputs(share, only_tried));
        share.and_then(select).unwrap_or_default()
    }

    /// Ends the planning of a write, and limits the partitions that hold outputs back.
    pub(crate) fn write_planned(self, is_writing: bool) {
        self.0.schedule(|scheduler| {
            scheduler.outputs.set_writing(is_writing);
            let is_limited = scheduler.outputs.holds_back_too_much();
            let is_concerned =
                |it: &&Entry| it.summary().outputs.held_back > 0 || it.summary().is_limited;
            for owner in
                Vec::from_iter(scheduler.partitions.iter().filter(is_concerned).map(|it| it.owner))
            {
                scheduler.update(owner, |partition| partition.limit_starts(is_limited));
            }
        });
    }

    pub(crate) fn write_ended(self) {
        self.0.schedule(|scheduler| scheduler.outputs.set_writing(false));
    }
}
