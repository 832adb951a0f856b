//! Why a consumer could not be built, stopped, or did not commit.

use std::sync::Arc;

use lowmark_kafka::Cause;

use crate::{Failure, TopicPartition};

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong.
    Config,
    /// No broker answered within the start-up timeout.
    Unreachable,
    /// A login, a certificate or a permission was refused at start-up.
    Refused,
    /// A topic or partition did not exist within the start-up timeout.
    MissingTopic,
    /// A record failed, and the decision was to stop. Or `lane_by` cannot be trusted.
    Handler,
    /// `on_assign` or `on_revoke` failed, or missed its deadline.
    Hook,
    /// A position is no longer in the log, and the policy is to stop.
    OutOfRange,
    /// A bounded run cannot reach its end, because some records cannot be decoded.
    Unreadable,
    /// A commit was not acknowledged. What it held may run again.
    Commit,
    /// The offset store cannot be used, as when its tables are missing. An outage is waited out.
    Store,
    /// The consumer has stopped.
    Stopped,
    /// The Kafka client cannot go on.
    Client,
    /// Exactly-once outputs cannot start, because a checkpoint cannot be used or the broker is too old.
    Output,
    /// A partition could not be moved to another position.
    Seek,
}

/// An error of the consumer. Its text is complete: it includes that of its causes.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    partition: Option<TopicPartition>,
    offset: Option<i64>,
    failure: Option<Failure>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self::about(kind, None, None, None, message)
    }

    pub(crate) fn about(
        kind: ErrorKind,
        partition: Option<TopicPartition>,
        offset: Option<i64>,
        failure: Option<Failure>,
        message: impl ToString,
    ) -> Self {
        Self(Arc::new(Details { kind, message: message.to_string(), partition, offset, failure }))
    }

    pub(crate) fn client(error: lowmark_kafka::Error) -> Self {
        let kind = match error.cause {
            Cause::Config => ErrorKind::Config,
            Cause::Refused => ErrorKind::Refused,
            Cause::Missing => ErrorKind::MissingTopic,
            Cause::Fatal | Cause::Fenced | Cause::InstanceTaken | Cause::Transient => {
                ErrorKind::Client
            }
        };
        Self::new(kind, error)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The partition that it is about, if it is about one.
    pub fn partition(&self) -> Option<&TopicPartition> {
        self.0.partition.as_ref()
    }

    /// The offset of the record that failed.
    pub fn offset(&self) -> Option<i64> {
        self.0.offset
    }

    /// What the handler, the hook or the offset store returned.
    pub fn failure(&self) -> Option<&Failure> {
        self.0.failure.as_ref()
    }
}

/// `main` prints its error in this form, so it is kept readable.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({:?})", self.0.message, self.0.kind)
    }
}
