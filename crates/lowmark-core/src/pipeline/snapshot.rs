//! What a partition has finished beyond its watermark, as spans and lane entries.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::lanes::Lane;
use super::parked_lane::ParkedLane;
use super::partition::Partition;
use super::{Owner, Pipeline, Selection};
use crate::checkpoint::spans_below;
use crate::marks::{Mark, mark_if};
use crate::{Checkpoint, LaneEntry, Notes, Order, Span, TopicId};

/// The most ranges that one save deletes markers from. The markers in shorter ranges stay.
const MOST_COVERED_RANGES: usize = 512;

/// What a snapshot is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SnapshotFor {
    /// A commit's metadata of at most so many bytes.
    Metadata(usize),
    /// The same, and a store with markers that cannot keep lane entries.
    Markers(usize),
    /// The same, and a store that replaces markers with the checkpoint if that has lane entries.
    MarkersAndLanes(usize),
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
}

impl Pipeline {
    pub(crate) fn snapshot(
        &self,
        owner: Owner,
        about: (Option<TopicId>, Notes),
        purpose: SnapshotFor,
    ) -> Option<Snapshot> {
        self.snapshot_with(owner, about, purpose, &Selection::default())
    }

    /// The snapshot as it will be once the selected records are finished.
    pub(crate) fn snapshot_with(
        &self,
        owner: Owner,
        (topic_id, notes): (Option<TopicId>, Notes),
        purpose: SnapshotFor,
        selection: &Selection,
    ) -> Option<Snapshot> {
        let (mut partition, limits) = (self.lock(owner)?, self.limits.parking);
        let selected = || selection.records.iter().map(|&(_, id)| id);
        partition.window.toggle_claimed(selected());
        let (SnapshotFor::Metadata(limit)
        | SnapshotFor::Markers(limit)
        | SnapshotFor::MarkersAndLanes(limit)) = purpose;
        let watermark = partition.window.position(partition.window.watermark());
        let has_all_lanes = self.limits.lanes.name.is_some()
            && partition.window.laneless.has_none_from(watermark.offset, partition.window.read());
        let notes = Notes { has_all_lanes, ..notes };
        let checkpoint = |(finished, lanes)| {
            let (offset, order) = (watermark.offset, self.limits.order);
            Checkpoint { offset, order, topic_id, finished, lanes, notes }.below(i64::MAX)
        };
        // With one span more than can fit, the encoder can tell that it cuts the checkpoint.
        let most = Checkpoint::most_spans(limit).saturating_add(1);
        let plain = partition.plain_spans(most).map(|spans| checkpoint((spans, Vec::new())));
        let is_enough = |plain: &Checkpoint| match purpose {
            SnapshotFor::Metadata(_) => plain.fits(limit) || !partition.may_park(),
            SnapshotFor::Markers(_) => true,
            SnapshotFor::MarkersAndLanes(_) => {
                plain.finished.len() <= limits.marker_spans.min(most - 1) || !partition.may_park()
            }
        };
        let replaces_markers = matches!(purpose, SnapshotFor::MarkersAndLanes(_));
        let mut checkpoint = plain.filter(is_enough).unwrap_or_else(|| {
            // A checkpoint that replaces markers must be whole.
            let most = if replaces_markers { usize::MAX } else { most };
            checkpoint(partition.spans_and_lanes(most, limits.long_lane, replaces_markers))
        });
        checkpoint.notes.has_sure_entries =
            !checkpoint.lanes.is_empty() && partition.has_sure_entries();
        let covered = match replaces_markers && !checkpoint.lanes.is_empty() {
            true => covered(&checkpoint, partition.window.restored.markers_from(watermark.offset)),
            false => Vec::new(),
        };
        mark_if(!covered.is_empty(), Mark::ReplacesMarkers);
        mark_if(!checkpoint.lanes.is_empty(), Mark::LaneEntries);
        let finished_offsets = partition.finished_offsets(watermark.offset);
        partition.window.toggle_claimed(selected());
        Some(Snapshot { epoch: watermark.epoch, checkpoint, covered, finished_offsets })
    }

    /// The first `most` spans that an ownership has finished from its watermark on, as far as spans
    /// alone can say it.
    pub fn finished(&self, owner: Owner, most: usize) -> Vec<Span> {
        self.lock(owner).map_or_else(Vec::new, |partition| partition.spans_before_lanes(most))
    }
}

