//! Parking: a lane that fills the memory keeps its first records, and the rest are dropped. Reading
//! goes on for the other lanes. `catch_up.rs` reads the dropped records again.

use std::cmp::Reverse;

use super::chunk::Id;
use super::lanes::Lane;
use super::parked_lane::{Missing, ParkedLane};
use super::partition::Partition;
use crate::Order;
use crate::marks::{Mark, mark};

/// The most bytes that a parked lane is refilled to.
const MOST_LANE_BYTES: usize = 4 << 20;
/// A parked lane whose first record has failed this often needs no records behind it for now.
const STUCK_AFTER_FAILURES: u32 = 2;

/// The limits of parked lanes, and of their entries in a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct ParkingLimits {
    /// The most lanes that a partition parks.
    pub lanes: usize,
    /// A lane with so many records in memory gets an entry, in a checkpoint that needs entries.
    pub long_lane: usize,
    /// Reading skips to the end of a restored span that has so many offsets left.
    pub long_span: i64,
    /// A store with markers needs entries beyond so many spans.
    pub marker_spans: usize,
}

impl ParkingLimits {
    /// The consumer's limits. Only tests have others.
    pub const DEFAULT: Self =
        Self { lanes: 1024, long_lane: 6, long_span: 4096, marker_spans: 256 };
}

/// A partition's settings and history of parking.
#[derive(Default)]
pub(super) struct Parking {
    /// Set if the store cannot describe a parked lane.
    pub(super) is_forbidden: bool,
    /// Whether the last look found more lanes to park than the limit allows.
    pub(super) is_at_limit: bool,
    /// The bytes that a parked lane is refilled to.
    pub(super) lane_bytes: usize,
    /// The admitted and the queued records when lanes were last parked.
    counts: (u64, u64),
}

impl Parking {
    /// The parked lanes of a partition keep a quarter of its equal share of the pool.
    pub(super) fn divide(&mut self, share: usize, lanes: usize) {
        self.lane_bytes = (share / 4 / lanes.max(1)).clamp(1, MOST_LANE_BYTES);
    }
}

impl Partition {
    /// Under the other orders, all records are in one lane or none queues behind another.
    pub(super) fn may_park(&self) -> bool {
        self.lanes.order == Order::Key && !self.parking.is_forbidden
    }

    /// Under `latest_only` no lane is, because the records behind its first one can replace that.
    pub(super) fn is_stuck(&self, lane: &Lane) -> bool {
        self.superseded().is_none() && self.window.cell(lane.head).failures >= STUCK_AFTER_FAILURES
    }

    /// Parks the lanes that hold the partition's memory, if that frees a good part of it. `share` is
    /// an equal share of the pool. Returns the number of records dropped.
    pub(super) fn park(&mut self, share: usize, most_lanes: usize) -> u64 {
        // A fresh record could belong to a lane that is being parked.
        if !self.may_park() || self.window.fresh() > 0 {
            return 0;
        }
        let (mut chosen, mut new): (Vec<_>, Vec<_>) =
            self.lanes_to_park().partition(|lane| self.window.parked.contains_key(&lane.hash));
        let vacant = most_lanes.saturating_sub(self.window.parked.len());
        self.parking.is_at_limit = new.len() > vacant;
        if new.len() > vacant {
            new.select_nth_unstable_by_key(vacant, |lane| (Reverse(lane.queued_bytes), lane.hash));
            new.truncate(vacant);
        }
        self.parking.divide(share, self.window.parked.len() + new.len());
        chosen.append(&mut new);
        // A refill can pass what a lane keeps, so only a lane with twice as much is cut back.
        chosen.retain(|lane| lane.queued_bytes > 2 * self.bytes_to_keep(lane));
        let freed: usize = chosen.iter().map(|it| it.queued_bytes - self.bytes_to_keep(it)).sum();
        if freed < self.window.bytes() / 16 {
            self.parking.divide(share, self.window.parked.len());
            return 0;
        }
        self.parking.counts = (self.window.admitted(), self.lanes.queued());
        self.catch_up.is_due = true;
        // The table's order differs between processes, and would decide which ids are used again.
        chosen.sort_unstable_by_key(|lane| lane.hash);
        chosen.iter().map(|lane| self.park_lane(lane)).sum()
    }

