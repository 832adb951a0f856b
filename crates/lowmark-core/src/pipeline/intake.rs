//! Back-pressure: how much of each partition may be read, and how memory is freed for more.

use std::sync::Arc;
use std::time::Instant;

use super::ids::Owner;
use super::limits::ReadAheadLimits;
use super::locks::Locks;
use super::partition::{Admitted, Partition, SecondFetchChange};
use super::scheduler::Scheduler;
use crate::Slab;

/// A step of freeing memory looks at no further partition after so many records, or so many bytes freed.
const RECORDS_PER_STEP: usize = 50_000;
const BYTES_PER_STEP: usize = 16 << 20;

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

/// The pipeline as the driver's reading sees it.
#[derive(Clone, Copy)]
pub struct Intake<'a>(pub(super) &'a Locks);

impl Intake<'_> {
    /// The room that an ownership has. With none, it shows in [`take_resumable`](Self::take_resumable)
    /// once it has some.
    pub fn room(self, owner: Owner, now: Instant) -> Option<Room> {
        self.0.schedule(|scheduler| {
            if scheduler.update(owner, |it| it.reading().waits_for_second_fetch())? {
                return None;
            }
            let ReadAheadLimits { bytes_per_thread, least_records } = self.0.limits.read_ahead;
            let (index, share) = (owner.index(), scheduler.share_of(bytes_per_thread));
            scheduler.memory.stop_waiting(index);
            let records =
                scheduler.update(owner, |it| it.reading().room(share, least_records, now))??;
            let memory = &scheduler.memory;
            Some(Room { records, bytes: memory.room(index), empty: memory.takes_any_size(index) })
        })
    }

    /// The room for records that a fetcher would otherwise throw away. The read-ahead does not limit it.
    pub fn spare_room(self, owner: Owner) -> Option<Room> {
        self.0.look(|scheduler| {
            scheduler.partitions.get(owner).filter(|_| !scheduler.is_closed())?;
            let bytes = scheduler.memory.room_in_equal_share(owner.index());
            Some(Room { records: usize::MAX, bytes, empty: false })
        })
    }

    /// Registers records as unfinished. Returns what was unusual, of which a refusal is the last.
    pub fn admit(self, owner: Owner, slabs: Vec<Arc<Slab>>) -> Vec<Admitted> {
        self.0.change(owner, |partition| partition.admit(slabs)).unwrap_or_default()
    }

    /// Moves the read position over offsets that hold no record to run.
    pub fn advance(self, owner: Owner, to: i64) {
        self.0.read(owner, |partition| partition.reading().advance(to));
    }

    /// Says that the next record needs `bytes` of room, which the ownership did not have. It shows
    /// in [`take_resumable`](Self::take_resumable) once it has.
    pub fn want_room(self, owner: Owner, bytes: usize) {
        self.0.schedule(|scheduler| want_room(scheduler, owner, bytes));
    }

    /// The fetches whose partitions were full and have room again. If that is not all of them, the driver
    /// is woken again.
    pub fn take_resumable(self) -> Vec<Owner> {
        self.0.schedule(|scheduler| {
            if let Some((index, has_more)) = scheduler.memory.resume_one()
                && let Some(entry) = scheduler.partitions.at(index)
            {
                let (owner, second_fetch) = (entry.owner, entry.second_fetch);
                scheduler.update(owner, |partition| partition.reading().stop_waiting());
                scheduler.driver.resumable.extend(second_fetch.into_iter().chain([owner]));
                scheduler.driver.is_needed |= has_more;
            }
            std::mem::take(&mut scheduler.driver.resumable)
        })
    }

    /// Whether a fetch must give up its fetched bytes, when another lacks memory. They are downloaded
    /// again, so that is worth it only if a slot has no work, or if the ownership may never read them.
    pub fn should_free_fetched(self, fetch: Owner) -> bool {
        let only_fails = |partition: &mut Partition| partition.reading().only_fails();
        fetch.is_second_fetch()
            || self.0.look(Scheduler::lacks_work)
            || !self.0.look(Scheduler::is_closed) && self.0.read(fetch, only_fails) == Some(true)
    }

    /// The ownership that a fetch reads for, unless the fetch has ended.
    pub(crate) fn owner_of(self, fetch: Owner) -> Option<Owner> {
        self.0.look(|scheduler| {
            let entry = scheduler.partitions.at(fetch.index())?;
            (entry.owner == fetch || entry.second_fetch == Some(fetch)).then_some(entry.owner)
        })
    }

    /// Frees memory for a while, if that is due.
    pub(super) fn reclaim(self, now: Instant) {
        let begin = |it: &mut Scheduler| it.begin_reclaim(now).then(|| it.memory.used());
        let Some(before) = self.0.schedule(begin) else { return };
        let (mut records, mut has_freed) = (0, false);
        let most_lanes = self.0.limits.parking.lanes;
        let next = |scheduler: &mut Scheduler| {
            if before.saturating_sub(scheduler.memory.used()) >= BYTES_PER_STEP {
                return None;
            }
            let index = scheduler.reclaim.next_partition()?;
            Some((
                scheduler.partitions.at(index).map(|it| it.owner),
                scheduler.memory.equal_share(),
            ))
        };
        while records < RECORDS_PER_STEP
            && let Some((owner, share)) = self.0.schedule(next)
        {
            let Some(owner) = owner else { continue };
            self.0.change(owner, |partition| {
                records += partition.reading().unfinished();
                has_freed |= partition.reading().reclaim(BYTES_PER_STEP, share, most_lanes);
            });
        }
        self.0.schedule(|scheduler| scheduler.end_reclaim(has_freed, now));
    }
}

