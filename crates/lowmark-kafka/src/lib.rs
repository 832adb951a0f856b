//! lowmark's use of librdkafka: fetching, commits, admin requests, dead letters and the embedded broker.
//!
//! This crate is internal. Depend on `lowmark`; anything here may change in any release.
//!
//! It calls the raw bindings, because rdkafka's safe API has no batch reads, no result for an
//! asynchronous commit, no leader epochs and no topic ids, and panics on header names and commit
//! metadata that are not UTF-8.

#![allow(unsafe_code, reason = "this crate holds all of lowmark's calls into C")]

pub mod admin;
mod config;
mod connector;
mod divergence;
mod embedded;
mod fetcher;
mod ffi;
mod group;
mod lookup;
mod producer;

pub use admin::Answers;
pub use config::{ConsumerConfig, ProducerConfig, Properties};
pub use connector::{Connector, Token};
pub use embedded::EmbeddedBroker;
pub use fetcher::RdKafkaFetcher;
pub use group::{GroupClient, GroupEvent};
pub use lookup::LookupClient;
pub use lowmark_core::{Cause, ClientError as Error};
pub use producer::Producer;
