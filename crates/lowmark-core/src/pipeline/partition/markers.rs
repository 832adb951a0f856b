//! What a partition's markers carry, if a store has those.

use super::snapshot::Snapshot;
use crate::{Lease, Marker, Span};

#[derive(Clone, Copy)]
pub(super) struct Markers {
    lease: Lease,
    /// The serial of the last snapshot with lane entries. A save deletes only markers with a lower one.
    serial: u64,
}

impl Markers {
    pub(super) fn new(lease: Lease, serial: u64) -> Self {
        Self { lease, serial }
    }

    pub(super) fn lease(self) -> Lease {
        self.lease
    }

    pub(super) fn of(self, span: Span) -> Marker {
        Marker { lease: self.lease, span, serial: self.serial }
    }

    /// Gives a snapshot its serial. Call it under the lock that the snapshot was taken under, so that no
    /// record in its entries can get a lower one.
    pub(super) fn number(&mut self, snapshot: &mut Snapshot) {
        self.serial += u64::from(!snapshot.checkpoint.lanes.is_empty());
        snapshot.serial = self.serial;
    }
}
