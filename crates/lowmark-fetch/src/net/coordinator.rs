//! A second connection to a classic group's coordinator, for a member whose own is blocked.
//!
//! A broker serves one request at a time on each connection, and answers a JoinGroup only when all
//! members have joined. Until then it still takes the old generation's commits, and lets a member leave.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{FindCoordinatorRequest, LeaveGroupRequest, OffsetCommitRequest};
use lowmark_core::{CommitError, Generation, Position, Refusal, TopicPartition};

use super::connection::Connection;
use super::wire::text;
use super::{Connector, Error, shape};
use crate::plan::describe;
use crate::{Address, Config, TokenHandle};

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
    connector: Arc<Connector>,
    group: String,
    connection: Option<Connection>,
}

impl Coordinator {
    /// For the coordinator of `group`.
    pub fn new(config: Arc<Config>, token: TokenHandle, group: &str) -> Self {
        let connector = Arc::new(Connector::new(config, token));
        Self { connector, group: group.to_owned(), connection: None }
    }

    /// Commits as a member of this generation.
    pub fn commit(&mut self, member: &Generation, offsets: &[Offset]) -> Result<(), CommitError> {
        let size = |(partition, _, metadata): &Offset| {
            RECORD_BYTES + self.group.len() + partition.topic().len() + metadata.len()
        };
        let largest = offsets.iter().map(size).max().unwrap_or(1);
        let mut refusals = Vec::new();
        for part in offsets.chunks((REQUEST_BYTES / largest).max(1)) {
            let errors = self.send_commit(member, part).map_err(|e| CommitError::Other(why(e)))?;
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
                        self.connection = None;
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
        let left = self.with_connection(|connection| {
            let version = connection.version::<LeaveGroupRequest>(0..=2)?;
            match connection.call(&request, version, shape::NO_ARRAY)?.error_code.err() {
                None | Some(ResponseError::UnknownMemberId) => Ok(()),
                Some(error) => Err(Error::Failed(describe(error))),
            }
        });
        left.map_err(why)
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
        let reply = self.with_connection(|connection| {
            // Version 6 is the first with leader epochs (KIP-320).
            let version = connection.version::<OffsetCommitRequest>(6..=7)?;
            connection.call(&request, version, shape::OFFSET_COMMIT)
        })?;
        let answers = Vec::from_iter(reply.topics.iter().flat_map(|topic| {
            let name = |number| TopicPartition::new(topic.name.as_str(), number);
            topic.partitions.iter().map(move |it| (name(it.partition_index), it.error_code.err()))
        }));
        if answers.len() != offsets.len() {
            return Err(Error::failed("the reply is damaged: it lacks a partition"));
        }
        Ok(answers.into_iter().filter_map(|(partition, error)| Some((partition, error?))).collect())
    }

    fn with_connection<T>(
        &mut self,
        call: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        connection.prepare(TIMEOUT)?;
        let answer = call(&mut connection)?;
        self.connection = Some(connection);
        Ok(answer)
    }

    /// Asks the bootstrap servers in a random order, so that a bad one is not always the first.
    fn connect(&self) -> Result<Connection, Error> {
        let mut servers = self.connector.config.bootstrap.clone();
        fastrand::shuffle(&mut servers);
        let mut connected = Err(Error::failed("there is no bootstrap server"));
        for server in servers {
            connected = connected.or_else(|_| self.connect_through(server));
        }
        connected
    }

    fn connect_through(&self, server: Address) -> Result<Connection, Error> {
        let open = |address| Connection::establish(&self.connector, address, TIMEOUT, |_| Ok(()));
        let mut connection = open(server)?;
        let version = connection.version::<FindCoordinatorRequest>(0..=2)?;
        let request = FindCoordinatorRequest::default().with_key(text(&self.group));
        let reply = connection.call(&request, version, shape::NO_ARRAY)?;
        if let Some(error) = reply.error_code.err() {
            return Err(Error::Failed(describe(error)));
        }
        let address = Address::new(&reply.host, reply.port.try_into().map_err(Error::failed)?);
        if address == connection.address { Ok(connection) } else { open(address) }
    }
}

fn why(error: Error) -> String {
    let (Error::Failed(why) | Error::Unsupported(why)) = error;
    why
}
