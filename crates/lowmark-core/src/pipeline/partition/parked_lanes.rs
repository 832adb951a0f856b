//! What is known of a lane's records that are not in memory, so that a second read which does not find
//! them all is noticed. Compaction may have removed some, or `lane_by` may now give them another lane.

use foldhash::HashMap;

use crate::{LaneEntry, RawRecord};

/// The most bytes that a parked lane is refilled to.
const MOST_LANE_BYTES: usize = 4 << 20;

/// A partition's parked lanes, by their hashes.
#[derive(Default)]
pub(super) struct ParkedLanes {
    lanes: HashMap<u64, ParkedLane>,
    /// The bytes that a parked lane is refilled to.
    lane_bytes: usize,
    /// Whether something has changed that may start, move or stop the second fetch.
    has_changed: bool,
}

/// A parked lane's records from `from` up to the read position are unfinished, and not in memory.
#[derive(Clone, Copy, Debug)]
struct ParkedLane {
    /// Where the second fetch goes on.
    from: i64,
    /// One past the last record that the second fetch has found. A commit stays here, because the
    /// fetch may have passed records without knowing them.
    unfinished_from: i64,
    /// About how many records are parked. It only informs.
    records: u64,
    /// Whether it had few records in memory at the last look.
    is_low: bool,
    /// Where it was first parked. A record that is missing can lie anywhere after that.
    since: i64,
    /// Exactly how many are parked, unless some come from a checkpoint, or retention has deleted some.
    counted: Option<u64>,
    /// At least so many of them are tombstones.
    tombstones: u64,
    /// The newest one, until it is found. A checkpoint does not tell of it.
    newest: Option<Newest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Newest {
    offset: i64,
    is_tombstone: bool,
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

impl ParkedLanes {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.len()
    }

    #[inline]
    pub(super) fn contains(&self, hash: u64) -> bool {
        self.lanes.contains_key(&hash)
    }

    /// Each lane's hash, and where the second fetch goes on for it.
    pub(super) fn positions(&self) -> impl Iterator<Item = (u64, i64)> {
        self.lanes.iter().map(|(&hash, lane)| (hash, lane.from))
    }

    /// The first offset that the second fetch must read.
    pub(super) fn first(&self) -> Option<i64> {
        self.lanes.values().map(|lane| lane.from).min()
    }

    /// The lanes as a checkpoint has them.
    pub(super) fn entries(&self) -> impl Iterator<Item = LaneEntry> {
        self.lanes.iter().map(|(&hash, lane)| LaneEntry {
            hash,
            from: lane.unfinished_from,
            records: lane.records,
        })
    }

    /// About how many of a lane's records are parked.
    pub(super) fn records_of(&self, hash: u64) -> u64 {
        self.lanes.get(&hash).map_or(0, |lane| lane.records)
    }

    /// Whether a record that was parked is still to be found, and not only counted.
    pub(super) fn awaits_record(&self, hash: u64) -> bool {
        self.lanes.get(&hash).is_some_and(|lane| lane.newest.is_some())
    }

    pub(super) fn lane_bytes(&self) -> usize {
        self.lane_bytes
    }

    /// So many parked lanes keep a quarter of their partition's equal share of the pool.
    pub(super) fn divide(&mut self, share: usize, lanes: usize) {
        self.lane_bytes = (share / 4 / lanes.max(1)).clamp(1, MOST_LANE_BYTES);
    }

    /// Parks a record that is dropped from memory.
    #[inline]
    pub(super) fn add(&mut self, hash: u64, record: &RawRecord<'_>) {
        self.lanes.entry(hash).or_insert(ParkedLane::new(record.offset)).add(record);
    }

    /// Parks a record as it is read, if its lane is parked, and returns whether it is. With
    /// `is_counted`, the lane's count is from a checkpoint's entry and includes the record already.
    #[inline]
    pub(super) fn take_in<'a>(
        &mut self,
        hash: u64,
        record: impl FnOnce() -> RawRecord<'a>,
        is_counted: bool,
    ) -> bool {
        let Some(lane) = self.lanes.get_mut(&hash) else { return false };
        lane.add(&record());
        lane.records -= u64::from(is_counted);
        true
    }

    /// Parks the records that a checkpoint has, and reading skips.
    pub(super) fn add_unread(&mut self, LaneEntry { hash, from, records }: LaneEntry) {
        let lane = self.lanes.entry(hash).or_insert(ParkedLane::new(from));
        lane.begin_at(from);
        lane.records = lane.records.saturating_add(records);
        lane.counted = None;
        self.has_changed = true;
    }

