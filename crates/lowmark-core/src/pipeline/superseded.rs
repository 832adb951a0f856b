//! `latest_only`: when a lane's turn comes, its last record starts in place of the first.
//!
//! The records that it supersedes leave the lane, and stay unfinished until it finishes. They are then
//! finished with it, under one lock, so that no snapshot has one without the other.
//!
//! A key whose states keep failing would fill the memory for superseded records, and then never come to
//! its newest state. So at that limit, they finish ahead of their successor, which stays unfinished.

use foldhash::HashMap;

use super::Started;
use super::chunk::{Id, Place};
use super::partition::Partition;
use crate::marks::{Mark, mark, mark_if};

/// Superseded records cannot be parked, because a store needs a marker for each. They may therefore have
/// only half of a partition's equal share of the pool, and one lane only this part of what is left.
const LANE_PART: usize = 16;

/// The superseded records of one partition.
#[derive(Default)]
pub(super) struct Superseded {
    /// By the record that supersedes them, in their order, with their bytes.
    by_successor: HashMap<Id, (Vec<Id>, usize)>,
    bytes: usize,
    /// The held records that are to finish ahead of their successors.
    overflow: Vec<Id>,
    /// The partition's equal share of the pool.
    pub(super) share: usize,
}

impl Partition {
    #[inline]
    pub(super) fn superseded(&self) -> Option<&Superseded> {
        self.rules.as_ref()?.superseded.as_ref()
    }

    /// The records that finish with this one.
    pub(super) fn superseded_by(&self, id: Id) -> &[Id] {
        self.superseded().and_then(|all| all.by_successor.get(&id)).map_or(&[], |it| &it.0)
    }

    /// Returns the record that is to start in place of the first one of a lane, if any is. It now heads
    /// the lane.
    pub(super) fn supersede(&mut self, mut id: Id) -> Option<Id> {
        let is_retry = self.window.cell(id).is_retry();
        let Some(all) = self.superseded_mut() else { return Some(id) };
        let (mut ids, mut bytes) = all.by_successor.remove(&id).unwrap_or_default();
        all.bytes -= bytes;
        let allowed = (all.share / 2).saturating_sub(all.bytes) / LANE_PART;
        while let Some(next) = self.successor(id).filter(|_| bytes <= allowed) {
            bytes += self.window.footprint(id);
            ids.push(id);
            if let Some((hash, queued_bytes)) = self.lanes.advance(&mut self.window, id) {
                self.note_lane_moved(hash, queued_bytes);
            }
            id = next;
        }
        if let Some(all) = self.superseded_mut().filter(|_| !ids.is_empty()) {
            all.bytes += bytes;
            all.by_successor.insert(id, (ids, bytes));
        }
        if !is_retry || self.successor(id).is_none() {
            return Some(id);
        }
        mark(Mark::SupersededAhead);
        self.occupy(id, Place::Held);
        self.superseded_mut()?.overflow.push(id);
        None
    }

    /// A held record that is to finish, with those that it supersedes, ahead of its successor.
    #[inline]
    pub(super) fn take_overflow(&mut self) -> Option<Started> {
        let id = self.superseded_mut()?.overflow.pop()?;
        Some(self.started(id))
    }

    /// The next record of a lane, if it can start in place of this one. Keys with one hash share a lane.
    fn successor(&self, id: Id) -> Option<Id> {
        let next = self.window.cell(id).next.filter(|&next| self.delay_ends_at(next).is_none())?;
        let is_same_key = self.lanes.order.has_one_lane() || self.window.have_one_key(id, next);
        mark_if(!is_same_key, Mark::OtherKeyInLane);
        is_same_key.then_some(next)
    }

    /// Finishes the records that a finished one has superseded.
    pub(super) fn finish_superseded(&mut self, id: Id) {
        let Some(all) = self.superseded_mut() else { return };
        let Some((ids, bytes)) = all.by_successor.remove(&id) else { return };
        all.bytes -= bytes;
        mark(Mark::Superseded);
        self.counters.superseded += ids.len() as u64;
        ids.into_iter().for_each(|id| self.forget(id));
    }

    #[inline]
    fn superseded_mut(&mut self) -> Option<&mut Superseded> {
        self.rules.as_mut()?.superseded.as_mut()
    }
}
