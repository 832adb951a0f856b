//! Back-pressure: how much of each partition may be read.

use std::sync::Arc;

use super::partition::{Full, RunState};
use super::{Admitted, Owner, Pipeline};
use crate::Slab;

/// The most records that are read and have not joined a lane, shared among the busy partitions.
/// More would only wait, and drop out of the CPU cache.
const READ_AHEAD: usize = 65_536;
const LEAST_READ_AHEAD: usize = 256;
/// Reading resumes once there is room for this many records, or for half of the partition's share.
const REFILL: usize = 2048;

/// How much a partition may take in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The most records.
    pub records: usize,
    /// The most bytes, as [`Slab::footprint`] counts them.
    pub bytes: usize,
    /// Whether it holds nothing, and so takes one record of any size.
    pub empty: bool,
}

impl Pipeline {
    /// The room that an ownership has. With none, it shows in [`take_resumable`](Self::take_resumable)
    /// once it has some.
    pub fn room(&mut self, owner: Owner) -> Option<Room> {
        let (share, read_ahead) = (self.share(), self.read_ahead());
        let partition =
            self.get_mut(owner).filter(|partition| partition.state == RunState::Open)?;
        let window = &partition.window;
        let read_ahead = if partition.paused { LEAST_READ_AHEAD } else { read_ahead };
        let low = read_ahead - (read_ahead / 2).min(REFILL);
        if window.fresh() > low {
            partition.full = Some(Full::ReadAhead(low));
            return None;
        }
        Some(Room {
            records: read_ahead - window.fresh(),
            bytes: share.saturating_sub(window.bytes()),
            empty: window.unfinished() == 0,
        })
    }

    /// Says that the next record needs `bytes` of room, which the ownership did not have. It shows
    /// in [`take_resumable`](Self::take_resumable) once it has.
    pub fn want_room(&mut self, owner: Owner, bytes: usize) {
        if let Some(partition) = self.get_mut(owner) {
            partition.full = Some(Full::Bytes(bytes));
            self.check_room(owner.index as usize);
        }
    }

    /// The ownerships that were full and have room again.
    pub fn take_resumable(&mut self) -> Vec<Owner> {
        std::mem::take(&mut self.resumable)
    }

    /// Registers records as unfinished.
    pub fn admit(&mut self, owner: Owner, slab: Arc<Slab>) -> Admitted {
        let Some(partition) = self.get_mut(owner) else { return Admitted::Yes };
        let admitted = partition.window.admit(slab);
        self.refresh(owner.index as usize);
        admitted
    }

    /// Moves the read position over offsets that hold no record to run.
    pub fn advance(&mut self, owner: Owner, to: i64) {
        if let Some(partition) = self.get_mut(owner) {
            partition.window.advance(to);
        }
    }

    /// The bytes that count against the budget.
    pub fn memory(&self) -> usize {
        self.partitions.iter().map(|(_, partition)| partition.window.bytes()).sum()
    }

    pub(super) fn check_room(&mut self, index: usize) {
        let window = &self.partitions[index].window;
        let resumable = match self.partitions[index].full {
            None => false,
            Some(Full::ReadAhead(low)) => window.fresh() <= low,
            Some(Full::Bytes(bytes)) => {
                window.unfinished() == 0 || window.bytes() + bytes <= self.share()
            }
        };
        if resumable {
            let partition = &mut self.partitions[index];
            partition.full = None;
            self.resumable.push(partition.owner);
            self.wakeup = true;
        }
    }

    /// The shares have grown, so every full partition looks again.
    pub(super) fn resume_all(&mut self) {
        let full = self.partitions.iter_mut().filter_map(|(_, p)| p.full.take().map(|_| p.owner));
        self.resumable.extend(full);
    }

    fn share(&self) -> usize {
        self.limits.memory_budget / self.partitions.len().max(1)
    }

    fn read_ahead(&self) -> usize {
        (READ_AHEAD / self.busy_partitions.max(1)).max(LEAST_READ_AHEAD)
    }
}
