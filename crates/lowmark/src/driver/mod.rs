//! The driver thread. It owns the clients and the deadlines, so that neither membership nor commits
//! depend on the handlers or on the runtime. It makes no decision of its own: it carries reports to
//! the core, and carries out the core's actions.

mod actions;
mod bypass;
mod decoding;
mod downstream;
mod group;
mod lookups;
mod matching;
mod read_queue;
mod reading;
mod reports;
mod stalls;
mod store_tasks;
mod trace;
mod unassigned;
mod waits;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Instant, SystemTime};

use lowmark_core::{Event, LONGEST_WAIT, Member, Membership};
use lowmark_kafka::{Connector, ConsumerConfig, GroupClient, LookupClient};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};

use self::bypass::Bypass;
use self::downstream::DownstreamReporter;
use self::lookups::Lookups;
use self::matching::MatchingTopics;
use self::reading::Reading;
use self::reports::Reporter;
use self::stalls::StallReporter;
use self::store_tasks::StoreTasks;
use self::trace::BackPressureTrace;
use self::unassigned::UnassignedPartitions;
use crate::dead_letter::DeadLetterWriter;
use crate::fetcher::FetcherSetup;
use crate::hooks::Callback;
use crate::lanes::LaneBy;
use crate::metrics::{self, Publisher};
use crate::output::OutputWriter;
use crate::patterns::TopicPatterns;
use crate::problems::Source;
use crate::settings::{Settings, Sources};
use crate::shared::Shared;
use crate::store::StoreClient;
use crate::worker::Settler;
use crate::{Assigned, Error, ErrorKind, Failure, Revoked, TopicPartition};

/// What the driver is given.
pub(crate) struct DriverSetup {
    pub(crate) settler: Arc<Settler>,
    pub(crate) settings: Settings,
    pub(crate) config: ConsumerConfig,
    pub(crate) fetcher: FetcherSetup,
    pub(crate) patterns: TopicPatterns,
    pub(crate) connector: Arc<Connector>,
    pub(crate) on_assign: Option<Callback<Assigned>>,
    pub(crate) on_revoke: Option<Callback<Revoked>>,
    pub(crate) lane_by: Option<LaneBy>,
    pub(crate) runtime: Handle,
    /// Tasks that last until the client has closed.
    pub(crate) tasks: JoinSet<()>,
    pub(crate) dead_letters: Option<Arc<DeadLetterWriter>>,
    pub(crate) outputs: Option<OutputWriter>,
    pub(crate) store: Option<Arc<StoreClient>>,
}

struct Driver<'a> {
    shared: &'a Arc<Shared>,
    setup: &'a DriverSetup,
    member: &'a mut Member,
    client: GroupClient,
    membership: Membership,
    reading: Reading<'a>,
    reporter: Reporter<'a>,
    lookups: Lookups,
    store_tasks: StoreTasks,
    /// Set until the cluster has answered: when to give up.
    start_by: Option<Instant>,
    /// The topics that the client is subscribed to.
    subscribed: Vec<String>,
    /// The partitions that were revoked since the last assignment, for that one's line in the log.
    revoked: BTreeSet<TopicPartition>,
    /// The client's unanswered heartbeats, when the group was last asked about them.
    unanswered_heartbeats: u64,
    /// Present while a rebalance blocks the client's connection.
    bypass: Option<Bypass>,
    /// The events that the member has not been given yet.
    events: Vec<Event>,
    hook: Option<AbortHandle>,
    commit_sent: Option<Instant>,
    publisher: Publisher,
    back_pressure: BackPressureTrace,
    stalls: StallReporter,
    downstream: DownstreamReporter,
    close_by: Option<Instant>,
}

pub(crate) fn spawn(
    shared: Arc<Shared>,
    mut member: Member,
    mut setup: DriverSetup,
) -> Result<(), Error> {
    let run = move || {
        shared.driver.get_or_init(thread::current);
        let driven = catch_unwind(AssertUnwindSafe(|| drive(&shared, &mut member, &setup)));
        let panicked = |panic| {
            Error::new(ErrorKind::Client, format!("the driver {}", Failure::panicked(panic)))
        };
        if let Err(error) = driven.map_err(panicked).flatten() {
            shared.fail(error);
            member.handle(Event::Abandon, Instant::now());
            shared.publish(&member);
            shared.interrupt();
        }
        setup.tasks.abort_all();
        if let Some(dead_letters) = &setup.dead_letters {
            dead_letters.close();
        }
        setup.outputs.take().into_iter().for_each(OutputWriter::close);
        drop(setup);
        tracing::info!(target: "lowmark", group = shared.group, "stopped");
        shared.mark_stopped();
    };
    let thread = thread::Builder::new().name("lowmark-driver".to_owned()).spawn(run);
    thread.map(drop).map_err(|error| Error::new(ErrorKind::Client, error))
}

/// Makes a group client, and a lookup thread that shares its connections.
fn connect(
    shared: &Arc<Shared>,
    setup: &DriverSetup,
    required: Vec<TopicPartition>,
) -> Result<(GroupClient, Lookups), Error> {
    let DriverSetup { connector, config, settings, .. } = setup;
    let client = GroupClient::new(connector, config).map_err(Error::client)?;
    let search = Box::new(setup.fetcher.clone());
    let lookup = LookupClient::new(&client, config, search, settings.sources.fixed.is_empty());
    let period = config.metadata_refresh_interval().unwrap_or(LONGEST_WAIT);
    let matching = MatchingTopics::new(setup.patterns.clone(), period);
    let unassigned = UnassignedPartitions::default();
    Ok((client, Lookups::spawn(lookup, required, (unassigned, matching), shared.clone())?))
}

