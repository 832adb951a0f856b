//! Records, copied out of their batches into small shared blocks.
//!
//! A record that pointed into its batch would keep all of it, and an allocation per record is slow.
//! A slab costs three allocations for up to 128 records and pins at most 16 KiB.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{LaneKey, TopicPartition, hash_key, varint};

const CACHE_LINE: usize = 64;
/// Stands for the length of a key or payload that is null.
const NULL: u32 = u32::MAX;

/// A borrowed record.
#[derive(Clone, Copy, Debug, Default)]
pub struct RawRecord<'a> {
    /// Its offset.
    pub offset: i64,
    /// Milliseconds since the Unix epoch; negative if it has none.
    pub timestamp: i64,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// Its value.
    pub payload: Option<&'a [u8]>,
    /// Its headers.
    pub headers: RawHeaders<'a>,
}

impl RawRecord<'_> {
    /// The bytes of its key, payload and headers.
    #[inline]
    pub fn size(&self) -> usize {
        self.key.map_or(0, <[u8]>::len) + self.payload.map_or(0, <[u8]>::len) + self.headers.0.len()
    }
}

/// Headers as a record batch has them, without their count. Iterates over their names and values.
#[derive(Clone, Copy, Debug, Default)]
pub struct RawHeaders<'a>(pub &'a [u8]);

impl<'a> Iterator for RawHeaders<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some((varint::take_field(&mut self.0)??, varint::take_field(&mut self.0)?))
    }
}

/// Appends a header in the form that [`RawHeaders`] reads.
pub fn encode_header(out: &mut Vec<u8>, name: &[u8], value: Option<&[u8]>) {
    varint::put_field(out, Some(name));
    varint::put_field(out, value);
}

#[inline]
fn length(field: Option<&[u8]>) -> u32 {
    field.map_or(NULL, |bytes| bytes.len().try_into().expect("a Kafka record is under 2 GiB"))
}

#[inline]
fn stored(length: u32) -> usize {
    if length == NULL { 0 } else { length as usize }
}

/// A [`LaneKey`] without its hash, which fits in an entry's padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LaneKind {
    Own,
    Hashed,
    Failed,
}

#[derive(Debug)]
struct Entry {
    offset: i64,
    timestamp: i64,
    start: u32,
    key: u32,
    /// It is computed during the copy, while the key is in the CPU cache and no lock is held.
    lane_hash: u64,
    lane: LaneKind,
    payload: u32,
    headers: u32,
    cancellations: AtomicU32,
}

/// Consecutive records of one partition and one leader epoch.
pub struct Slab {
    partition: TopicPartition,
    epoch: i32,
    entries: Box<[Entry]>,
    bytes: Box<[u8]>,
    /// Each record's `secret_hash`, if `lane_by` has given the lanes.
    secret_hashes: Box<[u64]>,
    has_failed_lanes: bool,
    cancelled: AtomicBool,
}

impl Slab {
    /// The most records in a slab.
    pub const MAX_RECORDS: usize = 128;
    /// The most record bytes in a slab of more than one record.
    pub const MAX_BYTES: usize = 16 * 1024;

    /// The allowance for a record's bookkeeping.
    pub(crate) const RECORD_OVERHEAD: usize = 112;

    /// What a slab counts against the memory budget: its bytes, and an allowance for the
    /// bookkeeping of the slab and of each record, lane and retry timer included.
    #[inline]
    pub const fn footprint(records: usize, bytes: usize) -> usize {
        320 + records * Self::RECORD_OVERHEAD + bytes
    }

