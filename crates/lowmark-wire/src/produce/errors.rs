//! What the brokers' errors mean for a producer.

use kafka_protocol::ResponseError as Code;
use lowmark_core::{Cause, ClientError};

use crate::plan::describe;

/// What an error says about a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BatchError {
    /// The partition has it from an earlier try.
    Duplicate,
    TooLarge,
    /// It has a record that can never be written there.
    InvalidRecord,
    /// No client may write to the topic.
    InternalTopic,
    Codec,
    /// The last transaction has not quite ended.
    TooEarly,
    /// Nothing more can be written under this epoch.
    Epoch,
    Forbidden,
    /// The partition takes nothing at present, and has not stored it.
    Rejected,
    /// The same, but it may have been stored. A leader can give these errors after its own append.
    InDoubt,
}

impl BatchError {
    pub(super) fn of(code: Code) -> Self {
        match code {
            Code::DuplicateSequenceNumber => Self::Duplicate,
            Code::MessageTooLarge | Code::RecordListTooLarge => Self::TooLarge,
            Code::InvalidRecord | Code::InvalidTimestamp => Self::InvalidRecord,
            Code::InvalidTopicException => Self::InternalTopic,
            // Event Hubs gives the second for a codec that its tier lacks.
            Code::UnsupportedCompressionType | Code::UnsupportedForMessageFormat => Self::Codec,
            Code::ConcurrentTransactions => Self::TooEarly,
            Code::OutOfOrderSequenceNumber
            | Code::UnknownProducerId
            | Code::InvalidProducerEpoch
            | Code::ProducerFenced
            | Code::InvalidProducerIdMapping
            | Code::InvalidTxnState
            | Code::TransactionAbortable
            | Code::TransactionalIdAuthorizationFailed
            | Code::ClusterAuthorizationFailed => Self::Epoch,
            Code::TopicAuthorizationFailed => Self::Forbidden,
            // Event Hubs throttles with the first.
            Code::PolicyViolation
            | Code::ThrottlingQuotaExceeded
            | Code::NotEnoughReplicas
            | Code::CorruptMessage => Self::Rejected,
            _ => Self::InDoubt,
        }
    }
}

/// The error, and what usually causes it.
pub(super) fn explain(code: Code) -> String {
    let cause = match code {
        Code::UnknownTopicOrPartition => "the topic does not exist",
        Code::TopicAuthorizationFailed => "the user may not write to it",
        Code::GroupAuthorizationFailed => "the user may not read as this group",
        Code::ClusterAuthorizationFailed => "the user lacks IdempotentWrite on the cluster",
        Code::TransactionalIdAuthorizationFailed => "the user may not use this transactional.id",
        Code::PolicyViolation => "the broker throttles it, or has a policy against it",
        Code::InvalidTimestamp => {
            "this machine's clock is outside the topic's limits for timestamps"
        }
        Code::ConcurrentTransactions => {
            "the last transaction has not ended; it cannot while one of its partitions is down or \
             short of replicas"
        }
        Code::InvalidTransactionTimeout => {
            "transaction.timeout.ms is over the broker's transaction.max.timeout.ms"
        }
        Code::CoordinatorNotAvailable => {
            "there is no coordinator; are there as many brokers as \
             transaction.state.log.replication.factor?"
        }
        Code::InvalidProducerEpoch | Code::ProducerFenced => {
            "the transaction took longer than transaction.timeout.ms, or another process has the \
             same transactional.id"
        }
        _ => return describe(code),
    };
    format!("{cause}: {}", describe(code))
}

pub(super) fn client_error(code: Code) -> ClientError {
    let cause = match code {
        Code::InvalidTransactionTimeout | Code::InvalidRequest => Cause::Config,
        Code::ClusterAuthorizationFailed
        | Code::TransactionalIdAuthorizationFailed
        | Code::GroupAuthorizationFailed => Cause::Refused,
        _ => Cause::Transient,
    };
    ClientError::new(cause, explain(code))
}
