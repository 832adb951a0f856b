//! Adds one record to the checkpoint of a stopped group.

use crate::checkpoint::{append_span, spans_below};
use crate::{Checkpoint, LaneEntry, Span};

impl Checkpoint {
    /// The entry that has a lane unfinished at this offset, if there is one.
    pub fn entry_for(&self, lane: Option<u64>, offset: i64) -> Option<&LaneEntry> {
        self.lanes.iter().find(|entry| Some(entry.hash) == lane && entry.from <= offset)
    }

    /// Whether it has a record of this lane as finished.
    pub fn claims(&self, lane: Option<u64>, offset: i64) -> bool {
        let is_in_span = self.finished.iter().any(|span| (span.start..span.end).contains(&offset));
        offset < self.offset || is_in_span && self.entry_for(lane, offset).is_none()
    }

    /// Also claims a record of this leader epoch, and moves the offset over what is then finished. Returns
    /// the epoch of the record before the offset, if that has moved.
    ///
    /// With a `lane`, its entry moves past the record, so the lane must have no earlier record there. An
    /// entry that begins at the record moves in any case.
    pub fn add_finished(&mut self, offset: i64, epoch: i32, lane: Option<u64>) -> Option<i32> {
        if !self.finished.iter().any(|span| (span.start..span.end).contains(&offset)) {
            let mut spans = spans_below(&self.finished, offset);
            append_span(&mut spans, Span { start: offset, end: offset + 1, epoch });
            self.finished
                .iter()
                .filter(|it| it.start > offset)
                .for_each(|&it| append_span(&mut spans, it));
            self.finished = spans;
        }
        for entry in &mut self.lanes {
            if entry.from == offset || Some(entry.hash) == lane && entry.from < offset {
                (entry.from, entry.records) = (offset + 1, entry.records.saturating_sub(1));
            }
        }
        self.lanes.sort_by_key(|entry| entry.from);

        let (limit, mut passed) = (self.lanes.first().map_or(i64::MAX, |it| it.from), None);
        while let Some(first) =
            self.finished.first_mut().filter(|it| it.start == self.offset && it.start < limit)
        {
            (self.offset, passed) = (first.end.min(limit), Some(first.epoch));
            first.start = self.offset;
            self.finished.retain(|span| span.start < span.end);
        }
        *self = self.below(i64::MAX);
        passed
    }
}
