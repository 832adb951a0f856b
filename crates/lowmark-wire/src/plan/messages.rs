//! What goes into a [`Planner`](super::Planner), and what comes out.

use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::ResponseError;
use lowmark_core::{Position, TopicId, TopicPartition};

use crate::config::Address;
use crate::decode::AbortedTransaction;

/// Names a connection. A broker answers one request at a time on each, so it gets two: a long poll
/// must not delay a backlog, and a backlog must not delay a new record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    /// To any broker, for metadata.
    Metadata,
    /// To this broker, for the partitions that have caught up.
    LongPoll(i32),
    /// To this broker, for its other partitions.
    Backlog(i32),
}

impl Channel {
    /// Whether it is a [`Backlog`](Self::Backlog).
    pub fn is_backlog(self) -> bool {
        matches!(self, Self::Backlog(_))
    }

    /// The broker that it fetches from.
    pub fn broker(self) -> Option<i32> {
        match self {
            Self::LongPoll(broker) | Self::Backlog(broker) => Some(broker),
            Self::Metadata => None,
        }
    }
}

/// Something to do on a connection.
#[derive(Debug)]
pub enum Command {
    /// Connect if need be, send the request, and report the result.
    Send(Address, Request),
    /// Read the reply that was [announced](Report::Announced).
    Proceed,
    /// Close the connection, and report nothing more of its request.
    Close,
    /// End this fetch session at the broker, and then close. No request is in flight.
    EndSession(Address, i32),
}

/// A request to a broker.
#[derive(Debug)]
pub enum Request {
    /// For the leaders of these topics.
    Metadata(Vec<String>),
    /// For records.
    Fetch(FetchRequest),
}

/// The fields of a Fetch request that change from one to the next.
#[derive(Debug, Default)]
pub struct FetchRequest {
    /// How long the broker may wait for `min_bytes`.
    pub max_wait: Duration,
    /// See `max_wait`.
    pub min_bytes: usize,
    /// The most bytes of records. Only the first batch of the reply may exceed it (KIP-74).
    pub max_bytes: usize,
    /// A larger reply must be announced before it is read.
    pub reserved: usize,
    /// The fetch session (KIP-227), or 0.
    pub session_id: i32,
    /// 0 to begin a session, -1 for none, or else the number of the request in its session.
    pub session_epoch: i32,
    /// Whether the id of every topic in the session is known.
    pub has_topic_ids: bool,
    /// Whether to give `client.rack`, so that a leader can name a nearer replica (KIP-392).
    pub gives_rack: bool,
    /// The partitions to add to the session or to change, in the order to serve them.
    pub partitions: Vec<PartitionRequest>,
    /// The partitions to take out of the session.
    pub forgotten: Vec<PartitionRequest>,
}

/// One partition's part of a [`FetchRequest`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionRequest {
    /// The partition.
    pub partition: TopicPartition,
    /// Its topic's id.
    pub topic_id: Option<TopicId>,
    /// The offset to read from, and the epoch to check it with (KIP-320).
    pub position: Position,
    /// Whether the leader has still to check that position. Only an old Fetch needs to be told.
    pub needs_check: bool,
    /// The epoch of the leader, as the metadata has it.
    pub leader_epoch: i32,
    /// The most bytes for this partition.
    pub max_bytes: usize,
}

/// What happened on a connection.
#[derive(Debug)]
pub enum Report {
    /// The reply has this size, which is more than was reserved. It waits for [`Command::Proceed`].
    Announced(usize),
    /// The reply to [`Request::Metadata`].
    Metadata(Metadata),
    /// The reply to [`Request::Fetch`].
    Fetched(FetchReply),
    /// The request failed for this reason, and the connection is closed.
    Failed(String),
}

/// A Metadata reply.
#[derive(Debug, Default)]
pub struct Metadata {
    /// An error of the whole request.
    pub error: Option<ResponseError>,
    /// The cluster's id, or nothing.
    pub cluster_id: String,
    /// The brokers, by id.
    pub brokers: Vec<(i32, Address)>,
    /// The topics that were asked for.
    pub topics: Vec<TopicMetadata>,
}

/// One topic in a [`Metadata`] reply.
#[derive(Debug)]
pub struct TopicMetadata {
    /// Its name.
    pub name: String,
    /// Its id.
    pub id: Option<TopicId>,
    /// Why it cannot be read.
    pub error: Option<ResponseError>,
    /// How many partitions it has.
    pub partition_count: u32,
    /// The partitions that have a leader, by number.
    pub leaders: HashMap<i32, Leader>,
}

/// A partition's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leader {
    /// The broker's id.
    pub broker: i32,
    /// The leader epoch.
    pub epoch: i32,
}

/// A Fetch reply.
#[derive(Debug, Default)]
pub struct FetchReply {
    /// An error of the whole request.
    pub error: Option<ResponseError>,
    /// How long to send nothing to this broker (KIP-219).
    pub throttle: Duration,
    /// The fetch session, or 0.
    pub session_id: i32,
    /// Whether its version is below 12.
    pub is_old: bool,
    /// Within a session, only the partitions for which something has changed.
    pub partitions: Vec<PartitionReply>,
}

/// One partition's part of a [`FetchReply`].
#[derive(Debug)]
pub struct PartitionReply {
    /// The partition.
    pub partition: TopicPartition,
    /// Why it was not read.
    pub error: Option<ResponseError>,
    /// The end of what may be read under the isolation level.
    pub end: i64,
    /// If the log does not have the position's epoch up to its offset: the end of the last epoch
    /// that it has, up to that one.
    pub diverges_at: Option<Position>,
    /// The broker to read from instead.
    pub preferred_replica: Option<i32>,
    /// The aborted transactions that overlap the records.
    pub aborted: Vec<AbortedTransaction>,
    /// Record batches, of which the last may be cut off.
    pub records: Vec<u8>,
}

impl PartitionReply {
    /// A reply that has only an error.
    pub fn failed(partition: TopicPartition, error: ResponseError) -> Self {
        let (diverges_at, preferred_replica, aborted, records) = Default::default();
        Self {
            partition,
            error: Some(error),
            end: -1,
            diverges_at,
            preferred_replica,
            aborted,
            records,
        }
    }
}

pub(crate) fn describe(error: ResponseError) -> String {
    format!("{error:?} (error {})", error.code())
}