    /// The second fetch has found one of a lane's records.
    pub(super) fn found(&mut self, hash: u64, record: &RawRecord<'_>) {
        let Some(lane) = self.lanes.get_mut(&hash) else { return };
        lane.unfinished_from = record.offset + 1;
        lane.records = lane.records.saturating_sub(1);
        lane.counted = lane.counted.map(|counted| counted.saturating_sub(1));
        lane.tombstones = lane.tombstones.saturating_sub(record.payload.is_none().into());
        lane.newest = lane.newest.filter(|newest| newest.offset > record.offset);
    }

    /// The second fetch has given these lanes all their records below `reached`.
    pub(super) fn advance(&mut self, lanes: impl Iterator<Item = u64>, reached: i64, read: i64) {
        for hash in lanes {
            self.lanes.entry(hash).and_modify(|lane| lane.from = lane.from.max(reached));
        }
        self.unpark(read);
        self.has_changed = true;
    }

    /// Retention has deleted the log before `start`. That loss is reported by itself.
    pub(super) fn expire(&mut self, start: i64, read: i64) {
        for lane in self.lanes.values_mut() {
            if lane.from < start {
                let newest = lane.newest.filter(|newest| newest.offset >= start);
                let records = lane.records;
                *lane = ParkedLane { records, counted: None, newest, ..ParkedLane::new(start) };
            }
            lane.unfinished_from = lane.unfinished_from.max(start);
        }
        self.unpark(read);
    }

    /// What the second fetch has not found of the lanes for which it has reached the first.
    pub(super) fn missing(&self, read: i64) -> impl Iterator<Item = Missing> {
        self.lanes.values().filter(move |lane| lane.from >= read).filter_map(ParkedLane::missing)
    }

    pub(super) fn give_up_missing(&mut self, read: i64) {
        self.lanes.retain(|_, lane| lane.from < read);
    }

    /// Notes that a lane has moved on, and now has `queued_bytes` behind its first record.
    #[inline]
    pub(super) fn note_queue(&mut self, hash: u64, queued_bytes: usize) {
        if !self.lanes.is_empty() && queued_bytes <= self.lane_bytes / 2 {
            self.has_changed |= self.lanes.get(&hash).is_some_and(|lane| !lane.is_low);
        }
    }

    /// Whether the second fetch must be planned again.
    #[inline]
    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// Makes [`has_changed`](Self::has_changed) say so, if any lane is parked.
    pub(super) fn request_plan(&mut self) {
        self.has_changed |= !self.lanes.is_empty();
    }

    /// Takes note of the lanes that are low on records, and returns the first offset that they need.
    pub(super) fn plan(&mut self, is_low: impl Fn(u64) -> bool) -> Option<i64> {
        self.has_changed = false;
        self.lanes.iter_mut().for_each(|(&hash, lane)| lane.is_low = is_low(hash));
        self.lanes.values().filter(|lane| lane.is_low).map(|lane| lane.from).min()
    }

    pub(super) fn verify(&self, read: i64) {
        for lane in self.lanes.values() {
            assert!(lane.since <= lane.unfinished_from && lane.unfinished_from <= lane.from);
            assert!(lane.unfinished_from <= read, "a record is parked before it is read");
        }
    }

    /// Forgets the lanes whose records have all been read again.
    fn unpark(&mut self, read: i64) {
        self.lanes.retain(|_, lane| lane.from < read || lane.missing().is_some());
    }
}

impl ParkedLane {
    fn new(from: i64) -> Self {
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

    #[inline]
    fn add(&mut self, record: &RawRecord<'_>) {
        let (offset, is_tombstone) = (record.offset, record.payload.is_none());
        self.begin_at(offset);
        self.records = self.records.saturating_add(1);
        self.counted = self.counted.map(|counted| counted + 1);
        self.tombstones += u64::from(is_tombstone);
        self.newest = self.newest.max(Some(Newest { offset, is_tombstone }));
    }

    fn missing(&self) -> Option<Missing> {
        let missing = Missing {
            from: self.since,
            records: self.counted.unwrap_or(0),
            tombstones: self.tombstones.max(self.newest.map_or(0, |it| it.is_tombstone.into())),
            has_newest: self.newest.is_some(),
            is_whole_entry: false,
        };
        (missing != Missing { from: missing.from, ..Missing::default() }).then_some(missing)
    }

    fn begin_at(&mut self, offset: i64) {
        self.from = self.from.min(offset);
        self.since = self.since.min(offset);
        self.unfinished_from = self.unfinished_from.min(offset);
    }
}
