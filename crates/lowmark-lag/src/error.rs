//! Why there is no report.

use lowmark_kafka::Cause;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or a properties file is wrong.
    Config,
    /// The cluster did not answer.
    Unreachable,
    /// A login, a certificate or a permission was refused.
    Refused,
    /// The group does not exist.
    MissingGroup,
}

/// An error. Its text is complete, and has no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn client(error: lowmark_kafka::Error) -> Self {
        let kind = match error.cause {
            Cause::Config => ErrorKind::Config,
            Cause::Refused => ErrorKind::Refused,
            _ => ErrorKind::Unreachable,
        };
        Self::new(kind, error)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
