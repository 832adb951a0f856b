//! A second connection to a classic group's coordinator, for a member whose own is blocked.
//!
//! A broker serves one request at a time on each connection, and answers a JoinGroup only when all
//! members have joined. Until then it still takes the old generation's commits, and lets a member leave.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{FindCoordinatorRequest, LeaveGroupRequest, OffsetCommitRequest};
use kafka_protocol::protocol::Request;
use lowmark_core::{CommitError, Generation, Position, Refusal, TopicPartition};

use super::client::Client;
use super::error::Error;
use super::socket::Connector;
use super::wire::text;
use crate::TokenHandle;
use crate::config::{Address, FetchConfig};
use crate::plan::describe;

/// How long each step of a request may take.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The coordinator writes a request as one batch, which `message.max.bytes` limits to 1 MiB by default.
const REQUEST_BYTES: usize = 512 << 10;
/// A partition's record in that batch has at most this much, besides its names and its metadata.
const RECORD_BYTES: usize = 64;

/// A partition's offset, and the metadata to store with it.
type Offset = (TopicPartition, Position, String);

/// Its calls block. It connects at the first call, and again after a failure.
pub struct Coordinator {
    client: Client,
    bootstrap: Vec<Address>,
    group: String,
    address: Option<Address>,
}

impl Coordinator {
    /// For the coordinator of `group`.
    pub fn new(config: Arc<FetchConfig>, token: TokenHandle, group: &str) -> Self {
        let bootstrap = config.client.bootstrap.clone();
        let client = Client::new(
            Arc::new(Connector::new(config.client.clone(), token)),
            Box::new(|_| Ok(())),
        );
        Self { client, bootstrap, group: group.to_owned(), address: None }
    }

    /// Commits as a member of this generation.
    pub fn commit(&mut self, member: &Generation, offsets: &[Offset]) -> Result<(), CommitError> {
        let size = |(partition, _, metadata): &Offset| {
            RECORD_BYTES + self.group.len() + partition.topic().len() + metadata.len()
        };
        let largest = offsets.iter().map(size).max().unwrap_or(1);
        let mut refusals = Vec::new();
        for part in offsets.chunks((REQUEST_BYTES / largest).max(1)) {
            let errors =
                self.send_commit(member, part).map_err(|e| CommitError::Other(e.to_string()))?;
            for (partition, error) in errors {
                let why = describe(error);
                let is_deleted = match error {
                    ResponseError::UnknownTopicOrPartition => true,
                    ResponseError::TopicAuthorizationFailed => false,
                    ResponseError::UnknownMemberId => return Err(CommitError::Evicted(why)),
                    ResponseError::OffsetMetadataTooLarge => {
                        let longest = offsets.iter().map(|(.., metadata)| metadata.len()).max();
                        return Err(CommitError::TooLarge(longest.unwrap_or(0)));
                    }
                    _ => {
                        // The coordinator may have moved.
                        self.address = None;
                        return Err(CommitError::Other(why));
                    }
                };
                refusals.push(Refusal { partition, is_deleted, why });
            }
        }
        if refusals.is_empty() { Ok(()) } else { Err(CommitError::Refused(refusals)) }
    }

    /// Takes a member out of the group. The broker then answers that member's JoinGroup.
    pub fn leave(&mut self, member_id: &str) -> Result<(), String> {
        let request = LeaveGroupRequest::default()
            .with_group_id(text(&self.group).into())
            .with_member_id(text(member_id));
        match self.call(&request, 0..=2).map_err(|error| error.to_string())?.error_code.err() {
            None | Some(ResponseError::UnknownMemberId) => Ok(()),
            Some(error) => Err(describe(error)),
        }
    }

    /// Sends one request, and returns the partitions that have an error.
    fn send_commit(
        &mut self,
        member: &Generation,
        offsets: &[Offset],
    ) -> Result<Vec<(TopicPartition, ResponseError)>, Error> {
        let partition = |(partition, position, metadata): &Offset| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition())
                .with_committed_offset(position.offset)
                .with_committed_leader_epoch(position.epoch)
                .with_committed_metadata(Some(text(metadata)))
        };
        let topics = offsets.chunk_by(|(a, ..), (b, ..)| a.topic() == b.topic()).map(|run| {
            let (first, ..) = &run[0];
            let topic = OffsetCommitRequestTopic::default().with_name(text(first.topic()).into());
            topic.with_partitions(run.iter().map(partition).collect())
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(text(&self.group).into())
            .with_generation_id_or_member_epoch(member.number)
            .with_member_id(text(&member.member_id))
            .with_topics(topics.collect());
        // Version 6 is the first with leader epochs (KIP-320).
        let reply = self.call(&request, 6..=7)?;
        let answers = Vec::from_iter(reply.topics.iter().flat_map(|topic| {
            let name = |number| TopicPartition::new(topic.name.as_str(), number);
            topic.partitions.iter().map(move |it| (name(it.partition_index), it.error_code.err()))
        }));
        if answers.len() != offsets.len() {
            return Err(Error::failed("the reply is damaged: it lacks a partition"));
        }
        Ok(answers.into_iter().filter_map(|(partition, error)| Some((partition, error?))).collect())
    }

    fn call<R: Request>(
        &mut self,
        request: &R,
        known: RangeInclusive<i16>,
    ) -> Result<R::Response, Error> {
        let address = self.address.take().map_or_else(|| self.find(), Ok)?;
        let reply =
            self.client.exchange(&address, TIMEOUT, TIMEOUT, |it| it.call(request, known))?;
        self.address = Some(address);
        Ok(reply)
    }

    /// Asks the bootstrap servers in a random order, so that a bad one is not always the first.
    fn find(&mut self) -> Result<Address, Error> {
        fastrand::shuffle(&mut self.bootstrap);
        let mut found = Err(Error::failed("there is no bootstrap server"));
        for server in self.bootstrap.clone() {
            found = found.or_else(|_| self.connect_through(&server));
        }
        found
    }

    fn connect_through(&mut self, server: &Address) -> Result<Address, Error> {
        let request = FindCoordinatorRequest::default().with_key(text(&self.group));
        let reply =
            self.client.exchange(server, TIMEOUT, TIMEOUT, |it| it.call(&request, 0..=2))?;
        if let Some(error) = reply.error_code.err() {
            return Err(Error::Failed(describe(error)));
        }
        let address = Address::new(&reply.host, reply.port.try_into().map_err(Error::failed)?);
        self.client.exchange(&address, TIMEOUT, TIMEOUT, |_| Ok(address.clone()))
    }
}
