//! The records in memory: which run next, which are finished, and how many more may be read.
//!
//! Each partition has its own lock. The [`Pipeline`] has what the partitions share: the slots, the
//! rate limit, the open batch and the memory pool. It changes a partition only in
//! [`update`](Pipeline::update), which then brings those shared parts up to date.

mod batch;
mod catch_up;
mod chunk;
mod delay;
mod dispatch;
mod intake;
mod lane_rate;
mod laneless;
mod lanes;
mod output_queue;
mod outputs;
mod parked_lane;
mod parking;
mod partition;
mod pool;
mod progress;
mod queue;
mod rate;
mod ready;
mod reclaim;
mod resolve;
mod restored;
mod rules;
mod snapshot;
mod stuck;
mod superseded;
mod table;
mod window;

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use ::slab::Slab as Arena;
use parking_lot::MutexGuard;

pub use self::batch::BatchLimits;
use self::batch::OpenBatch;
pub(crate) use self::catch_up::CatchUpChange;
use self::chunk::Id;
pub use self::dispatch::{Counters, Outcome, Settlement};
pub use self::intake::Room;
pub use self::laneless::LaneFault;
pub(crate) use self::output_queue::Selection;
use self::outputs::OutputMemory;
pub(crate) use self::parked_lane::Missing;
pub use self::parking::ParkingLimits;
pub use self::partition::Started;
use self::partition::{Partition, RunState};
use self::pool::MemoryPool;
pub use self::progress::{Oldest, Progress};
use self::rate::Rate;
use self::ready::{AttemptKind, ReadyPartitions};
use self::reclaim::Reclaim;
pub use self::resolve::{Resolution, ResolveStep};
pub use self::restored::Restored;
pub(crate) use self::snapshot::{Snapshot, SnapshotFor};
pub use self::stuck::Stuck;
pub use self::table::{Continued, PartitionHandle, PartitionTable};
pub use self::window::Admitted;
use crate::clock::Clock;
use crate::{LaneRules, Order, Position, Span, TopicPartition};

/// Names one ownership of a partition and its fetch, or a second fetch that reads its parked lanes
/// again. It is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    index: u32,
    generation: u32,
}

impl Owner {
    /// Set in the index of a second fetch.
    const CATCH_UP: u32 = 1 << 31;

    /// Whether it names a second fetch. A fetcher reads a partition from one position at a time, so
    /// this needs another fetcher.
    pub fn is_catch_up(self) -> bool {
        self.index & Self::CATCH_UP != 0
    }

    fn catch_up(self, generation: u32) -> Self {
        Self { index: self.index | Self::CATCH_UP, generation }
    }

    fn partition_index(self) -> usize {
        (self.index & !Self::CATCH_UP) as usize
    }

    /// A name for a fetch that has no pipeline behind it.
    pub fn outside_pipeline(number: u32) -> Self {
        Self { index: !Self::CATCH_UP, generation: number }
    }
}

/// Names a started record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    owner: Owner,
    index: Id,
}

impl RecordId {
    /// The ownership that the record belongs to.
    pub fn owner(self) -> Owner {
        self.owner
    }
}

/// The settings of a [`Pipeline`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What a lane is.
    pub order: Order,
    /// The number of slots.
    pub concurrency: usize,
    /// The bytes of slabs that may be held.
    pub memory_budget: usize,
    /// The most attempts to start per second.
    pub rate: Option<u32>,
    /// The limits of parked lanes.
    pub parking: ParkingLimits,
    /// The optional rules of lanes.
    pub lanes: LaneRules,
}

/// What the pipeline knows of a partition without its lock.
struct Entry {
    name: TopicPartition,
    owner: Owner,
    partition: PartitionHandle,
    last_served: u64,
    /// Whether it has records that run or can start.
    is_busy: bool,
    may_start: bool,
    in_slots: [usize; 2],
    succeeded: u64,
    /// The name of its second fetch.
    catch_up: Option<Owner>,
    /// Its records in the open batch.
    batched: usize,
    retry_at: Option<Instant>,
    /// The bytes of its queued outputs that a write can take, and of those that are held back.
    output_bytes: (usize, usize),
    /// Whether it may have a limit on the records that start.
    is_limited: bool,
}

