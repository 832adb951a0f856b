//! How records come into a partition: what its two fetches deliver, what they wait for, and how memory
//! is freed for more.

use std::sync::Arc;
use std::time::Instant;

use super::parked_lanes::Missing;
use super::parking::{Parking, may_park};
use super::read_ahead::{ReadAhead, Unstarted};
use super::rules::Rules;
use super::run_queue::RunQueue;
use super::second_fetch::{SecondFetch, SecondFetchChange};
use super::window::Admitted;
use crate::Slab;
use crate::pipeline::ids::Owner;

/// A partition counts as stuck after so many failures in a row.
const ONLY_FAILS: u32 = 3;

#[derive(Default)]
pub(super) struct ReadingState {
    pub(super) read_ahead: ReadAhead,
    /// Whether the first fetch waits for room in the memory pool.
    waits_for_memory: bool,
    /// Whether the second fetch waits for memory. The first then waits too.
    second_fetch_waits: bool,
    /// What a record of the last slab counts against the budget.
    record_bytes: usize,
    second_fetch: SecondFetch,
    parking: Parking,
}

impl ReadingState {
    pub(super) fn is_full(&self) -> bool {
        self.waits_for_memory || self.read_ahead.waits()
    }

    pub(super) fn waits_for_memory(&self) -> bool {
        self.waits_for_memory
    }

    pub(super) fn is_at_parking_limit(&self) -> bool {
        self.parking.is_at_limit()
    }
}

/// A partition as the driver's reading sees it.
pub(crate) struct Reading<'a> {
    pub(super) state: &'a mut ReadingState,
    pub(super) queue: &'a mut RunQueue,
    pub(super) rules: &'a mut Rules,
    pub(super) is_open: bool,
    pub(super) is_paused: bool,
    /// Whether the parked lanes may be read without room in the pool. Records whose outputs are held
    /// back can fill the pool while they wait for those lanes. Each lane still takes only its part.
    pub(super) may_overdraw: bool,
}

/// What a second fetch may read.
pub(in crate::pipeline) struct Wanted {
    /// The room that its next record is known to need.
    pub(in crate::pipeline) bytes: usize,
    pub(in crate::pipeline) may_overdraw: bool,
}

#[inline]
pub(super) fn unstarted(queue: &RunQueue) -> Unstarted {
    // Those in a batch are not waiting.
    let following = queue.lanes.following().saturating_sub(queue.running());
    Unstarted {
        fresh: queue.window.fresh(),
        queued: following + queue.lanes.ready_first_attempts(),
    }
}

/// # The first fetch
impl Reading<'_> {
    /// How many records may be read, if the read-ahead may have `bytes`, or else `least` records. With
    /// no room, the partition's report says when there is some.
    pub(in crate::pipeline) fn room(
        self,
        bytes: usize,
        least: usize,
        now: Instant,
    ) -> Option<usize> {
        self.state.waits_for_memory = false;
        if !self.is_open {
            self.state.read_ahead.stop_waiting();
            return None;
        }
        let records = bytes / self.state.record_bytes.max(Slab::RECORD_OVERHEAD);
        let wanted = if self.is_paused { least } else { records.max(least) };
        self.state.read_ahead.room(wanted, unstarted(self.queue), now)
    }

    pub(in crate::pipeline) fn waits_for_second_fetch(self) -> bool {
        self.state.second_fetch_waits
    }

    pub(in crate::pipeline) fn wait_for_memory(self) {
        self.state.read_ahead.stop_waiting();
        self.state.waits_for_memory = true;
    }

    pub(in crate::pipeline) fn stop_waiting(self) {
        self.state.waits_for_memory = false;
        self.state.second_fetch_waits = false;
    }

    /// Whether it only fails, and so may never read what has been fetched.
    pub(in crate::pipeline) fn only_fails(self) -> bool {
        self.queue.failures_in_a_row() >= ONLY_FAILS
    }

    pub(super) fn admit(self, slabs: Vec<Arc<Slab>>) -> Vec<Admitted> {
        slabs.iter().for_each(|slab| self.rules.note_log_end(slab.offsets().end));
        let mut unusual = Vec::new();
        for slab in slabs {
            self.state.record_bytes = slab.size() / slab.len();
            let admitted = self.queue.window.admit(slab);
            unusual.extend((admitted != Admitted::Yes).then_some(admitted));
            if matches!(admitted, Admitted::Diverged | Admitted::Untrusted(_)) {
                break;
            }
        }
        unusual
    }

    /// Notes that the records below `end` are in the log by now.
    pub(crate) fn note_log_end(self, end: i64) {
        self.queue.window.restored.note_log_end(end);
        self.rules.note_log_end(end);
    }

    /// Moves the read position over offsets that hold no record to run.
    pub(crate) fn advance(self, to: i64) {
        self.queue.window.advance(to);
    }

    /// Moves the read position to the end of the restored span that it is in, if that has `least` offsets
    /// left, so that a restart does not read all that finished beside a stuck record. Returns whether it
    /// has moved, and the new position must then be verified.
    pub(crate) fn skip_restored_span(self, log_end: i64, least: i64) -> bool {
        let end = self.queue.window.long_span_end(log_end, least);
        let Some(end) = end.filter(|_| may_park(self.queue)) else { return false };
        // Records that are read again join their lanes at once, and must not pass these.
        self.queue.join_fresh();
        self.queue.window.skip_to(end);
        true
    }

    /// Gives up what retention has deleted before `start`, unless it is in memory.
    pub(crate) fn expire(self, start: i64) {
        self.queue.window.expire(start);
    }

    /// Frees memory: first by compacting sparse slabs, up to `most_bytes`, and then by parking lanes.
    /// `share` is an equal share of the pool. Returns whether that has freed a good part of it.
    pub(in crate::pipeline) fn reclaim(
        self,
        most_bytes: usize,
        share: usize,
        most_lanes: usize,
    ) -> bool {
        let enough = (self.queue.window.bytes() / 8).clamp(1, most_bytes);
        self.is_open
            && (self.queue.window.compact(most_bytes) >= enough
                || self.state.parking.park(self.queue, self.rules, share, most_lanes) > 0)
    }

    pub(in crate::pipeline) fn unfinished(self) -> usize {
        self.queue.window.unfinished()
    }
}