    /// Its [`footprint`](Self::footprint).
    pub fn size(&self) -> usize {
        Self::footprint(self.len(), self.bytes.len())
    }

    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.bytes.len() > Self::MAX_BYTES
    }

    #[inline]
    pub(crate) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn epoch(&self) -> i32 {
        self.epoch
    }

    #[inline]
    pub(crate) fn offset(&self, index: usize) -> i64 {
        self.entries[index].offset
    }

    /// Its records before offset `end`, if it has any.
    pub(crate) fn below(self: Arc<Self>, end: i64) -> Option<Arc<Self>> {
        match self.entries.partition_point(|entry| entry.offset < end) {
            0 => None,
            all if all == self.len() => Some(self),
            some => Some(self.select(&Vec::from_iter(0..some))),
        }
    }

    /// From its first offset to one past its last.
    pub fn offsets(&self) -> Range<i64> {
        self.offset(0)..self.offset(self.len() - 1) + 1
    }

    /// The hash of a record's key, or of what [`with_lanes`](Self::with_lanes) has put in its place.
    #[inline]
    pub(crate) fn lane_hash(&self, index: usize) -> Option<u64> {
        let entry = &self.entries[index];
        (entry.lane == LaneKind::Hashed).then_some(entry.lane_hash)
    }

    #[inline]
    pub(crate) fn has_failed_lane(&self, index: usize) -> bool {
        self.entries[index].lane == LaneKind::Failed
    }

    #[inline]
    pub(crate) fn has_failed_lanes(&self) -> bool {
        self.has_failed_lanes
    }

    /// Whether a record has the same key as one of another slab, or `lane_by` the same result for both.
    pub(crate) fn has_key_of(&self, index: usize, other: &Self, other_index: usize) -> bool {
        match self.secret_hashes.get(index) {
            Some(secret_hash) => other.secret_hashes.get(other_index) == Some(secret_hash),
            None => self.record(index).key == other.record(other_index).key,
        }
    }

    /// The same records, in these lanes in place of their keys'.
    pub fn with_lanes(mut self: Arc<Self>, lanes: Vec<LaneKey>) -> Arc<Self> {
        assert_eq!(lanes.len(), self.len());
        // The user's function may have kept a record.
        if Arc::strong_count(&self) > 1 {
            self = self.select(&Vec::from_iter(0..self.len()));
        }
        let slab = Arc::get_mut(&mut self).expect("nothing else has it");
        slab.has_failed_lanes = lanes.contains(&LaneKey::Failed);
        slab.secret_hashes = vec![0; lanes.len()].into();
        for (index, (entry, lane)) in slab.entries.iter_mut().zip(lanes).enumerate() {
            (entry.lane, entry.lane_hash, slab.secret_hashes[index]) = match lane {
                LaneKey::Own => (LaneKind::Own, 0, 0),
                LaneKey::Shared { hash, secret_hash } => (LaneKind::Hashed, hash, secret_hash),
                LaneKey::Failed => (LaneKind::Failed, 0, 0),
            };
        }
        self
    }

    /// [`RawRecord::size`], without a look at the record's bytes.
    #[inline]
    pub(crate) fn record_size(&self, index: usize) -> usize {
        let entry = &self.entries[index];
        stored(entry.key) + stored(entry.payload) + entry.headers as usize
    }

    #[inline(always)]
    pub(crate) fn record(&self, index: usize) -> RawRecord<'_> {
        let entry = &self.entries[index];
        let (key, rest) = self.bytes[entry.start as usize..].split_at(stored(entry.key));
        let (payload, rest) = rest.split_at(stored(entry.payload));
        RawRecord {
            offset: entry.offset,
            timestamp: entry.timestamp,
            key: (entry.key != NULL).then_some(key),
            payload: (entry.payload != NULL).then_some(payload),
            headers: RawHeaders(&rest[..entry.headers as usize]),
        }
    }

    /// A copy with only the records at these indexes, which must rise.
    pub(crate) fn select(&self, indexes: &[usize]) -> Arc<Self> {
        let bytes = indexes.iter().map(|&index| self.record_size(index)).sum();
        let mut copy = SlabBuilder::new(indexes.len(), bytes);
        for &index in indexes {
            let Entry { lane, lane_hash, .. } = self.entries[index];
            copy.push_in_lane(self.record(index), lane, lane_hash);
        }
        let mut copy = copy.build(self.partition.clone(), self.epoch);
        let slab = Arc::get_mut(&mut copy).expect("nothing else has it");
        let secret_hashes = indexes.iter().filter_map(|&index| self.secret_hashes.get(index));
        slab.secret_hashes = secret_hashes.copied().collect();
        slab.has_failed_lanes = indexes.iter().any(|&index| self.has_failed_lane(index));
        copy
    }

    /// Brings its entries into this core's cache. Another core has usually written them. One pass lets the
    /// CPU fetch many lines at once, while each record would wait for its own.
    pub(crate) fn prefetch_entries(&self) {
        black_box(self.entries.iter().fold(0, |sum, entry| sum ^ entry.offset));
    }

    /// The same for its records' bytes.
    pub(crate) fn prefetch_bytes(&self) {
        black_box(self.bytes.iter().step_by(CACHE_LINE).fold(0, |sum, byte| sum ^ byte));
    }

    /// How many attempts at a record were cancelled.
    #[inline]
    pub(crate) fn cancellations(&self, index: usize) -> &AtomicU32 {
        &self.entries[index].cancellations
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
    }
}

