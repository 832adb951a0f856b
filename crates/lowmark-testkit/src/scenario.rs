//! One scenario's broker, topic, group and ledger.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lowmark::{Builder, Consumer, Order};
use lowmark_kafka::EmbeddedBroker;
use rdkafka::Message;
use tokio::runtime::{self, Handle};

use crate::ledger::lane;
use crate::observer::{ObservedCommit, Observer};
use crate::{
    Admin, Entry, Guarantee, Input, Ledger, Link, Log, Member, Recorder, TICK, Traffic, check,
    shared_brokers, until_eq,
};

/// Where a scenario runs.
pub enum Broker {
    /// An embedded broker of its own.
    Embedded(EmbeddedBroker),
    /// Apache Kafka at this address.
    Kafka(String),
}

impl Broker {
    /// Starts an embedded broker.
    pub fn embedded() -> Self {
        Self::Embedded(EmbeddedBroker::start().expect("the embedded broker starts"))
    }

    /// The Apache Kafka that this process's tests share.
    pub fn shared_kafka() -> Self {
        Self::Kafka(shared_brokers())
    }
}

/// The folder of the ledger and the workers' logs, which a failure leaves behind.
struct ArtifactFolder(tempfile::TempDir);

impl Drop for ArtifactFolder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("the ledger is in {}", self.0.path().display());
        }
    }
}

/// What a scenario works with. Its methods block, and panic if they fail. Those that take a
/// partition's number mean [`topic`](Self::topic).
pub struct Scenario {
    /// The brokers' addresses.
    pub brokers: String,
    /// A group that nothing else uses.
    pub group: String,
    /// A topic's name that nothing else uses.
    pub topic: String,
    /// Plain clients.
    pub admin: Admin,
    /// The history so far.
    pub ledger: Ledger,
    observer: Observer,
    runtime: Handle,
    order: Cell<Order>,
    /// The brokers, as the members reach them.
    route: RefCell<String>,
    members: Cell<u32>,
    disabled_checkers: RefCell<Vec<Guarantee>>,
    broker: Broker,
}

