//! Which of a partition's records may start.
//!
//! A record joins its lane only when a slot looks for work. The table therefore holds the busy
//! lanes and not every buffered key, and stays in the cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::chunk::Place;
use super::window::Window;
use crate::Order;
use crate::pipeline::ids::Id;
use crate::pipeline::ticket::AttemptKind;

/// A lane that has records in memory. They are linked through their cells.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lane {
    pub(super) hash: u64,
    pub(super) head: Id,
    tail: Id,
    /// The footprints of the records behind the head.
    pub(super) queued_bytes: usize,
}

/// Which of the records that may start is taken.
#[derive(Clone, Copy, Debug)]
pub(in crate::pipeline) enum Pick {
    Lowest,
    Highest,
    /// The one that this random number falls on.
    Any(u64),
}

pub(super) struct Lanes {
    order: Order,
    busy: HashTable<Lane>,
    /// Anyone can compute a lane's hash, so it is hashed again with a secret seed for the table.
    hasher: RandomState,
    /// For each kind of attempt, the records that head their lane and may start, by offset.
    ready: [BinaryHeap<Reverse<(i64, Id)>>; 2],
    /// The records that ever found their lane busy on their first read.
    queued: u64,
    /// The records that are behind another of their lane now.
    following: usize,
}

impl Lanes {
    pub(super) fn new(order: Order) -> Self {
        let (busy, hasher, ready) = Default::default();
        Self { order, busy, hasher, ready, queued: 0, following: 0 }
    }

    #[inline]
    pub(super) fn order(&self) -> Order {
        self.order
    }

    /// Whether [`take`](Self::take) could find a record.
    #[inline]
    pub(super) fn has_work(&self, kind: AttemptKind, window: &Window) -> bool {
        !self.ready[kind as usize].is_empty()
            || kind == AttemptKind::First && window.fresh() > 0 && !self.only_lane_is_busy(window)
    }

    /// Takes the lowest record whose lane is free, or ends in the batch being gathered.
    #[inline]
    pub(super) fn take(&mut self, kind: AttemptKind, window: &mut Window) -> Option<Id> {
        if let Some(Reverse((_, id))) = self.ready[kind as usize].pop() {
            return Some(id);
        }
        while kind == AttemptKind::First && !self.only_lane_is_busy(window) {
            let (id, lane) = window.take_fresh(self.order)?;
            let Some(previous) = lane.and_then(|it| self.join(window, it, id)) else {
                return Some(id);
            };
            self.queued += 1;
            if window.cell(previous).place == Place::Batched {
                return Some(id);
            }
        }
        None
    }

    /// Takes a record below an offset, out of its turn. It leaves the lowest to [`take`](Self::take).
    pub(super) fn pick(
        &mut self,
        kind: AttemptKind,
        pick: Pick,
        below: i64,
        window: &mut Window,
    ) -> Option<Id> {
        if kind == AttemptKind::First && !matches!(pick, Pick::Lowest) && !self.order.has_one_lane()
        {
            self.join_fresh(window);
        }
        let ready = &mut self.ready[kind as usize];
        let Reverse((offset, id)) = match pick {
            Pick::Lowest => return None,
            Pick::Highest => *ready.iter().filter(|Reverse((offset, _))| *offset < below).min()?,
            Pick::Any(random) => {
                let index = random.checked_rem(ready.len() as u64)?;
                ready.as_slice()[index as usize]
            }
        };
        ready.retain(|Reverse((_, other))| *other != id || offset >= below);
        (offset < below).then_some(id)
    }

    /// The lowest offset that [`take`](Self::take) could return.
    pub(super) fn next_offset(&self, kind: AttemptKind, window: &Window) -> Option<i64> {
        let ready = self.ready[kind as usize].peek().map(|Reverse((offset, _))| *offset);
        ready.or_else(|| window.first_fresh())
    }

    /// Lets a record that heads its lane start.
    pub(super) fn make_ready(&mut self, window: &Window, id: Id) {
        let kind = window.cell(id).next_attempt();
        self.ready[kind as usize].push(Reverse((window.offset(id), id)));
    }

    pub(super) fn remove_ready(&mut self, id: Id) {
        self.ready.iter_mut().for_each(|ready| ready.retain(|Reverse((_, ready))| *ready != id));
    }

    /// Hands the lane that `id` heads to its `next` record, and lets that start.
    #[inline(always)]
    pub(super) fn leave(&mut self, window: &mut Window, hash: u64, id: Id, next: Option<Id>) {
        self.advance(window, hash, id, next);
        if let Some(next) = next.filter(|&it| window.cell(it).place == Place::Waiting) {
            self.make_ready(window, next);
        }
    }

