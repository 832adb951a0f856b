//! What a partition has finished beyond its watermark, as spans and lane entries.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::lanes::Lane;
use super::parking::may_park;
use super::rules::Rules;
use super::run_queue::RunQueue;
use super::window::Window;
use crate::marks::{Mark, mark_if};
use crate::pipeline::limits::Limits;
use crate::span::spans_below;
use crate::{Checkpoint, LaneEntry, Notes, Order, Span, TopicId};

/// The most ranges that one save deletes markers from. The markers in shorter ranges stay.
const MOST_COVERED_RANGES: usize = 512;

/// What a snapshot's checkpoint must say besides the progress, and how large it may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SnapshotFor {
    pub(crate) topic_id: Option<TopicId>,
    pub(crate) notes: Notes,
    /// The most bytes of a commit's metadata.
    pub(crate) limit: usize,
}

impl SnapshotFor {
    /// All of the progress, and nothing else.
    pub(crate) fn whole() -> Self {
        Self { topic_id: None, notes: Notes::default(), limit: usize::MAX }
    }
}

/// An ownership's progress at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    /// The leader epoch of the record before the watermark.
    pub(crate) epoch: i32,
    pub(crate) checkpoint: Checkpoint,
    /// See [`Commit::covered`](crate::Commit::covered).
    pub(crate) covered: Vec<Range<i64>>,
    /// See [`Commit::finished_offsets`](crate::Commit::finished_offsets).
    pub(crate) finished_offsets: u64,
    /// See [`Commit::serial`](crate::Commit::serial).
    pub(crate) serial: u64,
}

impl Snapshot {
    /// With `has_markers`, the store replaces its markers with the checkpoint if that has lane entries.
    pub(super) fn take(
        queue: &RunQueue,
        rules: &Rules,
        limits: &Limits,
        SnapshotFor { topic_id, notes, limit }: SnapshotFor,
        has_markers: bool,
    ) -> Self {
        let window = &queue.window;
        let watermark = window.position(window.watermark());
        let has_all_lanes = limits.lanes.name.is_some()
            && window.laneless.has_none_from(watermark.offset, window.read());
        let notes = Notes { has_all_lanes, ..notes };
        let checkpoint = |finished, lanes| {
            let (offset, order) = (watermark.offset, limits.order);
            Checkpoint { offset, order, topic_id, finished, lanes, notes }.below(i64::MAX)
        };
        // With one span more than can fit, the encoder can tell that it cuts the checkpoint.
        let most = Checkpoint::most_spans(limit).saturating_add(1);
        let is_enough = |plain: &Checkpoint| match has_markers {
            _ if !may_park(queue) => true,
            true => plain.finished.len() <= limits.parking.marker_spans.min(most - 1),
            false => plain.fits(limit),
        };
        let needs_entries = may_park(queue) && lanes_out_of_memory(window).next().is_some();
        let plain = (!needs_entries).then(|| checkpoint(spans_before_lanes(window, most), vec![]));
        let mut checkpoint = plain.filter(is_enough).unwrap_or_else(|| {
            let entries = Entries::find(queue, rules, limits.parking.long_lane, has_markers);
            // A checkpoint that replaces markers must be whole.
            let most = if has_markers { usize::MAX } else { most };
            checkpoint(window.spans(most, &entries.in_memory), entries.sorted())
        });

        let has_entries = !checkpoint.lanes.is_empty();
        checkpoint.notes.has_sure_entries = has_entries && has_sure_entries(window);
        let covered = match has_markers && has_entries {
            true => covered(&checkpoint, window.restored.markers_from(watermark.offset)),
            false => Vec::new(),
        };
        mark_if(!covered.is_empty(), Mark::ReplacesMarkers);
        mark_if(has_entries, Mark::LaneEntries);
        let finished_offsets = finished_offsets(window, watermark.offset);
        Self { epoch: watermark.epoch, checkpoint, covered, finished_offsets, serial: 0 }
    }
}

/// The lane entries of a checkpoint.
#[derive(Default)]
struct Entries {
    by_hash: HashMap<u64, LaneEntry>,
    /// For each chunk, a mask of the records that the entries stand for.
    in_memory: HashMap<usize, u128>,
}

