//! Which partitions are looked up, and when.

use std::time::{Duration, Instant, SystemTime};

use super::commits::Commits;
use super::end::RunEnd;
use super::partitions::AssignedPartitions;
use super::queries::Query;
use super::rebalance::Rebalances;
use super::seeks::Seeks;
use super::settings::{Settings, Start};
use crate::{Pipeline, TopicPartition};

/// The wait before a lookup that repeats a failed one, or checks a read position.
pub(super) const LOOKUP_DELAY: Duration = Duration::from_millis(250);
/// The wait between lookups of a partition whose start time has not come.
pub(super) const START_TIME_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Lookups {
    start: Start,
    built_at: SystemTime,
    /// When the partitions that want a lookup are next looked up.
    due_at: Option<Instant>,
    /// The serial of the last lookup.
    serial: u64,
}

/// What decides whether a partition is looked up, and for what.
pub(super) struct Facts<'a> {
    pub(super) rebalances: &'a Rebalances,
    pub(super) commits: &'a Commits,
    pub(super) seeks: &'a Seeks,
    pub(super) end: &'a RunEnd,
    pub(super) pipeline: &'a Pipeline,
}

impl Facts<'_> {
    fn may_look_up(&self, name: &TopicPartition, has_owner: bool) -> bool {
        // Loading a partition that is being revoked would take the lease from its next owner.
        !self.rebalances.takes_away(name) && (has_owner || !self.commits.may_move_start(name))
    }
}

impl Lookups {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { start: settings.start, built_at: settings.built_at, due_at: None, serial: 0 }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.due_at
    }

    pub(super) fn ask_by(&mut self, at: Instant) {
        self.due_at = Some(self.due_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// A query for each partition that wants a lookup and may have one. All have one serial.
    #[must_use]
    pub(super) fn ask(&mut self, assigned: &mut AssignedPartitions, facts: &Facts) -> Vec<Query> {
        self.due_at = None;
        let mut queries = Vec::new();
        // No record may be read before it is known where reading stops.
        if facts.end.is_missing(facts.pipeline) {
            return queries;
        }
        self.serial += 1;
        let start_time = match self.start {
            Start::At(time) => Some(time),
            Start::Latest if facts.rebalances.has_joined() => Some(self.built_at),
            Start::Latest | Start::Earliest => None,
        };
        for (name, partition) in assigned.iter_mut() {
            if !partition.wants_lookup() || !facts.may_look_up(name, partition.owner().is_some()) {
                continue;
            }
            partition.set_asked(self.serial);
            let seek = facts.seeks.target_to_find(name);
            queries.push(Query {
                serial: self.serial,
                partition: name.clone(),
                position: partition.progress(facts.pipeline).map(|progress| progress.read),
                needs_start: self.start != Start::Earliest,
                is_seek: seek.is_some(),
                time: seek.map_or(start_time, |to| to.time()),
                store_change: partition.store_change().cloned(),
                stored: None,
            });
        }
        queries
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions, facts: &Facts) {
        if self.due_at.is_some() || facts.end.is_missing(facts.pipeline) {
            return;
        }
        for (name, partition) in assigned.iter().filter(|(_, it)| it.wants_lookup()) {
            let may_look_up = facts.may_look_up(name, partition.owner().is_some());
            assert!(!may_look_up, "{name} wants a lookup, and none is planned");
        }
    }
}