impl Scenario {
    /// Runs a scenario, and then every checker that it has not disabled.
    pub fn run(broker: Broker, scenario: impl FnOnce(&Self)) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        crate::logs::capture();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros();
        let id = format!("{now:x}-{}-", COUNT.fetch_add(1, Ordering::Relaxed));
        let brokers = match &broker {
            Broker::Embedded(embedded) => embedded.address(),
            Broker::Kafka(brokers) => brokers.clone(),
        };
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let artifacts =
            ArtifactFolder(tempfile::Builder::new().prefix("lowmark-test-").tempdir().unwrap());
        let ledger = Ledger::open(&artifacts.0.path().join("ledger.jsonl")).unwrap();
        let admin = Admin::new(&brokers);
        let group = format!("lowmark-test-{id}group");
        let this = Self {
            observer: Observer::start(admin.clone(), group.clone(), ledger.clone()),
            topic: format!("lowmark-test-{id}topic"),
            runtime: runtime.handle().clone(),
            order: Cell::default(),
            route: brokers.clone().into(),
            members: Cell::default(),
            disabled_checkers: RefCell::default(),
            brokers,
            group,
            admin,
            ledger,
            broker,
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| scenario(&this)));
        // A handler that blocks must not keep a failed test from ending.
        runtime.shutdown_background();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));

        this.observer.poll();
        let mut violations = check(&this.ledger.entries());
        violations
            .retain(|violation| !this.disabled_checkers.borrow().contains(&violation.guarantee));
        let count = violations.len();
        violations.truncate(10);
        assert!(count == 0, "{count} violations, first: {violations:#?}");
    }

    /// Turns a checker off, for the reason given.
    pub fn disable_checker(&self, guarantee: Guarantee, _reason: &str) {
        self.disabled_checkers.borrow_mut().push(guarantee);
    }

    /// Tells the no-stall checker that the members' settings hold a record back for up to this long: a
    /// delay, a batch's linger, or a rate of less than one record a second.
    pub fn allow_wait(&self, wait: Duration) {
        self.ledger.add([Entry::MayWait { ticks: wait.div_duration_f64(TICK).ceil() as u64 }]);
    }

    /// Sets the order, in place of key order. Call it before writing.
    pub fn set_order(&self, order: Order) {
        self.order.set(order);
    }

    /// Makes the members that start from now on connect through a link, and returns their traffic.
    /// Their `client.id` is the group's name.
    pub fn route(&self, link: &Link) -> Traffic {
        self.route_to(link.brokers());
        link.watch(&self.group)
    }

    /// Makes the members that start from now on connect to other listeners than the plain clients.
    pub fn route_to(&self, brokers: String) {
        self.route.replace(brokers);
    }

    /// The brokers, as the members reach them.
    pub fn member_brokers(&self) -> String {
        self.route.borrow().clone()
    }

    /// The embedded broker, for a scenario that runs only there.
    pub fn embedded(&self) -> &EmbeddedBroker {
        match &self.broker {
            Broker::Embedded(embedded) => embedded,
            Broker::Kafka(_) => panic!("this scenario needs the embedded broker"),
        }
    }

    /// The runtime that the members run on.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Creates the scenario's topic.
    pub fn create(&self, partitions: i32) {
        self.create_topic(&self.topic, partitions, &[]);
    }

    /// Creates a topic, and watches the group's commits for it. Only Kafka takes settings.
    pub fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        match &self.broker {
            Broker::Embedded(embedded) => embedded.create_topic(name, partitions).unwrap(),
            Broker::Kafka(_) => self.admin.create_topic(name, partitions, settings).unwrap(),
        }
        self.observer.add(name, partitions);
    }

    /// Raises the number of the topic's partitions.
    pub fn grow(&self, partitions: i32) {
        self.admin.grow_topic(&self.topic, partitions).unwrap();
        self.watch(partitions);
    }

    /// Writes `count` records without keys to a partition.
    pub fn fill(&self, partition: i32, count: usize) {
        self.write(std::iter::repeat_n(Input::to(partition), count));
    }

    /// Writes records.
    pub fn write(&self, inputs: impl IntoIterator<Item = Input>) {
        self.write_to(&self.topic, inputs, &[], None);
    }

    /// Writes records as [`Admin::write`] does, and expects them to run unless they are aborted.
    pub fn write_to(
        &self,
        topic: &str,
        inputs: impl IntoIterator<Item = Input>,
        properties: &[(&str, &str)],
        transaction: Option<bool>,
    ) {
        let written = self.admin.write(topic, inputs, properties, transaction).unwrap();
        let visible = written.into_iter().filter(|_| transaction != Some(false));
        self.ledger.add(visible.map(|(partition, offset, key)| {
            let lane = lane(self.order.get(), key.as_deref());
            Entry::Written { log: Log::new(topic, partition), offset, lane }
        }));
    }

    /// Reads a partition with a plain consumer, and tells the checkers that every record in it must
    /// have run. Use it when the producer cannot know which writes succeeded. Returns the count.
    pub fn expect_log_contents(&self, partition: i32) -> usize {
        let records = self.admin.read(&self.topic, partition).unwrap();
        self.ledger.add(records.iter().map(|record| Entry::Written {
            log: Log::new(&self.topic, partition),
            offset: record.offset(),
            lane: lane(self.order.get(), record.key()),
        }));
        records.len()
    }

    /// Watches the commits of partitions that the topic has, or will have.
    pub fn watch(&self, partitions: i32) {
        self.observer.add(&self.topic, partitions);
    }

    /// Commits as an earlier consumer would have. The records before the offset need not run.
    pub fn seed_commit(&self, partition: i32, offset: i64, metadata: &str) {
        self.exempt(partition, 0..offset);
        self.admin.commit(&self.group, &self.topic, partition, offset, metadata).unwrap();
    }

    /// Tells the checkers that these offsets need not run.
    pub fn exempt(&self, partition: i32, offsets: Range<i64>) {
        self.ledger.add([Entry::Exempt { log: Log::new(&self.topic, partition), offsets }]);
    }

    /// Tells the checkers that a partition's members run only the latest record of a lane.
    pub fn expect_latest_only(&self, partition: i32) {
        self.ledger.add([Entry::LatestOnly { log: Log::new(&self.topic, partition) }]);
    }

    /// Tells the checkers that a partition is about to be truncated at an offset.
    pub fn expect_truncation(&self, partition: i32, from: i64) {
        // The checkers must know the commit that the broker keeps through the truncation.
        self.observer.current(&self.topic, partition);
        self.ledger.add([Entry::Truncated { log: Log::new(&self.topic, partition), from }]);
    }

    /// A consumer of the topic, with the group protocol's default and short timers.
    pub fn member(&self) -> Member {
        self.bare_member().with(|builder| self.classic(builder).topic(&self.topic))
    }

    /// A consumer with nothing to read yet, and the client's own group timers.
    pub fn bare_member(&self) -> Member {
        let builder = Consumer::builder(self.member_brokers(), &self.group)
            .commit_interval(Duration::from_millis(50))
            .backoff(Duration::from_millis(2), Duration::from_millis(50))
            .set("topic.metadata.refresh.interval.ms", 500)
            .set("reconnect.backoff.max.ms", 500);
        let builder = match self.broker {
            // The embedded broker always lets the whole wait pass before an empty reply.
            Broker::Embedded(_) => builder.set("fetch.wait.max.ms", 20),
            Broker::Kafka(_) if self.member_brokers() == self.brokers => builder,
            Broker::Kafka(_) => builder.set("client.id", &self.group),
        };
        let recorder = Recorder::new(self.ledger.clone(), self.next_member(), self.order.get());
        Member::new(builder, recorder, self.runtime.clone())
    }

    /// Shortens the timers of the classic group protocol.
    pub fn classic(&self, builder: Builder) -> Builder {
        // The embedded broker makes every rebalance last nearly a session.
        let session = if matches!(self.broker, Broker::Embedded(_)) { 3000 } else { 6000 };
        builder.set("session.timeout.ms", session).set("heartbeat.interval.ms", 200)
    }

    /// A number for a member in another process.
    pub fn next_member(&self) -> u32 {
        self.members.replace(self.members.get() + 1)
    }

    /// Waits until the group on Apache Kafka has members with exactly these values of `client.id`.
    #[track_caller]
    pub fn until_members(&self, client_ids: &[&str]) {
        let present = || {
            let members = self.admin.group(&self.group)?.members.into_iter();
            let mut present = Vec::from_iter(members.map(|member| member.client_id));
            present.sort();
            Some(present)
        };
        let mut expected = Vec::from_iter(client_ids.iter().map(|&id| id.to_owned()));
        expected.sort();
        until_eq(present, Some(expected));
    }

    /// The group's committed offset, as the broker has it now. It waits for a broker that is away, and
    /// for the end of an open transaction that has an offset of the group.
    #[track_caller]
    pub fn committed(&self, partition: i32) -> Option<i64> {
        self.observer.current(&self.topic, partition).map(|(offset, ..)| offset)
    }

    /// The number of lane entries in the checkpoint that the broker has now.
    #[track_caller]
    pub fn committed_lanes(&self, partition: i32) -> usize {
        self.observer.current(&self.topic, partition).map_or(0, |(.., lanes)| lanes.len())
    }

    /// The sum of the committed offsets that were last seen in the topic's first partitions.
    pub fn total_committed(&self, partitions: i32) -> i64 {
        let seen = (0..partitions).filter_map(|number| self.observer.seen(&self.topic, number));
        seen.map(|(offset, ..)| offset).sum()
    }

    /// Waits for a committed offset.
    #[track_caller]
    pub fn until_commit(&self, partition: i32, offset: i64) {
        until_eq(|| self.observer.seen(&self.topic, partition).map(|seen| seen.0), Some(offset));
    }

    /// Waits for a commit whose checkpoint has exactly these offsets finished.
    #[track_caller]
    pub fn until_checkpoint(
        &self,
        partition: i32,
        offset: i64,
        finished: impl IntoIterator<Item = i64>,
    ) {
        let flat = |(offset, spans, _): ObservedCommit| {
            (offset, Vec::from_iter(spans.into_iter().flatten()))
        };
        let expected = Some((offset, Vec::from_iter(finished)));
        until_eq(|| self.observer.seen(&self.topic, partition).map(flat), expected);
    }

    /// The offset of each handler call so far in a partition, in rising order.
    pub fn calls(&self, partition: i32) -> Vec<i64> {
        let wanted = Log::new(&self.topic, partition);
        let offset = |entry| match entry {
            Entry::Started { log, offset, .. } if log == wanted => Some(offset),
            _ => None,
        };
        let mut offsets: Vec<_> = self.ledger.entries().into_iter().filter_map(offset).collect();
        offsets.sort();
        offsets
    }
}
