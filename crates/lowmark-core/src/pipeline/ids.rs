//! The names of ownerships and of unfinished records.

use std::num::NonZeroU32;

use crate::Slab;

/// Names one ownership of a partition and its fetch, or a second fetch that reads its parked lanes
/// again. It is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    index: u32,
    generation: u32,
}

impl Owner {
    /// Set in the index of a second fetch.
    const SECOND_FETCH: u32 = 1 << 31;

    pub(super) fn new(index: usize, generation: u32) -> Self {
        Self { index: index as u32, generation }
    }

    /// A name for a fetch that has no pipeline behind it.
    pub fn outside_pipeline(number: u32) -> Self {
        Self { index: !Self::SECOND_FETCH, generation: number }
    }

    /// Whether it names a second fetch. A fetcher reads a partition from one position at a time, so
    /// this needs another fetcher.
    pub fn is_second_fetch(self) -> bool {
        self.index & Self::SECOND_FETCH != 0
    }

    pub(super) fn second_fetch(self, generation: u32) -> Self {
        Self { index: self.index | Self::SECOND_FETCH, generation }
    }

    /// Its partition's place in the scheduler.
    pub(super) fn index(self) -> usize {
        (self.index & !Self::SECOND_FETCH) as usize
    }
}

/// Names an unfinished record within its partition. Compaction does not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Id(NonZeroU32);

impl Id {
    #[inline]
    pub(super) fn new(chunk: usize, bit: u32) -> Self {
        let first = u32::try_from((chunk + 1) * Slab::MAX_RECORDS).ok().and_then(NonZeroU32::new);
        Self(first.expect("under 2^25 slabs are held") | bit)
    }

    #[inline]
    pub(super) fn chunk(self) -> usize {
        self.0.get() as usize / Slab::MAX_RECORDS - 1
    }

    #[inline]
    pub(super) fn bit(self) -> u32 {
        self.0.get() % Slab::MAX_RECORDS as u32
    }
}