    /// The same, but the caller starts that record.
    #[inline(always)]
    pub(super) fn advance(&mut self, window: &mut Window, hash: u64, id: Id, next: Option<Id>) {
        let entry = self.busy.find_entry(self.hasher.hash_one(hash), |lane| lane.head == id);
        let mut entry = entry.expect("an unfinished record is in its lane");
        let Some(next) = next else {
            entry.remove();
            return window.parked.note_queue(hash, 0);
        };
        let lane = entry.get_mut();
        lane.head = next;
        self.following -= 1;
        lane.queued_bytes -= window.footprint(next);
        window.cell_mut(next).follows = false;
        window.parked.note_queue(hash, lane.queued_bytes);
    }

    /// Puts every fresh record in its lane.
    pub(super) fn join_fresh(&mut self, window: &mut Window) {
        while let Some((id, lane)) = window.take_fresh(self.order) {
            match lane.and_then(|lane| self.join(window, lane, id)) {
                None => self.make_ready(window, id),
                Some(_) => self.queued += 1,
            }
        }
    }

    /// Puts a record at the end of its lane, and returns the record before it.
    #[inline(always)]
    pub(super) fn join(&mut self, window: &mut Window, hash: u64, id: Id) -> Option<Id> {
        let hasher = &self.hasher;
        let is_same = |lane: &Lane| lane.hash == hash;
        match self.busy.entry(hasher.hash_one(hash), is_same, |lane| hasher.hash_one(lane.hash)) {
            Entry::Occupied(lane) => {
                let lane = lane.into_mut();
                lane.queued_bytes += window.footprint(id);
                self.following += 1;
                let previous = std::mem::replace(&mut lane.tail, id);
                window.cell_mut(id).follows = true;
                window.cell_mut(previous).next = Some(id);
                Some(previous)
            }
            Entry::Vacant(place) => {
                place.insert(Lane { hash, head: id, tail: id, queued_bytes: 0 });
                None
            }
        }
    }

    /// Parks the records after `last` in its lane. Returns how many they were.
    pub(super) fn drop_after(&mut self, window: &mut Window, hash: u64, last: Id) -> u64 {
        let lane = self.busy.find_mut(self.hasher.hash_one(hash), |lane| lane.hash == hash);
        let lane = lane.expect("the lane has records in memory");
        lane.tail = last;
        let (mut next, mut dropped) = (window.cell_mut(last).next.take(), 0);
        while let Some(id) = next {
            next = window.cell(id).next;
            lane.queued_bytes -= window.footprint(id);
            window.park(hash, id);
            self.following -= 1;
            dropped += 1;
        }
        dropped
    }

    pub(super) fn get(&self, hash: u64) -> Option<&Lane> {
        self.busy.find(self.hasher.hash_one(hash), |lane| lane.hash == hash)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Lane> {
        self.busy.iter()
    }

    /// The lanes that have more than one record in memory.
    pub(super) fn with_queues(&self) -> impl Iterator<Item = &Lane> {
        self.busy.iter().filter(|lane| lane.queued_bytes > 0)
    }

    pub(super) fn queued(&self) -> u64 {
        self.queued
    }

    #[inline]
    pub(super) fn following(&self) -> usize {
        self.following
    }

    /// The records that head their lanes, and wait for a slot for their first attempts.
    #[inline]
    pub(super) fn ready_first_attempts(&self) -> usize {
        self.ready[AttemptKind::First as usize].len()
    }

    pub(super) fn verify(&self, window: &Window) {
        let following = self.busy.iter().flat_map(|lane| window.lane_from(lane.head).skip(1));
        assert_eq!(self.following, following.count());
        for lane in &self.busy {
            let ids = Vec::from_iter(window.lane_from(lane.head));
            assert!(
                ids.is_sorted_by_key(|&id| window.offset(id)) && ids.last() == Some(&lane.tail)
            );
            for &id in &ids {
                assert_eq!(window.lane(self.order, id), Some(lane.hash));
                assert_eq!(window.cell(id).follows, id != lane.head);
            }
            assert_eq!(lane.queued_bytes, ids[1..].iter().map(|&id| window.footprint(id)).sum());
        }
        for &Reverse((offset, id)) in self.ready.iter().flatten() {
            let cell = window.cell(id);
            assert!(window.offset(id) == offset && cell.place == Place::Waiting && !cell.follows);
        }
    }

    /// While a partition's only lane is busy, no fresh record can start, so none is searched for.
    #[inline]
    fn only_lane_is_busy(&self, window: &Window) -> bool {
        self.order.has_one_lane()
            && self.busy.iter().any(|lane| window.cell(lane.tail).place != Place::Batched)
    }
}
