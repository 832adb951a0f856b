//! Decides which partitions go in which request, and how many bytes each asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;

use super::reads::HELD_FOR_LONG;
use super::{Channel, Command, Connection, Cursor, FetchRequest, Lag, Planner, Request};

/// The partitions with a backlog share this many bytes of prefetch, if the memory limit allows.
const PREFETCH: usize = 32 << 20;
/// A broker's cost for each partition in a request makes smaller reads slow.
const LEAST_PARTITION_BYTES: usize = 64 << 10;
/// Reads of this size are quicker still. With slow handlers they would leave many partitions
/// without memory, so they are for when all that is fetched is read at once.
const QUICK_PARTITION_BYTES: usize = 256 << 10;
const MOST_REQUEST_BYTES: usize = 8 << 20;
/// The range of a long poll's size. A partition that has more goes on the other connection.
const POLL_BYTES: (usize, usize) = (16 << 10, 1 << 20);
/// A reply this late may mean that the broker is gone, so the metadata is asked for.
const OVERDUE: Duration = Duration::from_secs(2);
/// A follower whose reply is overdue by this much is given up for the leader. No metadata says that
/// a follower has hung, and the socket's timeout is a minute.
const FOLLOWER_OVERDUE: Duration = Duration::from_secs(3);
/// A throttle shows as a problem for this long after its end, which bridges the next request.
const THROTTLE_SHOWN: Duration = Duration::from_secs(2);

/// The partitions that are due on each idle connection.
type Candidates = BTreeMap<Channel, Vec<Candidate>>;

/// They sort in the order to serve them: the empty ones first, and then by their wait.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    has_buffered: bool,
    served: u64,
    partition: TopicPartition,
}

impl Planner {
    /// Sends the requests that are due.
    pub fn plan(&mut self, now: Instant) {
        let is_due = self.has_changed || self.timeout.is_some_and(|at| at <= now);
        if !is_due || self.unsupported.is_some() {
            return;
        }
        (self.has_changed, self.timeout) = (false, None);
        (self.waits_for_memory, self.is_short_of_memory) = (false, false);
        let has_trouble = self.update_connections(now);
        self.plan_metadata(has_trouble, now);
        self.admit_announced();

        let mut candidates = Vec::from_iter(self.candidates(now));
        // When memory is short, it goes to the broker whose partition has waited longest.
        for (channel, list) in &mut candidates {
            if matches!(channel, Channel::Backlog(_)) {
                list.sort_unstable();
            }
        }
        candidates.sort_by(|(_, a), (_, b)| a[0].cmp(&b[0]));
        for (channel, list) in candidates {
            let request = match channel {
                Channel::LongPoll(_) => self.long_poll(&list),
                _ => self.backlog_request(&list),
            };
            match request {
                Some(request) => self.send(channel, request, now),
                None => {
                    self.waits_for_memory = true;
                    self.is_short_of_memory |= list.iter().any(|it| !it.has_buffered);
                }
            }
        }
        if self.is_short_of_memory {
            self.wake_at(now + HELD_FOR_LONG / 4);
        }
        self.problem = self.find_problem(now);
    }

    /// Keeps two connections for each broker that is fetched from, and no others. Returns whether
    /// some partition may need another broker.
    fn update_connections(&mut self, now: Instant) -> bool {
        let (mut brokers, mut has_trouble, mut with_backlog) = (BTreeSet::new(), false, 0);
        let silent = self.connections.iter().filter(|(_, connection)| {
            connection.overdue_from().is_some_and(|at| at + FOLLOWER_OVERDUE <= now)
        });
        let silent = Vec::from_iter(silent.map(|(channel, _)| channel.broker()));
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.ending.is_none()) {
            cursor.end_replica_lease(now);
            if silent.contains(&cursor.broker()) {
                cursor.leave_replica(now);
            }
            match cursor.broker().filter(|broker| self.cluster.brokers.contains_key(broker)) {
                Some(broker) => _ = brokers.insert(broker),
                None => {
                    cursor.leave_replica(now);
                    has_trouble = true;
                }
            }
            with_backlog += usize::from(cursor.lag != Lag::CaughtUp);
        }
        if self.buffers.oldest().is_some_and(|(at, _)| at + HELD_FOR_LONG <= now) {
            self.read_quickly = 0;
        }
        // A partition is fetched when it is down to the wanted bytes, so it holds up to twice that.
        let share = PREFETCH.min(self.backlog_limit()) / 2 / with_backlog.max(1);
        self.wanted_bytes = share.max(LEAST_PARTITION_BYTES).min(self.config.max_partition_bytes);

