//! A slab that has unfinished records, with the state of each.

use std::num::NonZeroU16;
use std::ops::Range;
use std::sync::Arc;

use crate::Slab;
use crate::pipeline::history::History;
use crate::pipeline::ids::Id;
use crate::pipeline::ticket::AttemptKind;

/// Where an unfinished record is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// It waits for its lane, a slot or its back-off.
    #[default]
    Waiting,
    /// It is in the batch that is being gathered.
    Batched,
    /// It is with a worker.
    Running,
    /// It is on its way to the dead-letter topic.
    Held,
    /// It has run, and its outputs wait to be written.
    Queued,
    /// Its outputs were refused, and the failure policy has it.
    Refused,
}

/// What the pipeline knows of an unfinished record.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    /// The next record of its lane.
    pub(super) next: Option<Id>,
    /// Whether an earlier record of its lane is unfinished.
    pub(super) follows: bool,
    pub(super) place: Place,
    pub(super) history: History,
    pub(super) failures: u32,
    /// Those of them that were not its own: its batch failed as a whole, or the downstream was in trouble.
    pub(super) excused: u16,
    /// After its batch was halved, the most records of any batch that it is in.
    pub(super) batch_limit: Option<NonZeroU16>,
    /// The pipeline's count of successes when its batch last failed.
    pub(super) successes_seen: u8,
}

impl Cell {
    pub(super) const NEW: Self = Self {
        next: None,
        follows: false,
        place: Place::Waiting,
        history: History::NEW,
        failures: 0,
        excused: 0,
        batch_limit: None,
        successes_seen: 0,
    };

    #[inline]
    pub(super) fn next_attempt(&self) -> AttemptKind {
        let is_retry =
            self.failures > 0 || self.batch_limit.is_some() || self.history.is_deferred();
        if is_retry { AttemptKind::Retry } else { AttemptKind::First }
    }

    /// The number of its next attempt.
    #[inline]
    pub(super) fn next_number(&self) -> u32 {
        self.failures.saturating_add(1)
    }

    pub(super) fn has_started(&self) -> bool {
        self.history.has_started()
    }
}

/// Bit `i` of a mask stands for record `i` of the slab as it was read.
pub(super) struct Chunk {
    pub(super) slab: Arc<Slab>,
    /// They are made when the first one changes, so that they are in the cache of a worker's core.
    cells: Box<[Cell]>,
    pub(super) unfinished: u128,
    /// The records that have not joined a lane.
    pub(super) fresh: u128,
    /// During a transaction's snapshot, the unfinished records that the transaction finishes.
    pub(super) claimed: u128,
    /// The records that a compacted slab still has. A slab as it was read has no such mask.
    kept: Option<Box<u128>>,
}

impl Chunk {
    pub(super) fn new(slab: Arc<Slab>, unfinished: u128, fresh: u128) -> Self {
        let mut chunk =
            Self { slab, cells: Box::default(), unfinished, fresh, claimed: 0, kept: None };
        if chunk.slab.has_failed_lanes() {
            for index in 0..chunk.slab.len() {
                let limit = NonZeroU16::new(chunk.slab.has_failed_lane(index).into());
                chunk.cell_mut(index).batch_limit = limit;
            }
        }
        chunk
    }

    #[inline]
    pub(super) fn cell(&self, index: usize) -> &Cell {
        self.cells.get(index).unwrap_or(&Cell::NEW)
    }

    #[inline]
    pub(super) fn cell_mut(&mut self, index: usize) -> &mut Cell {
        if index >= self.cells.len() {
            return self.make_cells(index);
        }
        &mut self.cells[index]
    }

    #[cold]
    fn make_cells(&mut self, index: usize) -> &mut Cell {
        self.cells = vec![Cell::NEW; self.slab.len()].into();
        &mut self.cells[index]
    }

    pub(super) fn unclaimed(&self) -> u128 {
        self.unfinished & !self.claimed
    }

    /// A record's index in the slab and in the cells.
    #[inline]
    pub(super) fn index(&self, bit: u32) -> usize {
        self.kept.as_deref().map_or(bit, |&kept| bits_below(kept, bit)) as usize
    }

    #[inline]
    pub(super) fn offset(&self, bit: u32) -> i64 {
        self.slab.offset(self.index(bit))
    }

    /// Whether compaction would free a quarter of the records. A worker's slab cannot be freed.
    pub(super) fn is_worth_compacting(&self) -> bool {
        self.unfinished.count_ones() as usize * 4 <= self.slab.len() * 3
            && self.cells.iter().all(|cell| matches!(cell.place, Place::Waiting | Place::Queued))
    }

    /// Copies the unfinished records into a slab of their own.
    pub(super) fn compact(&mut self) {
        let indexes = Vec::from_iter(bits(self.unfinished).map(|bit| self.index(bit)));
        self.slab = self.slab.select(&indexes);
        self.cells = indexes.iter().map(|&index| *self.cell(index)).collect();
        self.kept = Some(Box::new(self.unfinished));
    }

    /// The offsets of each run of neighbours in `mask`. The log has no other record within a run.
    pub(super) fn runs(&self, mut mask: u128) -> impl Iterator<Item = Range<i64>> {
        std::iter::from_fn(move || {
            let first = (mask != 0).then_some(mask.trailing_zeros())?;
            let end = first + (mask >> first).trailing_ones();
            mask &= u128::MAX.unbounded_shl(end);
            Some(self.offset(first)..self.offset(end - 1) + 1)
        })
    }
}

#[cold]
#[inline(never)]
fn bits_below(mask: u128, bit: u32) -> u32 {
    (mask & ((1 << bit) - 1)).count_ones()
}

/// The set bits, from the lowest.
pub(super) fn bits(mut mask: u128) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then_some(mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(bit)
    })
}
