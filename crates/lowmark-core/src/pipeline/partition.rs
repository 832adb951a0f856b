//! One ownership of one partition. All of this is under the partition's own lock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::catch_up::CatchUp;
use super::chunk::{History, Id, Place};
use super::lanes::Lanes;
use super::output_queue::OutputQueue;
use super::parking::Parking;
use super::ready::AttemptKind;
use super::resolve::Resolving;
use super::rules::Rules;
use super::stuck::StuckNotes;
use super::window::Window;
use super::{Counters, Limits, Oldest, Outcome, Owner, Progress, RecordId, Restored, Settlement};
use crate::{Attempt, Outputs, Position};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RunState {
    Open,
    /// No record starts; the running ones still count.
    Draining,
    /// No result counts any more.
    Aborted,
}

/// What reading waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Full {
    /// For the fresh records to fall to so many.
    ReadAhead(usize),
    /// For room in the memory pool.
    Memory,
}

/// Two workers on neighbouring partitions must not share a cache line.
#[repr(align(128))]
pub(super) struct Partition {
    pub(super) owner: Owner,
    pub(super) state: RunState,
    pub(super) paused: bool,
    /// Whether any record has been given to a slot or a batch.
    pub(super) has_started: bool,
    pub(super) window: Window,
    pub(super) lanes: Lanes,
    /// The records that are batched, running or held.
    pub(super) running: usize,
    /// Those of them that are not held, for each kind of attempt.
    pub(super) in_slots: [usize; 2],
    held: usize,
    /// The unfinished records that have failed.
    pub(super) failing: usize,
    /// The attempts that have failed since a record last finished.
    pub(super) failures_in_a_row: u32,
    /// The records that back off, are deferred, or wait for a delay or their lane's rate limit.
    pub(super) retries: BinaryHeap<Reverse<(Instant, Id)>>,
    pub(super) full: Option<Full>,
    pub(super) parking: Parking,
    pub(super) catch_up: CatchUp,
    pub(super) outputs: OutputQueue,
    pub(super) rules: Option<Box<Rules>>,
    pub(super) stuck: StuckNotes,
    pub(super) resolving: Vec<Resolving>,
    pub(super) counters: Counters,
}

/// A record that a worker is to run.
#[derive(Clone)]
pub struct Started {
    /// Identifies it when its result is reported.
    pub id: RecordId,
    /// The record.
    pub attempt: Attempt,
    /// The attempt's number, without the attempts in which its batch failed as a whole.
    pub own_attempt: u32,
    /// What must be written before it is finished.
    pub outputs: Outputs,
}

impl Partition {
    pub(super) fn new(owner: Owner, limits: &Limits, start: Position, restored: Restored) -> Self {
        Self {
            owner,
            state: RunState::Open,
            paused: false,
            has_started: false,
            window: Window::new(start, restored),
            lanes: Lanes::new(limits.order),
            running: 0,
            in_slots: [0; 2],
            held: 0,
            failing: 0,
            failures_in_a_row: 0,
            retries: BinaryHeap::new(),
            full: None,
            parking: Parking::default(),
            catch_up: CatchUp::default(),
            outputs: OutputQueue::default(),
            rules: Rules::new(&limits.lanes),
            stuck: StuckNotes::default(),
            resolving: Vec::new(),
            counters: Counters::default(),
        }
    }

    #[inline]
    pub(super) fn may_start(&self) -> bool {
        self.state == RunState::Open && !self.paused
    }

    #[inline]
    pub(super) fn has_work(&self, kind: AttemptKind) -> bool {
        self.may_start() && self.lanes.has_work(kind, &self.window) && self.is_within_limit(kind)
    }

    /// Whether the next record is below the limit that waiting outputs have set, if there is one.
    #[inline]
    pub(super) fn is_within_limit(&self, kind: AttemptKind) -> bool {
        let next = || self.lanes.next_offset(kind, &self.window);
        self.outputs.start_below.is_none_or(|limit| next().is_some_and(|next| next < limit))
    }

    /// The records that a revoke waits for. After an abort those are only the ones with a handler.
    pub(super) fn draining(&self) -> usize {
        self.running - if self.state == RunState::Aborted { self.held } else { 0 }
    }

