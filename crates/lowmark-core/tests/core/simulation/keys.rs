//! The keys of a run: how they hash, and which of them are stuck during the faults.

use fastrand::Rng;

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
}

impl Keys {
    pub(super) fn new(random: &mut Rng) -> Self {
        let (hashes, stuck) = (pick(random, [2, 3, 255, 255]), pick(random, [0, 0, 0, 1, 1, 2]));
        Self { hashes, stuck, are_slow: random.u8(..3) == 0, is_named: false }
    }

    pub(super) fn named(self, lane_name: Option<u64>) -> Self {
        Self { is_named: lane_name.is_some(), ..self }
    }

    pub(super) fn hash(self, key: Option<u8>) -> Option<u64> {
        key.map(|key| u64::from((key >> u8::from(self.is_named)) % self.hashes))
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
