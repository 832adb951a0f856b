//! One ownership of one partition, under its own lock. Every record starts in [`Partition::start`] or
//! [`Partition::fill_batch`], and is settled in [`Partition::settle`].

mod backlog;
mod chunk;
mod delay;
mod gate;
mod halving;
mod lane_rate;
mod laneless;
mod lanes;
mod markers;
mod output_queue;
mod parked_lanes;
mod parking;
mod progress;
mod read_ahead;
mod reading;
mod report;
mod resolve;
mod restored;
mod rules;
mod run_queue;
mod second_fetch;
mod snapshot;
mod stuck;
mod superseded;
mod window;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Instant;

pub(super) use self::backlog::Backlog;
use self::chunk::Place;
use self::gate::{Gate, RunState};
use self::halving::Halving;
pub use self::laneless::LaneFault;
pub(super) use self::lanes::Pick;
use self::markers::Markers;
pub(super) use self::output_queue::OutputBytes;
use self::output_queue::OutputQueue;
pub use self::output_queue::RefusedRecord;
pub(crate) use self::output_queue::Selection;
pub(crate) use self::parked_lanes::Missing;
pub use self::progress::{Oldest, Progress};
pub(crate) use self::reading::Reading;
use self::reading::{ReadingState, unstarted};
pub(super) use self::report::{Report, Summary};
use self::resolve::Resolutions;
pub use self::resolve::{Resolution, ResolveStep};
pub use self::restored::Restored;
use self::rules::Rules;
pub(super) use self::rules::Surroundings;
use self::run_queue::RunQueue;
pub(crate) use self::second_fetch::{SecondFetchChange, SecondFetchStart};
pub(crate) use self::snapshot::{Snapshot, SnapshotFor};
use self::stuck::StuckRecords;
pub use self::stuck::{LongestAttempt, Stuck};
pub use self::window::Admitted;
use super::ids::{Id, Owner};
use super::limits::Limits;
use super::ticket::{AttemptKind, Counters, Settlement, Ticket};
use crate::{Decision, Delivery, Lease, Marker, Outputs, Position, Slab, Span};

/// Two workers on neighbouring partitions must not share a cache line.
#[repr(align(128))]
pub(crate) struct Partition {
    gate: Gate,
    /// Whether every record finishes through `outputs`.
    has_outputs: bool,
    queue: RunQueue,
    reported: Summary,
    reading: ReadingState,
    rules: Rules,
    outputs: OutputQueue,
    resolutions: Resolutions,
    stuck: StuckRecords,
    markers: Option<Markers>,
}

/// # For the workers
impl Partition {
    /// Starts the lowest record of this kind that may start, and returns whether there is one. Its ticket
    /// takes the place of the worker's last one, which must be settled.
    #[inline]
    pub(super) fn start(
        &mut self,
        kind: AttemptKind,
        now: Instant,
        ticket: &mut Option<Ticket>,
    ) -> bool {
        self.prepare_to_start(now);
        let Some(id) = self.take(kind) else { return false };
        self.begin(id, Place::Running);
        self.queue.replace_ticket(id, ticket);
        true
    }

    /// Starts the record of this kind that is picked for a probe, if it may start.
    pub(super) fn start_probe(
        &mut self,
        kind: AttemptKind,
        pick: Pick,
        now: Instant,
    ) -> Option<Ticket> {
        self.prepare_to_start(now);
        let RunQueue { lanes, window, .. } = &mut self.queue;
        let below = self.outputs.start_below().unwrap_or(i64::MAX);
        let picked = self.gate.may_start().then(|| lanes.pick(kind, pick, below, window)).flatten();
        let id = picked
            .and_then(|id| self.rules.choose(&mut self.queue, id))
            .or_else(|| self.take(kind))?;
        self.begin(id, Place::Running);
        Some(self.queue.ticket(id))
    }

