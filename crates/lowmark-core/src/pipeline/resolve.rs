//! Carries out an operator's decision about one record.
//!
//! The record is taken out of its queue, or its attempt is cancelled and it is taken when it comes back.
//! It is then held as after a permanent failure, and finishes the way that such a record does.

use std::sync::Arc;

use super::chunk::{Id, Place};
use super::partition::{Partition, RunState};
use super::{Owner, Pipeline, Started};
use crate::Decision;
use crate::marks::{Mark, mark};

/// What came of a decision about a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the record may not have been resolved"]
pub enum Resolution {
    /// The record has been skipped or dead-lettered, or its next attempt is free to start.
    Done,
    /// It had finished meanwhile, or the log has no such record.
    AlreadyFinished,
    /// This consumer does not have the partition, or is giving it up.
    NotOwned,
    /// It has not been read, or an earlier record of its lane must finish first. Nothing was changed.
    NotReached,
    /// It has finished, or is behind the first record of a parked lane. Nothing was changed.
    NotInMemory,
}

/// What a decision needs from outside the pipeline.
pub enum ResolveStep {
    /// Wake the workers, so that the one with the cancelled attempt drops it.
    Interrupt,
    /// Skip or dead-letter this record, whose last failure had this text. It is held until it is settled.
    GiveUp(Started, Decision, Option<Arc<str>>),
    /// Finish this record as [`Outcome::Superseded`](super::Outcome::Superseded), without a run. It is
    /// held until it is settled.
    Supersede(Started),
    /// Answer the request with this number.
    Answer(u64, Resolution),
}

impl std::fmt::Debug for ResolveStep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Interrupt => f.write_str("Interrupt"),
            Self::GiveUp(it, decision, _) => {
                write!(f, "{decision:?} offset {}", it.attempt.offset())
            }
            Self::Supersede(it) => write!(f, "Supersede offset {}", it.attempt.offset()),
            Self::Answer(request, resolution) => write!(f, "{request}: {resolution:?}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// Its attempt, or its dead letter, has been told to stop.
    Cancelled,
    GivenUp,
}

pub(super) struct Resolving {
    offset: i64,
    decision: Decision,
    stage: Stage,
    /// A later decision about the record replaces an earlier one, and all get its answer.
    requests: Vec<u64>,
}

impl Partition {
    pub(super) fn is_resolving(&self, offset: i64) -> bool {
        self.resolving.iter().any(|it| it.offset == offset)
    }

    /// Runs after each change to the partition, so that a record that comes back cannot start again.
    pub(super) fn advance_resolutions(&mut self, steps: &mut Vec<ResolveStep>) {
        for mut resolving in std::mem::take(&mut self.resolving) {
            match self.advance_resolution(&mut resolving, steps) {
                None => self.resolving.push(resolving),
                Some(answer) => steps.extend(
                    resolving.requests.into_iter().map(|it| ResolveStep::Answer(it, answer)),
                ),
            }
        }
    }

    fn advance_resolution(
        &mut self,
        resolving: &mut Resolving,
        steps: &mut Vec<ResolveStep>,
    ) -> Option<Resolution> {
        let id = match self.window.find_offset(resolving.offset) {
            None if resolving.stage == Stage::GivenUp => return Some(Resolution::Done),
            None => return Some(Resolution::AlreadyFinished),
            Some(_) if self.state == RunState::Aborted => return Some(Resolution::NotOwned),
            Some(_) if resolving.stage == Stage::GivenUp => return None,
            Some(id) => id,
        };
        match self.window.cell(id).place {
            Place::Waiting if self.is_behind(id) => return Some(Resolution::NotReached),
            Place::Waiting => self.unqueue(id),
            Place::Queued if self.outputs.is_refused(resolving.offset) => self.unqueue(id),
            Place::Running | Place::Held | Place::Refused if resolving.stage == Stage::New => {
                self.window.attempt(id).cancel_clones();
                resolving.stage = Stage::Cancelled;
                steps.push(ResolveStep::Interrupt);
                return None;
            }
            _ => return None,
        }
        match (resolving.decision, self.window.cell(id).place) {
            (Decision::Retry, _) => {
                self.end_backoff(id);
                return Some(Resolution::Done);
            }
            (_, Place::Queued) => self.window.cell_mut(id).place = Place::Refused,
            _ => self.occupy(id, Place::Held),
        }
        mark(Mark::Resolved);
        resolving.stage = Stage::GivenUp;
        let error = self.stuck.error(resolving.offset);
        steps.push(ResolveStep::GiveUp(self.started(id), resolving.decision, error));
        None
    }

    fn unqueue(&mut self, id: Id) {
        self.retries.retain(|timer| timer.0.1 != id);
        self.lanes.remove_ready(id);
    }

    /// Why no decision can be made about an offset.
    fn refuse_resolution(&mut self, offset: i64) -> Option<Resolution> {
        self.lanes.join_fresh(&mut self.window);
        let may_be_parked = self.window.parked.values().any(|lane| lane.unfinished_from <= offset);
        Some(match self.window.find_offset(offset) {
            _ if self.state != RunState::Open => Resolution::NotOwned,
            Some(id) if self.is_behind(id) => Resolution::NotReached,
            Some(_) => return None,
            None if offset >= self.window.read() => Resolution::NotReached,
            None if may_be_parked && !self.stuck.finished.contains(&offset) => {
                Resolution::NotInMemory
            }
            None => Resolution::AlreadyFinished,
        })
    }
}

impl Pipeline {
    pub(crate) fn resolve(
        &mut self,
        owner: Option<Owner>,
        offset: i64,
        decision: Decision,
        request: u64,
    ) {
        let Some(index) = owner.and_then(|owner| self.index(owner)) else {
            return self.resolve_steps.push(ResolveStep::Answer(request, Resolution::NotOwned));
        };
        self.remove_from_batch(index);
        let refusal = self.update(index, |partition| {
            let refusal = partition.refuse_resolution(offset);
            if refusal.is_none() {
                let earlier = partition.resolving.extract_if(.., |it| it.offset == offset);
                let requests = earlier.flat_map(|it| it.requests).chain([request]).collect();
                partition.resolving.push(Resolving {
                    offset,
                    decision,
                    stage: Stage::New,
                    requests,
                });
            }
            refusal
        });
        self.resolve_steps.extend(refusal.map(|it| ResolveStep::Answer(request, it)));
    }

    /// Ends every back-off and deferral. A record that waits for a delay or a rate limit waits on.
    pub(crate) fn retry_now(&mut self) {
        for index in Vec::from_iter(self.retries.iter().map(|&(_, index)| index)) {
            self.update(index, |partition| {
                std::mem::take(&mut partition.retries)
                    .into_iter()
                    .for_each(|it| partition.end_backoff(it.0.1));
            });
        }
    }
}
