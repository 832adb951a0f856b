//! The second fetch of a partition, which reads the records of its parked lanes again.
//!
//! It serves the lane that is furthest behind among those that are low on records. Lanes that
//! recover at different times therefore meet, and then share one pass through the log.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::chunk::{Chunk, bits};
use super::laneless::LaneFault;
use super::parking::is_stuck;
use super::rules::Rules;
use super::run_queue::RunQueue;
use super::window::Admitted;
use crate::marks::{Mark, mark};
use crate::pipeline::ids::{Id, Owner};
use crate::{Position, Slab};

/// A fetch reads on to a lane that is at most so many offsets ahead. A new fetch would throw away
/// what this one has buffered.
const MOST_OFFSETS_AHEAD: i64 = 16_384;

#[derive(Default)]
pub(super) struct SecondFetch {
    cursor: Option<Cursor>,
    /// The offset at which it found another leader's record than the first read had.
    diverged_at: Option<i64>,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// Each fetch has a name of its own, so that the records of an earlier one cannot count.
    name: Owner,
    /// It has delivered all records before this offset. A lane whose parked records begin earlier
    /// takes nothing from it.
    offset: i64,
    /// Whether a lane that it will reach is low on records.
    is_wanted: bool,
    /// The room that its next record needs.
    needed: usize,
}

/// What the fetcher must do for an ownership's parked lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub(crate) struct SecondFetchChange {
    pub(crate) stop: Option<Owner>,
    pub(crate) start: Option<SecondFetchStart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SecondFetchStart {
    pub(crate) name: Owner,
    pub(crate) from: Position,
    /// The leader epoch of its first record.
    pub(crate) epoch: i32,
}

impl SecondFetch {
    pub(super) fn name(&self) -> Option<Owner> {
        self.cursor.map(|cursor| cursor.name)
    }

    /// If a lane wants its records now, the room that the next one is known to need.
    pub(super) fn wanted_bytes(&self) -> Option<usize> {
        self.cursor.filter(|cursor| cursor.is_wanted).map(|cursor| cursor.needed)
    }

    pub(super) fn diverged_at(&self) -> Option<i64> {
        self.diverged_at
    }

    /// Starts, moves or stops the fetch. A new one gets `name`.
    pub(super) fn plan(
        &mut self,
        queue: &mut RunQueue,
        rules: &Rules,
        may_read: bool,
        name: Owner,
    ) -> SecondFetchChange {
        let mut parked = std::mem::take(&mut queue.window.parked);
        let low = parked.lane_bytes() / 2;
        let target = parked.plan(|hash| has_at_most(queue, rules, hash, low)).filter(|_| may_read);
        let may_read = may_read && !parked.is_empty();
        queue.window.parked = parked;

        let window = &queue.window;
        // A fetch that has passed the read position has skipped records that are parked later.
        if let Some(cursor) =
            self.cursor.as_mut().filter(|it| may_read && it.offset < window.read())
            && target.is_none_or(|from| (0..=MOST_OFFSETS_AHEAD).contains(&(from - cursor.offset)))
        {
            cursor.is_wanted = target.is_some();
            return SecondFetchChange::default();
        }
        let stop = self.name();
        self.cursor = target.map(|offset| Cursor { name, offset, is_wanted: true, needed: 0 });
        let start = target.map(|offset| SecondFetchStart {
            name,
            from: window.position(offset),
            epoch: window.position(offset + 1).epoch,
        });
        SecondFetchChange { stop, start }
    }