    /// Adds up to `most` records to a batch. `fits` gets each one's size and the limit from its halved
    /// batch. Returns `false` if one did not fit.
    pub(super) fn fill_batch(
        &mut self,
        kind: AttemptKind,
        most: usize,
        now: Instant,
        batch: &mut Vec<Ticket>,
        mut fits: impl FnMut(usize, Option<NonZeroU16>) -> bool,
    ) -> bool {
        self.prepare_to_start(now);
        self.rules.use_batches();
        batch.reserve(most.min(self.queue.window.unfinished()));
        let mut follower = None;
        for _ in 0..most {
            let Some(id) = follower.or_else(|| self.take(kind)) else { break };
            let window = &self.queue.window;
            if !fits(window.size(id), window.cell(id).batch_limit) {
                self.queue.put_back(id);
                return false;
            }
            self.begin(id, Place::Batched);
            batch.push(self.queue.ticket(id));
            let next = self.queue.window.cell(id).next;
            follower = next.filter(|&next| self.rules.may_follow(&self.queue, next));
        }
        true
    }

    /// The batch with these records goes to a worker.
    pub(super) fn send_batch(&mut self, tickets: &[Ticket]) {
        tickets.iter().for_each(|it| self.queue.window.cell_mut(it.id).place = Place::Running);
    }

    /// Takes a record out of the batch that is being gathered.
    pub(super) fn leave_batch(&mut self, ticket: Ticket) {
        self.gate.note_return();
        self.queue.put_back(ticket.id);
    }

    /// Returns whether the settlement counted: it does not after the record was taken back with an
    /// earlier one of its lane, or its ownership was aborted.
    #[inline]
    pub(super) fn settle(&mut self, ticket: &Ticket, settlement: Settlement) -> bool {
        self.gate.note_return();
        if self.gate.state() == RunState::Released {
            return false;
        }
        let (id, counts) = (ticket.id, !self.is_aborted());
        match (self.queue.place(id), settlement) {
            (Place::Running | Place::Held, _) if !counts => self.queue.recall(id),
            (Place::Running | Place::Held, Settlement::Finished(outcome)) if self.has_outputs => {
                self.outputs.push(&mut self.queue, ticket, outcome);
            }
            (Place::Running | Place::Held, Settlement::Finished(outcome)) => {
                self.rules.finish_superseded(&mut self.queue, id);
                self.queue.finish(id, outcome);
            }
            (Place::Running | Place::Held, _) => self.queue.settle_unfinished(ticket, settlement),
            (Place::Refused, _) if counts => self.settle_refused(ticket, settlement),
            // The batch's failure counts for a record that was taken back, too.
            (Place::Waiting, Settlement::RetryBatch(_)) => {
                self.queue.count_excused_failure(id);
                return false;
            }
            (Place::Waiting | Place::Batched | Place::Queued | Place::Refused, _) => return false,
        }
        counts
    }

    /// Keeps the text of a failure, for a record whose settlement has counted and left it unfinished.
    pub(super) fn note_error(&mut self, ticket: &Ticket, text: &Arc<str>) {
        self.queue.note_error(ticket.attempt.offset(), text);
    }

