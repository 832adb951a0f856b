//! The driver thread. It owns the client and the deadlines, so that neither membership nor commits
//! depend on the handlers or on the runtime.

mod actions;
mod lookups;
mod reading;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use lowmark_core::{Event, Owner, State};
use lowmark_kafka::{Cause, Connector, Consumer, ConsumerConfig, GroupEvent, Lookup};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};

use self::lookups::Lookups;
use crate::dead_letter::Post;
use crate::hooks::Callback;
use crate::metrics::{self, Count, Publisher};
use crate::problems::Source;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::{Assigned, Error, ErrorKind, Failure, Revoked};

/// What the driver is given.
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) config: ConsumerConfig,
    pub(crate) connector: Arc<Connector>,
    pub(crate) on_assign: Option<Callback<Assigned>>,
    pub(crate) on_revoke: Option<Callback<Revoked>>,
    pub(crate) runtime: Handle,
    /// Tasks that last until the client has closed.
    pub(crate) tasks: JoinSet<()>,
    pub(crate) post: Option<Arc<Post>>,
}

struct Driver<'a> {
    shared: &'a Arc<Shared>,
    plan: &'a Plan,
    consumer: Consumer,
    lookups: Lookups,
    /// Until the cluster has answered: when to give up.
    start_by: Option<Instant>,
    /// What the member has yet to hear.
    events: Vec<Event>,
    /// The ownerships that may have both records and room.
    readable: BTreeSet<Owner>,
    hook: Option<AbortHandle>,
    commit_sent: Option<Instant>,
    publisher: Publisher,
    close_by: Option<Instant>,
}

pub(crate) fn spawn(shared: Arc<Shared>, mut plan: Plan) -> Result<(), Error> {
    let run = move || {
        shared.driver.get_or_init(thread::current);
        let driven = catch_unwind(AssertUnwindSafe(|| drive(&shared, &plan)));
        let panicked = |panic| {
            Error::new(ErrorKind::Client, format!("the driver {}", Failure::panicked(panic)))
        };
        if let Err(error) = driven.map_err(panicked).flatten() {
            shared.fail(error);
            shared.with(|core| core.member.handle(Event::Abandon, Instant::now()));
            shared.interrupt();
        }
        plan.tasks.abort_all();
        if let Some(post) = &plan.post {
            post.close();
        }
        drop(plan);
        shared.mark_stopped();
    };
    let thread = thread::Builder::new().name("lowmark-driver".to_owned()).spawn(run);
    thread.map(drop).map_err(|error| Error::new(ErrorKind::Client, error))
}

fn drive(shared: &Arc<Shared>, plan: &Plan) -> Result<(), Error> {
    let consumer = Consumer::new(&plan.connector, &plan.config).map_err(Error::client)?;
    let lookup = Lookup::new(&consumer, plan.connector.clone(), &plan.config);
    // A topic that the subscription may create need not exist before it.
    let creates = plan.settings.properties.get("allow.auto.create.topics") == Some("true");
    let required = if creates { Vec::new() } else { plan.settings.sources.named() };
    let mut driver = Driver {
        shared,
        plan,
        consumer,
        lookups: Lookups::spawn(lookup, required, shared.clone())?,
        start_by: Some(Instant::now() + plan.settings.startup_timeout),
        events: Vec::new(),
        readable: BTreeSet::new(),
        hook: None,
        commit_sent: None,
        publisher: Publisher::default(),
        close_by: None,
    };
    let close_by = driver.run();
    driver.publish();
    // If the cluster is out of reach, a lookup may be stuck, and is left to end by itself.
    if driver.consumer.close(close_by) && driver.start_by.is_none() {
        driver.lookups.join();
    }
    Ok(())
}

