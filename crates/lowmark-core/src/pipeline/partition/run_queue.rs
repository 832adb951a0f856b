//! The life of a partition's records: they wait for their lanes, start, and finish or wait again.
//! The optional features are built on this, and it knows none of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::chunk::{Cell, Place};
use super::lanes::Lanes;
use super::restored::Restored;
use super::window::Window;
use crate::evidence::BAD;
use crate::pipeline::ids::{Id, Owner};
use crate::pipeline::ticket::{Counters, Outcome, Settlement, Ticket};
use crate::{Order, Outputs, Position};

/// The most failing records, and the most running ones, that a partition keeps notes on: its oldest.
pub(super) const MOST_NOTES: usize = 64;

pub(super) struct RunQueue {
    pub(super) window: Window,
    pub(super) lanes: Lanes,
    pub(super) counters: Counters,
    owner: Owner,
    /// The records that back off, are deferred, or wait for a delay or their lane's rate limit.
    timers: BinaryHeap<Reverse<(Instant, Id)>>,
    /// The records that are batched, running or held.
    running: usize,
    held: usize,
    /// Whether any record has been given to a slot or a batch.
    has_started: bool,
    /// The unfinished records that have failed.
    failing: usize,
    /// The attempts that have failed since a record last finished.
    failures_in_a_row: u32,
    /// The texts of the last failures, by offset.
    errors: BTreeMap<i64, Arc<str>>,
    /// The last offsets that have finished after a failure. Beside a parked lane, nothing else tells
    /// them from parked records.
    recovered: VecDeque<i64>,
}

impl RunQueue {
    pub(super) fn new(owner: Owner, order: Order, start: Position, restored: Restored) -> Self {
        Self {
            window: Window::new(start, restored),
            lanes: Lanes::new(order),
            counters: Counters::default(),
            owner,
            timers: BinaryHeap::new(),
            running: 0,
            held: 0,
            has_started: false,
            failing: 0,
            failures_in_a_row: 0,
            errors: BTreeMap::new(),
            recovered: VecDeque::new(),
        }
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    /// A record's lane, unless it is a lane of its own.
    #[inline]
    pub(super) fn lane(&self, id: Id) -> Option<u64> {
        self.window.lane(self.lanes.order(), id)
    }

    #[inline]
    pub(super) fn place(&self, id: Id) -> Place {
        self.window.cell(id).place
    }

    /// Whether a record waits behind an earlier one of its lane, or is superseded.
    pub(super) fn is_behind(&self, id: Id) -> bool {
        let has_run = matches!(self.place(id), Place::Queued | Place::Refused);
        let is_not_head = |lane| self.lanes.get(lane).is_none_or(|lane| lane.head != id);
        !has_run && self.lane(id).is_some_and(is_not_head)
    }

    /// Puts every fresh record in its lane.
    pub(super) fn join_fresh(&mut self) {
        self.lanes.join_fresh(&mut self.window);
    }

    /// Lets a record that heads its lane start.
    pub(super) fn make_ready(&mut self, id: Id) {
        self.lanes.make_ready(&self.window, id);
    }

    /// Gives a record that waits to a worker, to the open batch or to the dead-letter topic.
    #[inline]
    pub(super) fn occupy(&mut self, id: Id, place: Place) {
        let cell = self.window.cell_mut(id);
        cell.place = place;
        cell.history.note_start();
        self.running += 1;
        self.held += usize::from(place == Place::Held);
        self.has_started = true;
    }

    /// Undoes [`occupy`](Self::occupy).
    #[inline]
    pub(super) fn vacate(&mut self, id: Id) {
        let place = std::mem::take(&mut self.window.cell_mut(id).place);
        self.running -= 1;
        self.held -= usize::from(place == Place::Held);
    }

    #[inline]
    pub(super) fn ticket(&self, id: Id) -> Ticket {
        Ticket {
            owner: self.owner,
            id,
            excused: self.window.cell(id).excused,
            history: self.window.cell(id).history,
            attempt: self.window.attempt(id),
            outputs: Outputs::default(),
        }
    }

    /// Puts a record's ticket in the place of one that is settled, if there is one.
    #[inline]
    pub(super) fn replace_ticket(&self, id: Id, settled: &mut Option<Ticket>) {
        let Some(ticket) = settled else { return *settled = Some(self.ticket(id)) };
        let (cell, slab, index) = self.window.parts(id);
        ticket.id = id;
        ticket.excused = cell.excused;
        ticket.history = cell.history;
        ticket.attempt.replace(slab, index, cell.next_number());
        ticket.outputs = Outputs::default();
    }

    /// Takes a record back from its worker or batch, and with it the later records of its lane.
    pub(super) fn recall(&mut self, id: Id) {
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| self.place(id) != Place::Waiting) {
            self.vacate(id);
            next = self.window.cell(id).next;
        }
    }

    /// Takes a record back, and lets it start again without a back-off.
    pub(super) fn put_back(&mut self, id: Id) {
        self.recall(id);
        if !self.window.cell(id).follows {
            self.make_ready(id);
        }
    }

