//! The steps of one transaction, and which epoch may follow it.
//!
//! A request that got no answer can reach its broker at any later time. Under KIP-890 each transaction has
//! its own epoch, so such a request is refused. Otherwise the epoch is given up, and InitProducerId aborts
//! what is open and raises it. Only EndTxn is repeated before that, because a repeat tells the result.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;
use lowmark_core::{CommitError, Generation, StoredCommit, TopicPartition};

use super::clock::Clock;
use super::coordinators::Answer;
use super::errors::explain;
use super::messages::{CoordinatorKind, Denied, Granted, ProducerId, Request};
use crate::plan::describe;

/// The group's coordinator writes a request as one batch, which `message.max.bytes` limits to 1 MiB by default.
const REQUEST_BYTES: usize = 512 << 10;
/// A partition's record in that batch has at most this much, besides its names and its metadata.
const RECORD_BYTES: usize = 64;

/// The offsets that a transaction commits.
pub(super) struct Offsets {
    pub(super) generation: Option<Generation>,
    /// Sorted by topic.
    pub(super) commits: Vec<(TopicPartition, StoredCommit)>,
}

/// How many bytes of offsets go in one request. No error gives the broker's limit.
pub(super) struct OffsetLimit {
    bytes: usize,
    group_length: usize,
}

impl OffsetLimit {
    pub(super) fn new(group: &str) -> Self {
        Self { bytes: REQUEST_BYTES, group_length: group.len() }
    }

