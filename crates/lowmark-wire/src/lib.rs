//! lowmark's own fetcher. It speaks Kafka's protocol for Metadata and Fetch, and knows nothing of
//! groups. [`Coordinator`] uses its connections for a member that waits in a rebalance.
//!
//! This crate is internal. Depend on `lowmark`; anything here may change in any release.
//!
//! [`plan::Planner`] makes every decision, without I/O. [`Fetcher`] connects it with one
//! thread for each connection, and [`decode`] turns the fetched batches into slabs.

#![forbid(unsafe_code)]

mod cluster;
mod config;
pub mod decode;
mod fetcher;
mod log_reader;
mod net;
pub mod plan;
mod time_search;
mod token;
mod truncation;

pub use config::{Address, FetchConfig, PropertyError, UnusedProperty};
pub use fetcher::Fetcher;
pub use log_reader::LogReader;
pub use net::{Coordinator, decode_fetch_reply};
pub use time_search::find_ends_before;
pub use token::{Token, TokenHandle};
pub use truncation::find_truncations;
