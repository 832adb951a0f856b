//! What a slot can hold, a record or a batch, and how its handler is called.

use std::time::Instant;

use lowmark_core::{BatchLimits, Pace, Settlement, Slot, Slots, Ticket};

use super::attempt::{AttemptContext, Ended, attempt};
use super::clock::WorkerClock;
use crate::{BatchHandler, Handler, Record};

/// Makes one attempt at a record or a batch.
pub(crate) trait Runner: Send + Sync + 'static {
    fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> impl Future<Output = Ended> + Send;
}

/// Calls a [`Handler`].
pub(crate) struct One<H>(pub(crate) H);

impl<H: Handler> Runner for One<H> {
    #[inline]
    fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> impl Future<Output = Ended> + Send {
        attempt(context, clock, records, false, |job| self.0.handle(Record::of(&job[0])))
    }
}

/// Calls a [`BatchHandler`].
pub(crate) struct Many<H>(pub(crate) H);

impl<H: BatchHandler> Runner for Many<H> {
    fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> impl Future<Output = Ended> + Send {
        attempt(context, clock, records, true, |batch| self.0.handle(Record::all(batch)))
    }
}

/// A kind of job, with the runner for it.
pub(crate) trait Work: Send + Sync + 'static {
    /// The records in one slot.
    type Job: AsMut<[Ticket]> + Into<Vec<Ticket>> + Send;

    /// Settles the worker's `job` as succeeded, if it has one, and puts its next one in that place.
    fn next(&self, slots: &Slots, slot: &mut Slot, job: &mut Option<Self::Job>, pace: Pace);

    fn runner(&self) -> &impl Runner;
}

/// One record in each slot.
pub(crate) struct Records<R>(pub(crate) R);

impl<R: Runner> Work for Records<R> {
    type Job = Ticket;

    #[inline]
    fn next(&self, slots: &Slots, slot: &mut Slot, job: &mut Option<Self::Job>, pace: Pace) {
        slots.next(slot, job, pace);
    }

    #[inline]
    fn runner(&self) -> &impl Runner {
        &self.0
    }
}

/// One batch in each slot.
pub(crate) struct Batches<R> {
    pub(crate) limits: BatchLimits,
    pub(crate) runner: R,
}

impl<R: Runner> Work for Batches<R> {
    type Job = Vec<Ticket>;

    fn next(&self, slots: &Slots, slot: &mut Slot, job: &mut Option<Self::Job>, _: Pace) {
        job.take().into_iter().for_each(|batch| settle_alike(slots, batch, Settlement::SUCCEEDED));
        *job = slots.next_batch(slot, &self.limits, Instant::now());
    }

    fn runner(&self) -> &impl Runner {
        &self.runner
    }
}

/// For a settlement that blames and holds no record.
pub(super) fn settle_alike(slots: &Slots, job: Vec<Ticket>, settlement: Settlement) {
    let settlements = vec![settlement; job.len()];
    let _ = slots.settle_all(job, &settlements, &[]);
}
