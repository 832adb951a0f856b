//! The member's interface for records: the driver puts them in, and the workers run them.

use std::time::Instant;

use super::{Claim, Member, Notice};
use crate::fetch::{Next, Read};
use crate::{
    Admitted, Batch, BatchLimits, Owner, PartitionTable, RecordId, Room, Settlement, Started,
    TopicPartition,
};

/// # For the driver
impl Member {
    /// How much may be read for an ownership now. After `None`, read again when the ownership
    /// shows in [`take_resumable`](Self::take_resumable) or in a new fetch.
    pub fn room(&mut self, owner: Owner) -> Option<Room> {
        if self.is_fetching(owner) { self.pipeline.room(owner) } else { None }
    }

    /// The room for an ownership's records that the fetcher would otherwise throw away.
    pub fn spare_room(&self, owner: Owner) -> Option<Room> {
        self.pipeline.spare_room(owner).filter(|_| self.is_fetching(owner))
    }

    /// Whether an ownership must give up its fetched bytes, when another lacks memory for a fetch.
    pub fn should_free_fetched(&self, owner: Owner) -> bool {
        self.pipeline.should_free_fetched(owner)
    }

    /// Takes in what the fetcher read for an ownership.
    pub fn admit(&mut self, owner: Owner, read: Read, now: Instant) {
        let Some(partition) = self.partition(owner).cloned() else { return };
        for slab in read.slabs {
            match self.pipeline.admit(owner, slab) {
                Admitted::Yes => {}
                Admitted::CheckpointDisproved(offset) => {
                    self.notify(Notice::CheckpointDisproved(partition.clone()));
                    self.void_markers(&partition, offset, now);
                    self.pipeline.request_wakeup();
                }
                Admitted::Diverged => return self.verify(&partition, now),
            }
        }
        match read.next {
            Next::End(offset) => self.pipeline.advance(owner, offset),
            Next::NeedsRoom(bytes) => self.pipeline.want_room(owner, bytes),
            Next::OutOfRange if self.partition(owner).is_some() => self.verify(&partition, now),
            _ => {}
        }
    }

    /// The ownerships that were full and have room again.
    pub fn take_resumable(&mut self) -> Vec<Owner> {
        self.pipeline.take_resumable()
    }

    /// The partition of an ownership, unless that has ended.
    pub fn partition(&self, owner: Owner) -> Option<&TopicPartition> {
        self.pipeline.partition(owner)
    }

    fn is_fetching(&self, owner: Owner) -> bool {
        let claim = self.partition(owner).and_then(|partition| self.claims.get(partition));
        claim.is_some_and(Claim::is_fetching)
    }
}

/// # For the workers
impl Member {
    /// The number of slots that could be given work now. It may be too high, never too low.
    #[inline]
    pub fn startable(&self) -> usize {
        self.pipeline.startable()
    }

    /// Takes a slot, and a record to run in it.
    #[inline]
    pub fn start(&mut self) -> Option<Started> {
        self.pipeline.start()
    }

    /// Takes a slot and a batch to run in it, if a batch is due.
    pub fn start_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Batch> {
        self.pipeline.start_batch(limits, now)
    }

    /// Reports what became of a record, and returns whether that counted.
    #[inline]
    pub fn settle(&mut self, record: RecordId, settlement: Settlement) -> bool {
        self.pipeline.settle(record, settlement)
    }

    /// Does the same for each record of a batch's current part, and moves on to its next part.
    pub fn settle_part(&mut self, batch: &mut Batch, settlements: &[Settlement]) -> Vec<bool> {
        self.pipeline.settle_part(batch, settlements)
    }

    /// The partitions, through which a worker can go from one record to the next.
    pub fn table(&self) -> &PartitionTable {
        self.pipeline.table()
    }

    /// Takes note of a record that was finished through the table.
    #[inline]
    pub fn refresh(&mut self, owner: Owner) {
        self.pipeline.refresh(owner);
    }

    /// Gives a slot back.
    #[inline]
    pub fn free_slot(&mut self) {
        self.pipeline.free_slot();
    }

    /// Whether a call since the last one has given the driver something to do.
    #[inline]
    pub fn take_wakeup(&mut self) -> bool {
        self.pipeline.take_wakeup()
    }
}