/// The unfinished records of all owned partitions, and the slots that run them.
pub struct Pipeline {
    limits: Limits,
    /// Only the rules of lanes and the end of a bounded run need it.
    pub(crate) clock: Option<Clock>,
    partitions: Arena<Entry>,
    table: PartitionTable,
    memory: MemoryPool,
    outputs: OutputMemory,
    generation: u32,
    ready: ReadyPartitions,
    /// How many partitions have records that run or can start.
    busy_partitions: usize,
    /// Counts the records that have started, to tell which partition has waited longest.
    served: u64,
    busy_slots: usize,
    most_slots: usize,
    rate: Option<Rate>,
    /// Each partition's first retry.
    retries: BTreeSet<(Instant, usize)>,
    open_batch: OpenBatch,
    /// Changes whenever a handler has succeeded.
    successes: u8,
    reclaim: Reclaim,
    /// The partitions whose second fetch must be planned again.
    catch_ups_due: BTreeSet<usize>,
    /// Whether a partition is paused, unless it is among the exceptions.
    paused: bool,
    pause_exceptions: BTreeSet<TopicPartition>,
    closed: bool,
    /// The totals of the ownerships that have ended.
    counters: Counters,
    /// The fetches that had no room, and now have.
    resumable: Vec<Owner>,
    /// What operators' decisions need from the driver.
    pub(crate) resolve_steps: Vec<ResolveStep>,
    /// Whether the driver has something to do.
    wakeup: bool,
}

impl Pipeline {
    /// A pipeline with no partitions.
    pub fn new(limits: Limits) -> Self {
        let table = PartitionTable::default();
        table.restrict(limits.rate.is_some() || limits.lanes.affect_starts());
        Self {
            limits,
            clock: None,
            partitions: Arena::new(),
            table,
            memory: MemoryPool::new(limits.memory_budget),
            outputs: OutputMemory::UNUSED,
            generation: 0,
            ready: ReadyPartitions::default(),
            busy_partitions: 0,
            served: 0,
            busy_slots: 0,
            most_slots: usize::MAX,
            rate: limits.rate.map(Rate::new),
            retries: BTreeSet::new(),
            open_batch: OpenBatch::default(),
            successes: 0,
            reclaim: Reclaim::default(),
            catch_ups_due: BTreeSet::new(),
            paused: false,
            pause_exceptions: BTreeSet::new(),
            closed: false,
            counters: Counters::default(),
            resumable: Vec::new(),
            resolve_steps: Vec::new(),
            wakeup: false,
        }
    }

    /// The settings in force.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The partitions, for those who do not hold the pipeline.
    pub fn table(&self) -> &PartitionTable {
        &self.table
    }

    /// Says what the wall clock shows at `now`. Under rules of lanes, call it before any record comes.
    pub fn set_clock(&mut self, now: Instant, wall: SystemTime) {
        let last = self.clock.replace(Clock::new(now, wall));
        self.note_time(last.map_or(now, |last| last.now));
    }

    /// Says that the time is `now` or later.
    #[inline]
    pub fn note_time(&mut self, now: Instant) {
        if let Some(clock) = &mut self.clock {
            clock.now = clock.now.max(now);
        }
    }

    /// The offsets of the records that finish with a started one, because it has superseded them.
    pub(crate) fn superseded_by(&self, record: RecordId) -> Vec<Span> {
        let partition = self.limits.lanes.latest_only.then(|| self.lock(record.owner)).flatten();
        let Some(partition) = partition else { return Vec::new() };
        partition.superseded_by(record.index).iter().map(|&id| partition.window.span(id)).collect()
    }

    /// Begins an ownership at `start`. Records in `restored` will not run.
    pub fn own(
        &mut self,
        name: TopicPartition,
        start: Position,
        restored: impl Into<Restored>,
    ) -> Owner {
        let index = self.partitions.vacant_key();
        let owner = Owner { index: index as u32, generation: self.next_generation() };
        let mut partition = Partition::new(owner, &self.limits, start, restored.into());
        partition.paused = self.is_paused(&name);
        partition.outputs.is_used = self.outputs.is_used();
        partition.state = if self.closed { RunState::Draining } else { RunState::Open };
        self.partitions.insert(Entry {
            name,
            owner,
            partition: self.table.insert(partition),
            last_served: 0,
            is_busy: false,
            may_start: false,
            in_slots: [0; 2],
            succeeded: 0,
            catch_up: None,
            batched: 0,
            retry_at: None,
            output_bytes: (0, 0),
            is_limited: false,
        });
        self.memory.add(index);
        self.wakeup |= self.memory.waiting().next().is_some();
        owner
    }

