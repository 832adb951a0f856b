//! The fetcher's decisions: which partitions go in which request, what each reply leads to, and
//! what may be held in memory. There is no I/O, clock or thread here.

mod buffers;
mod cluster;
mod cursor;
mod messages;
mod reads;
mod replies;
mod requests;
mod session;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use lowmark_core::fetch::Fetch;
use lowmark_core::{Owner, TopicPartition};

use self::buffers::Buffers;
use self::cluster::Cluster;
pub(crate) use self::cursor::describe;
use self::cursor::{Cursor, Lag};
pub use self::messages::{
    Channel, Command, FetchReply, FetchRequest, Leader, Metadata, PartitionReply, PartitionRequest,
    Report, Request, TopicMetadata,
};
use self::session::FetchSession;
use crate::{Address, Config};

/// What the planner knows of a connection for fetches.
struct Connection {
    address: Address,
    /// When the request in flight should have been answered.
    overdue_at: Option<Instant>,
    /// The memory for the reply.
    reserved: usize,
    /// The size of a reply that waits for more memory than was reserved.
    announced: Option<usize>,
    /// The first partition of the request. The broker gives it a batch of any size.
    first: Option<TopicPartition>,
    /// The end of a back-off, or of a throttle.
    retry_at: Option<Instant>,
    throttled_until: Option<Instant>,
    failures: u32,
    problem: Option<String>,
    session: FetchSession,
}

impl Connection {
    fn new(address: Address) -> Self {
        Self {
            address,
            overdue_at: None,
            reserved: 0,
            announced: None,
            first: None,
            retry_at: None,
            throttled_until: None,
            failures: 0,
            problem: None,
            session: FetchSession::default(),
        }
    }

    fn is_idle(&self) -> bool {
        self.overdue_at.is_none()
    }

    /// When the broker will be late with its reply, unless that waits for memory here.
    fn overdue_from(&self) -> Option<Instant> {
        self.overdue_at.filter(|_| self.announced.is_none())
    }

    /// Returns the request's first partition.
    fn end_request(&mut self) -> Option<TopicPartition> {
        (self.overdue_at, self.reserved, self.announced) = (None, 0, None);
        self.first.take()
    }
}

/// The state of a fetcher. Give it every [`Report`], call [`plan`](Self::plan) after each change and
/// at its [`timeout`](Self::timeout), and carry out what [`poll`](Self::poll) returns.
pub struct Planner {
    config: Arc<Config>,
    cursors: BTreeMap<TopicPartition, Cursor>,
    owners: HashMap<Owner, TopicPartition>,
    cluster: Cluster,
    connections: BTreeMap<Channel, Connection>,
    /// The largest batch in each topic's last reply. It stands in for a partition's own at first.
    typical_batches: HashMap<String, usize>,
    buffers: Buffers,
    readable: BTreeSet<Owner>,
    commands: VecDeque<(Channel, Command)>,
    random: fastrand::Rng,
    /// Counts replies, to tell which partition has waited longest.
    serial: u64,
    /// How many bytes a partition with a backlog asks for, when it has no more than that left.
    wanted_bytes: usize,
    /// The bytes that have been read since some partition last held its bytes for long.
    read_quickly: usize,
    has_changed: bool,
    /// Whether a request or a reply waits for memory.
    waits_for_memory: bool,
    /// Whether a partition with nothing buffered cannot be fetched for lack of memory.
    is_short_of_memory: bool,
    timeout: Option<Instant>,
    problem: Option<String>,
    unsupported: Option<String>,
}

impl Planner {
    /// A planner with no partitions. The seed decides its jitter.
    pub fn new(config: Arc<Config>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            cursors: BTreeMap::new(),
            owners: HashMap::default(),
            cluster: Cluster::new(&config, &mut random),
            connections: BTreeMap::new(),
            typical_batches: HashMap::default(),
            buffers: Buffers::new(config.clone()),
            readable: BTreeSet::new(),
            commands: VecDeque::new(),
            random,
            serial: 0,
            wanted_bytes: 0,
            read_quickly: 0,
            has_changed: false,
            waits_for_memory: false,
            is_short_of_memory: false,
            timeout: None,
            problem: None,
            unsupported: None,
            config,
        }
    }

    /// Reads a partition from a position, in place of any earlier fetch of it.
    pub fn start(&mut self, fetch: Fetch) {
        if let Some(earlier) = self.cursors.get(&fetch.partition) {
            self.stop(earlier.owner);
        }
        self.owners.insert(fetch.owner, fetch.partition.clone());
        let cursor = Cursor::new(fetch);
        self.buffers.insert(cursor.owner, cursor.partition().clone(), cursor.position);
        self.cursors.insert(cursor.partition().clone(), cursor);
        self.cluster.refresh_at_once();
        self.has_changed = true;
    }

    /// Stops reading for an ownership, and frees what was fetched for it.
    pub fn stop(&mut self, owner: Owner) {
        let partition = self.owners.remove(&owner);
        if partition.and_then(|partition| self.cursors.remove(&partition)).is_some() {
            self.buffers.remove(owner);
            self.readable.remove(&owner);
            self.has_changed = true;
        }
    }

    /// The ownerships that have become readable since the last call.
    pub fn take_readable(&mut self) -> BTreeSet<Owner> {
        std::mem::take(&mut self.readable)
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<(Channel, Command)> {
        self.commands.pop_front()
    }

    /// When [`plan`](Self::plan) is next due, unless something changes before.
    pub fn timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// What kept a partition from being fetched at the last plan.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// Makes a new planner start from the brokers that another one knows.
    pub(crate) fn learn_brokers(&mut self, other: &Self) {
        self.cluster.learn(&other.cluster);
    }

    /// Why the cluster or its records are too old for this fetcher, if they are.
    pub fn unsupported(&self) -> Option<&str> {
        self.unsupported.as_deref()
    }

    /// The ownerships that it reads for.
    pub fn owners(&self) -> Vec<Owner> {
        self.cursors.values().map(|cursor| cursor.owner).collect()
    }

    /// Whether a partition's leader has accepted its position.
    pub(crate) fn is_checked(&self, partition: &TopicPartition) -> bool {
        self.cursors[partition].is_checked
    }

    pub(crate) fn is_caught_up(&self, partition: &TopicPartition) -> bool {
        self.cursors[partition].lag == Lag::CaughtUp
    }

    pub(crate) fn truncated_at(&self, partition: &TopicPartition) -> Option<i64> {
        self.cursors[partition].truncated_at
    }
}
