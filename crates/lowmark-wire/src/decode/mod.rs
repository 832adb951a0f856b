//! Turns fetched record batches into slabs.
//!
//! A [`Segment`] is one partition's part of one reply. A [`Reader`] holds a partition's segments
//! as they came, and opens (decompresses) a batch only when it reaches it.

mod batch;
mod codec;
mod job;
mod message;
mod reader;
mod record;
mod slabs;
mod spares;

pub use batch::{AbortedTransaction, LENGTH_END, Scan, Segment};
pub use codec::Decoder;
pub use job::{FinishedJob, ReadJob};
pub use reader::{Reader, Stop};
pub use spares::SpareBuffers;
