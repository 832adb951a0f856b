//! What is known of the connections for fetches: their requests in flight, back-offs and throttles.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    FetchSessionIdNotFound, FetchSessionTopicIdError, InvalidFetchSessionEpoch,
};
use lowmark_core::TopicPartition;

use super::messages::{Channel, Command, FetchReply, FetchRequest, Request};
use super::session::FetchSession;
use crate::config::{Address, FetchConfig};

/// A reply this late may mean that the broker is gone, so the metadata is asked for.
const OVERDUE: Duration = Duration::from_secs(2);
/// A follower whose reply is overdue by this much is given up for the leader. No metadata says that
/// a follower has hung, and the socket's timeout is a minute.
const FOLLOWER_OVERDUE: Duration = Duration::from_secs(3);
/// A throttle shows as a problem for this long after its end, which bridges the next request.
const THROTTLE_SHOWN: Duration = Duration::from_secs(2);

struct InFlight {
    /// When it should have been answered.
    overdue_at: Instant,
    /// The memory for the reply.
    reserved: usize,
    /// The size of a reply that waits for more memory than was reserved.
    announced: Option<usize>,
    /// The broker gives this partition a batch of any size.
    first: Option<TopicPartition>,
}

#[derive(Default)]
struct Connection {
    request: Option<InFlight>,
    /// The end of a back-off, or of a throttle.
    retry_at: Option<Instant>,
    failures: u32,
    problem: Option<String>,
}

impl Connection {
    /// When the broker will be late with its reply, unless that waits for memory here.
    fn overdue_at(&self) -> Option<Instant> {
        self.request.as_ref().filter(|it| it.announced.is_none()).map(|it| it.overdue_at)
    }
}

struct Broker {
    address: Address,
    long_poll: Connection,
    backlog: Connection,
    /// That of the long polls.
    session: FetchSession,
    throttled_until: Option<Instant>,
}

impl Broker {
    fn connection(&mut self, channel: Channel) -> &mut Connection {
        if channel.is_backlog() { &mut self.backlog } else { &mut self.long_poll }
    }

    /// A session that is left open keeps its place in the broker's cache, which holds 1,000. A long
    /// poll blocks its own connection, so the other one ends the session.
    fn close(self, id: i32) -> Vec<(Channel, Command)> {
        let mut commands = vec![(Channel::LongPoll(id), Command::Close)];
        if self.backlog.request.is_some() || self.session.id().is_none() {
            commands.push((Channel::Backlog(id), Command::Close));
        }
        let end = self.session.id().map(|session| Command::EndSession(self.address, session));
        commands.extend(end.map(|end| (Channel::Backlog(id), end)));
        commands
    }
}

/// Two connections to each broker that is fetched from.
#[derive(Default)]
pub(super) struct Connections {
    brokers: BTreeMap<i32, Broker>,
}

impl Connections {
    /// Keeps connections to these brokers, and to no others. Returns the commands that close those.
    #[must_use]
    pub(super) fn keep(&mut self, wanted: BTreeMap<i32, &Address>) -> Vec<(Channel, Command)> {
        let unused = self.brokers.extract_if(.., |id, it| wanted.get(id) != Some(&&it.address));
        let closed = unused.flat_map(|(id, broker)| broker.close(id)).collect();
        for (id, address) in wanted {
            self.brokers.entry(id).or_insert_with(|| Broker {
                address: address.clone(),
                long_poll: Connection::default(),
                backlog: Connection::default(),
                session: FetchSession::default(),
                throttled_until: None,
            });
        }
        closed
    }

    pub(super) fn brokers(&self) -> usize {
        self.brokers.len()
    }

    /// The idle connection for a partition's next request, and when that may be used. A partition
    /// that catches up during a long poll cannot join it, and is polled on the other connection.
    pub(super) fn idle(&self, id: i32, is_caught_up: bool) -> Option<(Channel, Option<Instant>)> {
        let Broker { long_poll, backlog, .. } = self.brokers.get(&id)?;
        if is_caught_up && long_poll.request.is_none() {
            return Some((Channel::LongPoll(id), long_poll.retry_at));
        }
        backlog.request.is_none().then_some((Channel::Backlog(id), backlog.retry_at))
    }

    pub(super) fn send(
        &mut self,
        channel: Channel,
        mut request: FetchRequest,
        now: Instant,
    ) -> Command {
        let broker = self.broker(channel).expect("it was idle");
        // A partition's part of a reply has about 40 bytes besides its records.
        request.reserved += 64 * request.partitions.len() + 1024;
        broker.connection(channel).request = Some(InFlight {
            overdue_at: now + request.max_wait + OVERDUE,
            reserved: request.reserved,
            announced: None,
            first: request.partitions.first().map(|first| first.partition.clone()),
        });
        if !channel.is_backlog() {
            broker.session.reduce(&mut request);
        }
        Command::Send(broker.address.clone(), Request::Fetch(request))
    }

    /// Makes a reply wait for memory.
    pub(super) fn announce(&mut self, channel: Channel, size: usize) {
        if let Some(request) = self.request(channel) {
            request.announced = Some(size);
            request.reserved = 0;
        }
    }

    /// The connection whose reply has waited longest for memory.
    pub(super) fn first_announced(&self) -> Option<Channel> {
        let waiting = self.requests().filter(|(_, request)| request.announced.is_some());
        waiting.min_by_key(|(_, request)| request.overdue_at).map(|(channel, _)| channel)
    }

