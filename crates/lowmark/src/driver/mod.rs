//! The driver thread. It owns the client and the deadlines, so that neither membership nor commits
//! depend on the handlers or on the runtime.

mod actions;
mod joining;
mod keeping;
mod lookups;
mod overlooked;
mod reading;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use lowmark_core::{Event, Owner};
use lowmark_kafka::{Connector, Consumer, ConsumerConfig, GroupEvent, Lookup};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};

use self::joining::Session;
use self::keeping::Errands;
use self::lookups::Lookups;
use self::overlooked::Overlooked;
use crate::hooks::Callback;
use crate::metrics::{self, Count, Publisher};
use crate::post::Post;
use crate::problems::Source;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::store::Keeper;
use crate::{Assigned, Error, ErrorKind, Failure, Revoked, TopicPartition};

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
    pub(crate) keeper: Option<Arc<Keeper>>,
}

struct Driver<'a> {
    shared: &'a Arc<Shared>,
    plan: &'a Plan,
    consumer: Consumer,
    lookups: Lookups,
    errands: Errands,
    /// Until the cluster has answered: when to give up.
    start_by: Option<Instant>,
    /// Once the client is dead, and another may help: when to make that.
    replace_at: Option<Instant>,
    session: Session,
    /// The partitions without a member for which it last made the group rebalance.
    rejoined_for: Vec<TopicPartition>,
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

fn connect(
    shared: &Arc<Shared>,
    plan: &Plan,
    required: Vec<TopicPartition>,
) -> Result<(Consumer, Lookups), Error> {
    let consumer = Consumer::new(&plan.connector, &plan.config).map_err(Error::client)?;
    let lookup = Lookup::new(&consumer, plan.connector.clone(), &plan.config);
    Ok((consumer, Lookups::spawn(lookup, required, Overlooked::new(plan), shared.clone())?))
}

fn drive(shared: &Arc<Shared>, plan: &Plan) -> Result<(), Error> {
    // A topic that the subscription may create need not exist before it.
    let creates = plan.settings.properties.get("allow.auto.create.topics") == Some("true");
    let required = if creates { Vec::new() } else { plan.settings.sources.named() };
    let (consumer, lookups) = connect(shared, plan, required)?;
    let mut driver = Driver {
        shared,
        plan,
        consumer,
        lookups,
        errands: Errands::default(),
        replace_at: None,
        session: Session::default(),
        rejoined_for: Vec::new(),
        start_by: Some(Instant::now() + plan.settings.startup_timeout),
        events: Vec::new(),
        readable: BTreeSet::new(),
        hook: None,
        commit_sent: None,
        publisher: Publisher::default(),
        close_by: None,
    };
    let close_by = driver.run()?;
    driver.publish();
    drop(driver.errands);
    // If the cluster is out of reach, a lookup may be stuck, and is left to end by itself.
    if driver.consumer.close(close_by) && driver.start_by.is_none() {
        driver.lookups.join();
    }
    Ok(())
}

impl Driver<'_> {
    /// Returns the deadline for closing the client.
    fn run(&mut self) -> Result<Instant, Error> {
        let longest_park = self.plan.config.max_poll_interval() / 4;
        let mut publish_at = Instant::now();
        loop {
            self.start();
            self.listen();
            self.pass_on_loaded();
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
                return Ok(close_by);
            }
            self.replace_client()?;
            self.read();

            let now = Instant::now();
            if publish_at <= now {
                publish_at = now + metrics::PERIOD;
                self.publish();
                self.notice_silent_join();
                self.session.observe(self.consumer.member_id());
                self.consumer.shelve_unread();
                self.rejoin_for_overlooked();
            }
            if self.events.is_empty() && self.readable.is_empty() {
                let wake_at =
                    [timeout, self.start_by].into_iter().flatten().fold(publish_at, Instant::min);
                thread::park_timeout(wake_at.saturating_duration_since(now).min(longest_park));
            }
        }
    }

    fn listen(&mut self) {
        while let Some(event) = self.consumer.poll() {
            self.hear(event);
        }
    }

    fn hear(&mut self, event: GroupEvent) {
        let group = &self.shared.group;
        match event {
            GroupEvent::Assigned(partitions) => {
                self.session.observe(self.consumer.member_id());
                self.session.joined();
                self.lookups.overlooked.assigned();
                self.shared.problems.clear(Source::Group);
                if let Err(error) = self.plan.settings.check_not_dead_letters(&partitions) {
                    self.shared.fail(error);
                }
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

    fn publish(&mut self) {
        let totals = self.shared.core.lock().member.pipeline.counters();
        self.publisher.publish(&self.shared.meters, &self.shared.status(), totals);
    }
}

fn names(partitions: &[TopicPartition]) -> String {
    let names: Vec<_> = partitions.iter().map(ToString::to_string).collect();
    if names.is_empty() { "nothing".to_owned() } else { names.join(" ") }
}