    pub(super) fn halving(&mut self) -> Halving<'_> {
        Halving { queue: &mut self.queue, rules: &self.rules }
    }

    /// The markers for a record's transaction: those of the records that it has superseded, and its own.
    pub(super) fn markers(&self, ticket: &Ticket) -> Option<impl Iterator<Item = Marker>> {
        let markers = self.markers?;
        let ids = self.rules.superseded_by(ticket.id).iter().copied().chain([ticket.id]);
        Some(ids.map(move |id| markers.of(self.queue.window.span(id))))
    }

    #[inline]
    pub(super) fn running(&self) -> usize {
        self.queue.running()
    }

    /// Whether the scheduler must hear of a change that a success or a start has made.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        let reported = &self.reported;
        // Outputs grow with every record, so the scheduler hears of them in steps of an eighth.
        let has_more_outputs = || self.outputs.bytes().writable > reported.outputs.writable / 8 * 9;
        let is_closer = |at: Instant| reported.timeout.is_none_or(|known| at < known);
        let has_closer_timeout = || {
            self.queue.first_timer().is_some_and(is_closer)
                || self.rules.timeout().is_some_and(is_closer)
        };
        self.bytes() != reported.bytes
            || self.has_work() != reported.has_work
            || self.reading.read_ahead.has_room_again(unstarted(&self.queue))
            || self.queue.window.parked.has_changed() != reported.needs_plan
            || !self.resolutions.is_idle()
            || self.rules.are_set() && (has_closer_timeout() || self.rules.has_overflow())
            || self.has_outputs && has_more_outputs()
    }

    pub(super) fn report(&mut self) -> Report {
        self.advance_resolutions();
        let mut steps = self.resolutions.take_steps();
        while let Some(id) = self.rules.take_overflow() {
            steps.push(ResolveStep::Supersede(self.queue.ticket(id)));
        }
        let has_room = self.reading.read_ahead.take_room(unstarted(&self.queue));
        self.reported = Summary {
            serial: self.reported.serial + 1,
            has_work: self.has_work(),
            may_start: self.gate.may_start(),
            running: self.queue.running(),
            succeeded: self.queue.counters.succeeded,
            bytes: self.bytes(),
            has_records: self.queue.window.bytes() > 0,
            outputs: self.outputs.bytes(),
            is_limited: self.outputs.start_below().is_some(),
            timeout: self.timeout(),
            needs_plan: self.queue.window.parked.has_changed(),
        };
        Report {
            owner: self.queue.owner(),
            summary: self.reported,
            has_room,
            is_drained: self.gate.take_returned() && self.draining() == 0,
            steps,
        }
    }

    #[inline]
    fn prepare_to_start(&mut self, now: Instant) {
        self.advance_resolutions();
        self.rules.note_time(now);
        if self.rules.is_latest_only() {
            // Only the records that are in a lane can supersede its first one.
            self.queue.join_fresh();
        }
    }

    /// Finds the next record that may start. The caller begins it or puts it back.
    #[inline]
    fn take(&mut self, kind: AttemptKind) -> Option<Id> {
        while self.gate.may_start() && self.is_within_limit(kind) {
            let id = self.queue.lanes.take(kind, &mut self.queue.window)?;
            if let Some(id) = self.rules.choose(&mut self.queue, id) {
                return Some(id);
            }
        }
        None
    }

    #[inline]
    fn begin(&mut self, id: Id, place: Place) {
        self.queue.occupy(id, place);
        self.rules.count_start(&self.queue, id);
    }

    fn settle_refused(&mut self, ticket: &Ticket, settlement: Settlement) {
        self.outputs.settle_refused(&mut self.queue, ticket, settlement);
        let offset = ticket.attempt.offset();
        if settlement == Settlement::PutBack && !self.resolutions.is_about(offset) {
            self.outputs.end_backoff(offset);
        }
    }

    #[inline]
    fn advance_resolutions(&mut self) {
        let is_aborted = self.gate.state() >= RunState::Aborted;
        self.resolutions.advance(&mut self.queue, &mut self.outputs, is_aborted);
    }

    #[inline]
    fn has_work(&self) -> [bool; 2] {
        let RunQueue { lanes, window, .. } = &self.queue;
        let has_work = |kind| {
            self.gate.may_start() && lanes.has_work(kind, window) && self.is_within_limit(kind)
        };
        [has_work(AttemptKind::First), has_work(AttemptKind::Retry)]
    }

    /// Whether the next record is below the limit that waiting outputs have set, if there is one.
    #[inline]
    fn is_within_limit(&self, kind: AttemptKind) -> bool {
        let next = || self.queue.lanes.next_offset(kind, &self.queue.window);
        self.outputs.start_below().is_none_or(|limit| next().is_some_and(|next| next < limit))
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.queue.window.bytes() + self.rules.bytes()
    }

    #[inline]
    fn timeout(&self) -> Option<Instant> {
        let timeouts =
            [self.queue.first_timer(), self.rules.timeout(), self.reading.read_ahead.timeout()];
        timeouts.into_iter().flatten().min()
    }

    /// The records that a revoke waits for. After an abort those are only the ones with a handler.
    fn draining(&self) -> usize {
        self.queue.running() - if self.is_aborted() { self.queue.held() } else { 0 }
    }
}

