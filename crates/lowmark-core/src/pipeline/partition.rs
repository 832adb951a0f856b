//! One ownership of one partition.

use super::lanes::Lanes;
use super::window::{Id, Place, Window};
use super::{Owner, RecordId};
use crate::{Attempt, TopicPartition};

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
    /// For memory in use to fall below this.
    Bytes(usize),
}

pub(super) struct Partition {
    pub(super) name: TopicPartition,
    pub(super) owner: Owner,
    pub(super) state: RunState,
    pub(super) paused: bool,
    pub(super) window: Window,
    pub(super) lanes: Lanes,
    /// The records that are batched, running or held.
    pub(super) running: usize,
    pub(super) held: usize,
    /// The unfinished records that have failed.
    pub(super) failing: usize,
    pub(super) last_served: u64,
    pub(super) full: Option<Full>,
    /// Whether it counts among the pipeline's busy partitions.
    pub(super) is_busy: bool,
}

/// A record that a worker is to run.
#[derive(Clone)]
pub struct Started {
    /// Identifies it when its result is reported.
    pub id: RecordId,
    /// The record.
    pub attempt: Attempt,
}

impl Partition {
    pub(super) fn has_work(&self) -> bool {
        self.state == RunState::Open && !self.paused && self.lanes.has_work(&self.window)
    }

    /// The records that a revoke waits for. After an abort those are only the ones with a handler.
    pub(super) fn draining(&self) -> usize {
        self.running - if self.state == RunState::Aborted { self.held } else { 0 }
    }

    pub(super) fn occupy(&mut self, id: Id, place: Place) {
        self.window.cell_mut(id).place = place;
        self.running += 1;
    }

    pub(super) fn started(&self, id: Id) -> Started {
        Started { id: RecordId { owner: self.owner, index: id }, attempt: self.window.attempt(id) }
    }

    pub(super) fn finish(&mut self, id: Id) {
        debug_assert!(!self.window.cell(id).follows, "a lane finishes in order");
        self.running -= 1;
        self.failing -= usize::from(self.window.cell(id).failures > 0);
        self.lanes.leave(&mut self.window, id);
        self.window.finish(id);
    }

    pub(super) fn count_failure(&mut self, id: Id) {
        let failures = &mut self.window.cell_mut(id).failures;
        self.failing += usize::from(*failures == 0);
        *failures = failures.saturating_add(1);
    }

    /// Takes a record back from its worker or batch, and with it the later records of its lane.
    pub(super) fn recall(&mut self, id: Id) {
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| self.window.cell(id).place != Place::Waiting) {
            let cell = self.window.cell_mut(id);
            cell.place = Place::Waiting;
            next = cell.next;
            self.running -= 1;
        }
    }

    /// Takes a record back, and lets it start again without a back-off.
    pub(super) fn put_back(&mut self, id: Id) {
        self.recall(id);
        if !self.window.cell(id).follows {
            self.lanes.make_ready(&self.window, id);
        }
    }
}
