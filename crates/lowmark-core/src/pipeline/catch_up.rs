//! Catching up: a second fetch of a partition reads the records of its parked lanes again.
//!
//! It serves the lane that is furthest behind among those that are low on records. Lanes that
//! recover at different times therefore meet, and then share one pass through the log.

use std::sync::Arc;

use foldhash::HashSet;

use super::chunk::{Chunk, Id, bits};
use super::partition::{Partition, RunState};
use super::{Admitted, LaneFault, Missing, Owner, Pipeline, Room};
use crate::marks::{Mark, mark};
use crate::{Position, Slab};

/// A fetch reads on to a lane that is at most so many offsets ahead. A new fetch would throw away
/// what this one has buffered.
const MOST_OFFSETS_AHEAD: i64 = 16_384;

/// A partition's second fetch.
#[derive(Default)]
pub(super) struct CatchUp {
    cursor: Option<Cursor>,
    /// Whether something has changed that may start, move or stop the fetch.
    pub(super) is_due: bool,
    /// Whether it waits for memory. The partition's first fetch then waits too.
    pub(super) waits: bool,
    /// The offset at which it found another leader's record than the first read had.
    pub(super) diverged_at: Option<i64>,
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
pub(crate) struct CatchUpChange {
    pub(crate) stop: Option<Owner>,
    /// The fetch's name and position, and the leader epoch of its first record.
    pub(crate) start: Option<(Owner, Position, i32)>,
}

impl Partition {
    /// Notes that a record of a lane has finished, and `queued_bytes` are left behind its next one.
    #[inline]
    pub(super) fn note_lane_moved(&mut self, hash: u64, queued_bytes: usize) {
        if !self.window.parked.is_empty() && queued_bytes <= self.parking.lane_bytes / 2 {
            self.catch_up.is_due |= self.window.parked.get(&hash).is_some_and(|lane| !lane.is_low);
        }
    }

    /// Whether the parked lanes may be read without room in the pool. Records whose outputs are held
    /// back can fill the pool while they wait for those lanes. Each lane still takes only its part.
    fn may_overdraw(&self) -> bool {
        self.outputs.held_back.from.is_some()
    }

    /// Whether a parked lane has no more than `bytes` queued, and can use more.
    fn has_at_most(&self, hash: u64, bytes: usize) -> bool {
        self.lanes.get(hash).is_none_or(|lane| lane.queued_bytes <= bytes && !self.is_stuck(lane))
    }

    /// Marks the lanes that are low on records, and returns the first offset that they need.
    fn find_low_lanes(&mut self) -> Option<i64> {
        let mut parked = std::mem::take(&mut self.window.parked);
        for (&hash, lane) in &mut parked {
            lane.is_low = self.has_at_most(hash, self.parking.lane_bytes / 2);
        }
        self.window.parked = parked;
        self.window.parked.values().filter(|lane| lane.is_low).map(|lane| lane.from).min()
    }

    fn plan_catch_up(&mut self, may_read: bool, name: Owner) -> CatchUpChange {
        self.catch_up.is_due = false;
        let may_read = may_read && self.state == RunState::Open && !self.window.parked.is_empty();
        let (target, read) = (self.find_low_lanes().filter(|_| may_read), self.window.read());
        // A fetch that has passed the read position has skipped records that are parked later.
        if let Some(cursor) =
            self.catch_up.cursor.as_mut().filter(|it| may_read && it.offset < read)
            && target.is_none_or(|from| (0..=MOST_OFFSETS_AHEAD).contains(&(from - cursor.offset)))
        {
            cursor.is_wanted = target.is_some();
            return CatchUpChange::default();
        }
        let new = target.map(|offset| Cursor { name, offset, is_wanted: true, needed: 0 });
        let position = |offset| self.window.position(offset);
        CatchUpChange {
            start: target.map(|offset| (name, position(offset), position(offset + 1).epoch)),
            stop: std::mem::replace(&mut self.catch_up.cursor, new).map(|cursor| cursor.name),
        }
    }

