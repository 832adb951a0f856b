//! lowmark's decisions: the watermark, lanes, retries, ownership, commit planning and checkpoints.
//!
//! This crate is internal. Depend on `lowmark`, which re-exports what a service needs; anything
//! here may change in any release.
//!
//! There is no I/O, clock or thread here. [`Membership`] decides what the group client's reports
//! mean, and turns them into [`Event`]s. A [`Member`] turns events and the time into [`Action`]s,
//! and its [`Pipeline`] decides which record runs next. [`decide`] says what becomes of that record.

mod attempt;
mod backoff;
mod checkpoint;
mod checkpoint_growth;
mod client;
mod clock;
mod decide;
mod evidence;
pub mod fetch;
mod lane;
mod log;
pub mod marks;
mod member;
mod membership;
mod output;
mod parse;
mod pipeline;
mod policy;
mod slab;
mod span;
mod store;
pub mod varint;

pub use attempt::Attempt;
pub use backoff::Backoff;
pub use checkpoint::{Checkpoint, Encoded, LaneEntry, Notes, Unusable};
pub use client::{Cause, ClientError, ClientState};
pub use decide::{Circumstances, Classify, Decided, Ended, Failures, Rerun, Verdict, decide};
pub use evidence::Trouble;
pub use lane::{LaneKey, LaneRules, Order, hash_key};
pub use log::{LONGEST_WAIT, LogBounds, NO_EPOCH, Position, TopicId, TopicPartition};
pub use member::{
    Action, Assignment, Commit, CommitError, Compaction, Destination, End, EndOffsets, Event,
    Fault, GroupProgress, Hook, LogEnd, LogState, LookupResult, Member, Notice, OutOfRange,
    PartitionView, Query, Refusal, Reset, SeekError, SeekTo, Settings, Start, StartFacts, State,
    TopicSet, first_new_partition,
};
pub use membership::{Answer, Generation, Membership, Recovery};
pub use output::{Delivery, EncodedOutput, OutputMode, OutputRecord, Outputs, Write, Written};
pub use parse::{ParseSettingError, parse_choice};
pub use pipeline::{
    Admitted, BatchLimits, Counters, Executor, Intake, LaneFault, Limits, LongestAttempt, Oldest,
    Outcome, Owner, Pace, ParkingLimits, Pipeline, Progress, ReadAheadLimits, RefusedRecord,
    Resolution, ResolveStep, Restored, Room, Settled, Settlement, Slot, Slots, Stuck,
    ThrottleLimits, Throttled, Ticket, Usage,
};
pub use policy::{Class, Decision, Policy};
pub use slab::{RawHeaders, RawRecord, Slab, SlabBuilder, encode_header};
pub use span::{Span, append_span};
pub use store::{
    Lease, Marker, Rewind, SavedCheckpoint, StoreChange, StoreKind, Stored, StoredCommit,
    StoredProgress,
};
