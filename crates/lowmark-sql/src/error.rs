//! Why the store could not do what it was asked.

use std::time::Duration;

use lowmark::{Failure, TopicPartition};

/// An error of the store.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The database or the pool returned an error.
    #[error(transparent)]
    Database(#[from] sqlx::Error),
    /// The database did not answer within the [idle timeout](crate::SqlStore::idle_timeout).
    #[error("the database did not answer within {0:?}")]
    TimedOut(Duration),
    /// The tables are missing.
    #[error("lowmark's tables are missing: call `SqlStore::migrate`, or run its `MIGRATIONS`")]
    NotMigrated,
    /// The tables have this version, which is old, and the database's user may not alter them.
    #[error(
        "lowmark's tables have the old version {0}, and this user may not alter them: \
         run `lowmark store migrate` once as a user who may"
    )]
    OldSchema(usize),
    /// A later release has migrated the tables to this version.
    #[error("lowmark's tables have version {0}, which needs a later release of lowmark-sql")]
    NewerSchema(i64),
    /// A group's name has this many bytes, which is over 255.
    #[error("the group's name has {0} bytes, and a SQL store takes at most 255")]
    GroupTooLong(usize),
    /// A partition was read back without the claim that was just made on it, or consumers kept
    /// claiming it during a rewind or a skip.
    #[error("another consumer has claimed {0} too, or the database's reads lag behind its writes")]
    Contested(TopicPartition),
    /// There is nothing to rewind or skip for this group and partition.
    #[error("the store has nothing for {partition} in the group {group:?}")]
    #[non_exhaustive]
    NotStored {
        /// The group.
        group: String,
        /// The partition.
        partition: TopicPartition,
    },
    /// The offset of a rewind is negative.
    #[error("cannot rewind to the negative offset {0}")]
    NegativeOffset(i64),
    /// The record to skip is not known to exist. Its offset may be at or beyond the log's end, and a
    /// later record would then be skipped in its place.
    #[error(
        "offset {offset} of {partition} may have no record yet: the log is only known to reach {end}"
    )]
    #[non_exhaustive]
    BeyondLog {
        /// The partition.
        partition: TopicPartition,
        /// The offset that was to be skipped.
        offset: i64,
        /// The offset after the last one that is known to exist.
        end: i64,
    },
    /// The server could let two owners of a partition both commit. The text names its version.
    #[error("lowmark-sql cannot keep records exactly once on {0}")]
    UnsupportedServer(String),
    /// A row of lowmark's tables has a value that lowmark did not write.
    #[error("a row of lowmark's tables is damaged: {0}")]
    Damaged(String),
}

impl Error {
    /// Converts the error for the consumer, which retries every failure that is not fatal.
    pub(crate) fn into_failure(self) -> Failure {
        match self {
            Self::Database(sqlx::Error::PoolClosed) => Failure::fatal(self),
            Self::Database(_) | Self::TimedOut(_) | Self::Contested(_) => self.into(),
            _ => Failure::fatal(self),
        }
    }
}
