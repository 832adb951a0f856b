//! The builder.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use lowmark_core::{Backoff, ThrottleLimits, hash_key};

use crate::hooks::callback;
use crate::lanes::LaneBy;
use crate::settings::{Callbacks, Settings, bounded};
use crate::store::Plain;
use crate::worker::SpanLevels;
use crate::{
    Assigned, Committed, Consumer, DeadLetter, Decision, End, Error, Failure, Level, OAuthToken,
    OffsetStore, Order, OutOfRange, Record, Revoked, Start, TopicPartition,
};

/// A consumer's settings; see [`Consumer::builder`]. [`build`](Self::build) checks them.
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) callbacks: Callbacks,
}

/// # What to read
impl Builder {
    /// Subscribes to a topic. Repeat it for more.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.settings.sources.topics.insert(topic.into());
        self
    }

    /// Subscribes to every topic whose whole name matches a regular expression, now or later. The
    /// syntax is that of the `regex` crate, under both group protocols. A pattern matches none of
    /// Kafka's internal topics, and not the dead-letter topic.
    pub fn topic_pattern(mut self, pattern: impl Into<String>) -> Self {
        self.settings.sources.patterns.insert(pattern.into());
        self
    }

    /// Reads these partitions without a subscription. The group only keeps their commits, and
    /// nothing stops another process from reading them too.
    pub fn partitions(
        mut self,
        topic: impl AsRef<str>,
        partitions: impl IntoIterator<Item = i32>,
    ) -> Self {
        let fixed = &mut self.settings.sources.fixed;
        fixed.extend(partitions.into_iter().map(|number| TopicPartition::new(&topic, number)));
        fixed.sort();
        fixed.dedup();
        self
    }

    /// Where a partition without a commit starts. The default is [`Start::Earliest`].
    pub fn start(mut self, start: Start) -> Self {
        self.settings.member.start = start;
        self
    }

    /// Makes the run bounded. `run` returns `Ok` once the group has finished and committed every record
    /// before this end, and no record from the end on runs.
    ///
    /// Each member waits for the whole group, so that it can take over from one that dies. If it is
    /// shut down before the end, `run` returns [`ErrorKind::Stopped`](crate::ErrorKind::Stopped).
    pub fn until(mut self, end: End) -> Self {
        self.settings.member.end = Some(end);
        self
    }

    /// Says that one of the topics is a mirror, with the same offsets, of the topic that had this id.
    /// What the group has committed or stored for that topic then counts for the mirror. Without
    /// this, a new id means a recreated topic, and all of it runs again. Repeat it for more topics.
    ///
    /// The id is the `TopicId` that `kafka-topics.sh --describe` shows on the first cluster.
    pub fn mirror_of(mut self, topic_id: impl Into<String>) -> Self {
        self.settings.mirrored.push(topic_id.into());
        self
    }

    /// What to do when a position is no longer in the log. The default is
    /// [`OutOfRange::Continue`].
    pub fn out_of_range(mut self, policy: OutOfRange) -> Self {
        self.settings.member.out_of_range = policy;
        self
    }

    /// Sets a librdkafka property. One that would break a guarantee is refused by `build`.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.settings.properties.set(name, value);
        self
    }

    /// Gets tokens for `sasl.mechanism=OAUTHBEARER`: at the start, and when 80% of the last one's
    /// lifetime has passed. A call that fails, or takes longer than the hook timeout, is repeated.
    ///
    /// ```
    /// # use lowmark::{Builder, OAuthToken};
    /// # async fn log_in() -> std::io::Result<(String, std::time::SystemTime)> { unreachable!() }
    /// # fn example(builder: Builder) -> Builder {
    /// builder.set("sasl.mechanism", "OAUTHBEARER").oauth_token(async || {
    ///     let (token, expiry) = log_in().await?;
    ///     Ok(OAuthToken::new(token, "billing", expiry))
    /// })
    /// # }
    /// ```
    pub fn oauth_token<F, Fut>(mut self, fetch: F) -> Self
    where
        F: AsyncFn() -> Result<OAuthToken, Failure>
            + FnOnce() -> Fut
            + Clone
            + Send
            + Sync
            + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send,
    {
        fn once<Fut>(fetch: impl FnOnce() -> Fut) -> Fut {
            fetch()
        }
        self.callbacks.oauth_token = Some(callback(move |()| once(fetch)));
        self
    }
}