    /// Starts no more records of an ownership, not even in the short batch of a shutdown.
    pub fn drain(&mut self, owner: Owner) {
        if self.lock(owner).is_some_and(|partition| partition.state != RunState::Aborted) {
            self.remove_from_batch(owner.index as usize);
            self.update(owner.index as usize, |partition| partition.state = RunState::Draining);
        }
    }

    /// Cancels an ownership's records. No later result moves its watermark.
    pub fn abort(&mut self, owner: Owner) {
        if let Some(index) = self.index(owner) {
            self.remove_from_batch(index);
            self.update(index, |partition| {
                partition.window.cancel();
                partition.state = RunState::Aborted;
            });
        }
    }

    /// Ends an ownership, and frees its records.
    pub fn release(&mut self, owner: Owner) {
        let Some(index) = self.index(owner) else { return };
        self.abort(owner);
        self.table.remove(owner);
        // A worker may still have a handle, so the records are taken out from under it.
        let mut ended = Partition::new(owner, &self.limits, Position::at(0), Restored::default());
        (ended.state, ended.outputs.is_used) = (RunState::Aborted, self.outputs.is_used());
        self.update(index, |partition| std::mem::swap(partition, &mut ended));
        self.counters += ended.counters;
        self.partitions.remove(index);
        self.memory.remove(index);
    }

    /// Drains every ownership, present and future. A short batch still goes out.
    pub fn close(&mut self) {
        self.closed = true;
        self.open_batch.flush();
        for (index, entry) in &self.partitions {
            let mut partition = entry.partition.0.lock();
            if partition.state == RunState::Open {
                partition.state = RunState::Draining;
                self.ready.remove(index);
            }
        }
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Pauses or resumes everything, also what is assigned later.
    pub fn set_all_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.pause_exceptions.clear();
        self.apply_pauses();
    }

    /// Pauses or resumes some partitions, owned or not.
    pub fn set_paused(&mut self, names: Vec<TopicPartition>, paused: bool) {
        for name in names {
            if paused == self.paused {
                self.pause_exceptions.remove(&name);
            } else {
                self.pause_exceptions.insert(name);
            }
        }
        self.apply_pauses();
    }

    /// Whether a partition is paused.
    pub fn is_paused(&self, name: &TopicPartition) -> bool {
        self.paused != self.pause_exceptions.contains(name)
    }

    /// Changes the number of slots. Work that runs is left to finish.
    pub fn set_concurrency(&mut self, concurrency: usize) {
        self.limits.concurrency = concurrency.min(self.most_slots);
        self.restrict_workers();
    }

    /// Limits the number of slots, whatever is set now or later.
    pub fn cap_concurrency(&mut self, most: usize) {
        self.most_slots = most;
        self.set_concurrency(self.limits.concurrency);
    }

    /// How far an ownership has come, unless it has ended.
    pub fn progress(&self, owner: Owner) -> Option<Progress> {
        Some(self.lock(owner)?.progress())
    }

    /// Whether any record of an ownership has been given to a handler.
    pub(crate) fn has_started(&self, owner: Owner) -> bool {
        self.lock(owner).is_some_and(|partition| partition.has_started)
    }

    /// The partition of an ownership, unless that has ended.
    pub fn partition(&self, owner: Owner) -> Option<&TopicPartition> {
        Some(&self.partitions[self.index(owner)?].name)
    }

    /// Takes note of what a worker has changed through the [`PartitionTable`].
    pub fn refresh(&mut self, owner: Owner) {
        if let Some(index) = self.index(owner) {
            self.update(index, |_| {});
        }
    }

    /// Makes the next [`take_wakeup`](Self::take_wakeup) return `true`.
    pub(crate) fn request_wakeup(&mut self) {
        self.wakeup = true;
    }

    /// Whether, since the last call, room appeared, a drain ended or the next timeout moved closer.
    #[inline]
    pub fn take_wakeup(&mut self) -> bool {
        std::mem::take(&mut self.wakeup)
    }

