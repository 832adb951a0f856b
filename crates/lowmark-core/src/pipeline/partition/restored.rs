//! What earlier ownerships have finished beyond the watermark.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::span::spans_below;
use crate::{Checkpoint, LaneEntry, Notes, Span};

/// What an ownership starts from, besides its position.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restored {
    /// Their records are finished, except those that `lanes` name. Rising, and not overlapping.
    pub spans: Vec<Span>,
    /// The lanes that are unfinished within the spans.
    pub lanes: Vec<LaneEntry>,
    /// A store's markers: the parts of the spans that are finished whatever `lanes` say. They may
    /// have been written under a looser order, so they need not be the first records of their lanes.
    pub markers: Vec<Span>,
    /// See [`Notes::has_all_lanes`]. It says nothing of the markers.
    pub has_all_lanes: bool,
    /// See [`Notes::has_sure_entries`].
    pub has_sure_entries: bool,
}

impl Restored {
    /// The same, without any claim from offset `end` on.
    pub(crate) fn below(mut self, end: i64) -> Self {
        self.lanes.retain(|lane| lane.from < end);
        // Any of the records that an entry has counted may have been beyond the cut.
        self.has_sure_entries &= self.spans.last().is_none_or(|last| last.end <= end);
        Self {
            spans: spans_below(&self.spans, end),
            markers: spans_below(&self.markers, end),
            ..self
        }
    }

    /// The spans before the first lane entry, in which every record is finished.
    pub(crate) fn exact_spans(self) -> Vec<Span> {
        spans_below(&self.spans, self.lanes.iter().map(|lane| lane.from).fold(i64::MAX, i64::min))
    }
}

impl From<Checkpoint> for Restored {
    fn from(checkpoint: Checkpoint) -> Self {
        let Checkpoint { finished: spans, lanes, notes, .. } = checkpoint;
        let Notes { has_all_lanes, has_sure_entries, .. } = notes;
        Self { spans, lanes, markers: Vec::new(), has_all_lanes, has_sure_entries }
    }
}

impl From<Vec<Span>> for Restored {
    fn from(spans: Vec<Span>) -> Self {
        Self { spans, ..Self::default() }
    }
}

/// What the spans say of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Known {
    Nothing,
    Finished,
    /// It is in a span, and its lane is unfinished there. The flag says whether the lane's entry
    /// still counted it.
    Excepted(bool),
    /// It has another leader epoch than its span, so the log was truncated.
    Disproved,
}

/// The part of [`Restored`] that still matters.
#[derive(Default)]
pub(super) struct Remaining {
    /// The spans that reading has not passed.
    spans: VecDeque<Span>,
    /// Each entry counts the records that reading has not passed.
    lanes: HashMap<u64, LaneEntry>,
    /// The entries of which reading has found no record yet, with their first offsets.
    unseen: HashMap<u64, i64>,
    /// Where the log ended as the ownership began. A checkpoint that was cut to its size limit counts
    /// records beyond its spans, so an entry's records can be anywhere up to here.
    log_end: Option<i64>,
    /// They are kept after reading has passed them, because a parked lane is read again.
    markers: Vec<Span>,
}

impl Remaining {
    pub(super) fn new(restored: Restored, start: i64) -> Self {
        let Restored { spans, mut lanes, markers, has_sure_entries, .. } = restored;
        // Of two entries for one lane, the earlier one is inserted last, and counts.
        lanes.sort_by_key(|lane| std::cmp::Reverse(lane.from));
        // Retention or later markers may have taken all of an entry's records.
        let has_records = |lane: &&LaneEntry| {
            has_sure_entries
                && lane.records > 0
                && lane.from >= start
                && markers.last().is_none_or(|it| it.end <= lane.from)
        };
        let unseen = lanes.iter().filter(has_records).map(|lane| (lane.hash, lane.from)).collect();
        let lanes = lanes.into_iter().map(|lane| (lane.hash, lane)).collect();
        let mut remaining = Self { spans: spans.into(), lanes, unseen, log_end: None, markers };
        remaining.advance(start);
        remaining
    }

