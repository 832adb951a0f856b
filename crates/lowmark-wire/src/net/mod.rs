//! The connections. Each has a thread of its own, which blocks on its socket and decides nothing.

mod client;
mod connection;
mod coordinator;
mod epochs;
mod error;
#[cfg(feature = "kerberos")]
mod kerberos;
mod produce_replies;
mod produce_requests;
mod produce_thread;
mod sasl;
mod shape;
mod socket;
mod thread;
#[cfg(feature = "tls")]
mod tls;
mod wire;

pub use self::coordinator::Coordinator;
pub use self::epochs::decode_epoch_reply;
pub use self::produce_replies::{PRODUCER_REQUESTS, decode_producer_reply};
pub(crate) use self::produce_thread::{ProduceThread, ThreadReport};
pub(crate) use self::socket::Connector;
pub(crate) use self::thread::ConnectionThread;
pub use self::wire::{decode_fetch_reply, decode_metadata_reply};
