//! The keys of a run: how they hash, and which of them are stuck during the faults.

use fastrand::Rng;

use super::broker::Record;
use super::world::pick;

#[derive(Clone, Copy, Debug)]
pub(super) struct Keys {
    /// There are only so many hashes, so that keys collide.
    hashes: u8,
    /// The keys below this fail, or are slow.
    stuck: u8,
    pub(super) are_slow: bool,
    /// Whether a `lane_by` is in use, which puts two keys in each lane.
    is_named: bool,
    pub(super) panics: Panics,
}

/// When `lane_by` panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Panics {
    Never,
    /// Always for some records.
    ForSomeRecords,
    /// Now and then, for records that it has given a lane before.
    OnLaterReads,
}

impl Keys {
    pub(super) fn new(random: &mut Rng) -> Self {
        let (hashes, stuck) = (pick(random, [2, 3, 255, 255]), pick(random, [0, 0, 0, 1, 1, 2]));
        let panics = pick(random, [Panics::Never, Panics::ForSomeRecords, Panics::OnLaterReads]);
        Self { hashes, stuck, are_slow: random.u8(..3) == 0, is_named: false, panics }
    }

    pub(super) fn named(self, lane_name: Option<u64>) -> Self {
        Self { is_named: lane_name.is_some(), ..self }
    }

    /// The record's key, or what `lane_by` gives in its place.
    pub(super) fn lane_key(self, record: &Record) -> Option<u8> {
        record.key.filter(|_| !self.panics_for(record)).map(|key| key >> u8::from(self.is_named))
    }

    /// The hash of that.
    pub(super) fn lane(self, record: &Record) -> Option<u64> {
        self.lane_key(record).map(|key| u64::from(key % self.hashes))
    }

    pub(super) fn panics_for(self, record: &Record) -> bool {
        self.is_named && self.panics == Panics::ForSomeRecords && record.id.is_multiple_of(17)
    }

    pub(super) fn has_stuck(self) -> bool {
        self.stuck > 0
    }

    pub(super) fn is_stuck(self, key: Option<&[u8]>) -> bool {
        key.is_some_and(|key| key[0] < self.stuck)
    }

    pub(super) fn choose(self, random: &mut Rng) -> Option<u8> {
        if self.has_stuck() && random.u8(..4) == 0 {
            Some(0)
        } else {
            random.u8(..6).checked_sub(1)
        }
    }
}
