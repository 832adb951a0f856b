//! What goes into a [`Member`](super::Member), and what comes out.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::queries::{EndOffsets, GroupProgress, LogState, LookupResult, Query, Reset};
use crate::fetch::Fetch;
use crate::{
    Checkpoint, Decision, LaneFault, Lease, LogBounds, Owner, Position, RefusedRecord, ResolveStep,
    StoredCommit, TopicPartition, Unusable, Write, Written,
};

/// Something that the member must know of.
#[derive(Debug)]
pub enum Event {
    /// The cluster has answered a new client, whose lookups were refused until now.
    ClusterAnswered,
    /// The group has taken this member in, perhaps without an assignment.
    Joined,
    /// The group adds these partitions, and waits for [`Action::Assign`].
    Assigned(Vec<TopicPartition>),
    /// The group takes these partitions, and waits for [`Action::Unassign`].
    Revoked {
        /// The partitions.
        partitions: Vec<TopicPartition>,
        /// Whether another member may have them already.
        lost: bool,
    },
    /// The answer to [`Action::Locate`], with no result for a partition that could not be looked up.
    Located(Vec<(Query, Option<LookupResult>)>),
    /// The logs' present bounds and topic ids.
    LogsDescribed(Vec<(TopicPartition, LogState)>),
    /// The answer to [`Action::RunHook`].
    HookDone {
        /// The action's serial.
        serial: u64,
        /// Whether the hook succeeded.
        ok: bool,
    },
    /// The user asks for a commit. The number comes back in [`Action::Report`].
    CommitRequested(u64),
    /// The same from within a hook, which is the only way to commit the hook's partitions.
    HookRequestedCommit(u64),
    /// The answer to [`Action::Commit`].
    Committed(Result<(), CommitError>),
    /// The answer to [`Action::Write`].
    Written(Written),
    /// The user waits until all that is in the logs now has finished. The number comes back in
    /// [`Action::CaughtUp`].
    CatchUpRequested(u64),
    /// The user has dropped that `caught_up` future.
    CatchUpDropped(u64),
    /// The user decides about the record at this offset. The number comes back in a [`ResolveStep`].
    Resolve(u64, TopicPartition, i64, Decision),
    /// The user moves partitions. Each one's number comes back in [`Action::SeekEnded`].
    Seek(Vec<(u64, TopicPartition)>, SeekTo),
    /// The answer to [`Action::FindBounds`], without the partitions that could not be looked up.
    BoundsFound(u64, BTreeMap<TopicPartition, LogBounds>),
    /// The answer to [`Action::FindEnds`], unless that has failed.
    EndsFound(Option<EndOffsets>),
    /// The answer to [`Action::DescribeGroup`], without the partitions that could not be looked up.
    GroupDescribed(Vec<(TopicPartition, GroupProgress)>),
    /// The store may know more than the member about the partitions with these leases: a lease has ended,
    /// or a transaction's result is unknown. They are loaded again. The sender has
    /// [aborted](crate::Pipeline::abort_leases) them already.
    Reload(Vec<Lease>),
    /// Drain, commit and close.
    Shutdown,
    /// Commit and close, without a drain.
    Abandon,
}