    /// Parking costs a second download. It gains nothing when all lanes are equally slow, because
    /// then nearly every record queues, and no lane stands out.
    fn lanes_to_park(&self) -> impl Iterator<Item = Lane> {
        let admitted = self.window.admitted() - self.parking.counts.0;
        let queued = self.lanes.queued() - self.parking.counts.1;
        let others_keep_up = queued * 10 <= admitted * 9;
        self.lanes.with_queues().copied().filter(move |lane| {
            others_keep_up
                || lane.queued_bytes >= self.window.bytes() / 8
                || self.window.cell(lane.head).failures > 0
                || self.is_throttled(lane)
                || self.window.parked.contains_key(&lane.hash)
        })
    }

    fn bytes_to_keep(&self, lane: &Lane) -> usize {
        if self.is_stuck(lane) { 0 } else { self.parking.lane_bytes }
    }

    fn park_lane(&mut self, lane: &Lane) -> u64 {
        let (mut last, mut wanted) = (lane.head, self.bytes_to_keep(lane));
        let next = |partition: &Self, id: Id| partition.window.cell(id).next;
        while let Some(id) =
            next(self, last).filter(|&id| wanted > 0 || self.window.cell(id).has_started())
        {
            (last, wanted) = (id, wanted.saturating_sub(self.window.footprint(id)));
        }
        self.lanes.drop_after(&mut self.window, lane.hash, last)
    }

    /// Moves the read position to the end of the long restored span that it is in, so that a restart
    /// does not read all that finished beside a stuck record. The lanes that are unfinished in that
    /// span become parked. Returns whether it has moved, and the new position must then be verified.
    pub(super) fn skip_restored_span(&mut self, log_end: i64, least: i64) -> bool {
        let read = self.window.position(self.window.read());
        let Some(&span) = self.window.restored.spans.front() else { return false };
        // The record before the read position has confirmed the span's epoch.
        let is_inside = span.start < read.offset && span.epoch == read.epoch;
        if !is_inside || span.end - read.offset < least || span.end > log_end || !self.may_park() {
            return false;
        }
        // Records that are read again join their lanes at once, and must not pass these.
        self.lanes.join_fresh(&mut self.window);
        let (restored, parked) = (&mut self.window.restored, &mut self.window.parked);
        for lane in restored.lanes.values_mut().filter(|lane| lane.from < span.end) {
            let (from, records) = (lane.from.max(read.offset), std::mem::take(&mut lane.records));
            let new = ParkedLane::new(from);
            parked.entry(lane.hash).or_insert(new).add_unread(from, records);
            self.catch_up.is_due = true;
        }
        mark(Mark::SkippedSpan);
        self.window.laneless.skip_to(span.end);
        self.window.advance(span.end);
        true
    }

    pub(super) fn join_lane(&mut self, id: Id) {
        if self.lanes.join(&mut self.window, id).is_none() {
            self.lanes.make_ready(&self.window, id);
        }
    }

    /// Retention has deleted the log before `start`, and with it the parked records there.
    pub(super) fn expire(&mut self, start: i64) {
        self.window.advance(start);
        self.window.restored.unseen.retain(|_, from| *from >= start);
        self.window.parked.values_mut().for_each(|lane| lane.expire(start));
        self.unpark();
    }

    /// Forgets the parked lanes whose records have all been read again.
    pub(super) fn unpark(&mut self) {
        let read = self.window.read();
        self.window.parked.retain(|_, lane| lane.from < read || lane.missing().is_some());
    }

    /// What reading has passed without finding it. A parked lane with such records holds the watermark.
    pub(super) fn missing(&self) -> Vec<Missing> {
        let (window, read) = (&self.window, self.window.read());
        let passed = window.parked.values().filter(|lane| lane.from >= read);
        let mut missing = Vec::from_iter(passed.filter_map(ParkedLane::missing));
        let entry = |(_, from)| Missing { from, is_whole_entry: true, ..Missing::default() };
        missing.extend(self.entries_not_found().map(entry));
        missing.sort_by_key(|it| (it.from, it.records, it.tombstones));
        missing
    }

    /// Goes on without the [`missing`](Self::missing) records.
    pub(super) fn give_up_missing(&mut self) {
        let read = self.window.read();
        self.window.parked.retain(|_, lane| lane.from < read);
        for (hash, _) in Vec::from_iter(self.entries_not_found()) {
            self.window.restored.unseen.remove(&hash);
        }
    }

    /// The restored entries of which neither fetch has found a record, as hashes and first offsets.
    fn entries_not_found(&self) -> impl Iterator<Item = (u64, i64)> {
        let (window, restored) = (&self.window, &self.window.restored);
        let is_read = restored.log_end.is_some_and(|end| window.read() >= end);
        let unseen = is_read.then_some(&restored.unseen).into_iter().flatten();
        unseen.map(|(&hash, &from)| (hash, from)).filter(|it| !window.parked.contains_key(&it.0))
    }
}