    /// Reserves the memory for an announced reply.
    pub(super) fn proceed(&mut self, channel: Channel) {
        if let Some(request) = self.request(channel) {
            request.reserved = request.announced.take().unwrap_or_default();
        }
    }

    /// Ends a request, and returns its first partition. An error of the session is taken out of the
    /// reply, because it concerns no partition.
    pub(super) fn answered(
        &mut self,
        channel: Channel,
        reply: &mut FetchReply,
        config: &FetchConfig,
        now: Instant,
    ) -> Option<TopicPartition> {
        let broker = self.broker(channel)?;
        let throttled_until = (!reply.throttle.is_zero()).then_some(now + reply.throttle);
        broker.throttled_until = throttled_until.or(broker.throttled_until);
        for connection in [&mut broker.long_poll, &mut broker.backlog] {
            // The broker is reachable, whichever of its connections last failed.
            connection.problem = None;
            connection.retry_at = connection.retry_at.max(throttled_until);
        }
        match reply.error {
            _ if channel.is_backlog() => {}
            None => broker.session.answered(reply.session_id),
            Some(_) => broker.session.reset(),
        }
        let connection = broker.connection(channel);
        connection.failures = 0;
        if let Some(FetchSessionIdNotFound | InvalidFetchSessionEpoch | FetchSessionTopicIdError) =
            reply.error
        {
            *reply = FetchReply::default();
            connection.retry_at =
                connection.retry_at.max(Some(now + config.client.retry_backoff.first));
        }
        connection.request.take()?.first
    }

    pub(super) fn failed(
        &mut self,
        channel: Channel,
        why: &str,
        config: &FetchConfig,
        jitter: f64,
        now: Instant,
    ) {
        let Some(broker) = self.broker(channel) else { return };
        if !channel.is_backlog() {
            broker.session.reset();
        }
        let problem = format!("cannot fetch from {}: {why}", broker.address);
        let throttled_until = broker.throttled_until;
        let connection = broker.connection(channel);
        let failures = connection.failures.saturating_add(1);
        let wait = config.client.reconnect_backoff.delay(failures, jitter);
        // The first failure may be only that of a connection which the broker has closed as idle.
        let problem = (failures > 1).then_some(problem);
        let retry_at = throttled_until.max(Some(now + wait));
        *connection = Connection { request: None, retry_at, failures, problem };
    }

    /// The brokers that are given up if they are followers.
    pub(super) fn silent_brokers(&self, now: Instant) -> BTreeSet<i32> {
        let is_silent =
            |it: &Connection| it.overdue_at().is_some_and(|at| at + FOLLOWER_OVERDUE <= now);
        self.all()
            .filter(|(_, it)| is_silent(it))
            .filter_map(|(channel, _)| channel.broker())
            .collect()
    }

    /// Whether a broker is late or failing, so that its partitions may need another.
    pub(super) fn has_trouble(&self, now: Instant) -> bool {
        self.all().any(|(_, it)| {
            let is_failing = it.failures > 0 && it.retry_at.is_some_and(|at| now < at);
            is_failing || it.overdue_at().is_some_and(|at| at <= now)
        })
    }

    /// When the next reply becomes late, or a throttle is no longer shown.
    pub(super) fn timeout(&self, now: Instant) -> Option<Instant> {
        let shown =
            self.brokers.values().filter_map(|it| Some(it.throttled_until? + THROTTLE_SHOWN));
        self.all().filter_map(|(_, it)| it.overdue_at()).chain(shown).filter(|&at| now < at).min()
    }

    pub(super) fn problem(&self, now: Instant) -> Option<String> {
        let is_shown = |until| now < until + THROTTLE_SHOWN;
        match self.brokers.values().find(|it| it.throttled_until.is_some_and(is_shown)) {
            Some(Broker { address, .. }) => {
                Some(format!("the broker at {address} throttles the fetches, under a quota"))
            }
            None => self.all().find_map(|(_, it)| it.problem.clone()),
        }
    }

    /// The memory that is reserved for the replies on some of the connections.
    pub(super) fn reserved(&self, counts: fn(Channel) -> bool) -> usize {
        self.requests().filter(|&(channel, _)| counts(channel)).map(|(_, it)| it.reserved).sum()
    }

    pub(super) fn is_in_flight(&self, channel: Channel) -> bool {
        self.requests().any(|(busy, _)| busy == channel)
    }

    pub(super) fn verify(&self) {
        assert!(self.requests().all(|(_, it)| it.announced.is_some() == (it.reserved == 0)));
        assert!(self.all().all(|(_, it)| it.problem.is_none() || it.failures > 1));
    }

    fn all(&self) -> impl Iterator<Item = (Channel, &Connection)> {
        self.brokers.iter().flat_map(|(&id, broker)| {
            [(Channel::LongPoll(id), &broker.long_poll), (Channel::Backlog(id), &broker.backlog)]
        })
    }

    fn requests(&self) -> impl Iterator<Item = (Channel, &InFlight)> {
        self.all().filter_map(|(channel, it)| Some((channel, it.request.as_ref()?)))
    }

    fn broker(&mut self, channel: Channel) -> Option<&mut Broker> {
        self.brokers.get_mut(&channel.broker()?)
    }

    fn request(&mut self, channel: Channel) -> Option<&mut InFlight> {
        self.broker(channel)?.connection(channel).request.as_mut()
    }
}