        let is_unused = |channel: &Channel, connection: &mut Connection| {
            channel.broker().is_none_or(|broker| {
                !brokers.contains(&broker) || self.cluster.brokers[&broker] != connection.address
            })
        };
        for (channel, _) in Vec::from_iter(self.connections.extract_if(.., is_unused)) {
            self.commands.push_back((channel, Command::Close));
            self.in_flight_on(channel).for_each(|cursor| cursor.in_flight = None);
        }
        for broker in brokers {
            for channel in [Channel::LongPoll(broker), Channel::Backlog(broker)] {
                let new = || Connection::new(self.cluster.brokers[&broker].clone());
                let connection = self.connections.entry(channel).or_insert_with(new);
                let overdue_at = connection.overdue_from();
                match overdue_at {
                    Some(at) if now < at => self.wake_at(at),
                    _ => has_trouble |= overdue_at.is_some(),
                }
            }
        }
        let is_failing =
            |it: &Connection| it.failures > 0 && it.retry_at.is_some_and(|at| now < at);
        has_trouble || self.connections.values().any(is_failing)
    }

    fn plan_metadata(&mut self, has_trouble: bool, now: Instant) {
        match self.cluster.due_at(&self.config, has_trouble, now) {
            _ if self.cursors.is_empty() => {}
            Some(at) if at <= now => {
                let mut topics = Vec::from_iter(self.cursors.keys().map(TopicPartition::topic));
                topics.dedup();
                self.typical_batches.retain(|topic, _| topics.binary_search(&&**topic).is_ok());
                let request = Request::Metadata(topics.into_iter().map(String::from).collect());
                let address = self.cluster.ask(&self.config, now);
                self.commands.push_back((Channel::Metadata, Command::Send(address, request)));
            }
            Some(at) => self.wake_at(at),
            None => {}
        }
    }

    /// Lets the replies that are larger than their reservations in, while there is memory.
    fn admit_announced(&mut self) {
        let waiting = self.connections.iter().filter(|(_, it)| it.announced.is_some());
        let mut waiting = Vec::from_iter(waiting.map(|(&channel, it)| (it.overdue_at, channel)));
        waiting.sort_unstable();
        for (_, channel) in waiting {
            if !self.is_below_limit() {
                (self.waits_for_memory, self.is_short_of_memory) = (true, true);
                return;
            }
            let connection = self.connections.get_mut(&channel).expect("it was listed");
            connection.reserved = connection.announced.take().unwrap_or_default();
            self.commands.push_back((channel, Command::Proceed));
        }
    }

    fn candidates(&mut self, now: Instant) -> Candidates {
        let (mut candidates, mut timeout) = (Candidates::new(), self.timeout);
        let is_due = |cursor: &&Cursor| cursor.in_flight.is_none() && cursor.ending.is_none();
        for cursor in self.cursors.values().filter(is_due) {
            let buffer = self.buffers.get(cursor.owner).expect("each fetch has a buffer");
            if buffer.refetch_room().is_some() || buffer.unread() > self.wanted_bytes {
                continue;
            }
            let Some(broker) = cursor.broker() else { continue };
            let Some(long_poll) = self.connections.get(&Channel::LongPoll(broker)) else {
                continue;
            };
            // A partition that catches up during a long poll cannot join it, and is polled on the
            // other connection until the next one.
            let (channel, repoll_at) = match cursor.lag {
                Lag::CaughtUp if long_poll.is_idle() => (Channel::LongPoll(broker), None),
                Lag::CaughtUp => (Channel::Backlog(broker), cursor.repoll_at),
                Lag::Behind | Lag::Unknown => (Channel::Backlog(broker), None),
            };
            let connection = &self.connections[&channel];
            match connection.retry_at.max(cursor.retry_at).max(repoll_at) {
                _ if !connection.is_idle() => {}
                Some(at) if now < at => timeout = Some(timeout.map_or(at, |other| other.min(at))),
                _ => candidates.entry(channel).or_default().push(Candidate {
                    has_buffered: buffer.held_since().is_some(),
                    served: cursor.served,
                    partition: cursor.partition().clone(),
                }),
            }
        }
        self.timeout = timeout;
        candidates
    }

    fn long_poll(&self, candidates: &[Candidate]) -> Option<FetchRequest> {
        let share = self.config.memory_limit / 4 / self.brokers_in_use();
        let max_bytes = share.clamp(POLL_BYTES.0, POLL_BYTES.1).min(self.most_request_bytes());
        let each = max_bytes.min(self.config.max_partition_bytes);
        let request = |candidate: &Candidate| self.cursors[&candidate.partition].request(each);
        self.is_below_limit().then(|| FetchRequest {
            max_wait: self.config.max_wait,
            min_bytes: self.config.min_bytes.min(max_bytes),
            max_bytes,
            partitions: candidates.iter().map(request).collect(),
            ..FetchRequest::default()
        })
    }

    /// A broker serves the partitions in order, and from tiered storage only one (KIP-405). So
    /// those that got nothing last time come first.
    fn backlog_request(&self, candidates: &[Candidate]) -> Option<FetchRequest> {
        let room = if self.is_below_limit() { self.backlog_room() } else { 0 };
        let share = self.backlog_limit() / self.brokers_in_use().max(2);
        let most = share.min(self.most_request_bytes());
        let is_quick = self.read_quickly > self.backlog_limit();
        let least = if is_quick { QUICK_PARTITION_BYTES } else { 0 };
        let wanted = self.wanted_bytes.max(least).min(self.config.max_partition_bytes);
        let mut request = FetchRequest { min_bytes: 1, session_epoch: -1, ..Default::default() };
        for Candidate { partition, .. } in candidates {
            let cursor = &self.cursors[partition];
            let typical = self.typical_batches.get(partition.topic()).copied().unwrap_or(0);
            let bytes = match cursor.lag {
                Lag::CaughtUp => POLL_BYTES.0.min(self.wanted_bytes),
                Lag::Behind | Lag::Unknown => cursor.bytes_to_ask(wanted, typical),
            };
            // The first partition gets a batch of any size, whatever it asks for (KIP-74).
            let bytes = bytes.min(most);
            if request.max_bytes + bytes > most.min(room) {
                break;
            }
            request.max_bytes += bytes;
            request.partitions.push(cursor.request(bytes));
            // The broker answers at once if it has the records. A read from tiered storage needs
            // the wait, on Kafka 3.6 and 3.7 (KIP-1018).
            if cursor.lag == Lag::Behind {
                request.max_wait = self.config.max_wait;
            }
        }
        (!request.partitions.is_empty()).then_some(request)
    }

    fn send(&mut self, channel: Channel, mut request: FetchRequest, now: Instant) {
        (request.has_topic_ids, request.gives_rack) = (true, true);
        for asked in &request.partitions {
            let cursor = self.cursors.get_mut(&asked.partition).expect("it is a candidate");
            cursor.in_flight = Some(channel);
            request.has_topic_ids &= cursor.topic_id.is_some();
            request.gives_rack &= cursor.may_be_redirected(now);
        }
        // A partition's part of a reply has about 40 bytes besides its records.
        request.reserved = request.max_bytes + 64 * request.partitions.len() + 1024;
        let connection = self.connections.get_mut(&channel).expect("it has candidates");
        let overdue_at = now + request.max_wait + OVERDUE;
        (connection.overdue_at, connection.reserved) = (Some(overdue_at), request.reserved);
        connection.first = request.partitions.first().map(|first| first.partition.clone());
        if matches!(channel, Channel::LongPoll(_)) {
            connection.session.reduce(&mut request);
        }
        let command = Command::Send(connection.address.clone(), Request::Fetch(request));
        self.commands.push_back((channel, command));
        self.wake_at(overdue_at);
    }

    fn find_problem(&mut self, now: Instant) -> Option<String> {
        let throttled = self.connections.values().find_map(|connection| {
            let shown_until = connection.throttled_until? + THROTTLE_SHOWN;
            (now < shown_until).then(|| (connection.address.clone(), shown_until))
        });
        if let Some((address, shown_until)) = throttled {
            self.wake_at(shown_until);
            return Some(format!("the broker at {address} throttles the fetches, under a quota"));
        }
        let fetched = self.cursors.values().filter(|cursor| cursor.ending.is_none());
        let mut problems = (self.connections.values().map(|connection| &connection.problem))
            .chain(fetched.flat_map(|cursor| [&cursor.problem, &self.cluster.problem]));
        problems.find_map(Clone::clone)
    }

    pub(super) fn in_flight_on(&mut self, channel: Channel) -> impl Iterator<Item = &mut Cursor> {
        self.cursors.values_mut().filter(move |cursor| cursor.in_flight == Some(channel))
    }

    fn most_request_bytes(&self) -> usize {
        let configured = self.config.max_request_bytes.min(self.config.max_reply_bytes / 2);
        configured.clamp(1, MOST_REQUEST_BYTES)
    }

    fn brokers_in_use(&self) -> usize {
        self.connections.len() / 2
    }

    fn wake_at(&mut self, at: Instant) {
        self.timeout = Some(self.timeout.map_or(at, |other| other.min(at)));
    }
}