impl Partition {
    /// The spans, unless they need lane entries.
    fn plain_spans(&self, most: usize) -> Option<Vec<Span>> {
        let has_entries = !self.window.parked.is_empty() || !self.window.restored.lanes.is_empty();
        (!has_entries || !self.may_park()).then(|| self.spans_before_lanes(most))
    }

    /// The spans up to the first record that only a lane entry can describe.
    fn spans_before_lanes(&self, most: usize) -> Vec<Span> {
        let end = self.lanes_out_of_memory().map(|lane| lane.from).fold(i64::MAX, i64::min);
        spans_below(&self.window.spans(most, &HashMap::default()), end)
    }

    /// The parked lanes, and the restored entries that reading has not passed. A lane can be both.
    fn lanes_out_of_memory(&self) -> impl Iterator<Item = LaneEntry> {
        let (window, read) = (&self.window, self.window.read());
        let parked = window.parked.iter();
        let parked = parked.map(|(&hash, it)| LaneEntry {
            hash,
            from: it.unfinished_from,
            records: it.records,
        });
        let restored = window.restored.lanes.values();
        parked.chain(restored.map(move |lane| LaneEntry { from: lane.from.max(read), ..*lane }))
    }

    /// See [`Notes::has_sure_entries`].
    fn has_sure_entries(&self) -> bool {
        let window = &self.window;
        self.lanes_out_of_memory().all(|LaneEntry { hash, records, .. }| {
            records == 0
                || window.restored.unseen.contains_key(&hash)
                || window.parked.get(&hash).is_some_and(ParkedLane::awaits_record)
        })
    }

    /// With `spares_started`, no entry stands for a record that has ever started. Such a record may
    /// have a marker already, and the save must not delete that.
    fn spans_and_lanes(
        &self,
        most: usize,
        long_lane: usize,
        spares_started: bool,
    ) -> (Vec<Span>, Vec<LaneEntry>) {
        debug_assert_eq!(self.lanes.order, Order::Key, "an entry names a lane by its hash");
        let mut entries: HashMap<u64, LaneEntry> = HashMap::default();
        let add = |entries: &mut HashMap<u64, LaneEntry>, lane: LaneEntry| {
            let entry = entries.entry(lane.hash).or_insert(LaneEntry { records: 0, ..lane });
            entry.from = entry.from.min(lane.from);
            entry.records = entry.records.saturating_add(lane.records);
        };
        self.lanes_out_of_memory().for_each(|lane| add(&mut entries, lane));

        let window = &self.window;
        let queue = |lane: &Lane| {
            let is_spared = move |id: &_| spares_started && window.cell(*id).has_started();
            // A superseded record gets its marker when its successor does.
            let superseded = if spares_started { &[] } else { self.superseded_by(lane.head) };
            superseded.iter().copied().chain(window.lane_from(lane.head).skip_while(is_spared))
        };
        let mut excepted: HashMap<usize, u128> = HashMap::default();
        let has_several =
            |lane: &&Lane| lane.queued_bytes > 0 || !self.superseded_by(lane.head).is_empty();
        for lane in self.lanes.all().filter(has_several) {
            if entries.contains_key(&lane.hash) || queue(lane).nth(long_lane - 1).is_some() {
                let Some(from) = queue(lane).next().map(|id| window.offset(id)) else { continue };
                let mut records = 0;
                for id in queue(lane) {
                    *excepted.entry(id.chunk()).or_default() |= 1 << id.bit();
                    records += 1;
                }
                add(&mut entries, LaneEntry { hash: lane.hash, from, records });
            }
        }
        let mut entries = Vec::from_iter(entries.into_values());
        entries.sort_unstable_by_key(|lane| (lane.from, lane.hash));
        (window.spans(most, &excepted), entries)
    }

    fn finished_offsets(&self, watermark: i64) -> u64 {
        let (window, read) = (&self.window, self.window.read());
        let ahead = window.restored.spans.iter().map(|span| span.end - span.start.max(read));
        let passed = (read - watermark + ahead.sum::<i64>()) as u64;
        let unfinished = self.lanes_out_of_memory().map(|lane| lane.records);
        passed.saturating_sub(unfinished.fold(window.unfinished() as u64, u64::saturating_add))
    }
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
