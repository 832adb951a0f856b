//! One partition: where it is fetched from, how far it has been fetched, and what its replies lead to.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use lowmark_core::fetch::{Fetch, Next};
use lowmark_core::{NO_EPOCH, Owner, Position, TopicId, TopicPartition};

use super::connections::Connections;
use super::messages::{Channel, Leader, PartitionReply, PartitionRequest, TopicMetadata, describe};
use crate::config::FetchConfig;
use crate::decode::{LENGTH_END, Segment};

/// The time between the polls of a partition that waits to join a long poll.
pub(super) const REPOLL: Duration = Duration::from_millis(10);
/// How long a replica is read before the leader is asked again. It is that of the Java client.
const REPLICA_LEASE: Duration = Duration::from_secs(300);
/// After a replica has failed, the leader is read for this long, or it would name the same one.
const LEADER_ONLY: Duration = Duration::from_secs(30);

/// An old broker may refuse a leader epoch so often, before the metadata is taken to be stuck.
const MOST_FENCED: u32 = 5;

/// Whether a request for a partition gives `client.rack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rack {
    /// It is read from a follower, which may refuse a client without a rack.
    Needed,
    Allowed,
    /// The leader must answer by itself, and not name a follower.
    Withheld,
}

/// What the last reply said about the records beyond the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lag {
    Unknown,
    Behind,
    CaughtUp,
}

/// The circumstances of one partition's reply.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// It rises with each one.
    pub(super) number: u64,
    /// Whether the partition was the first in a request for a backlog.
    pub(super) was_first: bool,
    /// See [`FetchReply::is_old`](super::FetchReply::is_old).
    pub(super) is_old: bool,
    pub(super) jitter: f64,
    pub(super) now: Instant,
}

/// What a partition's reply means beyond its cursor.
#[derive(Default)]
#[must_use]
pub(super) struct Outcome {
    pub(super) segment: Option<Segment>,
    /// Whether it has records, or its position has just been accepted.
    pub(super) is_readable: bool,
    pub(super) is_metadata_stale: bool,
}

pub(crate) struct Cursor {
    owner: Owner,
    topic_id: Option<TopicId>,
    /// Where the next request starts. The reader's position is at or before it.
    position: Position,
    partition: TopicPartition,
    lag: Lag,

    leader: Option<Leader>,
    /// The replica that the leader has named, and until when to read it.
    replica: Option<(i32, Instant)>,
    leader_only_until: Option<Instant>,
    /// Whether the present leader has checked the position against its log. It does not check when
    /// it names a replica (`readFromLog` in Kafka's ReplicaManager.scala).
    is_checked: bool,
    /// Set when the leader has refused the position with its epoch: it is asked again without.
    omits_epoch: bool,
    /// How often old brokers have refused a leader epoch as too low since one was taken, and the
    /// highest that they have refused.
    fenced: u32,
    fenced_epoch: i32,

    /// The connection whose reply counts for this partition.
    in_flight: Option<Channel>,
    retry_at: Option<Instant>,
    /// When it may next go on the backlog's connection, though it has caught up.
    repoll_at: Option<Instant>,
    failures: u32,
    /// The last error, once it is worth showing.
    error: Option<ResponseError>,

    /// The size of the next batch, if a reply has cut it off.
    next_batch: Option<usize>,
    /// The largest batch of the last reply that had any.
    usual_batch: usize,
    /// Orders the partitions by their last reply with records.
    served: u64,
    /// The number of the last reply before it began.
    began_after: u64,

    /// What follows the buffered records, if nothing more can be fetched.
    ending: Option<Next>,
    /// Where the leader says that its log differs.
    truncated_at: Option<i64>,
}

