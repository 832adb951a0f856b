//! Steering a consumer from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use lowmark_core::{Event, SeekError};
use tokio::sync::oneshot;

use crate::hooks::IN_HOOK;
use crate::settings::require;
use crate::shared::Shared;
use crate::{
    Decision, Error, ErrorKind, Resolution, SeekTo, Status, StuckRecord, TopicPartition, stuck,
};

/// A handle to a consumer, for any thread, handler or hook. No method blocks.
///
/// ```no_run
/// # async fn example(consumer: lowmark::Consumer) -> Result<(), lowmark::Error> {
/// let control = consumer.control();
/// tokio::spawn(consumer.run(async |_: lowmark::Record| Ok(())));
///
/// control.pause();
/// control.commit().await?;
/// control.shutdown();
/// control.stopped().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Control(pub(crate) Arc<Shared>);

impl Control {
    /// Starts no more records, drains the running ones, commits and leaves the group. `run`
    /// returns within the drain timeout plus the close timeout.
    pub fn shutdown(&self) {
        self.0.shut_down(Event::Shutdown);
    }

    /// Waits until the consumer has stopped, for whatever reason, or was dropped without running.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let mut stopped = self.0.stopped.subscribe();
        async move {
            // It fails only if the consumer is gone altogether.
            let _ = stopped.wait_for(|&stopped| stopped).await;
        }
    }

    /// Commits what has finished, now. Await the result for the broker's answer, or drop it:
    /// [`on_commit`](crate::Builder::on_commit) gets the answer either way. A commit that fails is
    /// repeated in the background, and unless some partitions were taken, a call then waits for
    /// that back-off of up to a second. While a hook runs,
    /// its partitions are committed only by a call from the hook's own task.
    ///
    /// A handler's own record has not finished while the handler runs. Before `run` there is
    /// nothing to commit, and the answer is `Ok`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Commit`], or [`ErrorKind::Stopped`] once the consumer has.
    pub fn commit(&self) -> PendingCommit {
        let answer = self.0.commits.add(IN_HOOK.try_with(|()| ()).is_ok());
        self.0.wake_driver();
        PendingCommit(answer)
    }

    /// Waits until the group has finished every record that is in the consumer's topics at this call,
    /// and has committed that. Under [`manual_commits`](crate::Builder::manual_commits) it commits nothing.
    ///
    /// It works before `run`, too. A record that keeps failing keeps it waiting, and so does an open transaction.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Stopped`] if the consumer stops first, with the cause, or [`ErrorKind::Commit`].
    pub fn caught_up(&self) -> impl Future<Output = Result<(), Error>> + Send + 'static + use<> {
        let (request, answer) = self.0.catch_ups.add();
        self.0.send(Event::CatchUpRequested(request));
        let wait = CatchUpWait { control: self.clone(), request };
        async move {
            let CatchUpWait { control, .. } = &wait;
            answer.await.map_err(|_| control.stopped_error())?;
            let commits = control.0.assignment().has_commit_timer();
            if commits { control.commit().await.map(drop) } else { Ok(()) }
        }
    }

    /// Starts no more records, in any partition, also those assigned later. Running records finish,
    /// commits go on, and the consumer stays in its group.
    pub fn pause(&self) {
        self.0.pipeline.set_all_paused(true);
    }

    /// Ends every pause.
    pub fn resume(&self) {
        self.0.pipeline.set_all_paused(false);
    }

    /// Pauses some partitions. The pause lasts through rebalances, until they are resumed.
    pub fn pause_partitions(&self, partitions: impl IntoIterator<Item = TopicPartition>) {
        let partitions = partitions.into_iter().collect();
        self.0.pipeline.set_paused(partitions, true);
    }

    /// Resumes some partitions, also after [`pause`](Self::pause).
    pub fn resume_partitions(&self, partitions: impl IntoIterator<Item = TopicPartition>) {
        let partitions = partitions.into_iter().collect();
        self.0.pipeline.set_paused(partitions, false);
    }

    /// Changes the number of slots. If more than that are in use, their work is left to finish.
    ///
    /// # Errors
    ///
    /// Zero is refused; use [`pause`](Self::pause).
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), Error> {
        let slots = NonZeroUsize::new(concurrency)
            .ok_or_else(|| Error::new(ErrorKind::Config, "concurrency must be at least 1"))?;
        self.0.pipeline.set_concurrency(slots.get());
        Ok(())
    }

    /// The consumer's state, and that of each of its partitions.
    pub fn status(&self) -> Status {
        self.0.status()
    }

    fn stopped_error(&self) -> Error {
        let cause = self.0.figures.lock().error.clone();
        let cause = cause.map_or_else(String::new, |error| format!(": {error}"));
        Error::new(ErrorKind::Stopped, format!("the consumer has stopped{cause}"))
    }
}

