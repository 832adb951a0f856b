//! A group's commit and the log's bounds in one partition, at one moment.

use lowmark_core::Checkpoint;

/// A group's commit and its partition's log. What is not known is `None`, and so is what follows
/// from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offsets {
    /// The next offset that the group would read.
    pub committed: Option<i64>,
    /// The oldest offset in the log.
    pub log_start: Option<i64>,
    /// The first offset of an open transaction, or else the log's end.
    pub stable: Option<i64>,
    /// One past the newest replicated offset.
    pub log_end: Option<i64>,
}

impl Offsets {
    /// The offsets that are in the log and still to be read. An empty log has none, with or without
    /// a commit.
    pub fn lag(&self) -> Option<u64> {
        Some(distance(first_unread(self)?, self.log_end?))
    }

    /// The part of the lag that no open transaction holds back.
    pub fn readable(&self) -> Option<u64> {
        Some(distance(first_unread(self)?, self.stable?))
    }

    /// Commit − log start: how many more offsets retention can delete without harm.
    pub fn lead(&self) -> Option<u64> {
        Some(distance(self.log_start?, self.committed?))
    }

    /// The offsets that retention has deleted beyond the commit.
    pub fn lost(&self) -> Option<u64> {
        Some(distance(self.committed?, self.log_start?))
    }

    /// Whether the commit lies beyond the log's end, because the log was truncated or the topic
    /// was recreated.
    pub fn is_beyond_end(&self) -> bool {
        self.committed.zip(self.log_end).is_some_and(|(committed, end)| committed > end)
    }
}

/// The first offset in the log that the group has not read.
pub(crate) fn first_unread(offsets: &Offsets) -> Option<i64> {
    let start = offsets.log_start?;
    let empty = offsets.log_end.filter(|&end| end == start);
    Some(offsets.committed.or(empty)?.max(start))
}

/// What lowmark's checkpoint says of a partition's lag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CheckpointedLag {
    /// The part of the lag that is not finished.
    pub(crate) unfinished: u64,
    /// The part that is finished.
    pub(crate) finished: u64,
    /// The consumer has read at least up to this offset.
    pub(crate) reached: i64,
}

impl CheckpointedLag {
    /// Reads a commit's metadata, if that is lowmark's checkpoint for these offsets.
    pub(crate) fn new(offsets: &Offsets, metadata: &[u8]) -> Option<Self> {
        let checkpoint = Checkpoint::decode(metadata).ok()?;
        let (next, end) = (first_unread(offsets)?, offsets.log_end?);
        let reached = checkpoint.finished.last().map(|last| last.end);
        let fits = Some(checkpoint.offset) == offsets.committed && reached <= Some(end);
        let finished = checkpoint.finished_offsets(next);
        let reached = reached.unwrap_or(checkpoint.offset);
        fits.then(|| Self { unfinished: distance(next, end) - finished, finished, reached })
    }
}

fn distance(from: i64, to: i64) -> u64 {
    to.saturating_sub(from).max(0) as u64
}
