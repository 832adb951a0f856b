//! The records of a partition for which `lane_by` has panicked.
//!
//! On its first read, such a record fails by itself. If an earlier read gave it a lane, it may be among a
//! parked lane's records, and nothing tells it from a finished one. The consumer must then stop.

use std::collections::BTreeSet;

use super::restored::Restored;
use crate::Slab;

/// After so many panics in a row, the function is at fault and not the records.
const MOST_IN_A_ROW: u32 = 100;
const MOST_OFFSETS: usize = 1024;

pub(super) struct Laneless {
    /// The latest of them.
    offsets: BTreeSet<i64>,
    /// Any record below this may be one.
    unknown_below: i64,
    /// So may any record below this that an earlier ownership has finished, until reading has seen it.
    restored_below: i64,
    in_a_row: u32,
}

/// Why the lanes that `lane_by` gives cannot be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneFault {
    /// It has panicked for so many records in a row, up to this offset.
    KeepsPanicking(u32, i64),
    /// It has panicked for the record at this offset, which had a lane when it was first read.
    PanickedLater(i64),
    /// So many records of a parked lane, at this offset or later, were not in it when they were read again.
    Changed(u64, i64),
}

impl Laneless {
    pub(super) fn new(restored: &Restored) -> Self {
        let last = restored.spans.last().filter(|_| !restored.has_all_lanes);
        let restored_below = last.map_or(i64::MIN, |last| last.end);
        let unknown_below = if restored.lanes.is_empty() { i64::MIN } else { restored_below };
        Self { offsets: BTreeSet::new(), unknown_below, restored_below, in_a_row: 0 }
    }

    /// Reading goes on at `end`, and does not see the restored records before it.
    pub(super) fn skip_to(&mut self, end: i64) {
        self.unknown_below = self.unknown_below.max(end.min(self.restored_below));
    }

    /// Takes note of a slab's records from offset `from` on, which this ownership reads for the first
    /// time. `was_parked` tells the offsets at which a checkpoint may have a parked record.
    #[inline]
    pub(super) fn first_read(
        &mut self,
        slab: &Slab,
        from: i64,
        was_parked: impl Fn(i64) -> bool,
    ) -> Result<(), LaneFault> {
        if !slab.has_failed_lanes() {
            self.in_a_row = 0;
            return Ok(());
        }
        for index in (0..slab.len()).filter(|&index| slab.offset(index) >= from) {
            let offset = slab.offset(index);
            if !slab.has_failed_lane(index) {
                self.in_a_row = 0;
                continue;
            }
            self.in_a_row += 1;
            if self.in_a_row >= MOST_IN_A_ROW {
                return Err(LaneFault::KeepsPanicking(self.in_a_row, offset));
            }
            if !self.may_contain(offset) && was_parked(offset) {
                return Err(LaneFault::PanickedLater(offset));
            }
            self.offsets.insert(offset);
            if self.offsets.len() > MOST_OFFSETS {
                let oldest = self.offsets.pop_first().expect("there are some");
                self.unknown_below = self.unknown_below.max(oldest + 1);
            }
        }
        Ok(())
    }

    pub(super) fn may_contain(&self, offset: i64) -> bool {
        offset < self.unknown_below || self.offsets.contains(&offset)
    }

    /// Whether there is none from `offset` on, when reading has come to `read`.
    pub(super) fn has_none_from(&self, offset: i64, read: i64) -> bool {
        self.unknown_below <= offset
            && self.restored_below <= read
            && self.offsets.last().is_none_or(|&last| last < offset)
    }
}