    /// Whether reading waits for the read-ahead to shrink, and it has.
    #[inline]
    pub(super) fn needs_refill(&self) -> bool {
        matches!(self.full, Some(Full::ReadAhead(low)) if self.window.fresh() <= low)
    }

    pub(super) fn progress(&self) -> Progress {
        let window = &self.window;
        let watermark = window.watermark();
        let oldest = window.oldest().filter(|&id| window.offset(id) == watermark);
        // A delayed backlog is expected to fill the memory.
        let has_work = self.has_work(AttemptKind::First)
            || oldest.is_some_and(|id| self.delay_ends_at(id).is_some());
        Progress {
            watermark: window.position(watermark),
            read: window.position(window.read()),
            buffered: window.unfinished(),
            running: self.draining(),
            failing: self.failing,
            full: self.full.is_some(),
            waits_for_room: self.full == Some(Full::Memory) && self.may_start() && !has_work,
            parked_lanes: window.parked.len(),
            parked_records: window.parked_records(),
            is_at_parking_limit: self.parking.is_at_limit,
            queued: self.outputs.len(),
            waits_for_outputs: self.outputs.start_below.is_some(),
            oldest: oldest.map(|id| Oldest {
                timestamp: window.record(id).timestamp,
                failures: window.cell(id).failures,
            }),
        }
    }

    /// Finds the next record that may start. The caller occupies it or puts it back.
    #[inline]
    pub(super) fn take(&mut self, kind: AttemptKind) -> Option<Id> {
        match self.rules {
            Some(_) => self.take_by_rules(kind),
            None if self.is_within_limit(kind) => self.lanes.take(kind, &mut self.window),
            None => None,
        }
    }

    #[inline]
    pub(super) fn occupy(&mut self, id: Id, place: Place) {
        let cell = self.window.cell_mut(id);
        (cell.place, cell.history) = (place, cell.history.max(History::Started));
        (self.running, self.has_started) = (self.running + 1, true);
        match place {
            Place::Held => self.held += 1,
            _ => self.in_slots[AttemptKind::of(cell) as usize] += 1,
        }
    }

    #[inline]
    pub(super) fn vacate(&mut self, id: Id) {
        let cell = self.window.cell_mut(id);
        self.running -= 1;
        match std::mem::take(&mut cell.place) {
            Place::Held => self.held -= 1,
            _ => self.in_slots[AttemptKind::of(cell) as usize] -= 1,
        }
    }

    #[inline]
    pub(super) fn started(&self, id: Id) -> Started {
        let (attempt, outputs) = (self.window.attempt(id), Outputs::default());
        let own_attempt = attempt.number() - u32::from(self.window.cell(id).batch_failures);
        Started { id: RecordId { owner: self.owner, index: id }, attempt, own_attempt, outputs }
    }

    /// See [`Pipeline::settle`](super::Pipeline::settle).
    #[inline]
    pub(super) fn settle(&mut self, id: Id, settlement: Settlement, outputs: &Outputs) -> bool {
        match self.window.cell(id).place {
            // It was taken back with an earlier record of its lane. The batch's failure still counts.
            Place::Waiting if matches!(settlement, Settlement::RetryBatch(_)) => {
                self.count_batch_failure(id);
                return false;
            }
            Place::Waiting | Place::Batched | Place::Queued => return false,
            Place::Refused => return self.settle_refused(id, settlement, outputs),
            Place::Running | Place::Held => {}
        }
        let counts = self.state != RunState::Aborted;
        match settlement {
            _ if !counts => self.recall(id),
            Settlement::Finished(outcome) if self.outputs.is_used => {
                self.queue_outputs(id, outcome, outputs)
            }
            Settlement::Finished(outcome) => self.finish(id, outcome),
            Settlement::PutBack => self.put_back(id),
            Settlement::Defer(at) => {
                self.postpone(id, at);
                self.window.cell_mut(id).history = History::Deferred;
                self.counters.deferrals += 1;
            }
            Settlement::Halve(at) => self.postpone(id, at),
            Settlement::RetryBatch(at) => {
                self.postpone(id, at);
                self.count_batch_failure(id);
                self.counters.retries += 1;
            }
            Settlement::Retry(_) | Settlement::Hold | Settlement::Stop => self.fail(id, settlement),
        }
        counts
    }