/// # For the driver and the user
impl Partition {
    #[inline]
    pub(crate) fn is_aborted(&self) -> bool {
        self.gate.state() == RunState::Aborted
    }

    pub(super) fn new(owner: Owner, limits: &Limits, start: Position, restored: Restored) -> Self {
        Self {
            gate: Gate::default(),
            has_outputs: false,
            queue: RunQueue::new(owner, limits.order, start, restored),
            reported: Summary::default(),
            reading: ReadingState::default(),
            rules: Rules::new(&limits.lanes),
            outputs: OutputQueue::default(),
            resolutions: Resolutions::default(),
            stuck: StuckRecords::default(),
            markers: None,
        }
    }

    pub(super) fn use_outputs(&mut self) {
        self.has_outputs = true;
    }

    /// Its records get markers under this lease. `serial` is that of the store's last checkpoint.
    pub(crate) fn use_markers(&mut self, lease: Lease, serial: u64) {
        self.markers = Some(Markers::new(lease, serial));
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        self.markers.map(Markers::lease)
    }

    pub(super) fn set_surroundings(&mut self, surroundings: Surroundings) {
        self.rules.set_surroundings(surroundings);
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.gate.set_paused(is_paused);
    }

    pub(super) fn drain(&mut self) {
        self.gate.move_to(RunState::Draining);
    }

    pub(super) fn abort(&mut self) {
        self.queue.window.cancel();
        self.gate.move_to(RunState::Aborted);
    }

    /// Takes everything out, because a worker may still have its turn here.
    pub(super) fn release(&mut self, limits: &Limits) -> Self {
        let mut empty = Self::new(self.queue.owner(), limits, Position::at(0), Restored::default());
        empty.gate.move_to(RunState::Released);
        empty.reported = self.reported;
        std::mem::replace(self, empty)
    }

    pub(super) fn is_released(&self) -> bool {
        self.gate.state() == RunState::Released
    }

