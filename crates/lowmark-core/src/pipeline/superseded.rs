//! `latest_only`: when a lane's turn comes, its last record starts in place of the first.
//!
//! The records that it supersedes leave the lane, and stay unfinished until it finishes. They are then
//! finished with it, under one lock, so that no snapshot has one without the other.

use foldhash::HashMap;

use super::chunk::Id;
use super::partition::Partition;

/// Superseded records cannot be parked, because a store needs a marker for each. They may therefore have
/// only half of a partition's equal share of the pool, and one lane only this part of what is left.
const LANE_PART: usize = 16;

/// The superseded records of one partition.
#[derive(Default)]
pub(super) struct Superseded {
    /// By the record that supersedes them, in their order, with their bytes.
    by_successor: HashMap<Id, (Vec<Id>, usize)>,
    bytes: usize,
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

    /// Returns the record that is to start in place of the first one of a lane. It now heads the lane.
    pub(super) fn supersede(&mut self, mut id: Id) -> Id {
        let Some(all) = self.superseded_mut() else { return id };
        let (mut ids, mut bytes) = all.by_successor.remove(&id).unwrap_or_default();
        all.bytes -= bytes;
        let allowed = (all.share / 2).saturating_sub(all.bytes) / LANE_PART;
        while let Some(next) = self.window.cell(id).next
            && bytes <= allowed
            && self.delay_ends_at(next).is_none()
        {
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
        id
    }

    /// Finishes the records that a finished one has superseded.
    pub(super) fn finish_superseded(&mut self, id: Id) {
        let Some(all) = self.superseded_mut() else { return };
        let Some((ids, bytes)) = all.by_successor.remove(&id) else { return };
        all.bytes -= bytes;
        self.counters.superseded += ids.len() as u64;
        ids.into_iter().for_each(|id| self.forget(id));
    }

    fn superseded_mut(&mut self) -> Option<&mut Superseded> {
        self.rules.as_mut()?.superseded.as_mut()
    }
}
