//! A started record, and what can become of it.

use std::ops::AddAssign;
use std::time::Instant;

use super::history::History;
use super::ids::{Id, Owner};
use crate::{Attempt, Outputs};

/// The right to settle one started record. It cannot be copied, and settling consumes it, so a record
/// is settled once.
#[must_use = "the record holds its lane until it is settled"]
pub struct Ticket {
    pub(super) owner: Owner,
    pub(super) id: Id,
    /// The attempts whose failures were not its own.
    pub(super) excused: u16,
    pub(super) history: History,
    /// The record.
    pub attempt: Attempt,
    /// What must be written before it is finished.
    pub outputs: Outputs,
}

impl Ticket {
    /// The ownership that the record belongs to.
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// The attempt's number, without the attempts in which its batch failed as a whole, or the downstream was
    /// in trouble.
    pub fn own_attempt(&self) -> u32 {
        self.attempt.number().saturating_sub(self.excused.into())
    }

    /// See [`evidence`](crate::evidence).
    pub(crate) fn strikes(&self) -> u8 {
        self.history.strikes()
    }

    /// Whether nothing speaks against the record: it has neither failed nor been deferred.
    pub(crate) fn is_new(&self) -> bool {
        self.attempt.number() == 1 && self.strikes() == 0 && !self.history.is_deferred()
    }
}

/// A single record is a job of one.
impl AsMut<[Self]> for Ticket {
    #[inline]
    fn as_mut(&mut self) -> &mut [Self] {
        std::slice::from_mut(self)
    }
}

impl From<Ticket> for Vec<Ticket> {
    fn from(ticket: Ticket) -> Self {
        vec![ticket]
    }
}

/// Whether a record starts for the first time. The two kinds share the slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum AttemptKind {
    #[default]
    First,
    Retry,
}

/// How a record came to be finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The handler returned `Ok`.
    Succeeded,
    /// The user's policy skipped it.
    Skipped,
    /// The dead-letter topic acknowledged it.
    DeadLettered,
    /// A later record of its key stands for it, under `latest_only`.
    Superseded,
}

/// What becomes of a started record, as [`decide`](crate::decide) says it. Unless it is finished, the
/// later records of its lane in the same batch are taken back with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// It is finished.
    Finished(Outcome),
    /// It failed, and runs again from this time on.
    Retry(Instant),
    /// It failed while the downstream was in trouble, and runs again from this time on. That is not its own failure.
    Excused(Instant),
    /// Its batch failed as a whole, and runs again from this time on. That is not its own failure.
    RetryBatch(Instant),
    /// Its batch runs again from this time on in two halves, which wait for slots, pauses and the rate
    /// limit as any others do. The attempt does not count.
    Halve(Instant),
    /// It runs again from this time on, and its attempt does not count.
    Defer(Instant),
    /// It failed, and keeps its lane until it is settled again: after its dead letter or its
    /// marker is written.
    Hold,
    /// It failed, and does not run again in this ownership.
    Stop,
    /// It runs again when it is its turn, and its attempt does not count.
    PutBack,
}

impl Settlement {
    /// Its handler returned `Ok`.
    pub const SUCCEEDED: Self = Self::Finished(Outcome::Succeeded);
}

/// Totals since the pipeline was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Records whose handler returned `Ok`.
    pub succeeded: u64,
    /// Records that were skipped.
    pub skipped: u64,
    /// Records that the dead-letter topic acknowledged.
    pub dead_lettered: u64,
    /// Records that finished with a later one of their lane, and did not run.
    pub superseded: u64,
    /// Attempts that the handler deferred.
    pub deferrals: u64,
    /// Failed attempts that are to be repeated.
    pub retries: u64,
    /// Records that were dropped from memory when their lanes were parked.
    pub parked: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.succeeded += other.succeeded;
        self.skipped += other.skipped;
        self.dead_lettered += other.dead_lettered;
        self.superseded += other.superseded;
        self.deferrals += other.deferrals;
        self.retries += other.retries;
        self.parked += other.parked;
    }
}
