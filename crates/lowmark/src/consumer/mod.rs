//! The consumer.

pub(crate) mod panics;
mod run;

use std::fmt;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use lowmark_core::{Event, Limits, Member, StoreKind};
use tokio::sync::mpsc;

use crate::output::{ManyWithOutput, OneWithOutput};
use crate::settings::{Callbacks, Clients, Settings, require};
use crate::shared::{Notification, Shared};
use crate::store::StoreClient;
use crate::store::backend::LeasedStore;
use crate::worker::{Batches, Many, One, Records};
use crate::{
    BatchHandler, BatchOutputHandler, Batching, Builder, Control, Error, ErrorKind, Handler,
    Output, OutputHandler, fetcher,
};

/// A member of a consumer group, ready to [`run`](Self::run).
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    member: Member,
    settings: Settings,
    callbacks: Callbacks,
    clients: Clients,
    store: Option<Arc<StoreClient>>,
    notifications: mpsc::UnboundedReceiver<Notification>,
    guard: StopOnDrop,
}

/// Ends the consumer when it, or its `run` future, is dropped.
struct StopOnDrop {
    shared: Arc<Shared>,
    /// Whether the driver thread has started.
    driven: bool,
}

impl Drop for StopOnDrop {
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
        let budget = settings.limits.memory_budget;
        let limits =
            Limits { memory_budget: budget - fetcher::share_of(budget), ..settings.limits };
        let mut member = Member::new(settings.member, limits);
        member.pipeline().set_clock(Instant::now(), SystemTime::now());
        member.pipeline().set_priorities(settings.priorities.clone());
        member.adopt_mirrors(clients.mirrored.clone());
        let (shared, notifications) =
            Shared::new(&settings.group, &member, clients.dead_letter.is_some());
        let client =
            |store| StoreClient::new(store, None, settings.member.hook_timeout, shared.clone());
        let store = callbacks.offset_store.take().map(client);
        if store.is_some() {
            member.use_store(StoreKind::Plain);
        }
        Self {
            member,
            settings,
            callbacks,
            clients,
            store,
            notifications,
            guard: StopOnDrop { shared, driven: false },
        }
    }

    /// Keeps the offsets in a SQL store, which can run at most `slots` transactions at once.
    pub(crate) fn use_leased_store(
        &mut self,
        store: Arc<dyn LeasedStore>,
        slots: usize,
    ) -> Result<Arc<StoreClient>, Error> {
        require(self.store.is_none(), "a consumer with an offset_store cannot run on a SQL store")?;
        store
            .check_group(&self.settings.group)
            .map_err(|why| Error::new(ErrorKind::Config, why))?;
        let (timeout, shared) = (self.settings.member.hook_timeout, self.guard.shared.clone());
        shared.pipeline.cap_concurrency(slots);
        self.member.use_store(StoreKind::Leased);
        let store = StoreClient::new(store.clone(), Some(store), timeout, shared);
        Ok(self.store.insert(store).clone())
    }

    /// A handle to steer and watch this consumer. It works before `run`, too.
    pub fn control(&self) -> Control {
        Control(self.guard.shared.clone())
    }

    /// Runs `handler` for each record, until a shutdown, an error, or the end of a [bounded](Builder::until) run.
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
    /// halved and run again until the records that cause it are alone. So is a batch that keeps
    /// failing while others succeed.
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
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run). A limit of 0 is [`ErrorKind::Config`].
    pub fn run_batch<H: BatchHandler>(
        self,
        batching: Batching,
        handler: H,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let runner = Many(handler);
        async move { self.run_work(Batches { limits: batching.check()?, runner }).await }
    }

    /// Like [`run`](Self::run), and writes to Kafka what each handler has put in its outbox.
    ///
    /// A failed attempt sends nothing. A record whose outputs wait holds no slot, and its lane goes on.
    /// An output that is too large or invalid is a permanent failure of its record. One whose topic is missing,
    /// forbidden or down waits for that to end.
    ///
    /// ```no_run
    /// use lowmark::{Message, Outbox, Output, Record};
    ///
    /// # async fn enrich(_: Option<&[u8]>) -> std::io::Result<Vec<u8>> { Ok(Vec::new()) }
    /// # async fn example(consumer: lowmark::Consumer) -> Result<(), lowmark::Error> {
    /// consumer
    ///     .run_with_output(Output::exactly_once(), async |record: Record, out: &mut Outbox| {
    ///         let enriched = enrich(record.payload()).await?;
    ///         out.send(Message::to("enriched").key(record.key()).payload(enriched));
    ///         Ok(())
    ///     })
    ///     .await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run). A setting with which the output cannot keep its promise is
    /// [`ErrorKind::Config`].
    pub fn run_with_output<H: OutputHandler>(
        self,
        output: Output,
        handler: H,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let work = Records(OneWithOutput(handler));
        async move { self.with_output(&output)?.run_work(work).await }
    }

    /// Like [`run_batch`](Self::run_batch), with outputs as in [`run_with_output`](Self::run_with_output).
    /// The outputs of a record that fails, or that runs again after one that fails, are not sent.
    ///
    /// ```no_run
    /// use lowmark::{BatchOutbox, Batching, Message, Output, Record};
    ///
    /// # async fn example(consumer: lowmark::Consumer, batching: Batching) -> Result<(), lowmark::Error> {
    /// let copy = async |records: Vec<Record>, out: &mut BatchOutbox| {
    ///     for record in &records {
    ///         out.of(record).send(Message::to("copy").key(record.key()).payload(record.payload()));
    ///     }
    ///     Ok(())
    /// };
    /// consumer.run_batch_with_output(Output::exactly_once(), batching, copy).await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for those two.
    pub fn run_batch_with_output<H: BatchOutputHandler>(
        self,
        output: Output,
        batching: Batching,
        handler: H,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let runner = ManyWithOutput(handler);
        async move {
            self.with_output(&output)?.run_work(Batches { limits: batching.check()?, runner }).await
        }
    }

    fn with_output(mut self, output: &Output) -> Result<Self, Error> {
        let config = output.check(&self.settings, &self.clients.consumer, self.store.is_some())?;
        let interval = output.commit_interval(&self.settings);
        self.member.use_outputs(output.mode, interval, config.linger());
        self.clients.output = Some(config);
        Ok(self)
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.settings).finish()
    }
}
