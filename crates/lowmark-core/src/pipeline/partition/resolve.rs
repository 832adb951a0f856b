//! Carries out an operator's decision about one record.
//!
//! The record is taken out of its queue, or its attempt is cancelled and it is taken when it comes back.
//! It is then held as after a permanent failure, and finishes the way that such a record does.

use std::sync::Arc;

use super::chunk::Place;
use super::output_queue::OutputQueue;
use super::run_queue::RunQueue;
use crate::Decision;
use crate::marks::{Mark, mark};
use crate::pipeline::ticket::Ticket;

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
    GiveUp(Ticket, Decision, Option<Arc<str>>),
    /// Finish this record as [`Outcome::Superseded`](crate::Outcome::Superseded), without a run. It is
    /// held until it is settled.
    Supersede(Ticket),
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

struct Resolving {
    offset: i64,
    decision: Decision,
    stage: Stage,
    /// A later decision about the record replaces an earlier one, and all get its answer.
    requests: Vec<u64>,
}

/// One partition's decisions that have no answer yet.
#[derive(Default)]
pub(super) struct Resolutions {
    open: Vec<Resolving>,
    /// What they need from the driver, until the partition's next report takes it.
    steps: Vec<ResolveStep>,
}

impl Resolutions {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty() && self.steps.is_empty()
    }

    pub(super) fn is_about(&self, offset: i64) -> bool {
        self.open.iter().any(|it| it.offset == offset)
    }

    pub(super) fn take_steps(&mut self) -> Vec<ResolveStep> {
        std::mem::take(&mut self.steps)
    }

    /// Takes a decision in, or returns why none can be made about that offset.
    pub(super) fn add(
        &mut self,
        queue: &mut RunQueue,
        offset: i64,
        decision: Decision,
        request: u64,
    ) -> Result<(), Resolution> {
        queue.join_fresh();
        let window = &queue.window;
        let may_be_parked = window.parked.entries().any(|lane| lane.from <= offset);
        match window.find_offset(offset) {
            Some(id) if queue.is_behind(id) => return Err(Resolution::NotReached),
            Some(_) => {}
            None if offset >= window.read() => return Err(Resolution::NotReached),
            None if may_be_parked && !queue.has_recovered(offset) => {
                return Err(Resolution::NotInMemory);
            }
            None => return Err(Resolution::AlreadyFinished),
        }
        let earlier = self.open.extract_if(.., |it| it.offset == offset);
        let requests = earlier.flat_map(|it| it.requests).chain([request]).collect();
        self.open.push(Resolving { offset, decision, stage: Stage::New, requests });
        Ok(())
    }

    /// Call it before any record starts, so that one that has come back cannot start again.
    #[inline]
    pub(super) fn advance(
        &mut self,
        queue: &mut RunQueue,
        outputs: &mut OutputQueue,
        is_aborted: bool,
    ) {
        if self.open.is_empty() {
            return;
        }
        self.open.retain_mut(|resolving| {
            let Some(answer) = resolving.advance(queue, outputs, is_aborted, &mut self.steps)
            else {
                return true;
            };
            self.steps.extend(resolving.requests.iter().map(|&it| ResolveStep::Answer(it, answer)));
            false
        });
    }
}

impl Resolving {
    fn advance(
        &mut self,
        queue: &mut RunQueue,
        outputs: &mut OutputQueue,
        is_aborted: bool,
        steps: &mut Vec<ResolveStep>,
    ) -> Option<Resolution> {
        let id = match queue.window.find_offset(self.offset) {
            None if self.stage == Stage::GivenUp => return Some(Resolution::Done),
            None => return Some(Resolution::AlreadyFinished),
            Some(_) if is_aborted => return Some(Resolution::NotOwned),
            Some(_) if self.stage == Stage::GivenUp => return None,
            Some(id) => id,
        };
        let place = queue.place(id);
        match place {
            Place::Waiting if queue.is_behind(id) => return Some(Resolution::NotReached),
            Place::Waiting => queue.unqueue(id),
            Place::Queued if outputs.is_refused(self.offset) => queue.unqueue(id),
            Place::Running | Place::Held | Place::Refused if self.stage == Stage::New => {
                queue.window.attempt(id).cancel_clones();
                self.stage = Stage::Cancelled;
                steps.push(ResolveStep::Interrupt);
                return None;
            }
            _ => return None,
        }
        match (self.decision, place) {
            (Decision::Retry, Place::Queued) => outputs.end_backoff(self.offset),
            (Decision::Retry, _) => queue.make_ready(id),
            (_, Place::Queued) => queue.window.cell_mut(id).place = Place::Refused,
            _ => queue.occupy(id, Place::Held),
        }
        if self.decision == Decision::Retry {
            return Some(Resolution::Done);
        }
        mark(Mark::Resolved);
        self.stage = Stage::GivenUp;
        steps.push(ResolveStep::GiveUp(queue.ticket(id), self.decision, queue.error(self.offset)));
        None
    }
}
