//! Back-pressure: how much of each partition may be read.

use std::sync::Arc;

use super::partition::{Full, RunState};
use super::{Admitted, Owner, Pipeline};
use crate::Slab;

/// The most records that are read and have not joined a lane, shared among the busy partitions.
/// More would only wait, and drop out of the CPU cache.
const READ_AHEAD: usize = 16_384;
const LEAST_READ_AHEAD: usize = 256;
/// Reading resumes once there is room for this many records, or for half of the partition's share.
const REFILL: usize = 2048;
/// A partition counts as stuck after so many failures in a row.
const ONLY_FAILS: u32 = 3;

/// How much a partition may take in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The most records. A fetcher may pass this to finish a batch that it has decompressed.
    pub records: usize,
    /// The most bytes, as [`Slab::footprint`] counts them.
    pub bytes: usize,
    /// Whether it holds nothing, and takes one record of any size.
    pub empty: bool,
}

impl Pipeline {
    /// The room that an ownership has. With none, it shows in [`take_resumable`](Self::take_resumable)
    /// once it has some.
    pub fn room(&mut self, owner: Owner) -> Option<Room> {
        let index = self.index(owner)?;
        if self.lock(owner)?.catch_up.waits {
            return None;
        }
        let read_ahead = (READ_AHEAD / self.busy_partitions.max(1)).max(LEAST_READ_AHEAD);
        self.memory.stop_waiting(index);
        let records = self.update(index, |partition| {
            let read_ahead = if partition.paused { LEAST_READ_AHEAD } else { read_ahead };
            let (low, fresh) =
                (read_ahead - (read_ahead / 2).min(REFILL), partition.window.fresh());
            let is_open = partition.state == RunState::Open;
            partition.full = (is_open && fresh > low).then_some(Full::ReadAhead(low));
            (is_open && fresh <= low).then(|| read_ahead - fresh)
        })?;
        let (bytes, empty) = (self.memory.room(index), self.memory.takes_any_size(index));
        Some(Room { records, bytes, empty })
    }

    /// The room for records that a fetcher would otherwise throw away. The read-ahead does not limit
    /// it.
    pub fn spare_room(&self, owner: Owner) -> Option<Room> {
        let bytes = self.memory.room_in_equal_share(self.index(owner)?);
        Some(Room { records: usize::MAX, bytes, empty: false })
    }

    /// Says that the next record needs `bytes` of room, which the ownership did not have. It shows
    /// in [`take_resumable`](Self::take_resumable) once it has.
    pub fn want_room(&mut self, owner: Owner, bytes: usize) {
        if let Some(index) = self.index(owner) {
            self.update(index, |partition| partition.full = Some(Full::Memory));
            self.wakeup |= self.memory.wait(index, bytes) || self.reclaim.paused_until.is_none();
            self.flush_if_it_cannot_grow();
        }
    }

    /// The fetches whose partitions were full and have room again. If that is not all of them,
    /// [`take_wakeup`](Self::take_wakeup) says so.
    pub fn take_resumable(&mut self) -> Vec<Owner> {
        if let Some((index, has_more)) = self.memory.resume_one() {
            self.update(index, |partition| {
                (partition.full, partition.catch_up.waits) = (None, false)
            });
            let entry = &self.partitions[index];
            self.resumable.extend(entry.catch_up.into_iter().chain([entry.owner]));
            self.wakeup |= has_more;
        }
        std::mem::take(&mut self.resumable)
    }

    /// Registers records as unfinished.
    pub fn admit(&mut self, owner: Owner, slab: Arc<Slab>) -> Admitted {
        let Some(index) = self.index(owner) else { return Admitted::Yes };
        self.update(index, |partition| {
            partition.note_log_end(slab.offsets().end);
            partition.window.admit(slab)
        })
    }

    /// Notes that the records below `end` are in an ownership's log by now.
    pub(crate) fn note_log_end(&mut self, owner: Owner, end: i64) {
        if let Some(index) = self.index(owner) {
            self.update(index, |partition| {
                partition.window.restored.log_end.get_or_insert(end);
                partition.note_log_end(end);
            });
        }
    }

    /// Moves the read position over offsets that hold no record to run.
    pub fn advance(&mut self, owner: Owner, to: i64) {
        if let Some(mut partition) = self.lock(owner) {
            partition.window.advance(to);
        }
    }

    /// Moves the read position to the end of a long restored span, if it is in one. Returns whether
    /// it has moved.
    pub(crate) fn skip_restored_span(&mut self, owner: Owner, log_end: i64) -> bool {
        let least = self.limits.parking.long_span;
        let index = self.index(owner).filter(|_| {
            self.lock(owner).is_some_and(|partition| !partition.window.restored.spans.is_empty())
        });
        index.is_some_and(|index| self.update(index, |it| it.skip_restored_span(log_end, least)))
    }

    /// The first offset that an ownership must read again.
    pub(crate) fn first_parked(&self, owner: Owner) -> Option<i64> {
        self.lock(owner)?.window.first_parked()
    }

    /// The offset at which reading again found another record than the first read had.
    pub(crate) fn diverged_at(&self, owner: Owner) -> Option<i64> {
        self.lock(owner)?.catch_up.diverged_at
    }

    /// Gives up what retention has deleted before `start`, unless it is in memory.
    pub(crate) fn expire(&mut self, owner: Owner, start: i64) {
        if let Some(index) = self.index(owner) {
            self.update(index, |partition| partition.expire(start));
        }
    }

    /// Keeps an ownership from parking lanes.
    pub(crate) fn forbid_parking(&mut self, owner: Owner) {
        if let Some(mut partition) = self.lock(owner) {
            partition.parking.is_forbidden = true;
        }
    }

    /// The bytes that the records in memory count against the budget.
    pub fn memory(&self) -> usize {
        self.memory.used()
    }

    /// Whether an ownership must give up its fetched bytes, when another lacks memory for a fetch.
    /// They are downloaded again, so that is worth it only if a slot has no work, or if the
    /// ownership only fails and may never read them.
    pub fn should_free_fetched(&self, owner: Owner) -> bool {
        let lacks_work = self.busy_slots < self.limits.concurrency && self.ready.is_empty();
        let only_fails = || self.lock(owner).is_some_and(|it| it.failures_in_a_row >= ONLY_FAILS);
        !self.closed && (lacks_work || only_fails())
    }
}
