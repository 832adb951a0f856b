//! The records that hold their lanes up.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::{Pipeline, Stuck};

use crate::TopicPartition;
use crate::record::system_time;

/// The most records in one list.
const MOST_RECORDS: usize = 1000;

/// A record that has failed, is deferred, or runs for long; see [`Control::stuck`](crate::Control::stuck).
#[derive(Clone)]
#[non_exhaustive]
pub struct StuckRecord {
    /// Its partition.
    pub partition: TopicPartition,
    /// Its offset.
    pub offset: i64,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// Its timestamp.
    pub timestamp: Option<SystemTime>,
    /// Its failed attempts since the partition was assigned.
    pub attempts: u32,
    /// The text of its last failure, cut to 1,024 bytes.
    pub last_error: Option<String>,
    /// If it backs off or is deferred, the time until its next attempt.
    pub next_attempt: Option<Duration>,
    /// If it runs, the least time that this attempt has taken so far.
    pub running_for: Option<Duration>,
    /// About how many records wait behind it in its lane, of those that have been read.
    pub behind: u64,
}

/// Oldest first.
pub(crate) fn list(pipeline: &Pipeline) -> Vec<StuckRecord> {
    let now = Instant::now();
    let mut all = pipeline.stuck(now);
    all.sort_by_cached_key(|it| {
        (it.record.record().timestamp, it.record.partition().clone(), it.record.offset())
    });
    let describe =
        |Stuck { record, failures, error, retry_at, running_since, behind }| StuckRecord {
            partition: record.partition().clone(),
            offset: record.offset(),
            key: record.record().key.map(Vec::from),
            timestamp: system_time(record.record().timestamp),
            attempts: failures,
            last_error: error.as_deref().map(str::to_owned),
            next_attempt: retry_at.map(|at| at.saturating_duration_since(now)),
            running_for: running_since.map(|since| now.saturating_duration_since(since)),
            behind,
        };
    all.into_iter().take(MOST_RECORDS).map(describe).collect()
}

/// It leaves out the key, which may be private.
impl fmt::Debug for StuckRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StuckRecord")
            .field("partition", &self.partition)
            .field("offset", &self.offset)
            .field("attempts", &self.attempts)
            .field("last_error", &self.last_error)
            .finish_non_exhaustive()
    }
}
