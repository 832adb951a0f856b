//! The settings of a [`Member`](super::Member).

use std::time::{Duration, SystemTime};

/// Where a partition starts when its group has no commit for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record.
    #[default]
    Earliest,
    /// At the log's end, or under `read_committed` at the first record of an open transaction.
    ///
    /// A partition or a topic that was created after the group began starts at its oldest record. Any
    /// other that comes after the first assignment starts at the time the consumer was built.
    Latest,
    /// At the first record whose timestamp is not before this time. Until that time has come, a
    /// partition without such a record has no position, and nothing is committed for it.
    At(SystemTime),
}

/// Where a bounded run ends. Under `read_committed`, the run waits for a transaction that is open before
/// the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// Where each partition's log ends when the consumer starts to run.
    AtStart,
    /// In each partition, after the last record whose timestamp is before this time, once the time has
    /// come. A record with a later timestamp runs if it lies before that one. The search for it ends at
    /// 1,000 later records in a row.
    At(SystemTime),
}

/// What to do when a position is no longer in the log: retention passed it, the log was cut, or
/// the topic was recreated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutOfRange {
    /// Report it, and go on from the oldest record that may not have run.
    #[default]
    Continue,
    /// Stop the consumer with an error, and leave the commit outside the log.
    Stop,
}

/// The settings of a [`Member`](super::Member).
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Where a partition without a commit starts.
    pub start: Start,
    /// Where the run ends, if it is bounded.
    pub end: Option<End>,
    /// When the consumer was built.
    pub built_at: SystemTime,
    /// What to do with a position outside the log.
    pub out_of_range: OutOfRange,
    /// The time between background commits; none for commits on request only.
    pub commit_interval: Option<Duration>,
    /// The most bytes of metadata in a partition's commit.
    pub checkpoint_limit: usize,
    /// How long running records get to finish in a revoke or shutdown.
    pub drain_timeout: Duration,
    /// How long a rebalance hook may take.
    pub hook_timeout: Duration,
    /// How long the last commit, and in a shutdown leaving the group, may take.
    pub close_timeout: Duration,
}
