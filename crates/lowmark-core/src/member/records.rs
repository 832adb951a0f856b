//! The member's interface for records: the driver puts them in, and the workers run them.

use std::time::{Duration, Instant};

use super::assigned::Unreadable;
use super::end::Cut;
use super::{AssignedPartition, Member, Notice};
use crate::fetch::{Next, Read};
use crate::marks::{Mark, mark};
use crate::{
    Admitted, BatchLimits, Owner, PartitionTable, RecordId, Room, Settlement, Started,
    TopicPartition,
};

/// The wait before a batch that could not be decoded is fetched again.
const UNREADABLE_RETRY: Duration = Duration::from_secs(10);

/// # For the driver
impl Member {
    /// How much may be read from a fetch now. After `None`, read again when the fetch shows in
    /// [`take_resumable`](Self::take_resumable) or is started again. Ask for the second fetches first.
    pub fn room(&mut self, fetch: Owner) -> Option<Room> {
        let owner = self.pipeline.owner_of(fetch).filter(|&owner| self.is_fetching(owner))?;
        match fetch == owner {
            true if self.is_at_end(owner) => None,
            true => self.pipeline.room(owner),
            false => self.pipeline.catch_up_room(owner),
        }
    }

    /// The room for an ownership's records that the fetcher would otherwise throw away.
    pub fn spare_room(&self, owner: Owner) -> Option<Room> {
        let is_read =
            self.is_fetching(owner) && !self.is_at_end(owner) && !self.pipeline.is_closed();
        self.pipeline.spare_room(owner).filter(|_| is_read)
    }

    /// Whether an ownership must give up its fetched bytes, when another lacks memory for a fetch.
    pub fn should_free_fetched(&self, owner: Owner) -> bool {
        owner.is_catch_up() || self.pipeline.should_free_fetched(owner)
    }

    /// Takes in what the fetcher has read.
    pub fn admit(&mut self, fetch: Owner, read: Read, now: Instant) {
        let Some((owner, partition)) =
            self.pipeline.owner_of(fetch).zip(self.partition(fetch).cloned())
        else {
            return;
        };
        if self.assigned.get(&partition).and_then(AssignedPartition::owner) != Some(owner) {
            return;
        }
        self.pipeline.note_time(now);
        self.note_readability(fetch, &partition, &read, now);
        if fetch == owner {
            self.admit_first(owner, &partition, read, now);
        } else {
            self.admit_again(owner, &partition, read, now);
        }
        if !self.pipeline.missing(owner).is_empty() {
            mark(Mark::RecordsMissing);
            self.check_position(&partition, now);
        }
    }

    fn note_readability(
        &mut self,
        fetch: Owner,
        partition: &TopicPartition,
        read: &Read,
        now: Instant,
    ) {
        let Some(ownership) =
            self.assigned.get_mut(partition).and_then(AssignedPartition::ownership_mut)
        else {
            return;
        };
        let is_catch_up = fetch.is_catch_up();
        if let Next::Unreadable(why) = &read.next {
            mark(Mark::Unreadable);
            let (why, retry_at) = (why.as_str().into(), now + UNREADABLE_RETRY);
            ownership.unreadable = Some(Unreadable { why, is_catch_up, retry_at });
        } else if !read.slabs.is_empty() || matches!(read.next, Next::End(_)) {
            ownership.unreadable.take_if(|it| it.is_catch_up == is_catch_up);
        }
    }

    fn admit_first(&mut self, owner: Owner, partition: &TopicPartition, read: Read, now: Instant) {
        let Cut { read, reaches_end } =
            self.end.cut(partition, &self.assigned[partition], &self.pipeline, read);
        let has_records = !read.slabs.is_empty();
        for slab in read.slabs {
            match self.pipeline.admit(owner, slab) {
                Admitted::Yes => {}
                Admitted::CheckpointDisproved(offset) => {
                    self.notify(Notice::CheckpointDisproved(partition.clone()));
                    mark(Mark::CheckpointDisproved);
                    self.void_markers(partition, offset, now);
                    self.pipeline.request_wakeup();
                }
                Admitted::Diverged => return self.check_position(partition, now),
                Admitted::Untrusted(why) => return self.distrust_lanes(partition, why, now),
            }
        }
        match read.next {
            Next::End(offset) => self.pipeline.advance(owner, offset),
            Next::NeedsRoom(bytes) => self.pipeline.want_room(owner, bytes),
            Next::OutOfRange => self.check_position(partition, now),
            _ => {}
        }
        if reaches_end {
            self.assigned[partition].stop_at_end(owner);
        } else if has_records {
            self.skip_restored_span(partition, now);
        }
    }

    /// The fetches that had no room, and now have.
    pub fn take_resumable(&mut self) -> Vec<Owner> {
        self.pipeline.take_resumable()
    }

    /// The partition of a fetch, unless that has ended.
    pub fn partition(&self, fetch: Owner) -> Option<&TopicPartition> {
        self.pipeline.partition(self.pipeline.owner_of(fetch)?)
    }

    fn is_at_end(&self, owner: Owner) -> bool {
        let assigned = self.settings.end.and_then(|_| self.assigned.get(self.partition(owner)?));
        assigned.is_some_and(AssignedPartition::is_at_end)
    }

    fn is_fetching(&self, owner: Owner) -> bool {
        let assigned = self.partition(owner).and_then(|partition| self.assigned.get(partition));
        assigned.is_some_and(|assigned| assigned.is_fetching() && assigned.owner() == Some(owner))
    }
}

/// # For the workers
impl Member {
    /// The number of slots that could be given work now. It may be too high, never too low.
    #[inline]
    pub fn startable(&self) -> usize {
        self.pipeline.startable()
    }

    /// Says that the time is `now` or later. Call it before [`start`](Self::start).
    #[inline]
    pub fn note_time(&mut self, now: Instant) {
        self.pipeline.note_time(now);
    }

    /// Takes a slot, and a record to run in it.
    #[inline]
    pub fn start(&mut self) -> Option<Started> {
        self.pipeline.start()
    }

    /// Takes a slot and a batch to run in it, if a batch is due.
    pub fn start_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Vec<Started>> {
        self.pipeline.start_batch(limits, now)
    }

    /// Reports what became of a record, and returns whether that counted.
    #[inline]
    pub fn settle(&mut self, record: RecordId, settlement: Settlement) -> bool {
        self.pipeline.settle(record, settlement)
    }

    /// The same, for a record that may have outputs.
    #[inline]
    pub fn settle_with_outputs(&mut self, record: &Started, settlement: Settlement) -> bool {
        self.pipeline.settle_with(record.id, settlement, &record.outputs)
    }

    /// Does the same for each record of a batch.
    pub fn settle_batch(&mut self, batch: &[Started], settlements: &[Settlement]) -> Vec<bool> {
        self.pipeline.settle_batch(batch, settlements)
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
