//! The model of a partition in Kafka: its log, its leader epochs and the group's commit.

use std::ops::Range;

use lowmark_core::{
    Checkpoint, Compaction, LaneEntry, LogBounds, LogState, LookupResult, Position, Query, Span,
    StartFacts, StoredCommit, TopicId,
};

use super::keys::Keys;

/// A record. Its id tells it from an earlier one at the same offset.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) id: usize,
    pub(super) offset: i64,
    pub(super) epoch: i32,
    pub(super) key: Option<u8>,
    /// When it was appended, in milliseconds.
    pub(super) written: u64,
}

impl Record {
    /// Some producers' clocks are an hour ahead.
    pub(super) fn timestamp(&self) -> i64 {
        self.written as i64 + if self.id.is_multiple_of(13) { 3_600_000 } else { 0 }
    }

    pub(super) fn is_tombstone(&self) -> bool {
        self.id.is_multiple_of(3)
    }

    pub(super) fn is_within(&self, spans: &[Span]) -> bool {
        spans.iter().any(|it| (it.start..it.end).contains(&self.offset) && it.epoch == self.epoch)
    }

    /// Whether a checkpoint claims it beyond its offset.
    pub(super) fn is_in(&self, checkpoint: &Checkpoint, keys: Keys) -> bool {
        let keys = keys.named(checkpoint.notes.lane_name);
        let excepts = |it: &LaneEntry| keys.lane(self) == Some(it.hash) && it.from <= self.offset;
        self.is_within(&checkpoint.finished) && !checkpoint.lanes.iter().any(excepts)
    }
}

pub(super) struct Log {
    pub(super) records: Vec<Record>,
    pub(super) bounds: LogBounds,
    pub(super) topic_id: TopicId,
    /// Where each leader epoch begins; the index is the epoch.
    epochs: Vec<i64>,
    /// For each truncation and recreation, the offsets that have come to stand for other records.
    pub(super) rewrites: Vec<Range<i64>>,
    pub(super) may_compact: bool,
    /// Whether the members may read its topic's settings.
    pub(super) shows_settings: bool,
    /// One past the highest offset from which compaction or a truncation has removed a record.
    pub(super) lost_below: i64,
    /// Whether compaction has removed the newest record of a key.
    pub(super) has_deleted_key: bool,
    pub(super) commit: Option<StoredCommit>,
    /// The transactions that have sent an offset for it, and have not ended.
    pub(super) open_transactions: usize,
}

impl Log {
    pub(super) fn new(start: i64, topic_id: TopicId, may_compact: bool) -> Self {
        let (records, bounds, epochs) = (Vec::new(), LogBounds { start, end: start }, vec![start]);
        Self {
            records,
            bounds,
            topic_id,
            epochs,
            rewrites: Vec::new(),
            may_compact,
            shows_settings: true,
            lost_below: 0,
            has_deleted_key: false,
            commit: None,
            open_transactions: 0,
        }
    }

    pub(super) fn append(&mut self, id: usize, key: Option<u8>, written: u64) {
        let epoch = self.epochs.len() as i32 - 1;
        self.records.push(Record { id, offset: self.bounds.end, epoch, key, written });
        self.bounds.end += 1;
    }

    pub(super) fn elect(&mut self) {
        self.epochs.push(self.bounds.end);
    }

    pub(super) fn cut(&mut self, offset: i64) {
        self.records.retain(|record| record.offset < offset);
        self.epochs.iter_mut().for_each(|start| *start = offset.min(*start));
        self.rewrites.push(offset..self.bounds.end);
        (self.bounds.end, self.lost_below) = (offset, self.lost_below.max(self.bounds.end));
        self.elect();
    }

    pub(super) fn compact(&mut self, offset: i64) {
        if let [removed, later @ ..] = self.from(offset) {
            self.has_deleted_key |=
                removed.offset == offset && later.iter().all(|it| it.key != removed.key);
        }
        self.records.retain(|record| record.offset != offset);
        self.lost_below = self.lost_below.max(offset + 1);
    }

    pub(super) fn contains(&self, record: &Record) -> bool {
        self.from(record.offset).first().is_some_and(|first| first.id == record.id)
    }

    pub(super) fn expire(&mut self, before: i64) {
        self.records.retain(|record| record.offset >= before);
        self.bounds.start = before;
    }

    /// The commit stays, as one that was on its way would.
    pub(super) fn recreate(&mut self, topic_id: TopicId) {
        let (commit, open_transactions) = (self.commit.take(), self.open_transactions);
        let mut rewrites = std::mem::take(&mut self.rewrites);
        rewrites.push(i64::MIN..i64::MAX);
        let new = Self::new(0, topic_id, self.may_compact);
        *self = Self {
            rewrites,
            lost_below: i64::MAX,
            shows_settings: self.shows_settings,
            commit,
            open_transactions,
            ..new
        };
    }

    pub(super) fn from(&self, offset: i64) -> &[Record] {
        &self.records[self.records.partition_point(|record| record.offset < offset)..]
    }

    /// The first offset to read, if the log was cut below `position`.
    pub(super) fn diverged_at(&self, position: Position) -> Option<i64> {
        let next_epoch = usize::try_from(position.epoch).ok()? + 1;
        let epoch_end = *self.epochs.get(next_epoch)?;
        let first = self.from(epoch_end).first().map_or(self.bounds.end, |record| record.offset);
        (first < position.offset).then_some(first)
    }

    pub(super) fn state(&self) -> LogState {
        let on = Compaction::On { tombstones_from: self.bounds.start };
        let compaction =
            self.shows_settings.then_some(if self.may_compact { on } else { Compaction::Off });
        LogState { bounds: self.bounds, topic_id: Some(self.topic_id), compaction }
    }

    pub(super) fn end(&self) -> Position {
        Position { offset: self.bounds.end, epoch: self.epochs.len() as i32 - 1 }
    }

    pub(super) fn locate(&self, query: &Query) -> LookupResult {
        let commit = self.commit.clone().filter(|_| query.position.is_none());
        let position = query.known_position().or(commit.as_ref().map(|commit| commit.position));
        let diverged_at = position.and_then(|position| self.diverged_at(position));
        let (leader_epoch, cluster, topics) = (self.end().epoch, None, None);
        let start = query.is_seek.then(StartFacts::default);
        LookupResult {
            commit,
            log: self.state(),
            leader_epoch,
            diverged_at,
            start,
            cluster,
            topics,
        }
    }

    /// The records that a consumer starting from `commit` would not run.
    pub(super) fn claimed_by(&self, commit: &StoredCommit, keys: Keys) -> Vec<Record> {
        let checkpoint = Checkpoint::decode(&commit.metadata).ok();
        if checkpoint.as_ref().is_some_and(|c| c.topic_id != Some(self.topic_id)) {
            return Vec::new();
        }
        let below = self.diverged_at(commit.position).unwrap_or(commit.position.offset);
        let claims = |record: &&Record| {
            record.offset < below || checkpoint.as_ref().is_some_and(|it| record.is_in(it, keys))
        };
        self.records.iter().filter(claims).copied().collect()
    }
}
