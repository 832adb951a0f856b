//! One attempt at one record of a slab, and how it is cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{RawRecord, Slab, TopicPartition};

/// One attempt at one record. It keeps the record's slab alive.
pub struct Attempt {
    slab: Arc<Slab>,
    stamp: Stamp,
}

/// Which record of a slab it is, which attempt, and the low bits of the record's count of cancellations.
/// It is one word, so that an [`Attempt`] moves in two registers. A CPU stalls on a wide load of narrow stores.
#[derive(Clone, Copy)]
struct Stamp(u64);

impl Stamp {
    #[inline]
    fn new(index: u8, number: u32, cancellations: u32) -> Self {
        Self(u64::from(index) | u64::from(number) << 8 | u64::from(cancellations) << 40)
    }

    #[inline]
    fn of(slab: &Slab, index: u8, number: u32) -> Self {
        Self::new(index, number, slab.cancellations(index.into()).load(Ordering::Acquire))
    }

    #[inline]
    fn index(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    fn number(self) -> u32 {
        (self.0 >> 8) as u32
    }

    #[inline]
    fn cancellations(self) -> u32 {
        (self.0 >> 40) as u32
    }

    #[inline]
    fn has_cancellations(self, count: u32) -> bool {
        self.cancellations() == Self::new(0, 0, count).cancellations()
    }
}

impl Clone for Attempt {
    #[inline]
    fn clone(&self) -> Self {
        Self { slab: self.slab.clone(), stamp: self.stamp }
    }

    #[inline]
    fn clone_from(&mut self, other: &Self) {
        self.set(&other.slab, other.stamp);
    }
}

impl Attempt {
    /// Attempt `number`, from 1, at the slab's record `index`.
    #[inline]
    pub fn new(slab: Arc<Slab>, index: u8, number: u32) -> Self {
        Self { stamp: Stamp::of(&slab, index, number), slab }
    }

    /// A first attempt at each of a slab's records.
    pub fn all(slab: &Arc<Slab>) -> impl Iterator<Item = Self> {
        (0..slab.len()).map(|index| Self::new(slab.clone(), index as u8, 1))
    }

    /// Becomes another attempt.
    #[inline]
    pub(crate) fn replace(&mut self, slab: &Arc<Slab>, index: u8, number: u32) {
        self.set(slab, Stamp::of(slab, index, number));
    }

    /// Within one slab it spares two changes of the reference count, which are a tenth of a quick record's cost.
    #[inline]
    fn set(&mut self, slab: &Arc<Slab>, stamp: Stamp) {
        if !Arc::ptr_eq(&self.slab, slab) {
            self.slab = slab.clone();
        }
        self.stamp = stamp;
    }

    /// Whether its slab has more than [`Slab::MAX_BYTES`].
    #[inline]
    pub fn is_large(&self) -> bool {
        self.slab.is_large()
    }

    /// If it is its slab's first record, brings the slab's bytes into this core's cache.
    #[inline]
    pub(crate) fn prefetch_bytes(&self) {
        if self.index() == 0 && self.slab.len() > 1 {
            self.slab.prefetch_bytes();
        }
    }

    /// The record's offset.
    #[inline]
    pub fn offset(&self) -> i64 {
        self.slab.offset(self.index())
    }

    /// The record.
    #[inline(always)]
    pub fn record(&self) -> RawRecord<'_> {
        self.slab.record(self.index())
    }

    /// The record's partition.
    #[inline]
    pub fn partition(&self) -> &TopicPartition {
        self.slab.partition()
    }

    /// The record's slab, and its index there.
    pub(crate) fn place(&self) -> (&Slab, usize) {
        (&self.slab, self.index())
    }

    /// Whether its lane is [`LaneKey::Failed`](crate::LaneKey::Failed).
    #[inline]
    pub fn has_failed_lane(&self) -> bool {
        self.slab.has_failed_lane(self.index())
    }

    /// The record's leader epoch.
    pub fn epoch(&self) -> i32 {
        self.slab.epoch()
    }

    /// The attempt's number, from 1.
    #[inline]
    pub fn number(&self) -> u32 {
        self.stamp.number()
    }

    /// The same attempt under another number.
    pub fn numbered(&self, number: u32) -> Self {
        Self {
            stamp: Stamp::new(self.stamp.index(), number, self.stamp.cancellations()),
            ..self.clone()
        }
    }

    /// Whether the record's ownership was aborted.
    #[inline]
    pub fn is_aborted(&self) -> bool {
        self.slab.is_cancelled()
    }

    /// Whether the ownership was aborted, or this attempt alone was cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.is_aborted() || !self.stamp.has_cancellations(self.counter().load(Ordering::Acquire))
    }

    /// Cancels this attempt for the holders of its clones. `self` and later attempts stay live.
    pub fn cancel_clones(&mut self) {
        let count = self.counter().fetch_add(1, Ordering::AcqRel).wrapping_add(1);
        self.stamp = Stamp::new(self.stamp.index(), self.number(), count);
    }

    #[inline]
    fn index(&self) -> usize {
        self.stamp.index().into()
    }

    #[inline]
    fn counter(&self) -> &AtomicU32 {
        self.slab.cancellations(self.index())
    }
}