    /// Takes the parked lanes' records from what a fetch has read, up to `end` if that is known.
    fn admit_again(&mut self, slabs: Vec<Arc<Slab>>, end: Option<i64>) -> Admitted {
        let Some(Cursor { offset: mut reached, .. }) = self.catch_up.cursor else {
            return Admitted::Yes;
        };
        let takes_part = |hash: u64, from: i64| {
            from >= reached && self.has_at_most(hash, self.parking.lane_bytes - 1)
        };
        let lanes = self.window.parked.iter().filter(|(hash, lane)| takes_part(**hash, lane.from));
        let lanes: HashSet<u64> = lanes.map(|(&hash, _)| hash).collect();
        let mut admitted = Admitted::Yes;
        for slab in slabs {
            let next = slab.offsets().end;
            self.note_log_end(next);
            admitted = self.admit_lanes(slab, &lanes, reached);
            if admitted != Admitted::Yes {
                break;
            }
            reached = reached.max(next);
        }
        if let Some(end) = end.filter(|_| admitted == Admitted::Yes) {
            reached = reached.max(end);
        }

        for hash in &lanes {
            self.window.parked.entry(*hash).and_modify(|lane| lane.from = lane.from.max(reached));
        }
        self.unpark();
        // The next plan says whether more is wanted.
        let moved = |cursor| Cursor { offset: reached, is_wanted: false, needed: 0, ..cursor };
        (self.catch_up.cursor, self.catch_up.is_due) = (self.catch_up.cursor.map(moved), true);
        admitted
    }

    /// Queues a slab's parked records of `lanes`, from offset `least` on. It refuses the slab if one has
    /// another leader epoch than the first read found there, or if a record has lost its lane.
    fn admit_lanes(&mut self, slab: Arc<Slab>, lanes: &HashSet<u64>, least: i64) -> Admitted {
        let window = &self.window;
        let is_parked = |&index: &usize| {
            let (offset, hash) = (slab.offset(index), slab.lane_hash(index));
            let lane = hash.filter(|hash| lanes.contains(hash)).map(|hash| &window.parked[&hash]);
            lane.is_some_and(|lane| (lane.from.max(least)..window.read()).contains(&offset))
                && !window.restored.is_marked(offset, slab.epoch())
        };
        let has_lost_lane = |&index: &usize| {
            let offset = slab.offset(index);
            slab.has_failed_lane(index)
                && (least..window.read()).contains(&offset)
                && lanes.iter().any(|hash| window.parked[hash].from <= offset)
                && !window.laneless.may_contain(offset)
                && !window.restored.is_marked(offset, slab.epoch())
        };
        let mut chosen: u128 = 0;
        for index in (0..slab.len()).filter(|index| is_parked(index) || has_lost_lane(index)) {
            let offset = slab.offset(index);
            if window.position(offset + 1).epoch != slab.epoch() {
                mark(Mark::SecondFetchDiverged);
                self.catch_up.diverged_at = Some(offset);
                return Admitted::Diverged;
            }
            if slab.has_failed_lane(index) {
                return Admitted::Untrusted(LaneFault::PanickedLater(offset));
            }
            chosen |= 1 << index;
        }
        if chosen == 0 {
            return Admitted::Yes;
        }
        mark(Mark::SecondFetch);
        for index in bits(chosen).map(|bit| bit as usize) {
            let hash = slab.lane_hash(index).expect("a parked record has a lane");
            self.window.parked.entry(hash).and_modify(|lane| lane.found(&slab.record(index)));
            self.window.restored.unseen.remove(&hash);
        }
        let mut chunk = Chunk::new(slab, chosen, 0);
        if chunk.is_worth_compacting() {
            chunk.compact();
        }
        let key = self.window.insert(chunk);
        bits(chosen).for_each(|bit| self.join_lane(Id::new(key, bit)));
        Admitted::Yes
    }
}

impl Pipeline {
    /// The ownerships whose catching up must be planned again.
    pub(crate) fn take_catch_ups_due(&mut self) -> Vec<Owner> {
        let due = std::mem::take(&mut self.catch_ups_due).into_iter();
        due.filter_map(|index| Some(self.partitions.get(index)?.owner)).collect()
    }