    /// Takes the parked lanes' records from what the fetch has read. `end` is the offset before which all
    /// was delivered, if the fetcher has said so, and `needed` the room for the next record.
    pub(super) fn admit(
        &mut self,
        queue: &mut RunQueue,
        rules: &Rules,
        slabs: Vec<Arc<Slab>>,
        end: Option<i64>,
        needed: usize,
    ) -> Admitted {
        let Some(cursor) = self.cursor else { return Admitted::Yes };
        let parked = &queue.window.parked;
        let takes_part = |&(hash, from): &(u64, i64)| {
            from >= cursor.offset && has_at_most(queue, rules, hash, parked.lane_bytes() - 1)
        };
        let lanes = HashMap::from_iter(parked.positions().filter(takes_part));
        let mut reached = cursor.offset;
        // One of these can come with a parked lane's key if `lane_by` has changed its answer, or if the topic
        // was recreated and the broker fetches by name.
        let last = slabs.last().map_or(reached, |slab| slab.offsets().end);
        let in_memory = queue.window.offsets_around(reached..last);
        let mut admitted = Admitted::Yes;
        for slab in slabs {
            let next = slab.offsets().end;
            admitted = self.admit_slab(queue, slab, &lanes, &in_memory, reached);
            if admitted != Admitted::Yes {
                break;
            }
            reached = reached.max(next);
        }
        if let Some(end) = end.filter(|_| admitted == Admitted::Yes) {
            reached = reached.max(end);
        }
        let read = queue.window.read();
        queue.window.parked.advance(lanes.into_keys(), reached, read);
        // The next plan says whether more is wanted.
        self.cursor = Some(Cursor { offset: reached, is_wanted: false, needed, ..cursor });
        admitted
    }

    /// Queues a slab's parked records of `lanes`, from offset `least` on. It refuses the slab if one has
    /// another leader epoch than the first read found there, or if a record has lost its lane.
    fn admit_slab(
        &mut self,
        queue: &mut RunQueue,
        slab: Arc<Slab>,
        lanes: &HashMap<u64, i64>,
        in_memory: &HashSet<i64>,
        least: i64,
    ) -> Admitted {
        let window = &mut queue.window;
        let mut chosen: u128 = 0;
        for index in 0..slab.len() {
            let offset = slab.offset(index);
            let is_parked = match slab.lane_hash(index) {
                Some(hash) => lanes.get(&hash).is_some_and(|&from| from <= offset),
                None => {
                    slab.has_failed_lane(index)
                        && lanes.values().any(|&from| from <= offset)
                        && !window.laneless.may_contain(offset)
                }
            };
            if !is_parked
                || !(least..window.read()).contains(&offset)
                || window.restored.is_marked(offset, slab.epoch())
            {
                continue;
            }
            if window.position(offset + 1).epoch != slab.epoch() {
                mark(Mark::SecondFetchDiverged);
                self.diverged_at = Some(offset);
                return Admitted::Diverged;
            }
            if slab.has_failed_lane(index) {
                return Admitted::Untrusted(LaneFault::PanickedLater(offset));
            }
            chosen |= u128::from(!in_memory.contains(&offset)) << index;
        }
        if chosen == 0 {
            return Admitted::Yes;
        }
        mark(Mark::SecondFetch);
        for index in bits(chosen).map(|bit| bit as usize) {
            let hash = slab.lane_hash(index).expect("a parked record has a lane");
            window.parked.found(hash, &slab.record(index));
            window.restored.stop_looking_for(hash);
        }
        let mut chunk = Chunk::new(slab, chosen, 0);
        if chunk.is_worth_compacting() {
            chunk.compact();
        }
        let key = window.insert(chunk);
        for id in bits(chosen).map(|bit| Id::new(key, bit)) {
            let hash = queue.lane(id).expect("a parked record has a lane");
            if queue.lanes.join(&mut queue.window, hash, id).is_none() {
                queue.make_ready(id);
            }
        }
        Admitted::Yes
    }
}

/// Whether a parked lane has no more than `bytes` queued, and can use more.
fn has_at_most(queue: &RunQueue, rules: &Rules, hash: u64, bytes: usize) -> bool {
    let lane = queue.lanes.get(hash);
    lane.is_none_or(|lane| lane.queued_bytes <= bytes && !is_stuck(lane, &queue.window, rules))
}