/// # How records run
impl Builder {
    /// Which records run one after another. The default is [`Order::Key`].
    pub fn order(mut self, order: Order) -> Self {
        self.settings.limits.order = order;
        self
    }

    /// Orders records by something other than their key, within a partition. `None` is a lane of its own.
    ///
    /// ```
    /// # lowmark::Consumer::builder("localhost:9092", "webhooks")
    /// .lane_by("tenant", |record| record.header("tenant").map(<[u8]>::to_vec))
    /// # ;
    /// ```
    ///
    /// The function runs as records are decoded, for several partitions at once, so it must be quick. If it
    /// panics, that is a permanent failure of the record. The consumer stops if it panics for 100 records in a
    /// row, or if a parked record gets no lane or another one when it is read again.
    ///
    /// It must always give a record the same lane, because checkpoints describe stuck lanes by its
    /// results. **Change `name` whenever the function changes**, or records can be skipped. What had
    /// finished beyond the watermark under another name runs again.
    pub fn lane_by<K: AsRef<[u8]>>(
        mut self,
        name: impl AsRef<str>,
        lane: impl Fn(&Record) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.settings.limits.lanes.name = Some(hash_key(name.as_ref().as_bytes()));
        self.callbacks.lane_by = Some(LaneBy::new(lane));
        self
    }

    /// The most attempts that each lane starts per second, evenly spaced. Waiting for it is no failure,
    /// and holds no slot. A key that is in several partitions has a lane in each.
    pub fn lane_rate_limit(mut self, per_second: u32) -> Self {
        self.settings.limits.lanes.rate = Some(per_second);
        self
    }

    /// Runs only the newest of the records that wait in a lane. The older ones are finished when that
    /// one is. It saves work, but an older record can still run if the newer one has not been read.
    pub fn latest_only(mut self) -> Self {
        self.settings.limits.lanes.latest_only = true;
        self
    }

    /// Starts a record no sooner than its timestamp plus this. A record with a timestamp in the future,
    /// or with none, waits this long from when the consumer first sees it in the log.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.settings.limits.lanes.delay = Some(bounded(delay)).filter(|it| !it.is_zero());
        self
    }

    /// The number of slots: the most records, or batches, that run at once. The default is 256. Fewer run while the
    /// downstream fails; see [`throttle_on_failure`](Self::throttle_on_failure).
    pub fn concurrency(mut self, slots: usize) -> Self {
        self.settings.limits.concurrency = slots;
        self
    }

    /// Whether to make fewer calls while the downstream is overloaded, and only probes while it is down. Failures then
    /// use up no attempts. It is on by default. Without it, every slot stays in use and every failure counts.
    pub fn throttle_on_failure(mut self, throttles: bool) -> Self {
        self.settings.limits.throttle = throttles.then_some(ThrottleLimits::DEFAULT);
        self
    }

    /// A topic's weight for the slots and the rate. The default is 1. Topics that have records waiting share both in
    /// proportion to their weights, so none starves.
    ///
    /// ```
    /// # lowmark::Consumer::builder("localhost:9092", "mailer")
    /// .topic("newsletters")
    /// .topic("password-resets")
    /// .priority("password-resets", 10)
    /// # ;
    /// ```
    pub fn priority(mut self, topic: impl Into<String>, weight: u32) -> Self {
        self.settings.priorities.insert(topic.into(), weight);
        self
    }

    /// The most attempts that this consumer starts per second, retries included. In a batch each
    /// record counts. By default there is no limit.
    pub fn rate_limit(mut self, per_second: u32) -> Self {
        self.settings.limits.rate = Some(per_second);
        self
    }

    /// The bytes to hold: a quarter for fetched batches, and the rest for unfinished records and
    /// their outputs. Each partition has a minimum, and a busy one can use most of it. The default is 256 MiB.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.settings.limits.memory_budget = bytes;
        self
    }

    /// The level of each attempt's `process` span. By default a first attempt's is DEBUG, because a span
    /// costs more than the rest of a record's way. A retry's is INFO, and with the feature `opentelemetry`
    /// every attempt's is.
    ///
    /// ```
    /// # lowmark::Consumer::builder("localhost:9092", "billing")
    /// .span_level(lowmark::Level::INFO)
    /// # ;
    /// ```
    pub fn span_level(mut self, level: Level) -> Self {
        self.settings.span_levels = SpanLevels { first_attempt: level, retry: level };
        self
    }
}

