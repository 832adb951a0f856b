//! How a checkpoint grows from one transaction to the next.
//!
//! A transaction's checkpoint must claim all that the last one did, or those records' outputs would
//! be written again. So it is never cut. If it does not fit, it takes the new claims only below some
//! offset, and keeps the old ones from there on.

use std::collections::HashSet;

use crate::marks::{Mark, mark};
use crate::span::{append_span, spans_below};
use crate::{Checkpoint, LaneEntry, Notes};

/// The bytes that are left free, so that the offset can always move. It takes two more bits each
/// time it doubles.
const RESERVE: usize = 24;

/// The most bytes of a transaction's checkpoint that takes new claims beyond its offset.
pub(crate) fn growth_limit(limit: usize) -> usize {
    limit.saturating_sub(RESERVE)
}

impl Checkpoint {
    /// The part of this checkpoint that a transaction can commit after `committed`, and the offset
    /// below which it has all of this one's claims.
    pub(crate) fn grown_from(self, committed: &Self, limit: usize) -> (Self, i64) {
        let limit = growth_limit(limit);
        if self.fits(limit) {
            return (self, i64::MAX);
        }
        mark(Mark::CheckpointGrowsInPart);
        let span_ends = self.finished.iter().map(|span| span.end);
        let mut ends = Vec::from_iter(span_ends.chain(self.lanes.iter().map(|lane| lane.from)));
        ends.sort_unstable();
        // New claims can also close old gaps, so the size does not always rise with the offset, and
        // a binary search could miss every offset that fits.
        let counts = std::iter::successors(Some(ends.len()), |count| Some(count * 3 / 4));
        let tried = counts.take_while(|&count| count > 0).map(|count| ends[count - 1]);
        let fitting = tried.map(|at| (self.joined(committed, at), at)).find(|it| it.0.fits(limit));
        fitting.unwrap_or_else(|| (self.joined(committed, self.offset), self.offset))
    }

    /// This checkpoint's claims below `at`, and the older one's from there on. This one claims all
    /// that the older one does, so its lane entries hide none of those.
    fn joined(&self, older: &Self, at: i64) -> Self {
        let mut finished = spans_below(&self.finished, at);
        for span in &older.finished {
            append_span(&mut finished, span.starting_at(at));
        }
        let mut lanes = Vec::from_iter(self.lanes.iter().filter(|lane| lane.from < at).copied());
        let named: HashSet<u64> = lanes.iter().map(|lane| lane.hash).collect();
        let kept = older.lanes.iter().filter(|lane| !named.contains(&lane.hash));
        lanes.extend(kept.map(|lane| LaneEntry { from: lane.from.max(at), ..*lane }));
        // The records of an entry that is kept may all lie before `at`.
        let has_sure_entries = self.notes.has_sure_entries && lanes.len() == named.len();
        let notes = Notes { has_sure_entries, ..self.notes };
        Self { finished, lanes, notes, ..*self }.below(i64::MAX)
    }
}
