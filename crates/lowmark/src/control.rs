//! Steering a consumer from outside.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use lowmark_core::Event;
use tokio::sync::oneshot;

use crate::shared::Shared;
use crate::{Error, ErrorKind, Status, TopicPartition};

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
        PendingCommit(self.0.request_commit())
    }

    /// Starts no more records, in any partition, also those assigned later. Running records finish,
    /// commits go on, and the consumer stays in its group.
    pub fn pause(&self) {
        self.0.with(|core| core.member.set_all_paused(true));
    }

    /// Ends every pause.
    pub fn resume(&self) {
        self.0.with(|core| core.member.set_all_paused(false));
    }

    /// Pauses some partitions. The pause lasts through rebalances, until they are resumed.
    pub fn pause_partitions(&self, partitions: impl IntoIterator<Item = TopicPartition>) {
        let partitions = partitions.into_iter().collect();
        self.0.with(|core| core.member.set_paused(partitions, true));
    }

    /// Resumes some partitions, also after [`pause`](Self::pause).
    pub fn resume_partitions(&self, partitions: impl IntoIterator<Item = TopicPartition>) {
        let partitions = partitions.into_iter().collect();
        self.0.with(|core| core.member.set_paused(partitions, false));
    }

    /// Changes the number of slots. If more than that are in use, their work is left to finish.
    ///
    /// # Errors
    ///
    /// Zero is refused; use [`pause`](Self::pause).
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), Error> {
        let slots = NonZeroUsize::new(concurrency)
            .ok_or_else(|| Error::new(ErrorKind::Config, "concurrency must be at least 1"))?;
        self.0.with(|core| core.member.set_concurrency(slots.get()));
        Ok(())
    }

    /// The consumer's state, and that of each of its partitions.
    pub fn status(&self) -> Status {
        self.0.status()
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
