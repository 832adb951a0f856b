//! Which of a partition's records fail or run for long, for an operator to look at.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chunk::{History, Id, Place};
use super::partition::Partition;
use super::{Pipeline, RecordId};
use crate::Attempt;

/// The most failing records, and the most running ones, that a partition keeps track of: its oldest.
const MOST_RECORDS: usize = 64;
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

#[derive(Default)]
pub(super) struct StuckNotes {
    /// By offset.
    errors: BTreeMap<i64, Arc<str>>,
    /// By offset and failures. Starting a record reads no clock, so they are sampled.
    running: BTreeMap<(i64, u32), Instant>,
    /// The last offsets that have finished after a failure. Beside a parked lane, nothing else tells
    /// them from parked records.
    pub(super) finished: VecDeque<i64>,
}

impl StuckNotes {
    pub(super) fn error(&self, offset: i64) -> Option<Arc<str>> {
        self.errors.get(&offset).cloned()
    }

    pub(super) fn note_finished(&mut self, offset: i64) {
        self.errors.remove(&offset);
        self.finished.truncate(MOST_RECORDS - 1);
        self.finished.push_front(offset);
    }
}

impl Partition {
    pub(super) fn sample_running(&mut self, now: Instant) {
        let running =
            self.window.records().filter(|&id| self.window.cell(id).place == Place::Running);
        let keys = running.take(MOST_RECORDS.min(self.running)).map(|id| self.attempt_key(id));
        self.stuck.running =
            keys.map(|key| (key, *self.stuck.running.get(&key).unwrap_or(&now))).collect();
    }

    pub(super) fn stuck(&self, now: Instant) -> Vec<Stuck> {
        let has_failed = |&id: &Id| self.window.cell(id).failures > 0 && !self.is_behind(id);
        let mut ids = Vec::from_iter(
            self.window.records().filter(has_failed).take(MOST_RECORDS.min(self.failing)),
        );
        let waiting = self.retries.iter().map(|timer| timer.0.1);
        let is_deferred = |&id: &Id| self.window.cell(id).history == History::Deferred;
        let mut deferred = Vec::from_iter(waiting.filter(is_deferred));
        deferred.sort_unstable();
        ids.extend(deferred.into_iter().filter(|&id| !self.is_behind(id)).take(MOST_RECORDS));
        let running_since = |id| {
            let since = self.stuck.running.get(&self.attempt_key(id));
            since.copied().filter(|_| self.window.cell(id).place == Place::Running)
        };
        let long = self.stuck.running.iter().filter(|(_, since)| **since + LONG_RUN <= now);
        let long = long.filter_map(|(&(offset, _), _)| self.window.find_offset(offset));
        ids.extend(long.filter(|&id| running_since(id).is_some()));
        ids.sort_unstable();
        ids.dedup();
        let timers = self.retries.iter().map(|timer| (timer.0.1, timer.0.0));
        let timers = BTreeMap::from_iter(timers.filter(|(id, _)| ids.binary_search(id).is_ok()));
        let describe = |id: Id| {
            let lane = self.window.lane(self.lanes.order, id);
            let parked =
                lane.and_then(|lane| self.window.parked.get(&lane)).map_or(0, |it| it.records);
            let head = lane.and_then(|lane| self.lanes.get(lane)).map(|lane| lane.head);
            let queued =
                head.map_or(0, |head| self.window.lane_from(head).filter(|&it| it != id).count());
            let fresh = if self.lanes.order.has_one_lane() { self.window.fresh() } else { 0 };
            Stuck {
                record: self.window.attempt(id),
                failures: self.window.cell(id).failures,
                error: self.stuck.error(self.window.offset(id)),
                retry_at: timers.get(&id).copied(),
                running_since: running_since(id),
                behind: parked.saturating_add((queued + fresh) as u64),
            }
        };
        ids.iter().copied().map(describe).collect()
    }

    /// Whether a record waits behind an earlier one of its lane, or is superseded.
    pub(super) fn is_behind(&self, id: Id) -> bool {
        let has_run = matches!(self.window.cell(id).place, Place::Queued | Place::Refused);
        let lane = self.window.lane(self.lanes.order, id);
        !has_run && lane.is_some_and(|lane| self.lanes.get(lane).is_none_or(|lane| lane.head != id))
    }

    fn attempt_key(&self, id: Id) -> (i64, u32) {
        (self.window.offset(id), self.window.cell(id).failures)
    }
}

impl Pipeline {
    /// Keeps the text of a failure, for a record that has just been settled and is not finished.
    pub(crate) fn note_error(&self, record: RecordId, text: &Arc<str>) {
        let Some(mut partition) = self.lock(record.owner) else { return };
        let offset = partition.window.offset(record.index);
        let errors = &mut partition.stuck.errors;
        // In an outage all records have one text, and share it.
        let same = errors.values().next().filter(|first| *first == text);
        errors.insert(offset, same.unwrap_or(text).clone());
        if errors.len() > MOST_RECORDS {
            errors.pop_last();
        }
    }
}