fn drive(shared: &Arc<Shared>, member: &mut Member, setup: &DriverSetup) -> Result<(), Error> {
    // The span puts the group's name on the DEBUG lines of the core and of the fetcher.
    let _span = tracing::debug_span!(target: "lowmark", "driver", group = shared.group).entered();
    // A topic that the subscription may create need not exist before it.
    let creates = setup.settings.properties.get("allow.auto.create.topics") == Some("true");
    let required = if creates { Vec::new() } else { setup.settings.sources.named() };
    let (client, lookups) = connect(shared, setup, required)?;
    let mut driver = Driver {
        shared,
        setup,
        member,
        client,
        membership: Membership::new(setup.config.has_consumer_protocol()),
        reading: Reading::new(shared, setup)?,
        reporter: Reporter::new(shared, setup),
        lookups,
        store_tasks: StoreTasks::default(),
        subscribed: Vec::new(),
        revoked: BTreeSet::new(),
        unanswered_heartbeats: 0,
        bypass: None,
        start_by: Some(Instant::now() + setup.settings.startup_timeout),
        events: Vec::new(),
        hook: None,
        commit_sent: None,
        publisher: Publisher::default(),
        back_pressure: BackPressureTrace::default(),
        stalls: StallReporter::default(),
        downstream: DownstreamReporter::default(),
        close_by: None,
    };
    let (group, version) = (&shared.group, env!("CARGO_PKG_VERSION"));
    let sources = describe(&setup.settings.sources);
    tracing::info!(target: "lowmark", group, version, "started: reading {sources}");
    let close_by = driver.run()?;
    shared.fetcher_memory.store(0, Ordering::Relaxed);
    shared.problems.clear(Source::Fetch);
    shared.problems.clear(Source::Coordinator);
    driver.publish_figures();
    driver.store_tasks = StoreTasks::default();
    // If the cluster is out of reach, a lookup may be stuck. It is then left to end by itself.
    if driver.leave_group(close_by) && driver.start_by.is_none() {
        driver.lookups.join();
    }
    Ok(())
}

fn describe(Sources { topics, patterns, fixed }: &Sources) -> String {
    let patterns = patterns.iter().map(|pattern| format!("the topics that match {pattern:?}"));
    let all = topics.iter().cloned().chain(patterns).chain(fixed.iter().map(ToString::to_string));
    Vec::from_iter(all).join(", ")
}

impl Driver<'_> {
    /// Runs until the member has closed. Returns the deadline for leaving the group.
    fn run(&mut self) -> Result<Instant, Error> {
        let longest_park = self.setup.config.max_poll_interval() / 4;
        let mut publish_at = Instant::now();
        loop {
            self.start();
            self.poll_client();
            self.locate_loaded();
            let timeout = self.step_member();
            if let Some(close_by) = self.close_by {
                return Ok(close_by);
            }
            let bypass_at = self.bypass_blocked_commit();
            self.replace_client_if_due()?;
            self.reading.read(self.member);

            let now = Instant::now();
            if publish_at <= now {
                publish_at = now + metrics::PERIOD;
                self.shared.beat.advance();
                self.publish_figures();
                self.reading.fetcher().close_if_unused();
                self.observe_session();
                self.follow_patterns();
                self.renew_certificates();
                self.check_assignments();
                self.show_waits();
            }
            self.take_membership_events();
            if self.events.is_empty() {
                let timeouts = [timeout, self.reading.timeout(now), self.start_by, bypass_at];
                let wake_at = timeouts.into_iter().flatten().fold(publish_at, Instant::min);
                thread::park_timeout(wake_at.saturating_duration_since(now).min(longest_park));
            }
        }
    }

    /// Gives the member its events and the time, and carries out its actions. Returns when the
    /// member is next due.
    fn step_member(&mut self) -> Option<Instant> {
        // A commit that was asked for before an event must go before it. So the requests are taken after
        // the inbox, and handled before it.
        let mut inbox = std::mem::take(&mut *self.shared.inbox.lock());
        self.events.extend(self.shared.commits.take_events(self.member));
        self.events.append(&mut inbox);
        self.events.iter().for_each(trace::event);
        let has_events = !self.events.is_empty();
        // Read first, the wall clock can only seem behind, so that no delay ends early.
        let (wall, now) = (SystemTime::now(), Instant::now());
        self.shared.pipeline.set_clock(now, wall);
        self.events.drain(..).for_each(|event| self.member.handle(event, now));
        self.member.tick(now);
        self.reading.resume();
        let actions = Vec::from_iter(std::iter::from_fn(|| self.member.poll()));
        let timeout = self.member.timeout();
        if has_events || !actions.is_empty() {
            self.shared.publish(self.member);
        }
        for action in actions {
            trace::action(&action);
            self.act(action);
        }
        self.take_membership_events();
        timeout
    }

    fn publish_figures(&mut self) {
        self.shared.publish(self.member);
        self.shared.pipeline.sample_running(Instant::now());
        let (usage, totals) = (self.shared.usage(), self.shared.pipeline.counters());
        if let Some(output) = self.shared.output_status(&usage) {
            self.publisher.publish_output(&self.shared.meters, output);
        }
        let partitions = self.shared.assignment().views();
        self.back_pressure.trace(&partitions);
        let now = Instant::now();
        self.stalls.observe(self.shared, &partitions, now);
        self.downstream.observe_throttle(self.shared, &usage, now);
        if self.setup.settings.handler_timeout.is_none() {
            self.downstream.observe_attempts(self.shared, &usage, totals, &partitions, now);
        }
        self.publisher.publish(&self.shared.meters, usage, totals, partitions);
    }
}
