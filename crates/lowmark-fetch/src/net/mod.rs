//! The connections. Each has a thread of its own, which blocks on its socket and decides nothing.

mod connection;
mod coordinator;
mod sasl;
mod shape;
mod socket;
mod thread;
#[cfg(feature = "tls")]
mod tls;
mod wire;

pub use self::coordinator::Coordinator;
pub(crate) use self::socket::Connector;
pub(crate) use self::thread::ConnectionThread;
pub use self::wire::decode_fetch_reply;

/// Why a request has no reply.
#[derive(Debug)]
enum Error {
    Failed(String),
    /// The broker is too old.
    Unsupported(String),
}

impl Error {
    fn failed(why: impl ToString) -> Self {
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
