//! What a lane is. All code that asks whether two records must run in order uses [`lane_of`].

use std::time::Duration;

use twox_hash::XxHash3_64;

use crate::Slab;

/// Which records must run one after another. Such records form a *lane*.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// A lane is a key within a partition. A record without a key is a lane of its own; an empty
    /// key is a key.
    #[default]
    Key,
    /// A lane is a whole partition.
    Partition,
    /// Every record is a lane of its own.
    Unordered,
}

impl Order {
    /// Whether all records of a partition are in one lane.
    #[inline]
    pub(crate) fn has_one_lane(self) -> bool {
        self == Self::Partition
    }
}

/// What the user's function says of a record's lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneKey {
    /// It is a lane of its own.
    Own,
    /// It is in a lane that others can share.
    Shared {
        /// The [hash](hash_key) of the function's result.
        hash: u64,
        /// Under `latest_only`, a second hash with a secret seed. Anyone can make two results with one
        /// `hash`, and those must not supersede each other.
        secret_hash: u64,
    },
    /// The function has panicked. The record is a lane of its own, and alone in its batch.
    Failed,
}

/// The optional rules of lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneRules {
    /// The hash of the name of the user's function, if that gives the lanes in place of the keys.
    pub name: Option<u64>,
    /// The most attempts that each lane starts per second.
    pub rate: Option<u32>,
    /// How long after its timestamp a record may start.
    pub delay: Option<Duration>,
    /// Whether a waiting record is superseded by a later one of its lane.
    pub latest_only: bool,
}

impl LaneRules {
    /// None of them.
    pub const NONE: Self = Self { name: None, rate: None, delay: None, latest_only: false };

    /// Whether any of them has a say in which record starts.
    #[inline]
    pub(crate) fn affect_starts(&self) -> bool {
        self.rate.is_some() || self.delay.is_some() || self.latest_only
    }
}

/// The hash of a key. Checkpoints store it, so it never changes.
#[inline]
pub fn hash_key(key: &[u8]) -> u64 {
    XxHash3_64::oneshot(key)
}

/// The lane of a slab's record within its partition, or `None` if the record is a lane of its own.
///
/// A checkpoint names a lane by its hash. Two keys with the same hash are therefore one lane
/// everywhere, so that what has finished of a lane is always its first records.
#[inline]
pub(crate) fn lane_of(order: Order, slab: &Slab, index: usize) -> Option<u64> {
    match order {
        Order::Key => slab.lane_hash(index),
        Order::Partition => Some(0),
        Order::Unordered => None,
    }
}