    fn next_generation(&mut self) -> u32 {
        self.generation = self.generation.wrapping_add(1);
        self.generation
    }

    #[inline]
    fn index(&self, owner: Owner) -> Option<usize> {
        let index = owner.index as usize;
        self.partitions.get(index).is_some_and(|entry| entry.owner == owner).then_some(index)
    }

    fn lock(&self, owner: Owner) -> Option<MutexGuard<'_, Partition>> {
        Some(self.partitions[self.index(owner)?].partition.0.lock())
    }

    #[inline]
    fn restrict_workers(&self) {
        let is_over_limit = self.busy_slots > self.limits.concurrency;
        let has_rules = self.rate.is_some() || self.limits.lanes.affect_starts();
        self.table.restrict(has_rules || self.outputs.is_used() || is_over_limit);
    }

    fn apply_pauses(&mut self) {
        let states = self.partitions.iter().map(|(index, it)| (index, self.is_paused(&it.name)));
        for (index, paused) in Vec::from_iter(states) {
            if paused {
                self.remove_from_batch(index);
            }
            self.update(index, |partition| partition.paused = paused);
        }
    }

    /// Changes a partition under its lock. Then it updates the partition's place in the queue, its
    /// retry timer and its memory, and wakes the driver if the partition has finished draining, a
    /// parked lane has run low, or some partition has room again.
    #[inline]
    fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut Partition) -> T) -> T {
        let entry = &mut self.partitions[index];
        let mut partition = entry.partition.0.lock();
        if let Some(rules) = &mut partition.rules {
            rules.clock = self.clock;
            rules.superseded.iter_mut().for_each(|it| it.share = self.memory.equal_share());
        }
        let result = change(&mut partition);
        if !partition.resolving.is_empty() {
            partition.advance_resolutions(&mut self.resolve_steps);
            self.wakeup |= !self.resolve_steps.is_empty();
        }
        while let Some(record) = partition.take_overflow() {
            self.resolve_steps.push(ResolveStep::Supersede(record));
            self.wakeup = true;
        }
        let has_work = AttemptKind::ALL.map(|kind| partition.has_work(kind));
        let (running, succeeded) = (partition.running, partition.counters.succeeded);
        let in_slots = std::mem::replace(&mut entry.in_slots, partition.in_slots);
        entry.may_start = partition.may_start();
        let (bytes, retry_at) = (partition.bytes(), partition.retry_at());
        let has_records = partition.window.bytes() > 0;
        self.wakeup |= partition.state != RunState::Open && partition.draining() == 0;
        if partition.needs_refill() {
            partition.full = None;
            self.resumable.push(entry.owner);
            self.wakeup = true;
        }
        if partition.catch_up.is_due {
            self.wakeup |= self.catch_ups_due.insert(index);
        }
        if partition.outputs.is_used {
            let held_back = partition.outputs.held_back.bytes;
            let now = (partition.outputs.bytes - held_back, held_back);
            self.wakeup |=
                self.outputs.change(std::mem::replace(&mut entry.output_bytes, now), now);
        }
        drop(partition);

        let has_succeeded = std::mem::replace(&mut entry.succeeded, succeeded) < succeeded;
        self.successes = self.successes.wrapping_add(has_succeeded.into());
        self.ready.change_running(in_slots, entry.in_slots);
        self.busy_partitions -= usize::from(entry.is_busy);
        entry.is_busy = has_work.contains(&true) || running > 0;
        self.busy_partitions += usize::from(entry.is_busy);
        for (kind, has_work) in AttemptKind::ALL.into_iter().zip(has_work) {
            if has_work {
                self.ready.queue(kind).set(index, running, entry.last_served);
            } else {
                self.ready.queue(kind).remove(index);
            }
        }
        if retry_at != entry.retry_at {
            let first = self.retries.first().map(|&(at, _)| at);
            self.wakeup |= retry_at.is_some_and(|at| first.is_none_or(|first| at < first));
            if let Some(before) = std::mem::replace(&mut entry.retry_at, retry_at) {
                self.retries.remove(&(before, index));
            }
            self.retries.extend(retry_at.map(|at| (at, index)));
        }
        self.wakeup |= self.memory.set_bytes(index, bytes, has_records);
        result
    }
}