/// Something for the driver to do.
#[derive(Debug)]
pub enum Action {
    /// Look these partitions up, and answer with [`Event::Located`].
    Locate(Vec<Query>),
    /// Run the user's hook, and answer with [`Event::HookDone`].
    RunHook {
        /// Identifies this run.
        serial: u64,
        /// Which hook.
        hook: Hook,
        /// Its partitions.
        partitions: Vec<TopicPartition>,
    },
    /// Stop the hook that is running.
    CancelHook,
    /// Answer an assignment.
    Assign(Vec<TopicPartition>),
    /// Answer a revoke.
    Unassign(Vec<TopicPartition>),
    /// Read these partitions from these positions.
    Fetch(Vec<Fetch>),
    /// Stop these fetches.
    StopFetching(Vec<Owner>),
    /// Wake the workers, so that those with aborted records drop them.
    Interrupt,
    /// Send a commit, and answer with [`Event::Committed`].
    Commit {
        /// Where to send it.
        to: Destination,
        /// What to commit.
        commits: Vec<Commit>,
        /// The most bytes of metadata for each partition.
        limit: usize,
    },
    /// Send outputs, in a transaction if they are exactly once, and answer with [`Event::Written`].
    Write(Write),
    /// Settle these records as failed.
    SettleRefused(Vec<RefusedRecord>),
    /// Tell the user a commit's result.
    Report {
        /// The requests that it answers.
        requests: Vec<u64>,
        /// The offsets that were sent.
        offsets: Vec<(TopicPartition, i64)>,
        /// The broker's answer.
        result: Result<(), CommitError>,
        /// Whether the broker refused other partitions of the commit, and a report of that follows.
        is_partial: bool,
    },
    /// Find where each partition of the consumer's topics ends, now or at this time, and answer with
    /// [`Event::EndsFound`].
    FindEnds(Option<SystemTime>),
    /// Look up how far the group has come in these partitions, and answer with [`Event::GroupDescribed`].
    /// A position is an end to check against its log.
    DescribeGroup(Vec<(TopicPartition, Option<Position>)>),
    /// Look up these partitions' offsets for a seek, and answer with [`Event::BoundsFound`] and the number.
    FindBounds(u64, Vec<TopicPartition>),
    /// Show that a bounded run or `caught_up` waits for the transaction that is open at this offset, or
    /// that it no longer does.
    ShowOpenTransaction(Option<(TopicPartition, i64)>),
    /// Answer an [`Event::CatchUpRequested`].
    CaughtUp(u64),
    /// Do what an [`Event::Resolve`] needs.
    Resolve(ResolveStep),
    /// Answer an [`Event::Seek`], with the new position.
    SeekEnded(u64, Result<i64, SeekError>),
    /// All before the end of a bounded run has finished, and the member shuts down.
    EndReached,
    /// Log and count something.
    Notify(Notice),
    /// The consumer is stopping, and its result is this error.
    Fail(Fault),
    /// Leave the group and close the client by this time. It is the last action.
    Close(Instant),
}

/// One of the user's rebalance hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// `on_assign`.
    Assign,
    /// `on_revoke`.
    Revoke {
        /// Whether the partitions were lost.
        lost: bool,
    },
}

/// A place that keeps commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The group's offsets in Kafka.
    Group,
    /// The user's offset store.
    Store,
}

/// One partition's part of a commit, from one snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    /// The partition.
    pub partition: TopicPartition,
    /// The leader epoch of the record before the offset.
    pub epoch: i32,
    /// The offset, and what is finished beyond it.
    pub checkpoint: Arc<Checkpoint>,
    /// The ownership's lease, if the store gives leases.
    pub lease: Option<Lease>,
    /// Rises with each of the partition's commits that has lane entries for a store with leases.
    pub serial: u64,
    /// Once such a store has the checkpoint, it may delete the markers within these ranges whose
    /// serial is lower. No record with such a marker is among the lane entries' records.
    pub covered: Vec<Range<i64>>,
    /// About how many offsets beyond the watermark are finished, whatever the checkpoint has room for.
    pub finished_offsets: u64,
}

impl Commit {
    /// A transaction's checkpoint is never cut. Only one that claims nothing is left out if it is too long.
    pub(super) fn encode_whole(&self, limit: usize) -> (TopicPartition, StoredCommit) {
        let limit = if self.checkpoint.finished.is_empty() { limit } else { usize::MAX };
        let position = Position { offset: self.checkpoint.offset, epoch: self.epoch };
        let metadata = self.checkpoint.encode(limit).text.into();
        (self.partition.clone(), StoredCommit { position, metadata })
    }
}

/// Why a commit was not acknowledged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommitError {
    /// The metadata, of up to this many bytes, is over the broker's limit.
    #[error("the broker refuses a checkpoint of {0} bytes")]
    TooLarge(usize),
    /// The group no longer knows this member.
    #[error("{0}")]
    Evicted(String),
    /// These partitions were refused, and all others were taken.
    #[error("{}", describe_refusals(.0))]
    Refused(Vec<Refusal>),
    /// One of several topics was refused, and the client cannot tell which. It can at the next try.
    #[error("the broker refused one of the topics")]
    SomeTopicRefused,
    /// A write has an output that is refused, or must wait. If it is a transaction, that is aborted.
    #[error("an output was refused")]
    OutputRefused,
    /// A transaction may have been committed, or another producer may have had the transactional id.
    #[error("{0}")]
    InDoubt(String),
    /// Anything else.
    #[error("{0}")]
    Other(String),
}

