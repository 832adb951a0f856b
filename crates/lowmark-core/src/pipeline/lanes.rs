//! Which of a partition's records may start.
//!
//! A record joins its lane only when a slot looks for work. The table therefore holds the busy
//! lanes and not every buffered key, and stays in the cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::window::{Id, Place, Window};
use crate::Order;
use crate::lane::Lane;

pub(super) struct Lanes {
    order: Order,
    /// The hash and the last record of each lane that has unfinished records. The records of a
    /// lane are linked through their cells.
    tails: HashTable<(u64, Id)>,
    /// Records that head their lane and may start, by offset. All are older than any fresh one.
    ready: BinaryHeap<Reverse<(i64, Id)>>,
}

impl Lanes {
    pub(super) fn new(order: Order) -> Self {
        Self { order, tails: HashTable::new(), ready: BinaryHeap::new() }
    }

    /// Whether [`take`](Self::take) could find a record.
    #[inline]
    pub(super) fn has_work(&self, window: &Window) -> bool {
        !self.ready.is_empty() || window.fresh() > 0 && !self.only_lane_is_busy(window)
    }

    /// Takes the lowest record whose lane is free, or ends in the batch being gathered.
    #[inline]
    pub(super) fn take(&mut self, window: &mut Window) -> Option<Id> {
        if let Some(Reverse((_, id))) = self.ready.pop() {
            return Some(id);
        }
        while !self.only_lane_is_busy(window) {
            let id = window.take_fresh()?;
            let Some(previous) = self.join(window, id) else { return Some(id) };
            window.cell_mut(id).follows = true;
            let previous = window.cell_mut(previous);
            previous.next = Some(id);
            if previous.place == Place::Batched {
                return Some(id);
            }
        }
        None
    }

    /// Lets a record that heads its lane start again.
    pub(super) fn make_ready(&mut self, window: &Window, id: Id) {
        self.ready.push(Reverse((window.offset(id), id)));
    }

    /// Hands the lane that `id` heads to its next record.
    #[inline]
    pub(super) fn leave(&mut self, window: &mut Window, id: Id) {
        if let Some(next) = window.cell(id).next {
            let cell = window.cell_mut(next);
            cell.follows = false;
            if cell.place == Place::Waiting {
                self.make_ready(window, next);
            }
        } else if let Some(lane) = window.lane(self.order, id) {
            let entry = self.tails.find_entry(table_hash(lane), |tail| tail.1 == id);
            entry.expect("an unfinished record is in its lane").remove();
        }
    }

    /// Puts a record at the end of its lane, and returns the record before it.
    #[inline]
    fn join(&mut self, window: &Window, id: Id) -> Option<Id> {
        let lane = window.lane(self.order, id)?;
        let hash = table_hash(lane);
        let same =
            |tail: &(u64, Id)| tail.0 == hash && window.lane(self.order, tail.1) == Some(lane);
        match self.tails.entry(hash, same, |tail| tail.0) {
            Entry::Occupied(mut tail) => Some(std::mem::replace(&mut tail.get_mut().1, id)),
            Entry::Vacant(tail) => {
                tail.insert((hash, id));
                None
            }
        }
    }

    /// While a partition's only lane is busy, no fresh record can start, so none is searched for.
    #[inline]
    fn only_lane_is_busy(&self, window: &Window) -> bool {
        self.order.has_one_lane()
            && self.tails.iter().any(|tail| window.cell(tail.1).place != Place::Batched)
    }
}

/// hashbrown uses both the high and the low bits of a hash, so the 32 bits are repeated.
#[inline]
fn table_hash(lane: Lane<'_>) -> u64 {
    u64::from(lane.hash) * 0x1_0000_0001
}
