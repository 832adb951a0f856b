//! Safe wrappers for librdkafka. No raw pointer or unsafe function is visible outside this module,
//! and each wrapper keeps its instance alive for as long as it needs it.
//!
//! They call the raw bindings, because rdkafka's safe API has no result for an asynchronous
//! commit, no leader epochs and no topic ids, and panics on commit metadata that is not UTF-8.

#![allow(unsafe_code, reason = "this module holds all of lowmark's calls into C")]

mod admin;
mod client;
mod codes;
mod consumer;
pub(crate) mod error;
mod list;
mod mock_cluster;
mod queue;
mod raw;
mod token;

pub(crate) use self::admin::{AdminClient, Replies, TopicDescription};
pub(crate) use self::client::{Client, Role};
pub(crate) use self::consumer::Consumer;
pub(crate) use self::list::{Element, List};
pub use self::mock_cluster::EmbeddedBroker;
pub(crate) use self::queue::{Event, EventKind, Queue};
pub use self::token::set_rdkafka_token;
