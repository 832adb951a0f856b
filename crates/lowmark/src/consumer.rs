//! The consumer, and the future that runs it.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lowmark_core::{Event, Member};
use lowmark_kafka::Connector;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::dead_letter::Post;
use crate::driver::{self, Plan};
use crate::settings::{Callbacks, Clients, Settings, require};
use crate::shared::{Note, Shared};
use crate::store::Keeper;
use crate::store::transactional::LeasedStore;
use crate::worker::{self, Batches, Judge, Many, One, Records, Work};
use crate::{BatchHandler, Batching, Builder, Control, Error, ErrorKind, Handler, oauth};

/// A member of a consumer group, ready to [`run`](Self::run).
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    settings: Settings,
    callbacks: Callbacks,
    clients: Clients,
    keeper: Option<Arc<Keeper>>,
    notes: mpsc::UnboundedReceiver<Note>,
    life: Life,
}

/// Ends the consumer when it, or its `run` future, is dropped.
struct Life {
    shared: Arc<Shared>,
    driven: bool,
}

impl Drop for Life {
    fn drop(&mut self) {
        if self.driven { self.shared.shut_down(Event::Abandon) } else { self.shared.mark_stopped() }
    }
}

impl Consumer {
    /// Starts the settings of a consumer in `group`. `brokers` is `host:port`, or several of them
    /// with commas between.
    pub fn builder(brokers: impl Into<String>, group: impl Into<String>) -> Builder {
        Builder {
            settings: Settings::new(brokers.into(), group.into()),
            callbacks: Callbacks::default(),
        }
    }

    pub(crate) fn new(mut settings: Settings, mut callbacks: Callbacks, clients: Clients) -> Self {
        settings.member.built_at = SystemTime::now();
        let (shared, notes) =
            Shared::new(&settings.group, Member::new(settings.member, settings.limits));
        let keep = |store| Keeper::new(store, None, settings.member.hook_timeout, shared.clone());
        let keeper = callbacks.offset_store.take().map(keep);
        Self { settings, callbacks, clients, keeper, notes, life: Life { shared, driven: false } }
    }

    pub(crate) fn keep(&mut self, store: Arc<dyn LeasedStore>) -> Result<Arc<Keeper>, Error> {
        require(
            self.keeper.is_none(),
            "a consumer with an offset_store cannot run on a SQL store",
        )?;
        store
            .check_group(&self.settings.group)
            .map_err(|why| Error::new(ErrorKind::Config, why))?;
        let (patience, shared) = (self.settings.member.hook_timeout, self.life.shared.clone());
        let keeper = Keeper::new(store.clone(), Some(store), patience, shared);
        Ok(self.keeper.insert(keeper).clone())
    }

    /// A handle to steer and watch this consumer. It works before `run`, too.
    pub fn control(&self) -> Control {
        Control(self.life.shared.clone())
    }

    /// Runs `handler` for each record, until a shutdown or an error.
    ///
    /// Dropping the future aborts the handlers at once, and commits and leaves the group in the
    /// background; [`Control::stopped`] says when that is done.
    ///
    /// # Errors
    ///
    /// See [`ErrorKind`]. After an error the consumer has drained and committed as in a shutdown.
    /// A shutdown is an error too if its last commit was not acknowledged.
    ///
    /// # Panics
    ///
    /// If it is polled on a tokio runtime without timers, or `on_commit` panics.
    pub fn run<H: Handler>(
        self,
        handler: H,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        self.run_work(Records(One(handler)))
    }

    /// Like [`run`](Self::run), with many records in each call. `concurrency` counts batches.
    ///
    /// A batch may span partitions and hold several records of a lane, in order. `Ok` finishes
    /// them all, [`FailedRecords`](crate::FailedRecords) fails single ones, and any other failure
    /// fails them all. If that failure is permanent, or the attempts are used up, the batch is
    /// halved and run again until the records that cause it are alone.
    ///
    /// ```no_run
    /// use std::time::Duration;
    /// use lowmark::{Batching, Record};
    ///
    /// # async fn insert(_: &[Record]) -> std::io::Result<()> { Ok(()) }
    /// # async fn example(consumer: lowmark::Consumer) -> Result<(), lowmark::Error> {
    /// let batching = Batching::new(500, Duration::from_millis(50));
    /// consumer.run_batch(batching, async |records: Vec<Record>| Ok(insert(&records).await?)).await
    /// # }
    /// ```
    pub fn run_batch<H: BatchHandler>(
        self,
        batching: Batching,
        handler: H,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let runner = Many(handler);
        async move { self.run_work(Batches { limits: batching.check()?, runner }).await }
    }

    pub(crate) async fn run_work(self, work: impl Work) -> Result<(), Error> {
        let Self { settings, mut callbacks, clients, keeper, mut notes, mut life } = self;
        let runtime =
            Handle::try_current().map_err(|error| Error::new(ErrorKind::Config, error))?;
        // Made first, so that a runtime without timers panics here and not in a worker.
        let mut deadline = std::pin::pin!(sleep_until(Instant::now()));
        let shared = life.shared.clone();
        let connector = Arc::new(Connector::default());

        let mut tasks = tokio::task::JoinSet::new();
        if let Some(keeper) = &keeper {
            tasks.spawn(keeper.clone().attend());
        }
        let marking = keeper.clone().filter(|keeper| keeper.has_leases());
        let mut post = None;
        if let Some((topic, config)) = clients.dead_letter {
            let (new, deliver) =
                Post::new(&connector, &config, topic, marking.clone(), shared.clone())?;
            tasks.spawn(deliver);
            post = Some(new);
        }
        if let Some(source) = callbacks.oauth_token {
            let timeout = settings.member.hook_timeout;
            tasks.spawn(oauth::refresh(source, timeout, connector.clone(), shared.clone()));
        }
        let judge = Judge::new(
            settings.policy,
            callbacks.on_failure,
            post.clone(),
            marking,
            shared.clone(),
        );
        worker::employ(work, judge, settings.handler_timeout, &shared, &runtime);

        let shutdown_time = settings.member.drain_timeout + settings.member.close_timeout;
        let (on_assign, on_revoke) = (callbacks.on_assign, callbacks.on_revoke);
        let config = clients.consumer;
        driver::spawn(
            shared.clone(),
            Plan {
                settings,
                config,
                connector,
                on_assign,
                on_revoke,
                runtime,
                tasks,
                post,
                keeper,
            },
        )?;
        life.driven = true;

        let mut signals: FuturesUnordered<_> = callbacks.shutdown_on.into_iter().collect();
        let mut stopping = false;
        loop {
            tokio::select! {
                biased;
                Some(()) = signals.next(), if !stopping => shared.shut_down(Event::Shutdown),
                note = notes.recv() => match note {
                    Some(Note::Commit(result)) => {
                        if let Some(on_commit) = &mut callbacks.on_commit {
                            on_commit(result);
                        }
                    }
                    Some(Note::Stopping) if stopping => {}
                    Some(Note::Stopping) => {
                        stopping = true;
                        deadline.as_mut().reset(Instant::now() + shutdown_time);
                    }
                    Some(Note::Stopped) | None => break,
                },
                // The client can take longer to destroy itself. That goes on in the background.
                () = &mut deadline, if stopping => break,
            }
        }
        shared.mark_stopped();
        shared.with(|core| core.error.clone()).map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.settings).finish()
    }
}
