//! Bounds how long one ownership of a partition lets a record wait for its first attempt.
//!
//! Only the record whose turn it is waits: the lowest that has not started, and is first in its lane.
//! So a backlog, a rate limit and a retry's back-off add nothing to the wait.
//!
//! The wait is counted in the member's [ticks](crate::Entry::Tick), not by a clock. A tick counts if a slot
//! is free, or if the member has started another record of the partition since the last one.

use std::collections::{HashMap, HashSet};

/// The bound for a record that the member has read, because it has started a later one.
pub(super) const TICKS_ONCE_READ: u64 = 20;
/// The bound for a record that may wait for a broker: for its fetch, or for its lane's dead letter.
pub(super) const TICKS_WITH_BROKER: u64 = 120;

/// What is known at a tick of the record whose turn it is.
pub(super) struct Tick {
    pub(super) has_free_slot: bool,
    /// Whether the partition has parked lanes, whose records are fetched again.
    pub(super) is_parking: bool,
    /// The record before it in its lane.
    pub(super) previous: Option<i64>,
}

#[derive(Default)]
pub(super) struct Wait {
    started: HashSet<i64>,
    highest_started: Option<i64>,
    /// The lanes with a record that has started and not finished, each with the highest such offset.
    /// After a crash, that can be a record which an earlier owner had finished.
    busy_lanes: HashMap<u64, i64>,
    given_up: HashSet<i64>,
    has_started_since_tick: bool,
    /// It is the turn of no record below this offset.
    search_from: i64,
    /// The record whose turn it is.
    next: Option<i64>,
    /// The ticks for which it has waited, and those of them for which it was known to be in memory.
    ticks: u64,
    ticks_once_read: u64,
}

impl Wait {
    pub(super) fn started(&mut self, offset: i64, lane: Option<u64>) {
        // A new owner first runs again what was finished and not committed.
        if self.started.insert(offset) && self.next.is_some_and(|next| offset <= next) {
            self.next = None;
        }
        if let Some(lane) = lane {
            let highest = self.busy_lanes.entry(lane).or_insert(offset);
            *highest = offset.max(*highest);
        }
        self.highest_started = self.highest_started.max(Some(offset));
        self.has_started_since_tick = true;
    }

    pub(super) fn finished(&mut self, offset: i64, lane: Option<u64>) {
        let Some(lane) = lane else { return };
        if self.busy_lanes.get(&lane).is_some_and(|&highest| highest <= offset) {
            self.busy_lanes.remove(&lane);
        }
        self.search_from = self.search_from.min(offset);
    }

    pub(super) fn given_up(&mut self, offset: i64) {
        self.given_up.insert(offset);
    }

    /// Whether this record has started, or its lane is busy with another.
    pub(super) fn has_started(&self, offset: i64, lane: Option<u64>) -> bool {
        self.started.contains(&offset) || lane.is_some_and(|it| self.busy_lanes.contains_key(&it))
    }

    pub(super) fn search_from(&self) -> i64 {
        self.search_from
    }

    /// Says whose turn it is, among the records below `end`.
    pub(super) fn set_next(&mut self, next: Option<i64>, end: i64) {
        self.search_from = next.unwrap_or(end);
        if std::mem::replace(&mut self.next, next) != next {
            (self.ticks, self.ticks_once_read) = (0, 0);
        }
    }

    /// Counts a tick. When the wait first goes over a bound, it returns a description of the wait.
    pub(super) fn tick(&mut self, tick: Tick, allowed_ticks: u64) -> Option<String> {
        if !(std::mem::take(&mut self.has_started_since_tick) || tick.has_free_slot) {
            return None;
        }
        self.ticks += 1;
        let awaits_letter = tick.previous.is_some_and(|it| self.given_up.contains(&it));
        if self.next < self.highest_started && !tick.is_parking && !awaits_letter {
            self.ticks_once_read += 1;
            if self.ticks_once_read == TICKS_ONCE_READ + allowed_ticks + 1 {
                return Some(format!("for {} ticks after it was read", self.ticks_once_read));
            }
        }
        (self.ticks == TICKS_WITH_BROKER + allowed_ticks + 1)
            .then(|| format!("for {} ticks", self.ticks))
    }
}
