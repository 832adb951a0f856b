//! Why a request has no reply.

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{0}")]
    Failed(String),
    /// The broker is too old.
    #[error("{0}")]
    Unsupported(String),
}

impl Error {
    pub(super) fn failed(why: impl ToString) -> Self {
        Self::Failed(why.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            UnexpectedEof => Self::failed("the broker closed the connection"),
            TimedOut | WouldBlock => Self::failed("the broker did not answer in time"),
            _ => Self::failed(error),
        }
    }
}