/// # The second fetch
impl Reading<'_> {
    /// Makes the driver plan it, if any lane is parked.
    pub(crate) fn request_plan(self) {
        self.queue.window.parked.request_plan();
    }

    /// Starts, moves or stops it. A new one gets `name`.
    pub(in crate::pipeline) fn plan(
        self,
        may_read: bool,
        name: Owner,
        share: usize,
    ) -> SecondFetchChange {
        let parked = &mut self.queue.window.parked;
        parked.divide(share, parked.len());
        self.state.second_fetch.plan(self.queue, self.rules, may_read && self.is_open, name)
    }

    /// Its name, if there is one.
    pub(crate) fn second_fetch(self) -> Option<Owner> {
        self.state.second_fetch.name()
    }

    pub(in crate::pipeline) fn wanted(self) -> Option<Wanted> {
        let may_read = self.is_open && !self.state.second_fetch_waits;
        let bytes = self.state.second_fetch.wanted_bytes().filter(|_| may_read)?;
        Some(Wanted { bytes, may_overdraw: self.may_overdraw })
    }

    /// See [`SecondFetch::admit`].
    pub(in crate::pipeline) fn admit_again(
        self,
        slabs: Vec<Arc<Slab>>,
        end: Option<i64>,
        needed: usize,
    ) -> Admitted {
        slabs.iter().for_each(|slab| self.rules.note_log_end(slab.offsets().end));
        self.state.second_fetch.admit(self.queue, self.rules, slabs, end, needed)
    }

    /// The pool has no room for its next record. Returns whether it waits for that.
    pub(in crate::pipeline) fn wait_unless_it_may_overdraw(self) -> bool {
        self.state.second_fetch_waits |= !self.may_overdraw;
        !self.may_overdraw
    }

    /// Held-back records may be what fills the memory that a parked lane waits for.
    pub(super) fn stop_waiting_if_it_may_overdraw(self) {
        if self.may_overdraw && std::mem::take(&mut self.state.second_fetch_waits) {
            self.request_plan();
        }
    }

    /// The first offset that it must read.
    pub(crate) fn first_parked(self) -> Option<i64> {
        self.queue.window.parked.first()
    }

    /// The offset at which it found another record than the first read had.
    pub(crate) fn diverged_at(self) -> Option<i64> {
        self.state.second_fetch.diverged_at()
    }

    /// The unfinished records that reading has passed without finding them.
    pub(crate) fn missing(self) -> Vec<Missing> {
        self.queue.window.missing()
    }

    /// Lets the watermark pass those.
    pub(crate) fn give_up_missing(self) {
        self.queue.window.give_up_missing();
    }
}
