//! One partition's log, and each form that it had before a truncation.

use bytes::Bytes;
use fastrand::Rng;
use lowmark_core::{Position, TopicId};
use lowmark_wire::decode::AbortedTransaction;

use crate::batches::{Batch, CODECS, CONTROL, Record, TRANSACTIONAL};

#[derive(Clone)]
pub(super) struct StoredBatch {
    pub(super) last: i64,
    epoch: i32,
    base: i64,
    pub(super) bytes: Bytes,
}

/// The offset and the unique number of each record that a consumer must get.
pub(super) type Visible = Vec<(i64, u64)>;

#[derive(Default)]
pub(super) struct Log {
    pub(super) topic_id: u128,
    pub(super) leader: i32,
    pub(super) epoch: i32,
    pub(super) start: i64,
    pub(super) end: i64,
    /// The last stable offset.
    pub(super) stable: i64,
    pub(super) batches: Vec<StoredBatch>,
    /// Each with the offset of its marker.
    aborted: Vec<(AbortedTransaction, i64)>,
    /// The offsets at which no transaction is open.
    boundaries: Vec<i64>,
    pub(super) visible: Visible,
    pub(super) earlier: Vec<Visible>,
    /// Counts what may put a position outside the log.
    pub(super) resets: u32,
    pub(super) is_recreated: bool,
}

impl Log {
    pub(super) fn id(&self) -> TopicId {
        TopicId(self.topic_id)
    }

    /// Appends one plain batch, or the interleaved transactions of two producers.
    pub(super) fn append(&mut self, random: &mut Rng, value_bytes: usize, is_varied: bool) {
        self.stable = self.end;
        self.boundaries.push(self.end);
        if !is_varied || random.u8(..3) > 0 {
            self.write(random, value_bytes, is_varied, None);
            self.stable = self.end;
            return;
        }
        let mut open = [None; 2];
        for _ in 0..random.u8(1..6) {
            let producer = random.usize(..2);
            let (_, commits) = *open[producer].get_or_insert((self.end, random.bool()));
            self.write(random, value_bytes, true, Some((producer as i64, commits)));
            if random.u8(..3) == 0 {
                self.end_transaction(producer, open[producer].take());
            }
        }
        (0..2).for_each(|producer| self.end_transaction(producer, open[producer]));
        // The markers may not be replicated yet.
        if random.bool() {
            self.stable = self.end;
        }
    }

    pub(super) fn elect(&mut self, leader: i32) {
        (self.leader, self.epoch) = (leader, self.epoch + 1);
    }

    /// An unclean election.
    pub(super) fn cut(&mut self, random: &mut Rng, leader: i32) {
        let Some(&at) = random.choice(&self.boundaries).filter(|&&at| at >= self.start) else {
            return;
        };
        self.earlier.push(self.visible.clone());
        self.visible.retain(|&(offset, _)| offset < at);
        self.batches.retain(|batch| batch.last < at);
        self.aborted.retain(|&(_, marker)| marker < at);
        self.boundaries.retain(|&boundary| boundary < at);
        (self.end, self.stable, self.resets) = (at, at, self.resets + 1);
        self.elect(leader);
    }

    pub(super) fn recreate(&mut self, topic_id: u128) {
        self.earlier.push(std::mem::take(&mut self.visible));
        let (earlier, resets) = (std::mem::take(&mut self.earlier), self.resets + 1);
        *self = Self { topic_id, leader: self.leader, earlier, resets, ..Self::default() };
        self.is_recreated = true;
    }

    /// The last epoch up to this one that the leader knows, and where it ends. It knows its own, and
    /// those that have records.
    pub(super) fn end_of_epoch(&self, epoch: i32) -> Option<Position> {
        if epoch >= self.epoch {
            return (epoch == self.epoch).then_some(Position { offset: self.end, epoch });
        }
        let next = self.batches.iter().find(|batch| batch.epoch > epoch);
        let known = self.batches.iter().rfind(|batch| batch.epoch <= epoch);
        let offset = next.map_or(self.end, |batch| batch.base);
        Some(Position { offset, epoch: known.map_or(epoch, |batch| batch.epoch) })
    }

    pub(super) fn aborted_from(&self, offset: i64) -> Vec<AbortedTransaction> {
        self.aborted.iter().filter(|(_, marker)| *marker >= offset).map(|(it, _)| *it).collect()
    }

    fn write(
        &mut self,
        random: &mut Rng,
        bytes: usize,
        is_varied: bool,
        transaction: Option<(i64, bool)>,
    ) {
        let count = if is_varied { random.i64(1..5) } else { 1 };
        let mut batch = self.batch(count);
        for offset in self.end..self.end + count {
            // Compaction has removed some.
            if !is_varied || random.u8(..6) > 0 {
                let (number, size) =
                    (random.u64(..), if is_varied { random.usize(..bytes) } else { bytes });
                let (key, value) = (Some(number.to_be_bytes().into()), Some(vec![0; size]));
                batch.records.push(Record { offset, key, value, headers: Vec::new() });
                let is_visible = transaction.is_none_or(|(_, commits)| commits);
                self.visible.extend(is_visible.then_some((offset, number)));
            }
        }
        if is_varied && !batch.records.is_empty() && random.u8(..3) == 0 {
            batch.codec = CODECS[3];
        }
        if let Some((producer, _)) = transaction {
            (batch.flags, batch.producer) = (TRANSACTIONAL, producer);
        }
        self.store(&batch);
    }

    fn end_transaction(&mut self, producer: usize, transaction: Option<(i64, bool)>) {
        let Some((first_offset, commits)) = transaction else { return };
        let (producer, key) = (producer as i64, Some(vec![0, 0, 0, commits.into()]));
        let records = vec![Record { offset: self.end, key, ..Record::default() }];
        let aborted = AbortedTransaction { first_offset, producer_id: producer };
        self.aborted.extend((!commits).then_some((aborted, self.end)));
        self.store(&Batch { flags: TRANSACTIONAL | CONTROL, producer, records, ..self.batch(1) });
    }

    fn batch(&self, count: i64) -> Batch {
        Batch { base: self.end, last: self.end + count - 1, epoch: self.epoch, ..Batch::default() }
    }

    fn store(&mut self, batch @ &Batch { base, last, epoch, .. }: &Batch) {
        self.batches.push(StoredBatch { base, last, epoch, bytes: batch.encode().into() });
        self.end = last + 1;
    }
}