/// # Second fetches
impl Intake<'_> {
    /// The ownerships whose second fetch must be planned again.
    pub(crate) fn take_plans_due(self) -> impl Iterator<Item = Owner> + use<> {
        self.0.schedule(|scheduler| std::mem::take(&mut scheduler.driver.plans)).into_iter()
    }

    /// Starts, moves or stops an ownership's second fetch. A fetch that has records to deliver shows
    /// in [`take_resumable`](Self::take_resumable).
    pub(crate) fn plan_second_fetch(self, owner: Owner, may_read: bool) -> SecondFetchChange {
        let plan = |scheduler: &mut Scheduler| {
            let name = owner.second_fetch(scheduler.partitions.next_generation());
            let share = scheduler.memory.equal_share();
            let (change, name, is_wanted) = scheduler.update(owner, |partition| {
                let change = partition.reading().plan(may_read, name, share);
                (change, partition.reading().second_fetch(), partition.reading().wanted().is_some())
            })?;
            scheduler.partitions[owner.index()].second_fetch = name;
            scheduler.driver.resumable.extend(name.filter(|_| is_wanted));
            Some(change)
        };
        self.0.schedule(plan).unwrap_or_default()
    }

    /// How much may be read for an ownership's parked lanes.
    pub(crate) fn second_fetch_room(self, owner: Owner) -> Option<Room> {
        let wanted = self.0.read(owner, |partition| partition.reading().wanted())??;
        self.0.look(|Scheduler { memory, .. }| {
            // A lane takes its part of a whole read, so a read must be small beside the pool.
            let bytes = (memory.equal_share() / 8).max(wanted.bytes);
            let most = if wanted.may_overdraw { usize::MAX } else { memory.room(owner.index()) };
            let empty = memory.takes_any_size(owner.index());
            Some(Room { records: usize::MAX, bytes: bytes.min(most), empty })
        })
    }

    /// Takes in what was read for an ownership's parked lanes. `end` is the offset before which all
    /// was delivered, and `needed` the room for the next record, if the fetcher has said so.
    pub(crate) fn admit_again(
        self,
        owner: Owner,
        slabs: Vec<Arc<Slab>>,
        end: Option<i64>,
        needed: Option<usize>,
    ) -> Admitted {
        let admit = |it: &mut Partition| it.reading().admit_again(slabs, end, needed.unwrap_or(0));
        let Some(admitted) = self.0.change(owner, admit) else { return Admitted::Yes };
        self.0.schedule(|scheduler| {
            let wait = |it: &mut Partition| it.reading().wait_unless_it_may_overdraw();
            if let Some(needed) = needed.filter(|&it| !scheduler.memory.fits(owner.index(), it))
                && scheduler.update(owner, wait) == Some(true)
            {
                want_room(scheduler, owner, needed);
            }
        });
        admitted
    }
}

fn want_room(scheduler: &mut Scheduler, owner: Owner, bytes: usize) {
    if scheduler.update(owner, |partition| partition.reading().wait_for_memory()).is_some() {
        let has_room = scheduler.memory.wait(owner.index(), bytes);
        scheduler.driver.is_needed |= has_room || scheduler.reclaim.timeout().is_none();
        scheduler.flush_if_it_cannot_grow();
    }
}
