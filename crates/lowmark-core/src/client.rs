//! What a Kafka client reports of itself: its errors, and its standing in the group.

use std::fmt;

/// What kind of trouble a [`ClientError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A setting is wrong, here or on the broker.
    Config,
    /// A login, certificate or permission was refused.
    Refused,
    /// A topic, partition or group does not exist.
    Missing,
    /// The client cannot go on.
    Fatal,
    /// The client cannot go on, because a newer member has its `group.instance.id`.
    Fenced,
    /// The client cannot go on, because an older member still has its `group.instance.id`.
    InstanceTaken,
    /// A later try may succeed.
    Transient,
}

/// An error from a client or a broker.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ClientError {
    /// What kind it is.
    pub cause: Cause,
    /// What happened.
    pub message: String,
}

impl ClientError {
    /// An error of this kind.
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    /// Puts what the error is about in front of its message.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

/// What the group client believes about its membership at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientState {
    /// The member id, while the client believes that it has a session.
    pub member_id: Option<String>,
    /// The generation, or under `group.protocol=consumer` the member epoch. It is `None` when the
    /// client cannot say, as after a fatal error.
    pub generation: Option<i32>,
    /// Whether the group revokes every partition in each rebalance.
    pub is_eager: bool,
    /// Whether the client itself reports its assignment as lost.
    pub assignment_lost: bool,
}