/// # Stuck records
///
/// `resolve` and `seek` act when they are called. Await their results for the answers.
///
/// ```no_run
/// # async fn example(control: lowmark::Control) -> Result<(), lowmark::Error> {
/// for record in control.stuck().into_iter().filter(|record| record.attempts >= 100) {
///     let answer = control.resolve(record.partition, record.offset, lowmark::Decision::DeadLetter);
///     println!("offset {}: {:?}", record.offset, answer.await?);
/// }
/// # Ok(())
/// # }
/// ```
impl Control {
    /// The records that have failed, are deferred, or have been running for over a second or two, oldest
    /// first. It has up to 64 of each kind from each partition, and 1,000 in all.
    pub fn stuck(&self) -> Vec<StuckRecord> {
        stuck::list(&self.0.pipeline)
    }

    /// Skips, dead-letters or retries one record now. If it runs, its handler's future is dropped first,
    /// and the rest of its batch runs again. Only the first unfinished record of a lane can be resolved.
    ///
    /// After a skip or a dead letter, [`Resolution::Done`] means that the record is finished. That is
    /// committed as any other finish is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for [`Decision::Stop`], and for a dead letter without a dead-letter topic.
    /// [`ErrorKind::Stopped`] if the consumer stops first.
    pub fn resolve(
        &self,
        partition: TopicPartition,
        offset: i64,
        decision: Decision,
    ) -> impl Future<Output = Result<Resolution, Error>> + Send + 'static + use<> {
        let control = self.clone();
        let can_do = decision != Decision::DeadLetter || self.0.has_dead_letters;
        let answer = require(
            decision != Decision::Stop,
            "a record can be skipped, dead-lettered or retried",
        )
        .and(require(can_do, "the consumer has no dead-letter topic"))
        .map(|()| {
            let (request, answer) = self.0.resolutions.add();
            self.0.send(Event::Resolve(request, partition, offset, decision));
            answer
        });
        async move { answer?.await.map_err(|_| control.stopped_error()) }
    }

    /// Ends every back-off and deferral, as after an outage has been mended.
    pub fn retry_now(&self) {
        tracing::info!(target: "lowmark", group = self.0.group, "every back-off is ended on request");
        self.0.pipeline.retry_now();
    }

    /// Moves partitions that this consumer has. Each drains as in a revoke, and goes on from the new
    /// position, also in an offset store. The result has those positions, once they are committed.
    ///
    /// Every record from there on runs, even if it had finished. With a SQL store or exactly-once outputs,
    /// it is applied again. Records before the position never run. `on_revoke` and `on_assign` run first,
    /// unless no record has run since the assignment.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Seek`] names the first partition that could not be moved. If one is not assigned at the
    /// call, or its log lacks the offset, none is changed. [`ErrorKind::Stopped`] if the consumer stops first.
    pub fn seek<I: IntoIterator<Item = TopicPartition>>(
        &self,
        partitions: I,
        to: SeekTo,
    ) -> impl Future<Output = Result<Committed, Error>> + Send + 'static + use<I> {
        let (control, partitions) = (self.clone(), BTreeSet::from_iter(partitions));
        let assigned = self.0.assignment().names();
        let unassigned = partitions.iter().find(|it| assigned.binary_search(it).is_err()).cloned();
        let (mut sought, mut answers) = (Vec::new(), Vec::new());
        for partition in partitions.into_iter().filter(|_| unassigned.is_none()) {
            let (request, answer) = self.0.seeks.add();
            sought.push((request, partition.clone()));
            answers.push((partition, answer));
        }
        if !sought.is_empty() {
            self.0.send(Event::Seek(sought, to));
        }
        let refuse = |partition: TopicPartition, why: SeekError| {
            let message = format!("cannot seek {partition}: {why}");
            Error::about(ErrorKind::Seek, Some(partition), None, None, message)
        };
        async move {
            let mut first_error = unassigned.map(|it| refuse(it, SeekError::NotOwned));
            let mut offsets = BTreeMap::new();
            for (partition, answer) in answers {
                match answer.await.map_err(|_| control.stopped_error())? {
                    Ok(offset) => _ = offsets.insert(partition, offset),
                    Err(SeekError::OtherPartition) => {}
                    Err(why) => _ = first_error.get_or_insert(refuse(partition, why)),
                }
            }
            first_error.map_or(Ok(Committed { offsets }), Err)
        }
    }
}

/// Ends the member's wait when the future of [`Control::caught_up`] is dropped.
struct CatchUpWait {
    control: Control,
    request: u64,
}

impl Drop for CatchUpWait {
    fn drop(&mut self) {
        if self.control.0.catch_ups.remove(self.request).is_some() {
            self.control.0.send(Event::CatchUpDropped(self.request));
        }
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("group", &self.0.group).finish_non_exhaustive()
    }
}

/// A commit that the broker acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Committed {
    /// The next offset to read, for each partition in the commit.
    pub offsets: BTreeMap<TopicPartition, i64>,
}

/// The answer to [`Control::commit`]. Dropping it does not cancel the commit.
#[derive(Debug)]
pub struct PendingCommit(oneshot::Receiver<Result<Committed, Error>>);

impl Future for PendingCommit {
    type Output = Result<Committed, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Error::new(ErrorKind::Stopped, "the consumer has stopped"));
        self.0.poll_unpin(context).map(|answer| answer.unwrap_or_else(stopped))
    }
}
