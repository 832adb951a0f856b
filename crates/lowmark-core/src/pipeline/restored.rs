//! What earlier ownerships have finished beyond the watermark.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::checkpoint::spans_below;
use crate::{Checkpoint, LaneEntry, Span};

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
}

impl Restored {
    /// The same, without any claim from offset `end` on.
    pub(crate) fn below(mut self, end: i64) -> Self {
        self.lanes.retain(|lane| lane.from < end);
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
        Self { spans: checkpoint.finished, lanes: checkpoint.lanes, markers: Vec::new() }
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
    pub(super) spans: VecDeque<Span>,
    /// Each entry counts the records that reading has not passed.
    pub(super) lanes: HashMap<u64, LaneEntry>,
    /// They are kept after reading has passed them, because a parked lane is read again.
    markers: Vec<Span>,
}

impl Remaining {
    pub(super) fn new(Restored { spans, mut lanes, markers }: Restored) -> Self {
        // Of two entries for one lane, the earlier one is inserted last, and counts.
        lanes.sort_by_key(|lane| std::cmp::Reverse(lane.from));
        let lanes = lanes.into_iter().map(|lane| (lane.hash, lane)).collect();
        Self { spans: spans.into(), lanes, markers }
    }

    pub(super) fn advance(&mut self, read: i64) {
        while self.spans.pop_front_if(|span| span.end <= read).is_some() {}
        if self.spans.is_empty() && !self.lanes.is_empty() {
            self.lanes = HashMap::default();
        }
    }

    /// Looks up the record at the read position.
    pub(super) fn pass(&mut self, offset: i64, epoch: i32, lane_hash: Option<u64>) -> Known {
        let Some(span) = self.spans.front().filter(|span| span.start <= offset) else {
            return Known::Nothing;
        };
        if !span.has_epoch(epoch) {
            (self.spans, self.lanes) = Default::default();
            return Known::Disproved;
        }
        let lane = lane_hash.and_then(|hash| self.lanes.get_mut(&hash));
        let Some(lane) = lane.filter(|lane| lane.from <= offset) else { return Known::Finished };
        let was_counted = lane.records > 0;
        lane.records -= u64::from(was_counted);
        if self.is_marked(offset, epoch) { Known::Finished } else { Known::Excepted(was_counted) }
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
