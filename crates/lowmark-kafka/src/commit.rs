//! Splits a commit into requests that the broker can store, and joins their results.

use std::collections::{BTreeMap, BTreeSet};

use lowmark_core::{CommitError, Position, Refusal, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::error::describe;
use crate::ffi::{Consumer, Element, Event, List};

/// The coordinator writes a request as one batch, which `message.max.bytes` limits to 1 MiB by default.
const REQUEST_BYTES: usize = 512 << 10;
/// A partition's record in that batch has at most this much, besides its names and its metadata.
const RECORD_BYTES: usize = 64;

/// The one commit that is in flight.
pub(crate) struct CommitSender {
    group_bytes: usize,
    request_bytes: usize,
    /// The topics that get requests of their own, until one is taken. librdkafka gives one partition's
    /// error to all others in its request (`rd_kafka_cgrp_update_committed_offsets` in rdkafka_cgrp.c).
    separate: BTreeSet<String>,
    /// The requests that have no result yet.
    pending: usize,
    /// The worst of the results so far.
    failure: Option<CommitError>,
    longest_metadata: usize,
}

impl CommitSender {
    pub(crate) fn new(group: &str) -> Self {
        let (separate, pending, failure, longest_metadata) = Default::default();
        Self {
            group_bytes: group.len(),
            request_bytes: REQUEST_BYTES,
            separate,
            pending,
            failure,
            longest_metadata,
        }
    }

    pub(crate) fn send(
        &mut self,
        consumer: &Consumer,
        commits: &[(TopicPartition, Position, String)],
    ) -> Result<(), CommitError> {
        let mut requests = BTreeMap::<_, (Vec<List>, usize)>::new();
        (self.pending, self.failure, self.longest_metadata) = (0, None, 0);
        for (partition, position, metadata) in commits {
            let size = stored_size(self.group_bytes, partition, metadata.len());
            let topic = Some(partition.topic()).filter(|&topic| self.separate.contains(topic));
            let (lists, bytes) = requests.entry(topic).or_default();
            if lists.is_empty() || *bytes + size > self.request_bytes {
                lists.push(List::new());
                *bytes = 0;
            }
            *bytes += size;
            self.longest_metadata = self.longest_metadata.max(metadata.len());
            lists.last_mut().expect("there is one").add(partition, *position, metadata.as_bytes());
        }
        for list in requests.into_values().flat_map(|(lists, _)| lists) {
            match consumer.commit(&list) {
                Ok(()) => self.pending += 1,
                Err(error) => self.note(CommitError::Other(error.message)),
            }
        }
        self.failure.take_if(|_| self.pending == 0).map_or(Ok(()), Err)
    }

    /// Takes one request's result, and returns the commit's once that was the last.
    pub(crate) fn answered(
        &mut self,
        event: &Event<'_>,
        is_subscribed: bool,
    ) -> Option<Result<(), CommitError>> {
        if let Some(error) = self.error_of(event, is_subscribed) {
            self.note(error);
        }
        self.pending = self.pending.saturating_sub(1);
        (self.pending == 0).then(|| self.failure.take().map_or(Ok(()), Err))
    }

    /// An error of the whole commit hides those of single partitions, and an eviction hides any other.
    fn note(&mut self, error: CommitError) {
        self.failure = Some(match (self.failure.take(), error) {
            (Some(CommitError::Refused(first)), CommitError::Refused(more)) => {
                CommitError::Refused([first, more].concat())
            }
            (Some(CommitError::Refused(_)), error) => error,
            (Some(first @ CommitError::Evicted(_)), _)
            | (Some(first), CommitError::Refused(_) | CommitError::SomeTopicRefused) => first,
            (_, error) => error,
        });
    }

    /// The result of a request that has failed for no reason but these refusals.
    fn attribute(&mut self, event: &Event<'_>, refusals: Vec<Refusal>) -> Option<CommitError> {
        if refusals.is_empty() && self.separate.is_empty() {
            return None;
        }
        let topics = event.partitions().iter().map(|it| it.partition().topic().to_owned());
        let topics = BTreeSet::from_iter(topics);
        if refusals.is_empty() {
            self.separate.retain(|topic| !topics.contains(topic));
            return None;
        }
        let is_one_topic = topics.len() == 1;
        self.separate.extend(topics);
        Some(if is_one_topic {
            CommitError::Refused(refusals)
        } else {
            CommitError::SomeTopicRefused
        })
    }

    fn error_of(&mut self, event: &Event<'_>, is_subscribed: bool) -> Option<CommitError> {
        let is_of_topic =
            |code| is_missing(code) || code == Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
        let refusals =
            event.partitions().iter().filter(|it| is_of_topic(it.code())).map(|it| Refusal {
                partition: it.partition(),
                is_deleted: is_missing(it.code()),
                why: describe(it.code()),
            });
        let refusals = Vec::from_iter(refusals);
        let mut codes = event.partitions().iter().map(Element::code).chain([event.code()]);
        let is_of_all = |&code: &Code| {
            code != Code::RD_KAFKA_RESP_ERR_NO_ERROR && (refusals.is_empty() || !is_of_topic(code))
        };
        let Some(code) = codes.find(is_of_all) else {
            return self.attribute(event, refusals);
        };
        Some(match code {
            Code::RD_KAFKA_RESP_ERR_INVALID_COMMIT_OFFSET_SIZE => {
                // The error does not give the broker's limit.
                self.request_bytes /= 2;
                CommitError::Other(describe(code))
            }
            Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID if !is_subscribed => CommitError::Other(
                "the group has subscribed members, so it takes no commit for fixed partitions"
                    .into(),
            ),
            _ => commit_error(code, self.longest_metadata),
        })
    }
}

/// What a partition's commit adds to the coordinator's batch.
fn stored_size(group: usize, partition: &TopicPartition, metadata: usize) -> usize {
    RECORD_BYTES + group + partition.topic().len() + metadata
}

/// The meaning of the coordinator's error for a whole commit.
fn commit_error(code: Code, longest_metadata: usize) -> CommitError {
    match code {
        Code::RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE => {
            CommitError::TooLarge(longest_metadata)
        }
        Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID
        | Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID
        | Code::RD_KAFKA_RESP_ERR_FENCED_MEMBER_EPOCH
        | Code::RD_KAFKA_RESP_ERR__ASSIGNMENT_LOST => CommitError::Evicted(describe(code)),
        _ => CommitError::Other(describe(code)),
    }
}

fn is_missing(code: Code) -> bool {
    use Code::*;
    matches!(code, RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_ID)
}