    /// Takes records in, and says how many more may come.
    pub(crate) fn reading(&mut self) -> Reading<'_> {
        Reading {
            state: &mut self.reading,
            queue: &mut self.queue,
            rules: &mut self.rules,
            is_open: self.gate.state() == RunState::Open,
            is_paused: self.gate.is_paused(),
            may_overdraw: self.outputs.holds_back(),
        }
    }

    /// Registers records as unfinished. Returns what was unusual, of which a refusal is the last.
    pub(crate) fn admit(&mut self, slabs: Vec<Arc<Slab>>) -> Vec<Admitted> {
        let unusual = self.reading().admit(slabs);
        // The store is about to void its markers from there on, and would void a new record's too.
        let is_disproved = |it: &Admitted| matches!(it, Admitted::CheckpointDisproved(_));
        if self.markers.is_some() && unusual.iter().any(is_disproved) {
            self.abort();
        }
        unusual
    }

    /// Ends the back-offs that are due. Without a time it ends them all; a record that waits for a
    /// delay or a rate limit then waits on.
    pub(super) fn end_backoffs(&mut self, now: Option<Instant>) {
        if let Some(now) = now {
            self.rules.handle_timeout(now);
            self.reading.read_ahead.handle_timeout(unstarted(&self.queue), now);
        }
        while self.queue.first_timer().is_some_and(|at| now.is_none_or(|now| at <= now))
            && let Some(id) = self.queue.pop_timer()
        {
            match self.queue.place(id) {
                Place::Queued => self.outputs.end_backoff(self.queue.window.offset(id)),
                _ => self.queue.make_ready(id),
            }
        }
    }

    /// Takes in an operator's decision, or returns why none can be made about that offset.
    pub(super) fn resolve(
        &mut self,
        offset: i64,
        decision: Decision,
        request: u64,
    ) -> Result<(), Resolution> {
        if self.gate.state() != RunState::Open {
            return Err(Resolution::NotOwned);
        }
        self.resolutions.add(&mut self.queue, offset, decision, request)
    }

    /// Its progress, as it will be once the selected records are finished.
    pub(super) fn snapshot(
        &mut self,
        limits: &Limits,
        purpose: SnapshotFor,
        selection: &Selection,
    ) -> Snapshot {
        let has_markers = self.markers.is_some();
        self.queue.window.toggle_claimed(selection.ids());
        let mut snapshot = Snapshot::take(&self.queue, &self.rules, limits, purpose, has_markers);
        self.queue.window.toggle_claimed(selection.ids());
        self.markers.iter_mut().for_each(|markers| markers.number(&mut snapshot));
        snapshot
    }

    /// The first `most` spans that are finished from the watermark on, as far as spans alone can say it.
    pub(super) fn finished(&self, most: usize) -> Vec<Span> {
        snapshot::spans_before_lanes(&self.queue.window, most)
    }

    /// See [`OutputQueue::select`].
    pub(super) fn select_outputs(&mut self, most_bytes: usize, only_tried: bool) -> Selection {
        self.outputs.select(most_bytes, only_tried)
    }

    /// Gives each selected record's offset, outputs and bytes, for a write.
    pub(crate) fn take_outputs(
        &mut self,
        selection: &Selection,
        add: impl FnMut(i64, Outputs, usize),
    ) {
        self.outputs.take(selection, add);
    }

    /// Says whether too many outputs are held back, so that only the records before them may start.
    pub(super) fn limit_starts(&mut self, is_limited: bool) {
        self.outputs.limit_starts(&mut self.queue, is_limited);
        self.reading().stop_waiting_if_it_may_overdraw();
    }

    /// Takes in the results of its part of a write. Returns the records that were refused.
    pub(crate) fn outputs_written<'a>(
        &mut self,
        deliveries: impl Iterator<Item = (i64, &'a Delivery)>,
        retry_at: Instant,
    ) -> Vec<RefusedRecord> {
        self.outputs.written(&mut self.queue, &mut self.rules, deliveries, retry_at)
    }

    pub(crate) fn has_started(&self) -> bool {
        self.queue.has_started()
    }

    pub(super) fn counters(&self) -> Counters {
        self.queue.counters
    }

    pub(super) fn backlog(&self) -> Backlog {
        Backlog::of(&self.queue, &self.reading, self.gate.may_start(), self.has_work())
    }

    pub(super) fn sample_running(&mut self, now: Instant) {
        self.stuck.sample_running(&self.queue, now);
    }

    pub(super) fn stuck(&self, now: Instant) -> Vec<Stuck> {
        self.stuck.list(&self.queue, now)
    }

    pub(super) fn progress(&self) -> Progress {
        let is_out_of_work = self.gate.may_start() && !self.has_work()[AttemptKind::First as usize];
        let progress =
            Progress::of(&self.queue, &self.rules, &self.reading, &self.outputs, &self.stuck);
        let waits_for_room = progress.waits_for_room && is_out_of_work;
        Progress { running: self.draining(), waits_for_room, ..progress }
    }

    /// Also checks that the scheduler has heard all that it must. No worker may be in a call.
    pub(super) fn verify(&self, known: &Summary) {
        self.queue.verify();
        self.reading.read_ahead.verify();
        self.rules.verify(&self.queue);
        self.outputs.verify(&self.queue);
        assert_eq!(known.serial, self.reported.serial, "a report was dropped");
        assert_eq!((known.has_work, known.bytes), (self.has_work(), self.bytes()));
        assert_eq!(known.timeout, self.timeout());
    }
}