/// # Failures
///
/// By default a failed record is retried for ever, and a permanent failure stops the consumer.
impl Builder {
    /// The wait before a retry: `first`, doubling up to `cap`, less a random part of up to half.
    /// The default is 100 ms up to 30 s.
    pub fn backoff(mut self, first: Duration, cap: Duration) -> Self {
        self.settings.policy.backoff = Backoff { first: bounded(first), cap: bounded(cap) };
        self
    }

    /// Treats a record's failure as permanent once it has failed so often. The failure of a whole batch
    /// is no record's own: at this limit the batch is halved. Nor is a failure in an overload or an outage.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.policy.max_attempts = Some(attempts);
        self
    }

    /// Drops a handler's future after this long, and counts a failure. A handler that blocks its
    /// thread cannot be dropped until it returns.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.settings.handler_timeout = Some(bounded(timeout));
        self
    }

    /// Writes records that fail permanently to a topic, and goes on. It takes the topic's name, or
    /// a [`DeadLetter`].
    pub fn dead_letter(mut self, topic: impl Into<DeadLetter>) -> Self {
        self.settings.dead_letter = Some(topic.into());
        self.settings.policy.give_up = Decision::DeadLetter;
        self
    }

    /// Counts records that fail permanently as finished, and goes on. Of this and
    /// [`dead_letter`](Self::dead_letter), the later call decides.
    pub fn skip_failed(mut self) -> Self {
        self.settings.policy.give_up = Decision::Skip;
        self
    }

    /// Decides about each failure that is neither fatal nor a deferral. The third argument is what the other settings
    /// would decide. It must be quick.
    ///
    /// When a batch fails as a whole, it is asked about each record, and an answer that would give one up
    /// halves the batch instead. Once a record is alone, or is named in
    /// [`FailedRecords`](crate::FailedRecords), `attempt()` here counts only its own failures.
    ///
    /// ```
    /// # use lowmark::{Consumer, Decision};
    /// # Consumer::builder("localhost:9092", "billing")
    /// .on_failure(|record, failure, decision| {
    ///     if failure.is_timeout() && record.attempt() >= 3 { Decision::Skip } else { decision }
    /// })
    /// # ;
    /// ```
    pub fn on_failure(
        mut self,
        decide: impl Fn(&Record, &Failure, Decision) -> Decision + Send + Sync + 'static,
    ) -> Self {
        self.callbacks.on_failure = Some(Box::new(decide));
        self
    }
}

