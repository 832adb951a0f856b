//! Adds one record to the checkpoint of a stopped group.

use lowmark_core::{Checkpoint, LaneEntry, Span, append_span};

/// The entry that has a lane unfinished at this offset, if there is one.
pub(super) fn entry_for(
    checkpoint: &Checkpoint,
    lane: Option<u64>,
    offset: i64,
) -> Option<&LaneEntry> {
    checkpoint.lanes.iter().find(|entry| Some(entry.hash) == lane && entry.from <= offset)
}

/// Whether a checkpoint has a record of this lane as finished.
pub(super) fn is_finished(checkpoint: &Checkpoint, lane: Option<u64>, offset: i64) -> bool {
    offset < checkpoint.offset
        || is_in_span(checkpoint, offset) && entry_for(checkpoint, lane, offset).is_none()
}

/// Marks a record of this leader epoch as finished, and moves the checkpoint's offset over what is then
/// finished. Returns the epoch of the record before that offset, if it has moved.
///
/// With a `lane`, its entry moves past the record, so the lane must have no earlier record there. An
/// entry that begins at the record moves in any case.
pub(super) fn add_finished(
    checkpoint: &mut Checkpoint,
    offset: i64,
    epoch: i32,
    lane: Option<u64>,
) -> Option<i32> {
    if !is_in_span(checkpoint, offset) {
        let mut spans = checkpoint.below(offset).finished;
        append_span(&mut spans, Span { start: offset, end: offset + 1, epoch });
        for &later in checkpoint.finished.iter().filter(|span| span.start > offset) {
            append_span(&mut spans, later);
        }
        checkpoint.finished = spans;
    }
    for entry in &mut checkpoint.lanes {
        if entry.from == offset || Some(entry.hash) == lane && entry.from < offset {
            entry.from = offset + 1;
            entry.records = entry.records.saturating_sub(1);
        }
    }
    checkpoint.lanes.sort_by_key(|entry| entry.from);

    let first_entry = checkpoint.lanes.first().map_or(i64::MAX, |entry| entry.from);
    let mut passed_epoch = None;
    while let Some(first) = checkpoint.finished.first_mut()
        && first.start == checkpoint.offset
        && first.start < first_entry
    {
        checkpoint.offset = first.end.min(first_entry);
        passed_epoch = Some(first.epoch);
        first.start = checkpoint.offset;
        checkpoint.finished.retain(|span| span.start < span.end);
    }
    // This drops the entries that now lie beyond every span.
    *checkpoint = checkpoint.below(i64::MAX);
    passed_epoch
}

fn is_in_span(checkpoint: &Checkpoint, offset: i64) -> bool {
    checkpoint.finished.iter().any(|span| (span.start..span.end).contains(&offset))
}

#[cfg(test)]
mod tests {
    use lowmark_core::{Notes, Order};

    use super::*;

    fn example(lanes: Vec<LaneEntry>) -> Checkpoint {
        let finished = vec![
            Span { start: 101, end: 103, epoch: 0 },
            Span { start: 110, end: 111, epoch: 0 },
            Span { start: 111, end: 150, epoch: 4 },
        ];
        let notes = Notes::default();
        Checkpoint { offset: 100, order: Order::Key, topic_id: None, finished, lanes, notes }
    }

    #[test]
    fn a_skip_adds_one_record_and_keeps_the_rest() {
        let entries = vec![
            LaneEntry { hash: 1, from: 102, records: 9 },
            LaneEntry { hash: 2, from: 120, records: 0 },
        ];
        for before in [example(Vec::new()), example(entries)] {
            for skipped in (100..152).filter(|&offset| !is_finished(&before, None, offset)) {
                let mut after = before.clone();
                add_finished(&mut after, skipped, 0, None);
                let text = after.encode(4096).text;
                assert_eq!(Checkpoint::decode(text.as_bytes()).as_ref(), Ok(&after));
                assert!(is_finished(&after, None, skipped));
                for offset in (100..152).filter(|&offset| offset != skipped) {
                    for lane in [None, Some(1), Some(2)] {
                        assert_eq!(
                            is_finished(&after, lane, offset),
                            is_finished(&before, lane, offset),
                            "{skipped} changes {offset} of {lane:?}"
                        );
                    }
                }
            }
        }
    }
}
