//! What goes into a [`Sender`](super::Sender), and what comes out.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use lowmark_core::{Generation, Outputs, StoredCommit, TopicPartition};

use super::Codec;
use crate::config::Address;
use crate::plan::Metadata;

/// Names a connection. It carries one request at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    /// To any broker, for metadata.
    Metadata,
    /// To a coordinator, or to any broker in the search for it.
    Coordinator(CoordinatorKind),
    /// One of those to a partition's leader. A broker serves a connection's requests one after the
    /// other, so only several connections let it work on several.
    Leader {
        /// The broker's id.
        broker: i32,
        /// It counts from 0.
        number: usize,
    },
}

/// The two coordinators of a transaction, with their numbers in FindCoordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CoordinatorKind {
    /// That of the consumer's group.
    Group = 0,
    /// That of the transactional id.
    Transaction = 1,
}

/// Connect if need be, send the request, and give one [`Report`].
#[derive(Debug)]
pub struct Command {
    /// The connection.
    pub channel: Channel,
    /// The broker.
    pub address: Address,
    /// What to send.
    pub request: Request,
}

/// What the brokers know a producer by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerId {
    /// The id.
    pub id: i64,
    /// A broker that has seen an epoch refuses the earlier ones.
    pub epoch: i16,
    /// Whether each transaction has its own epoch, and the brokers add its partitions (KIP-890).
    pub has_kip_890: bool,
}

/// A request to a broker.
#[derive(Clone, Debug)]
pub enum Request {
    /// For the partitions and leaders of these topics.
    Metadata(Vec<String>),
    /// None, but open a new connection and log in.
    Connect,
    /// Produce.
    Produce(ProduceRequest),
    /// FindCoordinator.
    FindCoordinator(CoordinatorKind),
    /// InitProducerId. With a transactional id, it aborts the open transaction and raises the epoch.
    InitProducerId,
    /// AddPartitionsToTxn.
    AddPartitions(ProducerId, Vec<TopicPartition>),
    /// AddOffsetsToTxn.
    AddOffsets(ProducerId),
    /// TxnOffsetCommit.
    CommitOffsets {
        /// The sender.
        producer: ProducerId,
        /// That of a subscribed member (KIP-447).
        generation: Option<Generation>,
        /// Sorted by topic.
        commits: Vec<(TopicPartition, StoredCommit)>,
    },
    /// EndTxn.
    EndTransaction {
        /// The sender.
        producer: ProducerId,
        /// Whether to commit, and not to abort.
        commits: bool,
    },
}

/// One batch for each of some partitions.
#[derive(Clone, Debug)]
pub struct ProduceRequest {
    /// The sender, if it is idempotent.
    pub producer: Option<ProducerId>,
    /// Those of the whole write.
    pub outputs: Arc<Vec<Outputs>>,
    /// Sorted by topic.
    pub batches: Vec<Batch>,
}

/// Consecutive outputs for one partition.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The partition.
    pub partition: TopicPartition,
    /// The first output's sequence number.
    pub sequence: i32,
    /// How to compress it.
    pub codec: Codec,
    /// It has at least one.
    pub items: Vec<Item>,
}

/// One output of a write.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    /// The index of its record in the write.
    pub record: u32,
    /// The length of its [body](lowmark_core::EncodedOutput::body).
    pub(super) size: u32,
    /// Where that begins in the record's outputs.
    pub(super) start: usize,
    pub(super) timestamp: i64,
}

impl Item {
    /// About what it adds to a batch: its body, its length and its deltas.
    #[inline]
    pub(super) fn batch_bytes(self) -> usize {
        self.size as usize + 8
    }

    /// Its key, value and headers.
    #[inline]
    pub fn body(self, outputs: &[Outputs]) -> &[u8] {
        &outputs[self.record as usize].bytes()[self.start..][..self.size as usize]
    }
}

/// What came of a [`Command`].
#[derive(Debug)]
pub enum Report {
    /// The reply to [`Request::Metadata`].
    Metadata(Metadata),
    /// [`Request::Connect`] has succeeded.
    Connected,
    /// The reply to [`Request::Produce`].
    Produced(ProduceReply),
    /// The reply to any other request.
    Answered(Result<Granted, Denied>),
    /// There is no reply, and the connection is closed.
    Failed(Failure),
}

/// Why a request has no reply.
#[derive(Debug)]
pub struct Failure {
    /// The reason.
    pub why: String,
    /// Whether the request may have left. It can then still reach the broker, at any time.
    pub was_sent: bool,
    /// Whether the broker lacks a request or a version that is needed.
    pub is_unsupported: bool,
}

/// A Produce reply.
#[derive(Debug, Default)]
pub struct ProduceReply {
    /// How long to send nothing to this broker (KIP-219).
    pub throttle: Duration,
    /// One for each batch, in the request's order.
    pub batches: Vec<BatchReply>,
}

/// What became of a [`Batch`].
#[derive(Debug, Default)]
pub struct BatchReply {
    /// Why it is not acknowledged.
    pub error: Option<ResponseError>,
    /// The indexes of its invalid records, if the broker names them (KIP-467).
    pub invalid: Vec<usize>,
}

/// A coordinator's reply without an error.
#[derive(Debug)]
pub enum Granted {
    /// It has nothing more to say.
    Done,
    /// The coordinator is here.
    Coordinator(Address),
    /// The id and epoch to go on with.
    Producer(ProducerId),
}

/// A coordinator's error.
#[derive(Debug)]
pub struct Denied {
    /// The first one.
    pub error: ResponseError,
    /// The partitions that have it, if the reply lists any.
    pub partitions: Vec<TopicPartition>,
}