    /// How many of these fit.
    fn count(&self, commits: &[(TopicPartition, StoredCommit)]) -> usize {
        let mut bytes = 0;
        let fits = |(partition, commit): &&(TopicPartition, StoredCommit)| {
            bytes +=
                RECORD_BYTES + self.group_length + partition.topic().len() + commit.metadata.len();
            bytes <= self.bytes
        };
        commits.iter().take_while(fits).count().max(1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    AddPartitions(Vec<TopicPartition>),
    Produce,
    AddOffsets,
    /// The commits before this index are sent.
    CommitOffsets(usize),
    /// All is sent, and the caller has yet to say whether it still owns the partitions.
    Decide,
    Commit,
    Abort(CommitError),
    Ended(Ended),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Ended {
    pub(super) result: Result<(), CommitError>,
    /// What the next transaction may use. With `None` it needs InitProducerId first.
    pub(super) producer: Option<ProducerId>,
}

pub(super) struct Transaction {
    producer: ProducerId,
    offsets: Offsets,
    step: Step,
    /// Whether the coordinator may know of it. Without KIP-890 it refuses to abort one that it does not know.
    is_open: bool,
    /// Whether a request may still arrive, or a sequence number is unknown.
    is_in_doubt: bool,
    timeout: Duration,
    /// A request that fails from then on is not repeated.
    deadline: Instant,
}

impl Transaction {
    pub(super) fn new(
        producer: ProducerId,
        partitions: Vec<TopicPartition>,
        offsets: Offsets,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        let adds_partitions = !producer.has_kip_890 && !partitions.is_empty();
        Self {
            producer,
            offsets,
            step: if adds_partitions { Step::AddPartitions(partitions) } else { Step::Produce },
            is_open: producer.has_kip_890,
            is_in_doubt: false,
            timeout,
            deadline: now + timeout,
        }
    }

    pub(super) fn is_producing(&self) -> bool {
        self.step == Step::Produce
    }

    pub(super) fn ended(&self) -> Option<&Ended> {
        match &self.step {
            Step::Ended(ended) => Some(ended),
            _ => None,
        }
    }

    /// From now on no request is repeated.
    pub(super) fn hurry(&mut self, now: Instant) {
        (self.timeout, self.deadline) = (Duration::ZERO, now);
    }

    /// Notes that its next request has no broker to go to.
    pub(super) fn note_no_broker(&mut self, why: &str, clock: &mut Clock) {
        if clock.has_reached(self.deadline) {
            self.give_up(why);
        }
    }

    /// Takes the result of its outputs.
    pub(super) fn produced(
        &mut self,
        result: Result<(), CommitError>,
        is_in_doubt: bool,
        now: Instant,
    ) {
        self.is_in_doubt = is_in_doubt;
        match result {
            Err(error) => self.abort(error, now),
            Ok(()) if self.producer.has_kip_890 => self.step = Step::CommitOffsets(0),
            Ok(()) => self.step = Step::AddOffsets,
        }
    }

    /// Commits, if the offsets are sent and the member has given up none of their partitions.
    ///
    /// Under `group.protocol=consumer`, a member can give up a partition and keep its epoch (KAFKA-19974), so
    /// the broker may have accepted offsets of another member's partition. A partition that is given up after
    /// this check is safe: its next owner waits for the offsets.
    pub(super) fn decide(&mut self, is_outdated: impl FnOnce() -> bool, now: Instant) {
        if self.step != Step::Decide {
            return;
        }
        if self.offsets.generation.is_some() && is_outdated() {
            let why = "a partition was given up during the transaction";
            return self.abort(CommitError::Other(why.to_owned()), now);
        }
        self.end(Step::Commit, now);
    }

    /// Whom its next request is for, if it has one.
    pub(super) fn coordinator(&self) -> Option<CoordinatorKind> {
        match self.step {
            Step::Produce | Step::Decide | Step::Ended(_) => None,
            Step::CommitOffsets(_) => Some(CoordinatorKind::Group),
            _ => Some(CoordinatorKind::Transaction),
        }
    }

    pub(super) fn request(&self, limit: &OffsetLimit) -> Request {
        let producer = self.producer;
        match &self.step {
            Step::AddPartitions(partitions) => Request::AddPartitions(producer, partitions.clone()),
            Step::AddOffsets => Request::AddOffsets(producer),
            &Step::CommitOffsets(sent) => {
                let left = &self.offsets.commits[sent..];
                let (generation, commits) =
                    (self.offsets.generation.clone(), left[..limit.count(left)].to_vec());
                Request::CommitOffsets { producer, generation, commits }
            }
            Step::Commit => Request::EndTransaction { producer, commits: true },
            Step::Abort(_) => Request::EndTransaction { producer, commits: false },
            Step::Produce | Step::Decide | Step::Ended(_) => unreachable!("it has no coordinator"),
        }
    }

    /// Returns the error, if the coordinator does not add some of the outputs' partitions.
    #[must_use]
    pub(super) fn answered(
        &mut self,
        answer: Answer,
        limit: &mut OffsetLimit,
        now: Instant,
    ) -> Option<Denied> {
        let is_ending = matches!(self.step, Step::Commit | Step::Abort(_));
        let has_no_answer = matches!(answer, Answer::None(_));
        self.is_in_doubt |= has_no_answer;
        match answer {
            Answer::Granted(granted) => self.granted(granted, limit),
            Answer::Denied(denied) => return self.denied(denied, limit, now),
            Answer::Again(error) | Answer::None(error) => {
                let may_repeat = !has_no_answer || is_ending || self.producer.has_kip_890;
                if !may_repeat || now >= self.deadline {
                    self.give_up(&error.message);
                }
            }
        }
        None
    }

    fn granted(&mut self, granted: Granted, limit: &OffsetLimit) {
        self.is_open = true;
        let next = match granted {
            Granted::Producer(next) => Some(next),
            _ => Some(self.producer).filter(|it| !it.has_kip_890 && !self.is_in_doubt),
        };
        self.step = match &self.step {
            Step::AddPartitions(_) => Step::Produce,
            Step::AddOffsets => Step::CommitOffsets(0),
            &Step::CommitOffsets(sent) => match sent + limit.count(&self.offsets.commits[sent..]) {
                sent if sent < self.offsets.commits.len() => Step::CommitOffsets(sent),
                _ => Step::Decide,
            },
            Step::Commit => Step::Ended(Ended { result: Ok(()), producer: next }),
            Step::Abort(error) => Step::Ended(Ended { result: Err(error.clone()), producer: next }),
            Step::Produce | Step::Decide | Step::Ended(_) => unreachable!("it has sent no request"),
        };
    }

    fn denied(&mut self, denied: Denied, limit: &mut OffsetLimit, now: Instant) -> Option<Denied> {
        let why = explain(denied.error);
        let is_of_topic =
            matches!(denied.error, Code::TopicAuthorizationFailed | Code::UnknownTopicOrPartition);
        let error = match (&self.step, denied.error) {
            (Step::AddPartitions(_), _) if is_of_topic && !denied.partitions.is_empty() => {
                self.abort(CommitError::OutputRefused, now);
                return Some(denied);
            }
            (Step::CommitOffsets(_), code) if is_of_topic => {
                let topic = denied.partitions.first().map_or("", TopicPartition::topic);
                CommitError::Other(format!("topic {topic:?}: {}", describe(code)))
            }
            (Step::CommitOffsets(_), Code::OffsetMetadataTooLarge) => {
                let lengths = self.offsets.commits.iter().map(|(_, commit)| commit.metadata.len());
                CommitError::TooLarge(lengths.max().unwrap_or(0))
            }
            (Step::CommitOffsets(_), Code::InvalidCommitOffsetSize) => {
                limit.bytes /= 2;
                CommitError::Other(why)
            }
            (
                Step::CommitOffsets(_),
                Code::UnknownMemberId | Code::FencedInstanceId | Code::FencedMemberEpoch,
            ) => CommitError::Evicted(why),
            // The first three are the usual answers during a rebalance.
            (
                Step::AddOffsets | Step::CommitOffsets(_),
                Code::IllegalGeneration
                | Code::StaleMemberEpoch
                | Code::RebalanceInProgress
                | Code::GroupAuthorizationFailed,
            ) => CommitError::Other(why),
            _ => {
                self.give_up(&why);
                return None;
            }
        };
        self.abort(error, now);
        None
    }

    fn abort(&mut self, error: CommitError, now: Instant) {
        let ended = |producer| Step::Ended(Ended { result: Err(error.clone()), producer });
        if self.is_in_doubt && !self.producer.has_kip_890 {
            self.step = ended(None);
        } else if self.is_open {
            self.end(Step::Abort(error), now);
        } else {
            self.step = ended(Some(self.producer));
        }
    }

    /// The deadline leaves time to repeat a request that has waited for the whole timeout.
    fn end(&mut self, step: Step, now: Instant) {
        (self.step, self.deadline) = (step, now + self.timeout * 2);
    }

    /// Gives the epoch up. Even an error can follow a commit that the coordinator has stored.
    fn give_up(&mut self, why: &str) {
        let error = match &self.step {
            Step::Commit => {
                CommitError::InDoubt(format!("a transaction's result is unknown: {why}"))
            }
            Step::Abort(error) => error.clone(),
            _ => CommitError::Other(why.to_owned()),
        };
        self.step = Step::Ended(Ended { result: Err(error), producer: None });
    }

    pub(super) fn verify(&self) {
        let goes_on = !matches!(self.step, Step::Commit | Step::Abort(_) | Step::Ended(_));
        assert!(
            !(goes_on && self.is_in_doubt) || self.producer.has_kip_890,
            "it writes on in doubt"
        );
        if let Step::Ended(Ended { producer: Some(next), .. }) = &self.step {
            assert!(!self.is_in_doubt || *next != self.producer, "an epoch in doubt is kept");
        }
    }
}
