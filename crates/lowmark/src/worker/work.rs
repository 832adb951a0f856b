//! The two things that a slot can hold: a record, or a batch.

use std::time::Instant;

use lowmark_core::{Batch, BatchLimits, Outcome, Pipeline, Started, Ticket, Verdict};

use super::Site;
use super::attempt::{Ended, Pace, attempt, span};
use crate::{BatchHandler, Handler, Record};

/// Makes one attempt at a record, or at a batch's part.
pub(crate) trait Runner: Send + Sync + 'static {
    fn run(
        &self,
        site: &Site,
        pace: &mut Pace,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send;
}

pub(crate) struct One<H>(pub(crate) H);

impl<H: Handler> Runner for One<H> {
    #[inline]
    fn run(
        &self,
        site: &Site,
        pace: &mut Pace,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send {
        let span = span(site, records, false);
        attempt(site, pace, records, span, |job| self.0.handle(Record(job[0].attempt.clone())))
    }
}

pub(crate) struct Many<H>(pub(crate) H);

impl<H: BatchHandler> Runner for Many<H> {
    fn run(
        &self,
        site: &Site,
        pace: &mut Pace,
        records: &mut [Started],
    ) -> impl Future<Output = Ended> + Send {
        let span = span(site, records, true);
        attempt(site, pace, records, span, |part| self.0.handle(Record::all(part)))
    }
}

pub(crate) trait Work: Send + Sync + 'static {
    type Job: Send;

    /// Takes a slot and a job, under the lock.
    fn start(&self, pipeline: &mut Pipeline, now: Instant) -> Option<Self::Job>;

    /// Runs a job and settles it. It may return a record that succeeded instead, for the worker to
    /// settle when it takes the lock for its next job.
    fn run(
        &self,
        job: Self::Job,
        site: &Site,
        pace: &mut Pace,
    ) -> impl Future<Output = Option<Ticket>> + Send;
}

pub(crate) struct Records<R>(pub(crate) R);

impl<R: Runner> Work for Records<R> {
    type Job = Started;

    #[inline]
    fn start(&self, pipeline: &mut Pipeline, _: Instant) -> Option<Started> {
        pipeline.start()
    }

    async fn run(&self, job: Started, site: &Site, pace: &mut Pace) -> Option<Ticket> {
        let (ticket, mut job) = (job.ticket, [job]);
        let settle = |pipeline: &mut Pipeline, verdicts: &[Verdict]| {
            vec![pipeline.settle(ticket, verdicts[0])]
        };
        match self.0.run(site, pace, &mut job).await {
            Ended::Succeeded => return Some(ticket),
            Ended::Failed(failure) => site.judge.fail(&job, &failure, settle),
            Ended::Aborted => site.judge.settle_all(1, Verdict::PutBack, settle),
        }
        None
    }
}

pub(crate) struct Batches<R> {
    pub(crate) limits: BatchLimits,
    pub(crate) runner: R,
}

impl<R: Runner> Work for Batches<R> {
    type Job = Batch;

    fn start(&self, pipeline: &mut Pipeline, now: Instant) -> Option<Batch> {
        pipeline.start_batch(&self.limits, now)
    }

    async fn run(&self, mut batch: Batch, site: &Site, pace: &mut Pace) -> Option<Ticket> {
        while let size @ 1.. = batch.part().len() {
            let verdict = match self.runner.run(site, pace, batch.part()).await {
                Ended::Succeeded => Verdict::Finished(Outcome::Succeeded),
                Ended::Aborted => Verdict::PutBack,
                Ended::Failed(failure) if site.judge.bisects(batch.part(), &failure) => {
                    batch.bisect();
                    continue;
                }
                Ended::Failed(failure) => {
                    let part = batch.part().to_vec();
                    site.judge
                        .fail(&part, &failure, |p, verdicts| p.settle_part(&mut batch, verdicts));
                    continue;
                }
            };
            site.judge.settle_all(size, verdict, |p, verdicts| p.settle_part(&mut batch, verdicts));
        }
        None
    }
}
