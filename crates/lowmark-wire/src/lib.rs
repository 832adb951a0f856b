//! lowmark's own client for records. It fetches them and writes them, and joins no group.
//! [`Coordinator`] uses its connections for a member that waits in a rebalance.
//!
//! This crate is internal. Depend on `lowmark`; anything here may change in any release.
//!
//! [`plan::Planner`] makes every decision, without I/O. [`Fetcher`] connects it with one
//! thread for each connection, and [`decode`] turns the fetched batches into slabs. [`produce`] is
//! built in the same way.

#![forbid(unsafe_code)]

mod cluster;
mod config;
pub mod decode;
mod fetcher;
mod log_reader;
mod net;
pub mod plan;
pub mod produce;
mod time_search;
mod truncation;

pub use config::{
    Address, FetchConfig, ProduceConfig, PropertyError, Purpose, TransactionConfig, UnusedProperty,
};
pub use fetcher::Fetcher;
pub use log_reader::LogReader;
pub use lowmark_login::TokenHandle;
pub use net::{
    Coordinator, PRODUCER_REQUESTS, decode_epoch_reply, decode_fetch_reply, decode_metadata_reply,
    decode_producer_reply,
};
pub use produce::{Producer, Watch};
pub use time_search::find_ends_before;
pub use truncation::find_truncations;
