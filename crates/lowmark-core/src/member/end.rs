//! Keeps a bounded run from reading past its end.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::assigned::AssignedPartition;
use super::partitions::AssignedPartitions;
use super::settings::End;
use crate::fetch::{Next, Read};
use crate::{Attempt, Pipeline, TopicPartition};

/// The offset at which each partition's reading stops.
pub(super) type Stops = BTreeMap<TopicPartition, i64>;

/// Where a run stops reading.
pub(super) struct RunEnd {
    /// `None` if the run is not bounded.
    end: Option<End>,
    stops: Option<Stops>,
}

/// The part of a read that is before the end.
#[must_use]
pub(super) struct Cut {
    pub(super) read: Read,
    /// Whether a record past the end was dropped.
    pub(super) reaches_end: bool,
}

impl RunEnd {
    pub(super) fn new(end: Option<End>) -> Self {
        Self { end, stops: None }
    }

    pub(super) fn set_stops(&mut self, stops: Stops) {
        self.stops = Some(stops);
    }

    /// The offset at which a partition's reading stops, once that is known. One that was added after the
    /// end has no record before it.
    pub(super) fn stop(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.stops.as_ref()?.get(partition).copied().unwrap_or(0))
    }

    pub(super) fn time(&self) -> Option<SystemTime> {
        if let Some(End::At(time)) = self.end { Some(time) } else { None }
    }

    fn time_since_epoch(&self) -> Option<Duration> {
        Some(self.time()?.duration_since(UNIX_EPOCH).unwrap_or_default())
    }

    /// Whether the end has come, and its offsets are not known yet.
    pub(super) fn is_missing(&self, pipeline: &Pipeline) -> bool {
        let is_ahead = |time| pipeline.clock().expect("the clock is set").reaches(time).is_some();
        self.end.is_some() && self.stops.is_none() && !self.time_since_epoch().is_some_and(is_ahead)
    }

    pub(super) fn cut(
        &self,
        name: &TopicPartition,
        partition: &AssignedPartition,
        pipeline: &Pipeline,
        read: Read,
    ) -> Cut {
        if self.end.is_none() {
            return Cut { read, reaches_end: false };
        }
        if partition.is_at_end() {
            return Cut { read: Read { slabs: Vec::new(), next: Next::Empty }, reaches_end: false };
        }
        let from = partition.progress(pipeline).map_or(0, |progress| progress.read.offset);
        let stop = self.stop(name).unwrap_or_else(|| self.stop_by_time(&read)).max(from);
        let reaching = read.slabs.iter().filter(|slab| slab.offsets().end > stop);
        let end = reaching.flat_map(Attempt::all).map(|it| it.offset()).find(|&it| it >= stop);
        let Some(end) = end else { return Cut { read, reaches_end: false } };
        let slabs = read.slabs.into_iter().filter_map(|slab| slab.below(end)).collect();
        Cut { read: Read { slabs, next: Next::End(end) }, reaches_end: true }
    }

    /// An end in the future has no offsets yet. So a read counts up to its last record before that time,
    /// and the rest is read again later: an earlier record may still follow it.
    fn stop_by_time(&self, read: &Read) -> i64 {
        let millis = self.time_since_epoch().unwrap_or_default().as_millis();
        let is_early =
            |it: &Attempt| !it.record().timestamp.try_into().is_ok_and(|it: u128| it >= millis);
        let early = read.slabs.iter().flat_map(Attempt::all).filter(is_early);
        early.map(|it| it.offset() + 1).max().unwrap_or(0)
    }

    /// Whether reading has stopped at a record that may be before the end after all.
    pub(super) fn has_stopped_early(
        &self,
        name: &TopicPartition,
        partition: &AssignedPartition,
        pipeline: &Pipeline,
    ) -> bool {
        let is_before = |stop| partition.progress(pipeline).is_some_and(|it| it.read.offset < stop);
        partition.is_at_end() && self.stop(name).is_none_or(is_before)
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions) {
        let has_stopped = assigned.values().any(AssignedPartition::is_at_end);
        assert!(self.end.is_some() || self.stops.is_none() && !has_stopped, "the run has no end");
        if self.end == Some(End::AtStart) && self.stops.is_none() {
            let is_owned = assigned.values().any(|partition| partition.owner().is_some());
            assert!(!is_owned, "a partition has a position before the end is known");
        }
    }
}
