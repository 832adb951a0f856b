//! Packs the records of one read into slabs, as far as there is room.

use std::sync::Arc;

use lowmark_core::{NO_EPOCH, RawRecord, Room, Slab, SlabBuilder, TopicPartition};

/// One read ends after so many records or bytes, so that it keeps no thread for long.
const MOST_RECORDS: usize = 4096;
const MOST_BYTES: usize = 1 << 20;

/// A slab takes records from several batches, because many producers write batches of one record.
pub(super) struct SlabWriter {
    partition: TopicPartition,
    /// What is left. The bytes of the open slab are taken off when it is sealed.
    room: Room,
    sealed: Vec<Arc<Slab>>,
    sealed_bytes: usize,
    open: SlabBuilder,
    records: usize,
    bytes: usize,
    epoch: i32,
}

impl SlabWriter {
    pub(super) fn new(partition: TopicPartition, room: Room) -> Self {
        Self {
            partition,
            room: Room { records: room.records.min(MOST_RECORDS), ..room },
            sealed: Vec::new(),
            sealed_bytes: 0,
            open: SlabBuilder::new(0, 0),
            records: 0,
            bytes: 0,
            epoch: NO_EPOCH,
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.room.records == 0 || self.sealed_bytes >= MOST_BYTES
    }

    /// Copies a record in, or returns the room that it needs.
    #[inline]
    pub(super) fn push(&mut self, record: RawRecord<'_>, epoch: i32) -> Result<(), usize> {
        let size = record.size();
        let fits = (1..Slab::MAX_RECORDS).contains(&self.records)
            && epoch == self.epoch
            && self.bytes + size <= Slab::MAX_BYTES
            && Slab::footprint(self.records + 1, self.bytes + size) <= self.room.bytes;
        if !fits {
            self.begin(size, epoch)?;
        }
        self.open.push(record);
        self.records += 1;
        self.bytes += size;
        self.room.records = self.room.records.saturating_sub(1);
        Ok(())
    }

    pub(super) fn finish(mut self) -> Vec<Arc<Slab>> {
        self.seal();
        self.sealed
    }

    /// Starts a slab for a record of `size` bytes. It gets the capacity for as many such records as
    /// fit, and sealing gives back the rest, so each record is decoded only once.
    fn begin(&mut self, size: usize, epoch: i32) -> Result<(), usize> {
        self.seal();
        let needed = Slab::footprint(1, size);
        if needed > self.room.bytes && !self.room.empty {
            return Err(needed);
        }
        self.open = if size > Slab::MAX_BYTES / 2 {
            SlabBuilder::new(1, size)
        } else {
            let records = (Slab::MAX_BYTES / size.max(1)).min(Slab::MAX_RECORDS);
            SlabBuilder::new(records, Slab::MAX_BYTES).prefilled()
        };
        self.epoch = epoch;
        Ok(())
    }

    fn seal(&mut self) {
        if self.records == 0 {
            return;
        }
        let open = std::mem::replace(&mut self.open, SlabBuilder::new(0, 0));
        self.sealed.push(open.build(self.partition.clone(), self.epoch));
        self.sealed_bytes += self.bytes;
        self.room.bytes = self.room.bytes.saturating_sub(Slab::footprint(self.records, self.bytes));
        self.room.empty = false;
        (self.records, self.bytes) = (0, 0);
    }
}