/// Fills a [`Slab`].
pub struct SlabBuilder {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
}

impl SlabBuilder {
    /// Makes room for this many records and bytes.
    pub fn new(records: usize, bytes: usize) -> Self {
        Self { entries: Vec::with_capacity(records), bytes: Vec::with_capacity(bytes) }
    }

    /// Brings its memory into this core's cache, by filling it. The allocator gives out what a worker has just
    /// read and freed, and each record's small stores would wait for that worker's core to give a line up.
    #[must_use]
    pub fn prefilled(mut self) -> Self {
        self.entries.spare_capacity_mut().fill_with(MaybeUninit::zeroed);
        self.bytes.spare_capacity_mut().fill(MaybeUninit::zeroed());
        black_box(self)
    }

    /// Copies a record in. Offsets must rise.
    #[inline]
    pub fn push(&mut self, record: RawRecord<'_>) {
        self.push_hashed(record, record.key.map_or(0, hash_key));
    }

    /// The same, for a record whose key's hash is known.
    #[inline]
    pub fn push_hashed(&mut self, record: RawRecord<'_>, key_hash: u64) {
        let lane = if record.key.is_some() { LaneKind::Hashed } else { LaneKind::Own };
        self.push_in_lane(record, lane, key_hash);
    }

    #[inline]
    fn push_in_lane(&mut self, record: RawRecord<'_>, lane: LaneKind, lane_hash: u64) {
        debug_assert!(self.entries.last().is_none_or(|last| last.offset < record.offset));
        self.entries.push(Entry {
            offset: record.offset,
            timestamp: record.timestamp,
            start: length(Some(&self.bytes)),
            key: length(record.key),
            lane_hash,
            lane,
            payload: length(record.payload),
            headers: length(Some(record.headers.0)),
            cancellations: AtomicU32::new(0),
        });
        self.bytes.extend_from_slice(record.key.unwrap_or_default());
        self.bytes.extend_from_slice(record.payload.unwrap_or_default());
        // Even an empty copy is a call.
        if !record.headers.0.is_empty() {
            self.bytes.extend_from_slice(record.headers.0);
        }
    }

    /// Finishes the slab, which must hold from one to [`Slab::MAX_RECORDS`] records.
    pub fn build(self, partition: TopicPartition, epoch: i32) -> Arc<Slab> {
        assert!((1..=Slab::MAX_RECORDS).contains(&self.entries.len()));
        Arc::new(Slab {
            partition,
            epoch,
            entries: self.entries.into(),
            bytes: self.bytes.into(),
            secret_hashes: Box::default(),
            has_failed_lanes: false,
            cancelled: AtomicBool::new(false),
        })
    }
}
