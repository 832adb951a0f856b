//! What a lane is. All code that asks whether two records must run in order uses [`Lane::of`].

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

/// Names a lane within its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane<'a> {
    /// The hash of the name. It is the same only within one process.
    pub(crate) hash: u32,
    name: &'a [u8],
}

impl<'a> Lane<'a> {
    /// The lane of a slab's record, or `None` if the record is a lane of its own.
    #[inline]
    pub(crate) fn of(order: Order, slab: &'a Slab, index: usize) -> Option<Self> {
        match order {
            Order::Key => slab.hashed_key(index).map(|(hash, name)| Self { hash, name }),
            Order::Partition => Some(Self { hash: 0, name: &[] }),
            Order::Unordered => None,
        }
    }
}
