//! Takes each report and read to the parts that it concerns, and sends the requests that are due.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use lowmark_core::fetch::{Fetch, Next, Read};
use lowmark_core::{Owner, Room, TopicPartition};

use super::buffers::{Buffer, Buffers};
use super::connections::Connections;
use super::cursor::{Cursor, Lag, REPOLL, Rack, Turn};
use super::messages::{Channel, Command, FetchReply, Metadata, PartitionReply, Report, Request};
use super::sizes::Sizes;
use crate::cluster::Cluster;
use crate::config::FetchConfig;
use crate::decode::{FinishedJob, ReadJob, SpareBuffers, Stop};

/// Bytes are thrown away only if they have been held for this long.
const HELD_FOR_LONG: Duration = Duration::from_millis(500);

/// A partition that is due. They sort in the order to serve them: the empty ones first, and then by
/// their wait. A broker serves them in order, and from tiered storage only one (KIP-405).
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    has_buffered: bool,
    served: u64,
    partition: TopicPartition,
}

/// What the last plan found.
#[derive(Default)]
struct Plan {
    /// Whether a request or a reply waits for memory.
    waits_for_memory: bool,
    /// Whether a partition with nothing buffered cannot be fetched for lack of memory.
    is_short_of_memory: bool,
    /// If such a partition has never been served, the number of the last reply before it began.
    new_since: Option<u64>,
    timeout: Option<Instant>,
    problem: Option<String>,
}

impl Plan {
    fn wake_at(&mut self, at: Option<Instant>) {
        self.timeout = self.timeout.into_iter().chain(at).min();
    }
}

/// The state of a fetcher. Give it every [`Report`], call [`plan`](Self::plan) after each change and
/// at its [`timeout`](Self::timeout), and carry out what [`poll`](Self::poll) returns.
pub struct Planner {
    config: Arc<FetchConfig>,
    cursors: BTreeMap<TopicPartition, Cursor>,
    owners: HashMap<Owner, TopicPartition>,
    cluster: Cluster,
    connections: Connections,
    buffers: Buffers,
    sizes: Sizes,
    readable: BTreeSet<Owner>,
    commands: VecDeque<(Channel, Command)>,
    random: fastrand::Rng,
    /// Counts the partitions' replies, to tell which has waited longest.
    replies: u64,
    plan: Plan,
    has_changed: bool,
}

