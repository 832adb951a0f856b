//! What a slot can hold, a record or a batch, and how its handler is called.

use std::time::Instant;

use lowmark_core::{
    BatchLimits, Continued, Member, Owner, PartitionHandle, PartitionTable, Settlement, Started,
};

use super::attempt::{AttemptContext, Ended, WorkerClock, attempt};
use super::span::span;
use crate::{BatchHandler, Handler, Record};

/// Makes one attempt at a record or a batch.
pub(crate) trait Runner: Send + Sync + 'static {
    fn run(
        &self,
        context: &AttemptContext,
        clock: &mut WorkerClock,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send;
}

/// Calls a [`Handler`].
pub(crate) struct One<H>(pub(crate) H);

impl<H: Handler> Runner for One<H> {
    #[inline]
    fn run(
        &self,
        context: &AttemptContext,
        clock: &mut WorkerClock,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send {
        let span = span(context, records, false);
        attempt(context, clock, records, span, |job| self.0.handle(Record(job[0].attempt.clone())))
    }
}

/// Calls a [`BatchHandler`].
pub(crate) struct Many<H>(pub(crate) H);

impl<H: BatchHandler> Runner for Many<H> {
    fn run(
        &self,
        context: &AttemptContext,
        clock: &mut WorkerClock,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send {
        let span = span(context, records, true);
        attempt(context, clock, records, span, |batch| self.0.handle(Record::all(batch)))
    }
}

/// The partition that a worker last stayed with.
pub(crate) type LastPartition = Option<(Owner, PartitionHandle)>;

/// The records in one slot.
pub(crate) trait Job: Send {
    /// The records of the attempt.
    fn records(&mut self) -> &mut [Started];

    /// After a success, goes on to the next record of the same partition under its lock alone.
    fn finish_and_continue(&mut self, _: &PartitionTable, _: &mut LastPartition) -> Continued {
        Continued::Refused
    }

    /// After a success, finishes the records under their partitions' locks alone. Returns their
    /// ownerships, or `None` if they must be settled with the member.
    fn finish(&mut self, _: &PartitionTable) -> Option<Vec<Owner>> {
        None
    }

    /// Settles all records of the attempt alike.
    fn settle_all(&mut self, member: &mut Member, settlement: Settlement);

    /// Settles each record of the attempt, and returns for each whether that counted.
    fn settle_each(&mut self, member: &mut Member, settlements: &[Settlement]) -> Vec<bool>;
}

impl Job for Started {
    #[inline]
    fn records(&mut self) -> &mut [Started] {
        std::slice::from_mut(self)
    }

    #[inline]
    fn finish_and_continue(
        &mut self,
        table: &PartitionTable,
        last: &mut LastPartition,
    ) -> Continued {
        table.finish_and_continue(last, self)
    }

    #[inline]
    fn settle_all(&mut self, member: &mut Member, settlement: Settlement) {
        member.settle_with_outputs(self, settlement);
    }

    fn settle_each(&mut self, member: &mut Member, settlements: &[Settlement]) -> Vec<bool> {
        vec![member.settle_with_outputs(self, settlements[0])]
    }
}

impl Job for Vec<Started> {
    fn records(&mut self) -> &mut [Started] {
        self
    }

    fn finish(&mut self, table: &PartitionTable) -> Option<Vec<Owner>> {
        Some(table.finish_batch(self).0)
    }

    fn settle_all(&mut self, member: &mut Member, settlement: Settlement) {
        member.settle_batch(self, &vec![settlement; self.len()]);
    }

    fn settle_each(&mut self, member: &mut Member, settlements: &[Settlement]) -> Vec<bool> {
        member.settle_batch(self, settlements)
    }
}

/// A kind of job, with the runner for it.
pub(crate) trait Work: Send + Sync + 'static {
    type Job: Job;

    /// Takes a slot and a job, under the lock.
    fn start(&self, member: &mut Member, now: Instant) -> Option<Self::Job>;

    fn runner(&self) -> &impl Runner;
}

/// One record in each slot.
pub(crate) struct Records<R>(pub(crate) R);

impl<R: Runner> Work for Records<R> {
    type Job = Started;

    #[inline]
    fn start(&self, member: &mut Member, now: Instant) -> Option<Started> {
        member.note_time(now);
        member.start()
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
    type Job = Vec<Started>;

    fn start(&self, member: &mut Member, now: Instant) -> Option<Vec<Started>> {
        member.start_batch(&self.limits, now)
    }

    fn runner(&self) -> &impl Runner {
        &self.runner
    }
}