/// # Commits
impl Builder {
    /// The time between background commits. The default is 1 s, or 100 ms with
    /// [`Output::exactly_once`](crate::Output::exactly_once).
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.settings.has_commit_interval = true;
        self.settings.member.commit_interval = Some(bounded(interval));
        self
    }

    /// Turns the commit timer off. Progress is then committed by
    /// [`Control::commit`](crate::Control::commit), in a revoke, and at shutdown.
    pub fn manual_commits(mut self) -> Self {
        self.settings.member.commit_interval = None;
        self
    }

    /// The most bytes of a checkpoint. The default is 4,096, as is that of the broker's
    /// `offset.metadata.max.bytes`. lowmark finds a lower limit of the broker's by itself.
    pub fn checkpoint_limit(mut self, bytes: usize) -> Self {
        self.settings.member.checkpoint_limit = bytes;
        self
    }

    /// Keeps offsets in a store of your own. A partition starts from what the store has, or else
    /// from the group's commit. Each commit goes to the store and then to Kafka, for lag tools.
    ///
    /// ```
    /// # use lowmark::{Consumer, MemoryStore};
    /// # Consumer::builder("localhost:9092", "billing")
    /// .offset_store(MemoryStore::new())
    /// # ;
    /// ```
    pub fn offset_store(mut self, store: impl OffsetStore) -> Self {
        self.callbacks.offset_store = Some(Arc::new(Plain(store)));
        self
    }

    /// Gets the result of every commit, in order. It is called by the `run` future, and should be
    /// quick.
    pub fn on_commit(
        mut self,
        report: impl FnMut(Result<Committed, Error>) + Send + 'static,
    ) -> Self {
        self.callbacks.on_commit = Some(Box::new(report));
        self
    }
}

/// # Starting, rebalancing and stopping
impl Builder {
    /// Runs before the first record of new partitions. If it fails, the consumer stops.
    ///
    /// ```
    /// use lowmark::{Assigned, Consumer, Revoked};
    ///
    /// let builder = Consumer::builder("localhost:9092", "billing")
    ///     .on_assign(async |assigned: Assigned| {
    ///         println!("warming the cache for {:?}", assigned.partitions);
    ///         Ok(())
    ///     })
    ///     .on_revoke(async |revoked: Revoked| {
    ///         println!("dropping the cache for {:?}", revoked.partitions);
    ///         Ok(())
    ///     });
    /// ```
    pub fn on_assign<F, Fut>(mut self, hook: F) -> Self
    where
        F: AsyncFn(Assigned) -> Result<(), Failure> + FnOnce(Assigned) -> Fut,
        F: Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        self.callbacks.on_assign = Some(callback(hook));
        self
    }

    /// Runs when partitions go, also at shutdown: after their drain and before their last commit.
    /// If it fails, that commit is left out and the consumer stops.
    ///
    /// It also runs when a partition stays and its records may run again: after a seek, a truncation, or a
    /// transaction whose result is unknown. `on_assign` then follows.
    pub fn on_revoke<F, Fut>(mut self, hook: F) -> Self
    where
        F: AsyncFn(Revoked) -> Result<(), Failure> + FnOnce(Revoked) -> Fut,
        F: Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        self.callbacks.on_revoke = Some(callback(hook));
        self
    }

    /// How long `on_assign`, `on_revoke`, `oauth_token` and a store's load or save may take. The
    /// default is 30 s, or what `max.poll.interval.ms` leaves. In a shutdown, `on_revoke` must also end within the drain timeout plus half
    /// the close timeout.
    pub fn hook_timeout(mut self, timeout: Duration) -> Self {
        self.settings.has_hook_timeout = true;
        self.settings.member.hook_timeout = bounded(timeout);
        self
    }

    /// How long `run` waits for a broker to answer and for the named topics to exist, before it
    /// returns an error. The default is 30 s. Later outages are waited out.
    pub fn startup_timeout(mut self, timeout: Duration) -> Self {
        self.settings.startup_timeout = bounded(timeout);
        self
    }

    /// How long running records get to finish in a revoke or a shutdown, before they are aborted.
    /// The default is 10 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.member.drain_timeout = bounded(timeout);
        self
    }

    /// How long the last commit, and in a shutdown leaving the group, may take. The default is 5 s.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.settings.member.close_timeout = bounded(timeout);
        self
    }

    /// Shuts down when a future completes, whatever its output. Repeat it for more.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.callbacks.shutdown_on.push(signal.map(drop).boxed());
        self
    }

    /// Checks the settings, and makes the consumer. It uses no network and needs no runtime.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the setting and the reason.
    pub fn build(mut self) -> Result<Consumer, Error> {
        let clients = self.settings.check(&self.callbacks)?;
        Ok(Consumer::new(self.settings, self.callbacks, clients))
    }
}

/// It leaves out the values of properties, which may be secrets.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.settings).finish()
    }
}