    /// Takes a record back from its worker, to wait or to be held.
    pub(super) fn settle_unfinished(&mut self, ticket: &Ticket, settlement: Settlement) {
        let id = ticket.id;
        if settlement != Settlement::PutBack {
            self.window.cell_mut(id).history.raise_strikes_to(ticket.strikes());
        }
        self.recall(id);
        match settlement {
            Settlement::Finished(_) => unreachable!("it is finished"),
            Settlement::PutBack => self.put_back(id),
            Settlement::Halve(at) => self.set_timer(id, at),
            Settlement::Defer(at) => {
                self.set_timer(id, at);
                self.window.cell_mut(id).history.note_deferral();
                self.counters.deferrals += 1;
            }
            Settlement::Retry(at) => {
                self.set_timer(id, at);
                self.count_failure(id);
                self.counters.retries += 1;
            }
            Settlement::Excused(at) | Settlement::RetryBatch(at) => {
                self.set_timer(id, at);
                self.count_excused_failure(id);
                self.counters.retries += 1;
            }
            Settlement::Hold => {
                self.count_failure(id);
                self.occupy(id, Place::Held);
                // A tenant that always fails is no evidence, however often its records are given up.
                if let Some(next) = self.window.cell(id).next {
                    self.window.cell_mut(next).history.raise_strikes_to(BAD);
                }
            }
            Settlement::Stop => self.count_failure(id),
        }
    }

    /// Lets the lane that a record heads go on, while the record stays unfinished.
    pub(super) fn leave_lane(&mut self, id: Id) {
        self.hand_on(self.lane(id), id, *self.window.cell(id));
    }

    /// Finishes a record that is with a worker, and lets its lane go on.
    #[inline]
    pub(super) fn finish(&mut self, id: Id, outcome: Outcome) {
        let (cell, lane) = self.remove(id, outcome);
        self.running -= 1;
        self.held -= usize::from(cell.place == Place::Held);
        self.hand_on(lane, id, cell);
    }

    #[inline(always)]
    fn hand_on(&mut self, lane: Option<u64>, id: Id, cell: Cell) {
        debug_assert!(!cell.follows, "a lane finishes in order");
        self.failures_in_a_row = 0;
        if let Some(lane) = lane {
            self.lanes.leave(&mut self.window, lane, id, cell.next);
        }
    }

    /// Forgets and counts a record that is finished. Returns its cell and its lane.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id, outcome: Outcome) -> (Cell, Option<u64>) {
        if self.failing > 0 && self.window.cell(id).failures > 0 {
            self.note_recovered(id);
        }
        *match outcome {
            Outcome::Succeeded => &mut self.counters.succeeded,
            Outcome::Skipped => &mut self.counters.skipped,
            Outcome::DeadLettered => &mut self.counters.dead_lettered,
            Outcome::Superseded => &mut self.counters.superseded,
        } += 1;
        self.window.remove(self.lanes.order(), id)
    }

    fn note_recovered(&mut self, id: Id) {
        let offset = self.window.offset(id);
        self.failing -= 1;
        self.errors.remove(&offset);
        self.recovered.truncate(MOST_NOTES - 1);
        self.recovered.push_front(offset);
    }

    pub(super) fn count_failure(&mut self, id: Id) {
        let failures = &mut self.window.cell_mut(id).failures;
        self.failing += usize::from(*failures == 0);
        *failures = failures.saturating_add(1);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }

    pub(super) fn count_excused_failure(&mut self, id: Id) {
        if let Some(failures) = self.window.cell(id).excused.checked_add(1) {
            self.window.cell_mut(id).excused = failures;
            self.count_failure(id);
        }
    }

    /// Keeps the text of an unfinished record's failure.
    pub(super) fn note_error(&mut self, offset: i64, text: &Arc<str>) {
        // In an outage all records have one text, and share it.
        let same = self.errors.values().next().filter(|first| *first == text);
        self.errors.insert(offset, same.unwrap_or(text).clone());
        if self.errors.len() > MOST_NOTES {
            self.errors.pop_last();
        }
    }

    pub(super) fn error(&self, offset: i64) -> Option<Arc<str>> {
        self.errors.get(&offset).cloned()
    }

    /// Whether the record at this offset has lately finished after a failure.
    pub(super) fn has_recovered(&self, offset: i64) -> bool {
        self.recovered.contains(&offset)
    }

    pub(super) fn set_timer(&mut self, id: Id, at: Instant) {
        self.timers.push(Reverse((at, id)));
    }

    /// Takes a record out of the timers and the ready records.
    pub(super) fn unqueue(&mut self, id: Id) {
        self.timers.retain(|Reverse((_, waiting))| *waiting != id);
        self.lanes.remove_ready(id);
    }

    #[inline]
    pub(super) fn first_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    /// Takes the record whose timer is first.
    pub(super) fn pop_timer(&mut self) -> Option<Id> {
        self.timers.pop().map(|Reverse((_, id))| id)
    }

    pub(super) fn timers(&self) -> impl Iterator<Item = (Id, Instant)> {
        self.timers.iter().map(|&Reverse((at, id))| (id, at))
    }

    #[inline]
    pub(super) fn running(&self) -> usize {
        self.running
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn failing(&self) -> usize {
        self.failing
    }

    pub(super) fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(super) fn verify(&self) {
        self.window.verify();
        self.lanes.verify(&self.window);
        let cells = || self.window.records().map(|id| self.window.cell(id));
        let at = |place| cells().filter(|cell| cell.place == place).count();
        assert_eq!(self.held, at(Place::Held));
        assert_eq!(self.running, self.held + at(Place::Running) + at(Place::Batched));
        assert_eq!(self.failing, cells().filter(|cell| cell.failures > 0).count());
        for (id, _) in self.timers() {
            assert!(matches!(self.place(id), Place::Waiting | Place::Queued));
        }
    }
}
