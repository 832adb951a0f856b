//! lowmark's decisions: the watermark, lanes, retries, ownership, commit planning and checkpoints.
//!
//! This crate is internal. Depend on `lowmark`, which re-exports what a service needs; anything
//! here may change in any release.
//!
//! There is no I/O, clock or thread here. A [`Pipeline`] decides which record runs next, and a
//! [`Member`] turns the group's [`Event`]s and the time into [`Action`]s.

mod backoff;
mod checkpoint;
mod client;
pub mod fetch;
pub mod lag;
mod lease;
mod log;
mod member;
mod pipeline;
mod policy;
mod slab;

pub use backoff::Backoff;
pub use checkpoint::{Checkpoint, Encoded, Span, Unusable};
pub use client::{Cause, ClientError, ClientState};
pub use lease::{Amendment, Holding, Kept, Lease, Marker, Rewind, StoreKind, unaffected};
pub use log::{LONGEST_WAIT, LogBounds, NO_EPOCH, Order, Position, TopicId, TopicPartition};
pub use member::{
    Action, Commit, CommitError, Event, Facts, Fault, Fetch, Hook, Member, Notice, OutOfRange,
    PartitionView, Query, Reset, Settings, Start, State, StoredCommit, Survey,
};
pub use pipeline::{
    Admitted, Batch, BatchLimits, Counters, Limits, Oldest, Outcome, Owner, Pipeline, Progress,
    Room, Started, Ticket, Verdict,
};
pub use policy::{Class, Decision, Policy};
pub use slab::{Attempt, RawHeaders, RawRecord, Slab, SlabBuilder, encode_header};