/// A partition for which the broker takes no commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The partition.
    pub partition: TopicPartition,
    /// Whether it does not exist, so that there is nothing to run again.
    pub is_deleted: bool,
    /// The broker's error.
    pub why: String,
}

fn describe_refusals(refusals: &[Refusal]) -> String {
    let topics = refusals.chunk_by(|a, b| a.partition.topic() == b.partition.topic());
    let describe =
        |topic: &[Refusal]| format!("topic {:?}: {}", topic[0].partition.topic(), topic[0].why);
    Vec::from_iter(topics.map(describe)).join("; ")
}

impl CommitError {
    pub(crate) fn lost() -> Self {
        Self::Evicted("the partitions were lost".to_owned())
    }
}

/// Where a partition is to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SeekTo {
    /// At its oldest record.
    Earliest,
    /// At the log's end, or under `read_committed` at the first record of an open transaction.
    Latest,
    /// At this offset, which must be in the log or be its end.
    Offset(i64),
    /// At the first record whose timestamp is not before this time, or else as with `Latest`.
    At(SystemTime),
}

impl SeekTo {
    pub(super) fn time(self) -> Option<SystemTime> {
        if let Self::At(time) = self { Some(time) } else { None }
    }
}

/// Why a seek has not moved a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SeekError {
    #[error("this consumer does not have the partition, or had to give it up")]
    NotOwned,
    #[error("the offset is outside the log, which has {0} to {1}")]
    OutsideLog(i64, i64),
    #[error("its log could not be looked up")]
    LogNotFound,
    #[error("the seek was refused for another of its partitions")]
    OtherPartition,
    #[error("a later seek, or a change to the store, has replaced this one")]
    Replaced,
    #[error("the new position was not committed in time; it may still take effect")]
    TimedOut,
}

impl SeekError {
    /// The error for an offset that is neither in a log nor its end.
    pub(super) fn outside(log: LogBounds, offset: i64) -> Option<Self> {
        (offset < log.start || log.end < offset).then_some(Self::OutsideLog(log.start, log.end))
    }
}

/// Something that the user should see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A partition goes on from another position.
    Reset(TopicPartition, Reset),
    /// A commit's metadata is ignored.
    CheckpointIgnored(TopicPartition, Unusable),
    /// A record's leader epoch shows that the log was truncated under a restored checkpoint.
    CheckpointDisproved(TopicPartition),
    /// A partition's records are dropped, and it is loaded from the store again.
    Reloading(TopicPartition),
    /// This many records were still running at the drain deadline.
    DrainTimedOut(usize),
    /// This many aborted records are still running: their handlers block.
    Blocked(usize),
    /// Revoked partitions go without their last commit.
    Uncommitted(CommitError),
}

/// Why the member stops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A position lies outside the log, and the policy is to stop.
    OutOfRange(TopicPartition, Reset),
    /// A mirror ends at the first offset, and the group has come as far as the second.
    MirrorBehind(TopicPartition, i64, i64),
    /// Outputs are exactly once, and would be written again without this checkpoint.
    CheckpointNeeded(TopicPartition, Unusable),
    /// The store's checkpoint has lane entries that were made under another `lane_by`.
    StoredUnderOtherLanes(TopicPartition),
    /// The lanes that `lane_by` gives cannot be trusted.
    Lanes(TopicPartition, LaneFault),
    /// A bounded run has finished all that it can, and this partition has a batch that cannot be decoded.
    Unreadable(TopicPartition, Arc<str>),
    /// A hook returned an error.
    HookFailed(Hook),
    /// A hook missed its deadline.
    HookTimedOut(Hook),
    /// The last commit of a shutdown was not acknowledged.
    Uncommitted(CommitError),
}
