//! Ranges of finished offsets, and how they are cut and merged.

use crate::NO_EPOCH;

/// Finished offsets `start..end`, whose records have one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first offset.
    pub start: i64,
    /// One past the last.
    pub end: i64,
    /// The records' leader epoch, or [`NO_EPOCH`] if it is not known.
    pub epoch: i32,
}

impl Span {
    /// Whether a record of this leader epoch can be one of the span's.
    pub(crate) fn has_epoch(&self, epoch: i32) -> bool {
        self.epoch == epoch || self.epoch == NO_EPOCH
    }

    /// Its part from `offset` on, which may be empty.
    pub(crate) fn starting_at(self, offset: i64) -> Self {
        Self { start: self.start.max(offset), ..self }
    }

    /// Grows over `next`, if that directly follows it in the same epoch. Returns whether it has.
    pub(crate) fn join(&mut self, next: Self) -> bool {
        let follows = self.end == next.start && self.epoch == next.epoch;
        if follows {
            self.end = next.end;
        }
        follows
    }
}

/// The parts of rising spans that lie before offset `end`.
pub(crate) fn spans_below(spans: &[Span], end: i64) -> Vec<Span> {
    let kept = spans.iter().take_while(|span| span.start < end);
    kept.map(|span| Span { end: span.end.min(end), ..*span }).collect()
}

/// Adds the part of a span that lies after these rising ones.
pub fn append_span(spans: &mut Vec<Span>, span: Span) {
    let span = spans.last().map_or(span, |last| span.starting_at(last.end));
    if span.start < span.end && !spans.last_mut().is_some_and(|last| last.join(span)) {
        spans.push(span);
    }
}

/// The same offsets as spans that rise and do not overlap. An offset that is in several keeps the epoch
/// of the one that starts first.
pub(crate) fn merge_spans(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by_key(|span| span.start);
    let mut merged = Vec::new();
    spans.into_iter().for_each(|span| append_span(&mut merged, span));
    merged
}
