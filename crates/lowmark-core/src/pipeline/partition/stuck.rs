//! Which of a partition's records fail or run for long, for an operator to look at.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chunk::Place;
use super::run_queue::{MOST_NOTES, RunQueue};
use crate::Attempt;
use crate::pipeline::ids::Id;

/// A record that has run for this long is listed.
const LONG_RUN: Duration = Duration::from_secs(1);

/// A record that has failed, is deferred, or has been running for long.
pub struct Stuck {
    /// The record.
    pub record: Attempt,
    /// Its failed attempts.
    pub failures: u32,
    /// The text of its last failure, if that is known.
    pub error: Option<Arc<str>>,
    /// When its back-off ends.
    pub retry_at: Option<Instant>,
    /// When its present attempt was first seen to run.
    pub running_since: Option<Instant>,
    /// About how many records of its lane have been read behind it.
    pub behind: u64,
}

/// The attempt that has been running for longest in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongestAttempt {
    /// Its record.
    pub offset: i64,
    /// When it was first seen to run.
    pub since: Instant,
}

/// Finds the stuck records.
#[derive(Default)]
pub(super) struct StuckRecords {
    /// Since when attempts have run, by offset and failures. Starting a record reads no clock, so
    /// they are sampled.
    running: BTreeMap<(i64, u32), Instant>,
}

impl StuckRecords {
    pub(super) fn sample_running(&mut self, queue: &RunQueue, now: Instant) {
        let running = queue.window.records().filter(|&id| queue.place(id) == Place::Running);
        let keys = running.take(MOST_NOTES.min(queue.running())).map(|id| attempt_key(queue, id));
        self.running = keys.map(|key| (key, *self.running.get(&key).unwrap_or(&now))).collect();
    }

    pub(super) fn list(&self, queue: &RunQueue, now: Instant) -> Vec<Stuck> {
        let window = &queue.window;
        let has_failed = |&id: &Id| window.cell(id).failures > 0 && !queue.is_behind(id);
        let failed = window.records().filter(has_failed).take(MOST_NOTES.min(queue.failing()));
        let mut ids = Vec::from_iter(failed);

        let is_deferred = |&id: &Id| window.cell(id).history.is_deferred();
        let mut deferred = Vec::from_iter(queue.timers().map(|(id, _)| id).filter(is_deferred));
        deferred.sort_unstable();
        ids.extend(deferred.into_iter().filter(|&id| !queue.is_behind(id)).take(MOST_NOTES));

        let long = self.running.iter().filter(|(_, since)| **since + LONG_RUN <= now);
        let long = long.filter_map(|(&(offset, _), _)| window.find_offset(offset));
        ids.extend(long.filter(|&id| self.running_since(queue, id).is_some()));
        ids.sort_unstable();
        ids.dedup();

        let timers = queue.timers().filter(|(id, _)| ids.binary_search(id).is_ok());
        let timers = BTreeMap::from_iter(timers);
        let describe = |&id: &Id| Stuck {
            record: window.attempt(id),
            failures: window.cell(id).failures,
            error: queue.error(window.offset(id)),
            retry_at: timers.get(&id).copied(),
            running_since: self.running_since(queue, id),
            behind: records_behind(queue, id),
        };
        ids.iter().map(describe).collect()
    }

    /// The attempt that has run for longest, as of the last sample.
    pub(super) fn longest(&self) -> Option<LongestAttempt> {
        let (&(offset, _), &since) = self.running.iter().min_by_key(|&(_, since)| since)?;
        Some(LongestAttempt { offset, since })
    }

    fn running_since(&self, queue: &RunQueue, id: Id) -> Option<Instant> {
        let since = self.running.get(&attempt_key(queue, id));
        since.copied().filter(|_| queue.place(id) == Place::Running)
    }
}

fn attempt_key(queue: &RunQueue, id: Id) -> (i64, u32) {
    (queue.window.offset(id), queue.window.cell(id).failures)
}

fn records_behind(queue: &RunQueue, id: Id) -> u64 {
    let Some(lane) = queue.lane(id) else { return 0 };
    let window = &queue.window;
    let in_memory = queue.lanes.get(lane).into_iter().flat_map(|lane| window.lane_from(lane.head));
    let queued = in_memory.filter(|&other| other != id).count();
    let fresh = if queue.lanes.order().has_one_lane() { window.fresh() } else { 0 };
    window.parked.records_of(lane).saturating_add((queued + fresh) as u64)
}
