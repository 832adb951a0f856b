//! What is known of a lane's records that are not in memory, so that a second read which does not find
//! them all is noticed. Compaction may have removed some, or `lane_by` may now give them another lane.

use crate::RawRecord;

/// A parked lane's records from `from` up to the read position are unfinished, and not in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct ParkedLane {
    /// Where the second fetch goes on.
    pub(super) from: i64,
    /// One past the last record that the second fetch has found. A commit stays here, because the
    /// fetch may have passed records without knowing them.
    pub(super) unfinished_from: i64,
    /// About how many records are parked. It only informs.
    pub(super) records: u64,
    /// Whether it had few records in memory at the last look.
    pub(super) is_low: bool,
    /// Where it was first parked. A record that is missing can lie anywhere after that.
    since: i64,
    /// Exactly how many are parked, unless some come from a checkpoint, or retention has deleted some.
    counted: Option<u64>,
    /// At least so many of them are tombstones.
    tombstones: u64,
    /// The newest one's offset, and whether it is a tombstone, until it is found. A checkpoint tells neither.
    newest: Option<(i64, bool)>,
}

/// What a lane has lost between two reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Missing {
    /// The records were at this offset or later.
    pub(crate) from: i64,
    /// At least so many records.
    pub(crate) records: u64,
    /// At least so many tombstones among them.
    pub(crate) tombstones: u64,
    /// Whether the lane's newest record is among them.
    pub(crate) has_newest: bool,
    /// Whether a checkpoint has records of the lane, and none was found.
    pub(crate) is_whole_entry: bool,
}

impl ParkedLane {
    pub(super) fn new(from: i64) -> Self {
        Self {
            from,
            unfinished_from: from,
            records: 0,
            is_low: false,
            since: from,
            counted: Some(0),
            tombstones: 0,
            newest: None,
        }
    }

    /// Adds a record that is dropped, or is not kept when it is read.
    #[inline]
    pub(super) fn add(&mut self, record: &RawRecord<'_>) {
        self.begin_at(record.offset);
        self.records = self.records.saturating_add(1);
        self.counted = self.counted.map(|counted| counted + 1);
        self.tombstones += u64::from(record.payload.is_none());
        self.newest = self.newest.max(Some((record.offset, record.payload.is_none())));
    }

    /// Adds about so many records, which a checkpoint has from `from` on.
    pub(super) fn add_unread(&mut self, from: i64, records: u64) {
        self.begin_at(from);
        (self.records, self.counted) = (self.records.saturating_add(records), None);
    }

    /// The second fetch has found one of its records.
    pub(super) fn found(&mut self, record: &RawRecord<'_>) {
        self.unfinished_from = record.offset + 1;
        self.records = self.records.saturating_sub(1);
        self.counted = self.counted.map(|counted| counted.saturating_sub(1));
        self.tombstones = self.tombstones.saturating_sub(record.payload.is_none().into());
        self.newest = self.newest.filter(|&(newest, _)| newest > record.offset);
    }

    /// Retention has deleted the log before `start`. That loss is reported by itself.
    pub(super) fn expire(&mut self, start: i64) {
        if self.from < start {
            let newest = self.newest.filter(|&(newest, _)| newest >= start);
            *self = Self { records: self.records, counted: None, newest, ..Self::new(start) };
        }
        self.unfinished_from = self.unfinished_from.max(start);
    }

    /// Whether a record that was parked is still to be found, and not only counted.
    pub(super) fn awaits_record(&self) -> bool {
        self.newest.is_some()
    }

    /// What was not found. Ask once the second fetch has reached the first.
    pub(super) fn missing(&self) -> Option<Missing> {
        let missing = Missing {
            from: self.since,
            records: self.counted.unwrap_or(0),
            tombstones: self.tombstones.max(self.newest.map_or(0, |newest| newest.1.into())),
            has_newest: self.newest.is_some(),
            is_whole_entry: false,
        };
        (missing != Missing { from: missing.from, ..Missing::default() }).then_some(missing)
    }

    fn begin_at(&mut self, offset: i64) {
        (self.from, self.since) = (self.from.min(offset), self.since.min(offset));
        self.unfinished_from = self.unfinished_from.min(offset);
    }
}
