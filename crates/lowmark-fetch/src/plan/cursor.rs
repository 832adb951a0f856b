//! One partition: where it is fetched from, how far it has been fetched, and what is buffered.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use lowmark_core::fetch::{Fetch, Next};
use lowmark_core::{NO_EPOCH, Owner, Position, TopicId, TopicPartition};

use super::{Channel, Leader, PartitionRequest};
use crate::decode::LENGTH_END;

/// How long a replica is read before the leader is asked again. It is that of the Java client.
const REPLICA_LEASE: Duration = Duration::from_secs(300);
/// After a replica has failed, the leader is read for this long, or it would name the same one.
const LEADER_ONLY: Duration = Duration::from_secs(30);

/// What the last reply said about the records beyond the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lag {
    Unknown,
    Behind,
    CaughtUp,
}

pub(super) struct Cursor {
    pub(super) owner: Owner,
    pub(super) topic_id: Option<TopicId>,
    /// Where the next request starts. The reader's position is at or before it.
    pub(super) position: Position,
    partition: TopicPartition,
    pub(super) lag: Lag,

    pub(super) leader: Option<Leader>,
    /// The replica that the leader has named, and until when to read it.
    replica: Option<(i32, Instant)>,
    leader_only_until: Option<Instant>,
    /// Whether the present leader has checked the position against its log. It does not check when
    /// it names a replica (`readFromLog` in Kafka's ReplicaManager.scala).
    pub(super) is_checked: bool,
    /// Set when the leader has refused the position with its epoch: it is asked again without.
    pub(super) omits_epoch: bool,

    /// The connection whose reply counts for this partition.
    pub(super) in_flight: Option<Channel>,
    pub(super) retry_at: Option<Instant>,
    /// When it may next go on the backlog's connection, though it has caught up.
    pub(super) repoll_at: Option<Instant>,
    pub(super) failures: u32,
    pub(super) problem: Option<String>,

    /// The size of the next batch, if a reply has cut it off.
    pub(super) next_batch: Option<usize>,
    /// The largest batch of the last reply that had any.
    pub(super) usual_batch: usize,
    /// Orders the partitions by their last reply with records.
    pub(super) served: u64,

    /// What follows the buffered records, if nothing more can be fetched.
    pub(super) ending: Option<Next>,
    /// Where the leader says that its log differs.
    pub(super) truncated_at: Option<i64>,
}

impl Cursor {
    pub(super) fn new(Fetch { owner, partition, from, leader_epoch, topic_id }: Fetch) -> Self {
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
            in_flight: None,
            retry_at: None,
            repoll_at: None,
            failures: 0,
            problem: None,
            next_batch: None,
            usual_batch: 0,
            served: 0,
            ending: None,
            truncated_at: None,
        }
    }

    /// The broker to fetch from.
    pub(super) fn broker(&self) -> Option<i32> {
        self.replica.map(|(broker, _)| broker).or(self.leader.map(|leader| leader.broker))
    }

    pub(super) fn is_on_replica(&self) -> bool {
        self.replica.is_some()
    }

    pub(super) fn may_be_redirected(&self, now: Instant) -> bool {
        // A position from the present leader's epoch cannot have been truncated.
        let is_current = self.leader.is_some_and(|leader| leader.epoch == self.position.epoch);
        (self.is_checked || is_current) && self.leader_only_until.is_none_or(|until| until <= now)
    }

    /// Whether a position that is out of range may be so only because the log has no epochs. A log in
    /// message format 0 or 1 has none, and its leader then refuses any fetch that names one
    /// (`readRecords` in Kafka's Partition.scala).
    pub(super) fn log_may_lack_epochs(&self) -> bool {
        let is_known = |leader: Leader| (0..=leader.epoch).contains(&self.position.epoch);
        !self.is_checked && !self.omits_epoch && self.leader.is_some_and(is_known)
    }

    pub(super) fn set_leader(&mut self, leader: Leader) {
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

    pub(super) fn redirect(&mut self, replica: i32, now: Instant) {
        let partition = &self.partition;
        tracing::debug!(target: "lowmark", %partition, replica, "fetching from a follower");
        self.move_to(Some((replica, now + REPLICA_LEASE)));
    }

    pub(super) fn end_replica_lease(&mut self, now: Instant) {
        if self.replica.is_some_and(|(_, until)| until <= now) && self.in_flight.is_none() {
            self.move_to(None);
        }
    }

    pub(super) fn leave_replica(&mut self, now: Instant) {
        if self.is_on_replica() {
            self.leader_only_until = Some(now + LEADER_ONLY);
            self.move_to(None);
        }
    }

    pub(super) fn return_to_leader(&mut self) {
        self.move_to(None);
    }

    /// Counts a failure. Errors that an election causes show only if they last.
    pub(super) fn fail(&mut self, error: ResponseError) {
        self.failures = self.failures.saturating_add(1);
        self.lag = Lag::Unknown;
        if self.failures >= 5 || !follows_election(error) {
            let partition = &self.partition;
            self.problem = Some(format!("{partition} cannot be fetched: {}", describe(error)));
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
        let omits_epoch = self.is_on_replica() || self.omits_epoch;
        let epoch = if omits_epoch { NO_EPOCH } else { self.position.epoch };
        PartitionRequest {
            partition: self.partition().clone(),
            topic_id: self.topic_id,
            position: Position { epoch, ..self.position },
            leader_epoch: self.leader.map_or(NO_EPOCH, |leader| leader.epoch),
            max_bytes,
        }
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    fn move_to(&mut self, replica: Option<(i32, Instant)>) {
        (self.replica, self.in_flight, self.lag) = (replica, None, Lag::Unknown);
    }
}

/// Whether an error means that the metadata is out of date, here or on the broker.
pub(super) fn follows_election(error: ResponseError) -> bool {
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

pub(crate) fn describe(error: ResponseError) -> String {
    format!("{error:?} (error {})", error.code())
}