    /// Starts, moves or stops an ownership's second fetch. A fetch that has records to deliver shows
    /// in [`take_resumable`](Self::take_resumable).
    pub(crate) fn plan_catch_up(&mut self, owner: Owner, may_read: bool) -> CatchUpChange {
        let Some(index) = self.index(owner) else { return CatchUpChange::default() };
        let (name, share) = (owner.catch_up(self.next_generation()), self.memory.equal_share());
        let (change, cursor) = self.update(index, |partition| {
            partition.parking.divide(share, partition.window.parked.len());
            (partition.plan_catch_up(may_read, name), partition.catch_up.cursor)
        });
        self.partitions[index].catch_up = cursor.map(|cursor| cursor.name);
        self.resumable.extend(cursor.filter(|it| it.is_wanted).map(|cursor| cursor.name));
        change
    }

    /// Makes the next tick plan an ownership's second fetch.
    pub(crate) fn request_catch_up(&mut self, owner: Owner) {
        if let Some(index) = self.index(owner) {
            self.update(index, |it| it.catch_up.is_due |= !it.window.parked.is_empty());
        }
    }

    /// The unfinished records that an ownership's reading has passed without finding them.
    pub(crate) fn missing(&self, owner: Owner) -> Vec<Missing> {
        self.lock(owner).map_or_else(Vec::new, |partition| partition.missing())
    }

    /// Lets an ownership's watermark pass those.
    pub(crate) fn give_up_missing(&mut self, owner: Owner) {
        if let Some(index) = self.index(owner) {
            self.update(index, Partition::give_up_missing);
        }
    }

    /// The ownership that a fetch reads for, unless the fetch has ended.
    pub(crate) fn owner_of(&self, fetch: Owner) -> Option<Owner> {
        let entry = self.partitions.get(fetch.partition_index())?;
        (entry.owner == fetch || entry.catch_up == Some(fetch)).then_some(entry.owner)
    }

    /// The name of an ownership's second fetch, if it has one.
    pub(crate) fn catch_up_of(&self, owner: Owner) -> Option<Owner> {
        self.partitions[self.index(owner)?].catch_up
    }

    /// How much may be read for an ownership's parked lanes.
    pub(crate) fn catch_up_room(&self, owner: Owner) -> Option<Room> {
        let (index, partition) = (self.index(owner)?, self.lock(owner)?);
        let cursor = partition.catch_up.cursor.filter(|it| it.is_wanted)?;
        // A lane takes its part of a whole read, so a read must be small beside the pool.
        let bytes = (self.memory.equal_share() / 8).max(cursor.needed);
        let bytes =
            if partition.may_overdraw() { bytes } else { bytes.min(self.memory.room(index)) };
        let room = Room { records: usize::MAX, bytes, empty: self.memory.takes_any_size(index) };
        (partition.state == RunState::Open && !partition.catch_up.waits).then_some(room)
    }

    /// Takes in what was read for an ownership's parked lanes. `end` is the offset before which all
    /// was delivered, and `needed` the room for the next record, if the fetcher has said so.
    pub(crate) fn admit_again(
        &mut self,
        owner: Owner,
        slabs: Vec<Arc<Slab>>,
        end: Option<i64>,
        needed: Option<usize>,
    ) -> Admitted {
        let Some(index) = self.index(owner) else { return Admitted::Yes };
        let admitted = self.update(index, |partition| {
            let admitted = partition.admit_again(slabs, end);
            if let Some((cursor, needed)) = partition.catch_up.cursor.as_mut().zip(needed) {
                cursor.needed = needed;
            }
            admitted
        });
        let must_wait = |&needed: &usize| {
            !self.memory.fits(index, needed)
                && !self.lock(owner).is_some_and(|it| it.may_overdraw())
        };
        if let Some(needed) = needed.filter(must_wait) {
            self.update(index, |partition| partition.catch_up.waits = true);
            self.want_room(owner, needed);
        }
        admitted
    }
}