impl Planner {
    /// A planner with no partitions. The seed decides its jitter.
    pub fn new(config: Arc<FetchConfig>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            cursors: BTreeMap::new(),
            owners: HashMap::default(),
            cluster: Cluster::new(&config.client, &mut random),
            connections: Connections::default(),
            buffers: Buffers::new(config.clone()),
            sizes: Sizes::new(config.clone()),
            readable: BTreeSet::new(),
            commands: VecDeque::new(),
            random,
            replies: 0,
            plan: Plan::default(),
            has_changed: false,
            config,
        }
    }

    /// Makes a new planner start from the brokers that another one knows.
    pub fn learn_brokers(&mut self, other: &Self) {
        self.cluster.learn(&other.cluster);
    }

    /// Reads a partition from a position, in place of any earlier fetch of it.
    pub fn start(&mut self, fetch: Fetch) {
        let (owner, partition) = (fetch.owner, fetch.partition.clone());
        if let Some(earlier) = self.cursors.get(&partition) {
            self.stop(earlier.owner());
        }
        let cursor = Cursor::new(fetch, self.replies);
        self.buffers.insert(owner, partition.clone(), cursor.position());
        self.owners.insert(owner, partition.clone());
        self.cursors.insert(partition, cursor);
        self.cluster.refresh_at_once();
        self.has_changed = true;
    }

    /// Stops reading for an ownership, and frees what was fetched for it.
    pub fn stop(&mut self, owner: Owner) {
        if let Some(partition) = self.owners.remove(&owner) {
            self.cursors.remove(&partition);
            self.buffers.remove(owner);
            self.readable.remove(&owner);
            self.has_changed = true;
        }
    }

    /// The ownerships that have become readable since the last call.
    pub fn take_readable(&mut self) -> BTreeSet<Owner> {
        std::mem::take(&mut self.readable)
    }

    /// Takes as many records as fit in `room`, on this thread. It finds none while the ownership's
    /// reader is lent.
    pub fn read(&mut self, owner: Owner, room: Room) -> Read {
        if let Err(needed) = self.prepare_read(owner, room) {
            return Read { slabs: Vec::new(), next: Next::NeedsRoom(needed) };
        }
        let job = self.buffers.lend_in_place(owner, room);
        let read = job.and_then(|job| self.take_back(job.run()));
        read.unwrap_or(Read { slabs: Vec::new(), next: Next::Empty })
    }

    /// Lends an ownership's reader to a job, which must come back through
    /// [`take_back`](Self::take_back). After `None`, only [`read`](Self::read) can go on.
    pub fn lend(&mut self, owner: Owner, room: Room) -> Option<ReadJob> {
        self.prepare_read(owner, room).ok()?;
        self.buffers.lend(owner, room)
    }

    /// What a job has read, unless its fetch was stopped, started again or discarded since.
    pub fn take_back(&mut self, job: FinishedJob) -> Option<Read> {
        let owner = job.owner();
        let unread = |this: &Self| this.buffers.get(owner).map_or(0, Buffer::unread);
        let (held_before, unread_before) = (self.buffers.held(), unread(self));
        let result = self.buffers.take_back(job);
        let (held, unread) = (self.buffers.held(), unread(self));
        self.sizes.note_read(held_before.fetched - held.fetched);
        let has_freed = held.fetched < held_before.fetched || held.opened < held_before.opened;
        self.has_changed |= has_freed && self.plan.waits_for_memory;
        let (slabs, stop) = result?;

        let cursor = self.cursors.get_mut(&self.owners[&owner]).expect("it has a buffer");
        // A plan visits every partition, so a read asks for one only if a request could follow.
        self.has_changed |= (unread..unread_before).contains(&self.sizes.wanted_bytes())
            && cursor.next_request(&self.connections, &self.config).is_some();
        let next = match stop {
            Stop::Full | Stop::NeedsOpening => Next::More,
            Stop::NeedsRoom(bytes) => Next::NeedsRoom(bytes),
            Stop::Unreadable(why) => Next::Unreadable(why),
            Stop::Drained => {
                let gap = self.buffers.take_gap(owner).map(Next::End);
                gap.or_else(|| cursor.ending().cloned()).unwrap_or(Next::Empty)
            }
        };
        if matches!(next, Next::OutOfRange | Next::Unreadable(_)) {
            cursor.end(next.clone());
            self.buffers.remove(owner);
            self.has_changed = true;
        }
        Some(Read { slabs, next })
    }

    /// If a partition cannot be fetched for lack of memory, an ownership that has held its fetched
    /// bytes for long. Read what there is room for, and then [`discard`](Self::discard) the rest.
    pub fn blocker(&self, now: Instant) -> Option<Owner> {
        if !self.plan.is_short_of_memory || self.has_changed {
            return None;
        }
        self.buffers.oldest(HELD_FOR_LONG, now)
    }

    /// Whether a blocker got its bytes before a partition began that waits for its first fetch. That one would
    /// otherwise wait until they are worked off, which can take hours.
    pub fn blocks_new_partition(&self, blocker: Owner) -> bool {
        self.plan.new_since >= Some(self.cursors[&self.owners[&blocker]].served())
    }

    /// Frees what was fetched for an ownership. It is fetched again when a read has room for it.
    pub fn discard(&mut self, owner: Owner) {
        let Some(position) = self.buffers.discard(owner) else { return };
        self.cursors.get_mut(&self.owners[&owner]).expect("it has a buffer").go_back(position);
        self.has_changed = true;
    }

    /// Takes in what happened on a connection.
    pub fn handle(&mut self, channel: Channel, report: Report, now: Instant) {
        self.has_changed = true;
        match report {
            Report::Metadata(metadata) => self.take_metadata(metadata, now),
            Report::Failed(why) if channel == Channel::Metadata => {
                tracing::debug!(target: "lowmark", "a request for metadata failed: {why}");
                self.cluster.failed(&why, false, &self.config.client, now);
            }
            Report::Failed(why) => {
                tracing::debug!(target: "lowmark", ?channel, "a fetch failed: {why}");
                self.connections.failed(channel, &why, &self.config, self.random.f64(), now);
                self.in_flight_on(channel).for_each(|cursor| cursor.lose_request(now));
                self.cluster.mark_stale();
            }
            Report::Fetched(reply) => self.take_reply(channel, reply, now),
            Report::Announced(size) => self.connections.announce(channel, size),
        }
    }

    /// Sends the requests that are due.
    pub fn plan(&mut self, now: Instant) {
        let is_due = self.has_changed || self.plan.timeout.is_some_and(|at| at <= now);
        if !is_due {
            return;
        }
        self.has_changed = false;
        self.plan = Plan::default();
        let lacks_broker = self.update_connections(now);
        self.plan_metadata(lacks_broker || self.connections.has_trouble(now), now);
        self.admit_announced();
        for (channel, candidates) in self.candidates(now) {
            if !self.send(channel, &candidates, now) {
                self.plan.waits_for_memory = true;
                self.plan.is_short_of_memory |= candidates.iter().any(|it| !it.has_buffered);
                let new =
                    candidates.iter().filter_map(|it| self.cursors[&it.partition].new_since());
                self.plan.new_since = new.chain(self.plan.new_since).max();
            }
        }
        self.plan.wake_at(self.plan.is_short_of_memory.then_some(now + HELD_FOR_LONG / 4));
        self.plan.wake_at(self.connections.timeout(now));
        self.plan.problem = self.connections.problem(now).or_else(|| {
            let mut fetched = self.cursors.values().filter(|cursor| cursor.ending().is_none());
            fetched.find_map(|it| it.problem().or_else(|| self.cluster.problem().map(String::from)))
        });
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<(Channel, Command)> {
        self.commands.pop_front()
    }

    /// When [`plan`](Self::plan) is next due, unless something changes before.
    pub fn timeout(&self) -> Option<Instant> {
        self.plan.timeout
    }

    /// What kept a partition from being fetched at the last plan.
    pub fn problem(&self) -> Option<&str> {
        self.plan.problem.as_deref()
    }

    /// The bytes that are held, or reserved for replies on the connections that count.
    pub fn memory(&self, counts: fn(Channel) -> bool) -> usize {
        self.buffers.held().fetched + self.buffers.held().opened + self.connections.reserved(counts)
    }

    /// Panics if an invariant of any part is broken.
    pub fn verify(&self) {
        self.cluster.verify();
        self.connections.verify();
        self.buffers.verify();
        self.sizes.verify();
        assert_eq!(self.owners.len(), self.cursors.len());
        for (partition, cursor) in &self.cursors {
            cursor.verify(&self.connections);
            assert_eq!(&self.owners[&cursor.owner()], partition);
            assert!(self.buffers.get(cursor.owner()).is_some() || cursor.ending().is_some());
        }
    }

    pub(crate) fn stop_all(&mut self) {
        Vec::from_iter(self.owners.keys().copied()).into_iter().for_each(|owner| self.stop(owner));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    pub(crate) fn spares(&self) -> Arc<SpareBuffers> {
        self.buffers.spares().clone()
    }

    pub(crate) fn cursor(&self, partition: &TopicPartition) -> &Cursor {
        &self.cursors[partition]
    }

    /// After a discard, a read has the bytes fetched again, or returns the room that it lacks.
    fn prepare_read(&mut self, owner: Owner, room: Room) -> Result<(), usize> {
        match self.buffers.get(owner).and_then(Buffer::refetch_room) {
            Some(needed) if needed > room.bytes && !room.empty => return Err(needed),
            needed => self.has_changed |= needed.is_some(),
        }
        Ok(())
    }

    fn take_metadata(&mut self, Metadata { error, brokers, topics, .. }: Metadata, now: Instant) {
        if !self.cluster.answered(error, brokers, &self.config.client, now) {
            return;
        }
        let topics = HashMap::from_iter(topics.iter().map(|topic| (&*topic.name, topic)));
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.ending().is_none()) {
            let Some(topic) = topics.get(cursor.partition().topic()) else { continue };
            cursor.take_metadata(topic);
            self.readable.extend(cursor.ending().map(|_| cursor.owner()));
        }
    }

    fn take_reply(&mut self, channel: Channel, mut reply: FetchReply, now: Instant) {
        let first = self.connections.answered(channel, &mut reply, &self.config, now);
        if let Some(error) = reply.error {
            let asked = self.in_flight_on(channel).map(|cursor| cursor.partition().clone());
            reply.partitions = asked.map(|it| PartitionReply::failed(it, error)).collect();
        }
        for part in reply.partitions {
            let cursor = self.cursors.get_mut(&part.partition);
            let Some(cursor) = cursor.filter(|cursor| cursor.is_in_flight_on(channel)) else {
                continue;
            };
            self.replies += 1;
            let was_first = channel.is_backlog() && first.as_ref() == Some(&part.partition);
            let (is_old, jitter) = (reply.is_old, self.random.f64());
            let turn = Turn { number: self.replies, was_first, is_old, jitter, now };
            let outcome = cursor.take_reply(part, turn, &self.config);
            if outcome.is_readable || cursor.ending().is_some() {
                self.readable.insert(cursor.owner());
            }
            if let Some(segment) = outcome.segment {
                self.buffers.push(cursor.owner(), segment, now);
                self.sizes.note_batch(cursor.partition().topic(), cursor.usual_batch());
            }
            if outcome.is_metadata_stale {
                self.cluster.mark_stale();
            }
        }
        self.in_flight_on(channel).for_each(|cursor| cursor.take_no_reply(now));
    }

    /// Keeps connections to the brokers that are fetched from. Returns whether a partition has none.
    fn update_connections(&mut self, now: Instant) -> bool {
        let (mut brokers, mut lacks_broker, mut with_backlog) = (BTreeMap::new(), false, 0);
        let silent = self.connections.silent_brokers(now);
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.ending().is_none()) {
            cursor.end_leases(now);
            if cursor.broker().is_some_and(|broker| silent.contains(&broker)) {
                cursor.leave_replica(now);
            }
            match cursor.broker().and_then(|id| Some((id, self.cluster.address(id)?))) {
                Some((id, address)) => _ = brokers.insert(id, address),
                None => {
                    cursor.leave_replica(now);
                    lacks_broker = true;
                }
            }
            with_backlog += usize::from(cursor.lag() != Lag::CaughtUp);
        }
        let has_held_for_long = self.buffers.oldest(HELD_FOR_LONG, now).is_some();
        self.sizes.update(with_backlog, has_held_for_long);
        // The spares are outside the memory limit. They pay only while a backlog is read quickly.
        if with_backlog == 0 || has_held_for_long {
            self.buffers.spares().clear();
        }
        for (channel, command) in self.connections.keep(brokers) {
            self.commands.push_back((channel, command));
            self.in_flight_on(channel).for_each(|cursor| cursor.take_no_reply(now));
        }
        lacks_broker
    }

    fn plan_metadata(&mut self, has_trouble: bool, now: Instant) {
        match self.cluster.due_at(&self.config.client, has_trouble, now) {
            _ if self.cursors.is_empty() => {}
            Some(at) if at <= now => {
                let mut topics = Vec::from_iter(self.cursors.keys().map(TopicPartition::topic));
                topics.dedup();
                self.sizes.keep_topics(&topics);
                let request = Request::Metadata(topics.into_iter().map(String::from).collect());
                let address = self.cluster.ask(&self.config.client, now);
                self.commands.push_back((Channel::Metadata, Command::Send(address, request)));
            }
            later => self.plan.wake_at(later),
        }
    }

    /// Lets the replies that are larger than their reservations in, while there is memory. The last
    /// may exceed the limit, because a batch cannot be read in parts.
    fn admit_announced(&mut self) {
        while let Some(channel) = self.connections.first_announced() {
            if !self.is_below_limit() {
                self.plan.waits_for_memory = true;
                self.plan.is_short_of_memory = true;
                return;
            }
            self.connections.proceed(channel);
            self.commands.push_back((channel, Command::Proceed));
        }
    }

    /// The partitions that are due on each idle connection. When memory is short, it goes to the
    /// broker whose partition has waited longest.
    fn candidates(&mut self, now: Instant) -> Vec<(Channel, Vec<Candidate>)> {
        let mut due = BTreeMap::<Channel, Vec<Candidate>>::new();
        for cursor in self.cursors.values() {
            let Some((channel, not_before)) = cursor.next_request(&self.connections, &self.config)
            else {
                continue;
            };
            let buffer = self.buffers.get(cursor.owner()).expect("its fetch has not ended");
            match not_before {
                _ if buffer.refetch_room().is_some() => {}
                _ if buffer.unread() > self.sizes.wanted_bytes() => {}
                Some(at) if now < at => self.plan.wake_at(not_before),
                _ => due.entry(channel).or_default().push(Candidate {
                    has_buffered: buffer.held_since().is_some(),
                    served: cursor.served(),
                    partition: cursor.partition().clone(),
                }),
            }
        }
        let backlogs = due.iter_mut().filter(|(channel, _)| channel.is_backlog());
        backlogs.for_each(|(_, candidates)| candidates.sort_unstable());
        for (&channel, candidates) in &mut due {
            self.agree_on_rack(channel, candidates, now);
        }
        let mut due = Vec::from_iter(due);
        due.sort_by(|(_, a), (_, b)| a[0].cmp(&b[0]));
        due
    }

    /// A request gives the rack for all of its partitions or for none, so some may have to wait for
    /// the next one. A long poll is for those that are read from a follower, because that lasts.
    fn agree_on_rack(&mut self, channel: Channel, candidates: &mut Vec<Candidate>, now: Instant) {
        let rack = |candidate: &Candidate| self.cursors[&candidate.partition].rack();
        let decides =
            |&rack: &Rack| rack == Rack::Needed || rack == Rack::Withheld && channel.is_backlog();
        let Some(chosen) = candidates.iter().map(rack).find(decides) else { return };
        let count = candidates.len();
        candidates.retain(|candidate| [chosen, Rack::Allowed].contains(&rack(candidate)));
        self.plan.wake_at((candidates.len() < count).then_some(now + REPOLL));
    }

    /// Returns whether there was memory for a request.
    fn send(&mut self, channel: Channel, candidates: &[Candidate], now: Instant) -> bool {
        let cursors = candidates.iter().map(|candidate| &self.cursors[&candidate.partition]);
        let brokers = self.connections.brokers();
        let mut request = match channel {
            _ if !self.is_below_limit() => return false,
            Channel::LongPoll(_) => self.sizes.long_poll(cursors, brokers),
            _ => self.sizes.backlog(cursors, brokers, self.counted(Channel::is_backlog)),
        };
        if request.partitions.is_empty() {
            return false;
        }
        request.has_topic_ids = request.partitions.iter().all(|asked| asked.topic_id.is_some());
        request.gives_rack = true;
        for asked in &request.partitions {
            let cursor = self.cursors.get_mut(&asked.partition).expect("it is a candidate");
            request.gives_rack &= cursor.rack() != Rack::Withheld;
            cursor.send_on(channel);
        }
        self.commands.push_back((channel, self.connections.send(channel, request, now)));
        true
    }

    fn is_below_limit(&self) -> bool {
        self.counted(|_| true) < self.config.memory_limit
    }

    fn counted(&self, counts: fn(Channel) -> bool) -> usize {
        self.buffers.counted() + self.connections.reserved(counts)
    }

    fn in_flight_on(&mut self, channel: Channel) -> impl Iterator<Item = &mut Cursor> {
        self.cursors.values_mut().filter(move |cursor| cursor.is_in_flight_on(channel))
    }
}