    pub(super) fn advance(&mut self, read: i64) {
        while self.spans.pop_front_if(|span| span.end <= read).is_some() {}
        if self.spans.is_empty() && !self.lanes.is_empty() {
            self.lanes = HashMap::default();
        }
    }

    /// The spans that reading has not passed.
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        self.spans.iter().copied()
    }

    /// The entries from the read position on.
    pub(super) fn entries(&self, read: i64) -> impl Iterator<Item = LaneEntry> {
        self.lanes.values().map(move |lane| LaneEntry { from: lane.from.max(read), ..*lane })
    }

    /// Takes the records of the entries that begin before `end`, because reading skips to there.
    pub(super) fn skip(&mut self, read: i64, end: i64) -> impl Iterator<Item = LaneEntry> {
        self.lanes.values_mut().filter(move |lane| lane.from < end).map(move |lane| LaneEntry {
            hash: lane.hash,
            from: lane.from.max(read),
            records: std::mem::take(&mut lane.records),
        })
    }

    /// Only the first call counts.
    pub(super) fn note_log_end(&mut self, end: i64) {
        self.log_end.get_or_insert(end);
    }

    /// Whether an entry is known to have a record, and reading has not found one yet.
    pub(super) fn is_unseen(&self, hash: u64) -> bool {
        self.unseen.contains_key(&hash)
    }

    /// Those entries' hashes and first offsets, once reading has passed all places where a record could be.
    pub(super) fn not_found(&self, read: i64) -> impl Iterator<Item = (u64, i64)> {
        let is_read = self.log_end.is_some_and(|end| read >= end);
        is_read.then_some(&self.unseen).into_iter().flatten().map(|(&hash, &from)| (hash, from))
    }

    pub(super) fn stop_looking_for(&mut self, hash: u64) {
        self.unseen.remove(&hash);
    }

    /// Retention has deleted the log before `start`.
    pub(super) fn expire(&mut self, start: i64) {
        self.unseen.retain(|_, from| *from >= start);
    }

    /// Whether it has nothing to say of the records ahead, and looks for none of them.
    pub(super) fn is_used_up(&self) -> bool {
        self.spans.is_empty() && self.unseen.is_empty()
    }

    /// Looks up the record at the read position.
    pub(super) fn pass(&mut self, offset: i64, epoch: i32, lane_hash: Option<u64>) -> Known {
        if let Some(hash) =
            lane_hash.filter(|it| self.unseen.get(it).is_some_and(|&from| from <= offset))
        {
            self.unseen.remove(&hash);
        }
        let Some(span) = self.spans.front().filter(|span| span.start <= offset) else {
            return Known::Nothing;
        };
        if !span.has_epoch(epoch) {
            (self.spans, self.lanes, self.unseen) = Default::default();
            return Known::Disproved;
        }
        let lane = lane_hash.and_then(|hash| self.lanes.get_mut(&hash));
        let Some(lane) = lane.filter(|lane| lane.from <= offset) else { return Known::Finished };
        let was_counted = lane.records > 0;
        lane.records -= u64::from(was_counted);
        if self.is_marked(offset, epoch) { Known::Finished } else { Known::Excepted(was_counted) }
    }

    /// Whether only its lane can tell if the record at an offset that reading has not passed is finished.
    pub(super) fn may_except(&self, offset: i64, epoch: i32) -> bool {
        let span = self.spans.get(self.spans.partition_point(|span| span.end <= offset));
        span.is_some_and(|span| span.start <= offset && span.has_epoch(epoch))
            && self.lanes.values().any(|lane| lane.from <= offset)
            && !self.is_marked(offset, epoch)
    }

    pub(super) fn is_marked(&self, offset: i64, epoch: i32) -> bool {
        self.markers_from(offset)
            .first()
            .is_some_and(|it| it.start <= offset && it.has_epoch(epoch))
    }

    /// The markers that end after `offset`.
    pub(super) fn markers_from(&self, offset: i64) -> &[Span] {
        &self.markers[self.markers.partition_point(|marker| marker.end <= offset)..]
    }
}