impl Entries {
    /// With `spares_started`, no entry stands for a record that has ever started. Such a record may
    /// have a marker already, and the save must not delete that.
    fn find(queue: &RunQueue, rules: &Rules, long_lane: usize, spares_started: bool) -> Self {
        debug_assert_eq!(queue.lanes.order(), Order::Key, "an entry names a lane by its hash");
        let window = &queue.window;
        let mut entries = Self::default();
        lanes_out_of_memory(window).for_each(|lane| entries.add(lane));

        let records_of = |lane: &Lane| {
            let is_spared = move |id: &_| spares_started && window.cell(*id).has_started();
            // A superseded record gets its marker when its successor does.
            let superseded = if spares_started { &[] } else { rules.superseded_by(lane.head) };
            superseded.iter().copied().chain(window.lane_from(lane.head).skip_while(is_spared))
        };
        let has_several =
            |lane: &&Lane| lane.queued_bytes > 0 || !rules.superseded_by(lane.head).is_empty();
        for lane in queue.lanes.all().filter(has_several) {
            let is_long = || records_of(lane).nth(long_lane - 1).is_some();
            if !entries.by_hash.contains_key(&lane.hash) && !is_long() {
                continue;
            }
            let Some(from) = records_of(lane).next().map(|id| window.offset(id)) else { continue };
            let mut records = 0;
            for id in records_of(lane) {
                *entries.in_memory.entry(id.chunk()).or_default() |= 1 << id.bit();
                records += 1;
            }
            entries.add(LaneEntry { hash: lane.hash, from, records });
        }
        entries
    }

    fn add(&mut self, lane: LaneEntry) {
        let entry = self.by_hash.entry(lane.hash).or_insert(LaneEntry { records: 0, ..lane });
        entry.from = entry.from.min(lane.from);
        entry.records = entry.records.saturating_add(lane.records);
    }

    fn sorted(self) -> Vec<LaneEntry> {
        let mut entries = Vec::from_iter(self.by_hash.into_values());
        entries.sort_unstable_by_key(|lane| (lane.from, lane.hash));
        entries
    }
}

/// The first `most` spans, up to the first record that only a lane entry can describe.
pub(super) fn spans_before_lanes(window: &Window, most: usize) -> Vec<Span> {
    let end = lanes_out_of_memory(window).map(|lane| lane.from).fold(i64::MAX, i64::min);
    spans_below(&window.spans(most, &HashMap::default()), end)
}

/// The parked lanes, and the restored entries that reading has not passed. A lane can be both.
fn lanes_out_of_memory(window: &Window) -> impl Iterator<Item = LaneEntry> {
    window.parked.entries().chain(window.restored.entries(window.read()))
}

/// See [`Notes::has_sure_entries`].
fn has_sure_entries(window: &Window) -> bool {
    lanes_out_of_memory(window).all(|LaneEntry { hash, records, .. }| {
        records == 0 || window.restored.is_unseen(hash) || window.parked.awaits_record(hash)
    })
}

fn finished_offsets(window: &Window, watermark: i64) -> u64 {
    let read = window.read();
    let ahead = window.restored.spans().map(|span| span.end - span.start.max(read));
    let passed = (read - watermark + ahead.sum::<i64>()) as u64;
    let unfinished = lanes_out_of_memory(window).map(|lane| lane.records);
    passed.saturating_sub(unfinished.fold(window.unfinished() as u64, u64::saturating_add))
}

/// The longest ranges within the spans that hold none of the restored markers.
fn covered(checkpoint: &Checkpoint, mut markers: &[Span]) -> Vec<Range<i64>> {
    let mut ranges = Vec::new();
    for span in &checkpoint.finished {
        markers = &markers[markers.partition_point(|marker| marker.end <= span.start)..];
        let mut start = span.start;
        for marker in markers.iter().take_while(|marker| marker.start < span.end) {
            ranges.push(start..marker.start);
            start = marker.end;
        }
        ranges.push(start..span.end);
    }
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| Reverse(range.end - range.start));
    ranges.truncate(MOST_COVERED_RANGES);
    ranges.sort_by_key(|range| range.start);
    ranges
}