impl Cursor {
    pub(super) fn new(
        Fetch { owner, partition, from, leader_epoch, topic_id }: Fetch,
        began_after: u64,
    ) -> Self {
        // A position can be just past a gap that spans a change of leader. The epoch of the record
        // before the gap would then make it look truncated.
        let epoch = if leader_epoch == NO_EPOCH { from.epoch } else { leader_epoch };
        let position = Position { epoch, ..from };
        Self {
            owner,
            topic_id,
            position,
            partition,
            lag: Lag::Unknown,
            leader: None,
            replica: None,
            leader_only_until: None,
            is_checked: false,
            omits_epoch: false,
            fenced: 0,
            fenced_epoch: NO_EPOCH,
            in_flight: None,
            retry_at: None,
            repoll_at: None,
            failures: 0,
            error: None,
            next_batch: None,
            usual_batch: 0,
            served: 0,
            began_after,
            ending: None,
            truncated_at: None,
        }
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    pub(super) fn position(&self) -> Position {
        self.position
    }

    pub(super) fn lag(&self) -> Lag {
        self.lag
    }

    /// The number of the last reply before it began, unless it has been served since.
    pub(super) fn new_since(&self) -> Option<u64> {
        (self.served == 0).then_some(self.began_after)
    }

    pub(super) fn served(&self) -> u64 {
        self.served
    }

    pub(super) fn usual_batch(&self) -> usize {
        self.usual_batch
    }

    pub(super) fn ending(&self) -> Option<&Next> {
        self.ending.as_ref()
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.error.map(|error| format!("{} cannot be fetched: {}", self.partition, describe(error)))
    }

    /// The problem, if it is that the user may not read the topic.
    pub(crate) fn refusal(&self) -> Option<String> {
        self.problem().filter(|_| self.error == Some(ResponseError::TopicAuthorizationFailed))
    }

    pub(crate) fn is_checked(&self) -> bool {
        self.is_checked
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.lag == Lag::CaughtUp
    }

    pub(crate) fn truncated_at(&self) -> Option<i64> {
        self.truncated_at
    }

    /// The broker to fetch from.
    pub(super) fn broker(&self) -> Option<i32> {
        self.replica.map(|(broker, _)| broker).or(self.leader.map(|leader| leader.broker))
    }

    pub(super) fn is_in_flight_on(&self, channel: Channel) -> bool {
        self.in_flight == Some(channel)
    }

    /// The idle connection that it could be fetched on, and the earliest time for that.
    pub(super) fn next_request(
        &self,
        connections: &Connections,
        config: &FetchConfig,
    ) -> Option<(Channel, Option<Instant>)> {
        let broker = self.broker().filter(|_| self.in_flight.is_none() && self.ending.is_none())?;
        let (channel, retry_at) = connections.idle(broker, self.is_caught_up())?;
        let is_polled = self.is_caught_up() && channel.is_backlog();
        // Such a poll cannot wait for `fetch.min.bytes`, so the partition waits for the next long poll,
        // if it can join that.
        if is_polled && config.min_bytes > 1 && self.rack() != Rack::Withheld {
            return None;
        }
        Some((channel, retry_at.max(self.retry_at).max(self.repoll_at.filter(|_| is_polled))))
    }

    pub(super) fn send_on(&mut self, channel: Channel) {
        self.in_flight = Some(channel);
    }

    /// Its request has ended, with no word on this partition.
    pub(super) fn take_no_reply(&mut self, now: Instant) {
        self.in_flight = None;
        self.repoll_at = Some(now + REPOLL);
    }

    /// Its connection has failed. The backlog's connection finds out where it stands.
    pub(super) fn lose_request(&mut self, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        self.leave_replica(now);
        self.move_to(None);
    }

    pub(super) fn take_metadata(&mut self, topic: &TopicMetadata) {
        if self.topic_id.zip(topic.id).is_some_and(|(known, found)| known != found) {
            return self.end(Next::OutOfRange);
        }
        self.topic_id = self.topic_id.or(topic.id);
        match topic.leaders.get(&self.partition.partition()) {
            Some(&leader) => self.set_leader(leader),
            // This broker may be the one that is out of date, so a known leader is tried.
            None if self.leader.is_some() => {}
            None => self.fail(topic.error.unwrap_or(ResponseError::LeaderNotAvailable)),
        }
    }

    pub(super) fn take_reply(
        &mut self,
        part: PartitionReply,
        turn: Turn,
        config: &FetchConfig,
    ) -> Outcome {
        let (mut outcome, partition, now) = (Outcome::default(), &part.partition, turn.now);
        self.in_flight = None;
        let leads = |broker| self.leader.is_some_and(|leader| leader.broker == broker);
        let replica = part.preferred_replica.filter(|&broker| !leads(broker));
        match (part.error, part.diverges_at, replica) {
            // Only the leader's word on a position counts.
            (Some(_), ..) | (_, Some(_), _) | (.., Some(_)) if self.replica.is_some() => {
                self.leave_replica(now);
                outcome.is_metadata_stale = true;
            }
            (Some(ResponseError::OffsetOutOfRange), ..) if self.log_may_lack_epochs() => {
                self.omits_epoch = true;
            }
            (Some(ResponseError::OffsetOutOfRange), ..) => self.ending = Some(Next::OutOfRange),
            (Some(error), ..) => {
                tracing::debug!(target: "lowmark", %partition, ?error, "a fetch was refused");
                self.fail(error);
                if turn.is_old && error == ResponseError::FencedLeaderEpoch {
                    (self.fenced, self.is_checked) = (self.fenced.saturating_add(1), false);
                    self.fenced_epoch =
                        self.fenced_epoch.max(self.leader.map_or(NO_EPOCH, |it| it.epoch));
                }
                let wait = match follows_election(error) {
                    true => config.client.retry_backoff.delay(self.failures, turn.jitter),
                    false => config.error_backoff,
                };
                self.retry_at = Some(now + wait);
                outcome.is_metadata_stale = true;
            }
            (None, Some(end), _) if end.offset < self.position.offset => {
                self.ending = Some(Next::OutOfRange);
                self.truncated_at = Some(end.offset);
            }
            // The log reaches the position, and lacks its epoch. A replica never learns of an epoch
            // without records, so this is taken to be one, as in the Java client and librdkafka.
            (None, Some(end), _) if end.epoch < self.position.epoch => {
                self.position.epoch = end.epoch;
                self.lag = Lag::Unknown;
            }
            (None, Some(_), _) => self.ending = Some(Next::OutOfRange),
            (None, None, Some(replica)) => {
                tracing::debug!(target: "lowmark", %partition, replica, "fetching from a follower");
                self.move_to(Some((replica, now + REPLICA_LEASE)));
            }
            (None, None, None) => return self.take_records(part, turn),
        }
        outcome
    }

    /// Fetches no more.
    pub(super) fn end(&mut self, ending: Next) {
        self.ending = Some(ending);
        self.in_flight = None;
    }

    /// Goes back to a position, which the present leader may not have checked. What has ended the
    /// fetch is found again.
    pub(super) fn go_back(&mut self, position: Position) {
        self.position = position;
        self.is_checked = false;
        self.next_batch = None;
        self.truncated_at = None;
        self.ending = None;
        self.move_to(None);
    }

    pub(super) fn rack(&self) -> Rack {
        // A position from the present leader's epoch cannot have been truncated.
        let is_current = self.leader.is_some_and(|leader| leader.epoch == self.position.epoch);
        let stays_at_leader = self.leader_only_until.is_some() || self.omits_leader_epoch();
        match self.replica {
            Some(_) => Rack::Needed,
            None if (self.is_checked || is_current) && !stays_at_leader => Rack::Allowed,
            None => Rack::Withheld,
        }
    }

    /// Before Kafka 2.4, the metadata can have an old leader epoch for as long as a reassignment takes
    /// (KAFKA-9212). The leader then refuses every request that names it.
    fn omits_leader_epoch(&self) -> bool {
        self.fenced >= MOST_FENCED && self.leader.is_some_and(|it| it.epoch <= self.fenced_epoch)
    }

    /// Whether a position that is out of range may be so only because the log has no epochs. A log in
    /// message format 0 or 1 has none, and its leader then refuses any fetch that names one
    /// (`readRecords` in Kafka's Partition.scala).
    fn log_may_lack_epochs(&self) -> bool {
        let is_known = |leader: Leader| {
            let newest = if leader.epoch == NO_EPOCH { i32::MAX } else { leader.epoch };
            (0..=newest).contains(&self.position.epoch)
        };
        !self.is_checked && !self.omits_epoch && self.leader.is_some_and(is_known)
    }

    fn set_leader(&mut self, leader: Leader) {
        // Brokers learn of an election at different times, so metadata can go back.
        let is_stale = self.failures == 0 && self.leader.is_some_and(|it| leader.epoch < it.epoch);
        if self.leader != Some(leader) && !is_stale {
            let partition = &self.partition;
            tracing::debug!(target: "lowmark", %partition, ?leader, "the leader is known");
            (self.leader, self.retry_at) = (Some(leader), None);
            (self.is_checked, self.omits_epoch) = (false, false);
            self.move_to(None);
        }
    }

    pub(super) fn end_leases(&mut self, now: Instant) {
        self.leader_only_until.take_if(|until| *until <= now);
        if self.replica.is_some_and(|(_, until)| until <= now) && self.in_flight.is_none() {
            self.move_to(None);
        }
    }

    pub(super) fn leave_replica(&mut self, now: Instant) {
        if self.replica.is_some() {
            self.leader_only_until = Some(now + LEADER_ONLY);
            self.move_to(None);
        }
    }

    /// Counts a failure. Errors that an election causes show only if they last.
    fn fail(&mut self, error: ResponseError) {
        self.failures = self.failures.saturating_add(1);
        self.lag = Lag::Unknown;
        if self.failures >= 5 || !follows_election(error) {
            self.error = Some(error);
        }
    }

    /// The bytes to ask for, if `wanted` would do and the topic's batches have `typical` bytes.
    ///
    /// A broker cuts the last batch off at the limit, and that part is downloaded again. So where
    /// it would be a large part, this asks for one batch and the length of the next.
    pub(super) fn bytes_to_ask(&self, wanted: usize, typical: usize) -> usize {
        let usual = if self.usual_batch == 0 { typical } else { self.usual_batch };
        let next = self.next_batch.unwrap_or(usual + usual / 8);
        match next.max(usual) {
            largest if wanted / 3 >= largest => wanted,
            largest if next < largest / 4 => next + largest + largest / 8,
            _ => next + LENGTH_END,
        }
    }

    pub(super) fn request(&self, max_bytes: usize) -> PartitionRequest {
        // A follower does not know an epoch that has no records yet, and would refuse it. The
        // leader has checked the position, and the leader epoch tells of the next election.
        let omits_epoch = self.replica.is_some() || self.omits_epoch;
        let epoch = if omits_epoch { NO_EPOCH } else { self.position.epoch };
        let leader = self.leader.filter(|_| !self.omits_leader_epoch());
        PartitionRequest {
            partition: self.partition().clone(),
            topic_id: self.topic_id,
            position: Position { epoch, ..self.position },
            needs_check: !self.is_checked && epoch != NO_EPOCH,
            leader_epoch: leader.map_or(NO_EPOCH, |leader| leader.epoch),
            max_bytes,
        }
    }

    pub(super) fn verify(&self, connections: &Connections) {
        if let Some(channel) = self.in_flight {
            assert!(connections.is_in_flight(channel), "it waits for a reply that never comes");
            assert!(channel.broker() == self.broker() && self.ending.is_none());
        }
        assert!(self.truncated_at.is_none() || self.ending.is_some());
    }

    fn take_records(&mut self, part: PartitionReply, turn: Turn) -> Outcome {
        let was_checked = std::mem::replace(&mut self.is_checked, true);
        self.failures = 0;
        self.error = None;
        if !self.omits_leader_epoch() {
            (self.fenced, self.fenced_epoch) = (0, NO_EPOCH);
        }
        let scan = Segment::scan(part.records, part.aborted, self.position.offset);
        // Without the leader's epoch, only a later one in the records shows an election.
        let is_later = |(_, end): &(_, Position)| end.epoch > self.position.epoch;
        if was_checked && self.omits_leader_epoch() && scan.batches.as_ref().is_some_and(is_later) {
            (self.is_checked, self.lag) = (false, Lag::Unknown);
            return Outcome::default();
        }
        let has_records = scan.batches.is_some();
        let mut outcome =
            Outcome { is_readable: has_records || !was_checked, ..Outcome::default() };
        if let Some((segment, end)) = scan.batches {
            self.position = end;
            self.served = turn.number;
            self.next_batch = scan.cut_off;
            self.usual_batch = scan.largest;
            outcome.segment = Some(segment);
        }
        let is_behind = self.position.offset < part.end;
        self.lag = if is_behind { Lag::Behind } else { Lag::CaughtUp };
        self.repoll_at = (!has_records).then_some(turn.now + REPOLL);
        if is_behind && !has_records {
            // A broker sends nothing of a first batch that is over the partition's limit, so its
            // size is unknown. The partition goes first in a later request, where it has no limit.
            let guess = self.next_batch.unwrap_or(self.usual_batch).saturating_mul(2);
            self.next_batch = scan.cut_off.or(Some(guess).filter(|&guess| guess > 0));
            if turn.was_first {
                // It was first already, so it must not keep the others from that place.
                self.served = turn.number;
                self.retry_at = Some(turn.now + REPOLL);
            }
        }
        if let Some(why) = scan.defect {
            let why = format!("the batch at offset {}: {why}", self.position.offset);
            self.ending = Some(Next::Unreadable(why));
        }
        outcome
    }

    fn move_to(&mut self, replica: Option<(i32, Instant)>) {
        (self.replica, self.in_flight, self.lag) = (replica, None, Lag::Unknown);
    }
}

/// Whether an error means that the metadata is out of date, here or on the broker.
fn follows_election(error: ResponseError) -> bool {
    use ResponseError::*;
    matches!(
        error,
        UnknownTopicOrPartition
            | LeaderNotAvailable
            | NotLeaderOrFollower
            | ReplicaNotAvailable
            | KafkaStorageError
            | FencedLeaderEpoch
            | UnknownLeaderEpoch
            | OffsetNotAvailable
            | UnknownTopicId
            | InconsistentTopicId
    )
}
