//! lowmark's use of librdkafka: membership, commits, admin requests, dead letters, outputs and
//! the embedded broker.
//!
//! This crate is internal. Depend on `lowmark`; anything here may change in any release.
//!
//! [`GroupClient`] is a group's member, and [`LookupClient`] finds the positions to read from. All
//! unsafe code is in the private module `ffi`. Comments that name a C file refer to librdkafka 2.16.

pub mod admin;
mod certificates;
mod commit;
mod compaction;
mod config;
mod connector;
mod ends;
mod ffi;
mod group;
mod group_description;
pub mod java;
mod login;
mod lookup;
mod subscription;

pub use admin::Answers;
pub use config::{ConsumerConfig, Properties};
pub use connector::Connector;
pub use ffi::{EmbeddedBroker, set_rdkafka_token};
pub use group::{GroupClient, GroupEvent};
pub use login::Login;
pub use lookup::{LogSearch, LookupClient};
pub use lowmark_core::{Cause, ClientError as Error};
pub use subscription::Subscription;
