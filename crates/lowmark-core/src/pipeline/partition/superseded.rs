//! `latest_only`: when a lane's turn comes, its last record starts in place of the first.
//!
//! The records that it supersedes leave the lane, and stay unfinished until it finishes. They are then
//! finished with it, under one lock, so that no snapshot has one without the other.
//!
//! A key whose states keep failing would fill the memory for superseded records, and then never come to
//! its newest state. So at that limit, they finish ahead of their successor, which stays unfinished.

use foldhash::HashMap;

use super::chunk::Place;
use super::run_queue::RunQueue;
use crate::marks::{Mark, mark, mark_if};
use crate::pipeline::ids::Id;
use crate::pipeline::ticket::{AttemptKind, Outcome};

/// Superseded records cannot be parked, because a store needs a marker for each. They may therefore have
/// only half of a partition's equal share of the pool, and one lane only this part of what is left.
const LANE_PART: usize = 16;

/// The superseded records of one partition.
#[derive(Default)]
pub(super) struct Superseded {
    by_successor: HashMap<Id, Replaced>,
    bytes: usize,
    /// The held records that are to finish ahead of their successors.
    overflow: Vec<Id>,
}

/// The records that one record supersedes, in their order.
#[derive(Default)]
struct Replaced {
    ids: Vec<Id>,
    bytes: usize,
}

impl Superseded {
    /// The records that finish with this one.
    pub(super) fn by(&self, id: Id) -> &[Id] {
        self.by_successor.get(&id).map_or(&[], |replaced| &replaced.ids)
    }

    /// Returns the record that is to start in place of the first one of a lane, if any is. It now heads
    /// the lane. `share` is the partition's equal share of the pool.
    pub(super) fn choose(
        &mut self,
        queue: &mut RunQueue,
        mut id: Id,
        share: usize,
        is_delayed: impl Fn(&RunQueue, Id) -> bool,
    ) -> Option<Id> {
        // Keys with one hash share a lane.
        let successor = |queue: &RunQueue, id| {
            let next = queue.window.cell(id).next.filter(|&next| !is_delayed(queue, next))?;
            let is_same_key =
                queue.lanes.order().has_one_lane() || queue.window.have_one_key(id, next);
            mark_if(!is_same_key, Mark::OtherKeyInLane);
            is_same_key.then_some(next)
        };
        let is_retry = queue.window.cell(id).next_attempt() == AttemptKind::Retry;
        let mut replaced = self.take(id);
        let allowed = (share / 2).saturating_sub(self.bytes) / LANE_PART;
        while let Some(next) = successor(queue, id).filter(|_| replaced.bytes <= allowed) {
            replaced.bytes += queue.window.footprint(id);
            replaced.ids.push(id);
            let lane = queue.lane(id).expect("it has a successor");
            queue.lanes.advance(&mut queue.window, lane, id, Some(next));
            id = next;
        }
        if !replaced.ids.is_empty() {
            self.bytes += replaced.bytes;
            self.by_successor.insert(id, replaced);
        }
        if !is_retry || successor(queue, id).is_none() {
            return Some(id);
        }
        mark(Mark::SupersededAhead);
        queue.occupy(id, Place::Held);
        self.overflow.push(id);
        None
    }

    #[inline]
    pub(super) fn has_overflow(&self) -> bool {
        !self.overflow.is_empty()
    }

    /// A held record that is to finish, with those that it supersedes, ahead of its successor.
    pub(super) fn take_overflow(&mut self) -> Option<Id> {
        self.overflow.pop()
    }

    /// Finishes the records that a finished one has superseded.
    pub(super) fn finish(&mut self, queue: &mut RunQueue, id: Id) {
        for id in self.take(id).ids {
            mark(Mark::Superseded);
            queue.remove(id, Outcome::Superseded);
        }
    }

    fn take(&mut self, id: Id) -> Replaced {
        let replaced = self.by_successor.remove(&id).unwrap_or_default();
        self.bytes -= replaced.bytes;
        replaced
    }

    pub(super) fn verify(&self, queue: &RunQueue) {
        assert_eq!(self.bytes, self.by_successor.values().map(|it| it.bytes).sum());
        for (&successor, replaced) in &self.by_successor {
            for &id in &replaced.ids {
                assert!(queue.window.offset(id) < queue.window.offset(successor));
                assert!(queue.lane(id) == queue.lane(successor) && queue.is_behind(id));
            }
        }
    }
}