    /// What it counts against the memory budget.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.window.bytes() + self.lane_rate().map_or(0, |rate| rate.bytes())
    }

    /// When [`end_backoffs`](Self::end_backoffs) is next due.
    #[inline]
    pub(super) fn retry_at(&self) -> Option<Instant> {
        let first = self.retries.peek().map(|Reverse((at, _))| *at);
        first.into_iter().chain(self.lane_rate().and_then(|rate| rate.forget_at)).min()
    }

    pub(super) fn end_backoffs(&mut self, now: Instant) {
        if let Some(rate) = self.rules.as_mut().and_then(|rules| rules.rate.as_mut()) {
            rate.forget_idle_lanes(now);
        }
        while let Some(&Reverse((_, id))) = self.retries.peek().filter(|first| first.0.0 <= now) {
            self.retries.pop();
            self.end_backoff(id);
        }
    }

    /// Lets a record go on, once it is no longer among the timers.
    pub(super) fn end_backoff(&mut self, id: Id) {
        match self.window.cell(id).place {
            Place::Queued => self.outputs.end_backoff(self.window.offset(id)),
            _ => self.lanes.make_ready(&self.window, id),
        }
    }

    /// Takes a record back, and lets it start again without a back-off.
    pub(super) fn put_back(&mut self, id: Id) {
        self.recall(id);
        if !self.window.cell(id).follows {
            self.lanes.make_ready(&self.window, id);
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, id: Id, outcome: Outcome) {
        self.vacate(id);
        self.leave_lane(id);
        self.remove(id, outcome);
    }

    /// Lets the lane that a record heads go on.
    #[inline]
    pub(super) fn leave_lane(&mut self, id: Id) {
        debug_assert!(!self.window.cell(id).follows, "a lane finishes in order");
        self.failures_in_a_row = 0;
        if let Some((hash, queued_bytes)) = self.lanes.leave(&mut self.window, id) {
            self.note_lane_moved(hash, queued_bytes);
        }
    }

    /// Forgets and counts a record that has left its lane, and is finished.
    #[inline]
    pub(super) fn remove(&mut self, id: Id, outcome: Outcome) {
        if self.rules.is_some() {
            self.finish_superseded(id);
        }
        self.forget(id);
        *match outcome {
            Outcome::Succeeded => &mut self.counters.succeeded,
            Outcome::Skipped => &mut self.counters.skipped,
            Outcome::DeadLettered => &mut self.counters.dead_lettered,
            Outcome::Superseded => &mut self.counters.superseded,
        } += 1;
    }

    #[inline]
    pub(super) fn forget(&mut self, id: Id) {
        if self.window.cell(id).failures > 0 {
            self.failing -= 1;
            self.stuck.note_finished(self.window.offset(id));
        }
        self.window.remove(id);
    }

    fn fail(&mut self, id: Id, settlement: Settlement) {
        self.recall(id);
        self.count_failure(id);
        if settlement == Settlement::Hold {
            self.occupy(id, Place::Held);
        } else if let Settlement::Retry(at) = settlement {
            self.retries.push(Reverse((at, id)));
            self.counters.retries += 1;
        }
    }

    /// Takes a record back, and lets it start again at `at`.
    fn postpone(&mut self, id: Id, at: Instant) {
        self.recall(id);
        self.retries.push(Reverse((at, id)));
    }

    fn count_batch_failure(&mut self, id: Id) {
        if let Some(failures) = self.window.cell(id).batch_failures.checked_add(1) {
            self.window.cell_mut(id).batch_failures = failures;
            self.count_failure(id);
        }
    }

    pub(super) fn count_failure(&mut self, id: Id) {
        let failures = &mut self.window.cell_mut(id).failures;
        self.failing += usize::from(*failures == 0);
        *failures = failures.saturating_add(1);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }

    /// Takes a record back from its worker or batch, and with it the later records of its lane.
    pub(super) fn recall(&mut self, id: Id) {
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| self.window.cell(id).place != Place::Waiting) {
            self.vacate(id);
            next = self.window.cell(id).next;
        }
    }
}