impl Driver<'_> {
    /// Returns the deadline for closing the client.
    fn run(&mut self) -> Instant {
        let longest_park = self.plan.config.max_poll_interval() / 4;
        let mut publish_at = Instant::now();
        loop {
            self.start();
            while let Some(event) = self.consumer.poll() {
                self.hear(event);
            }
            let (actions, timeout) = self.shared.with(|core| {
                let now = Instant::now();
                for event in self.events.drain(..).chain(core.inbox.drain(..)) {
                    core.member.handle(event, now);
                }
                core.member.tick(now);
                self.readable.extend(core.member.pipeline.take_roomy());
                (Vec::from_iter(std::iter::from_fn(|| core.member.poll())), core.member.timeout())
            });
            actions.into_iter().for_each(|action| self.act(action));
            if let Some(close_by) = self.close_by {
                return close_by;
            }
            self.read();

            let now = Instant::now();
            if publish_at <= now {
                publish_at = now + metrics::PERIOD;
                self.publish();
                self.notice_silent_join();
            }
            if self.events.is_empty() && self.readable.is_empty() {
                let wake_at =
                    [timeout, self.start_by].into_iter().flatten().fold(publish_at, Instant::min);
                thread::park_timeout(wake_at.saturating_duration_since(now).min(longest_park));
            }
        }
    }

    /// Joins the group once the cluster has answered, or gives up at the start-up deadline.
    fn start(&mut self) {
        let Some(start_by) = self.start_by else { return };
        let Settings { sources, brokers, startup_timeout, .. } = &self.plan.settings;
        match self.lookups.readiness() {
            Ok(()) if sources.fixed.is_empty() => {
                if let Err(error) = self.consumer.subscribe(&sources.subscription()) {
                    let message =
                        format!("cannot subscribe to {:?}: {error}", sources.subscription());
                    self.shared.fail(Error::new(ErrorKind::Config, message));
                }
            }
            Ok(()) => self.events.push(Event::Assigned(sources.fixed.clone())),
            Err(Some(error)) if matches!(error.cause, Cause::Refused | Cause::Config) => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) if Instant::now() < start_by => return,
            Err(Some(error)) if error.cause == Cause::Missing => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) => {
                let mut message = format!(
                    "no answer from {brokers:?} within {startup_timeout:?} \
                     (are the address and security.protocol right?)"
                );
                if let Some(problem) = self.shared.problems.list().first() {
                    message = format!("{message}: {problem}");
                }
                return self.shared.fail(Error::new(ErrorKind::Unreachable, message));
            }
        }
        self.start_by = None;
    }

    /// Under `group.protocol=consumer` the client reports no first assignment that is empty.
    fn notice_silent_join(&mut self) {
        if self.is_starting() && self.consumer.has_member_epoch() {
            self.events.push(Event::Joined);
        }
    }

    fn is_starting(&self) -> bool {
        self.shared.core.lock().member.state() == State::Starting
    }

    fn hear(&mut self, event: GroupEvent) {
        let group = &self.shared.group;
        match event {
            GroupEvent::Assigned(partitions) => {
                tracing::info!(target: "lowmark", group, "assigned: {}", names(&partitions));
                self.shared.meters.count(Count::Rebalances, 1);
                self.events.push(Event::Assigned(partitions));
            }
            GroupEvent::Revoked { partitions, lost } => {
                if lost {
                    tracing::warn!(target: "lowmark", group, "lost: {}", names(&partitions));
                } else {
                    tracing::info!(target: "lowmark", group, "revoked: {}", names(&partitions));
                }
                self.events.push(Event::Revoked { partitions, lost });
            }
            GroupEvent::Committed(result) => {
                if let Some(sent) = self.commit_sent.take() {
                    self.shared.meters.time_commit(sent.elapsed());
                }
                self.events.push(Event::Committed(result));
            }
            GroupEvent::Error(error) => self.trouble(error),
        }
    }

    /// A consumer that has been running waits out a refusal, which a rotation of credentials or
    /// permissions can cause. One that is starting reports it.
    fn trouble(&mut self, error: lowmark_kafka::Error) {
        match error.cause {
            Cause::Fatal => self.shared.fail(Error::client(error)),
            Cause::Refused | Cause::Config if self.is_starting() => {
                self.shared.fail(Error::client(error))
            }
            _ => self.shared.problems.set(Source::Client, error.message),
        }
    }

    fn publish(&mut self) {
        let totals = self.shared.core.lock().member.pipeline.counters();
        self.publisher.publish(&self.shared.meters, &self.shared.status(), totals);
    }
}

fn names(partitions: &[crate::TopicPartition]) -> String {
    let names: Vec<_> = partitions.iter().map(ToString::to_string).collect();
    if names.is_empty() { "nothing".to_owned() } else { names.join(" ") }
}
