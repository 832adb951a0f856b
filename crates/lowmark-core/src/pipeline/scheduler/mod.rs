//! What the partitions share: the slots, the rate limit, the throttle, the open batch, the memory and the timers.
//!
//! The scheduler starts no single record. It gives a worker a [`Turn`] at a partition, and learns what
//! has happened there from [`Report`]s.

mod open_batch;
mod output_memory;
mod pauses;
mod permits;
mod pool;
mod priorities;
mod quick_turns;
mod rate;
mod ready;
mod reclaim;
mod slot_count;
mod table;
mod throttle;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use self::open_batch::OpenBatch;
pub(super) use self::output_memory::OutputMemory;
use self::pauses::Pauses;
pub(super) use self::permits::Job;
use self::permits::Permits;
pub(super) use self::pool::MemoryPool;
use self::quick_turns::QuickTurns;
use self::ready::ReadyPartitions;
use self::reclaim::Reclaim;
use self::table::PartitionTable;
pub(super) use self::table::{Entry, SharedPartition};
pub use self::throttle::Throttled;
pub(super) use self::throttle::{Call, CallsEnded};
use super::ids::Owner;
use super::limits::{BatchLimits, Limits};
use super::partition::{Partition, Report, ResolveStep, Restored, Surroundings};
use super::ticket::AttemptKind;
use crate::clock::Clock;
use crate::marks::{Mark, mark_if};
use crate::{Position, TopicPartition};

/// The most records in a turn within the shard of the worker's thread, and in any other turn.
const HOME_TURN: usize = 128;
const TURN: usize = 24;

/// A slot, and the right to start some records of one partition in it, one after another.
pub(super) struct Turn {
    pub(super) partition: SharedPartition,
    pub(super) call: Call,
    /// The thread that the worker was on, if its handler was quick.
    pub(super) thread: Option<u8>,
    /// If so, the period in which it counts among the [`QuickTurns`].
    period: Option<u8>,
    /// How many records it may start. It has a token of the rate limit for each.
    pub(super) granted: u8,
    pub(super) started: u8,
    /// Whether more workers are needed, if the partition has more than one record ready.
    pub(super) needs_workers: bool,
}

/// What waits for the driver.
#[derive(Default)]
pub(super) struct DriverTasks {
    /// The fetches that had no room, and now have.
    pub(super) resumable: Vec<Owner>,
    /// The partitions whose second fetch must be planned again.
    pub(super) plans: BTreeSet<Owner>,
    pub(super) steps: Vec<ResolveStep>,
    /// Whether it must be woken, for these or for something that it finds by looking.
    pub(super) is_needed: bool,
}

pub(super) struct Scheduler {
    pub(super) partitions: PartitionTable,
    pub(super) permits: Permits,
    pub(super) memory: MemoryPool,
    pub(super) outputs: OutputMemory,
    pub(super) reclaim: Reclaim,
    pub(super) pauses: Pauses,
    pub(super) driver: DriverTasks,
    /// Only the rules of lanes and the end of a bounded run need it.
    pub(super) clock: Option<Clock>,
    limits: Limits,
    /// The weights of the topics that have a priority.
    weights: BTreeMap<String, u32>,
    ready: ReadyPartitions,
    quick_turns: QuickTurns,
    open_batch: OpenBatch,
    /// The timeout as it was when the lock was last released.
    last_timeout: Option<Instant>,
    /// The runtime's threads.
    threads: usize,
    is_closed: bool,
}

/// # Ownerships
impl Scheduler {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            permits: Permits::new(&limits),
            memory: MemoryPool::new(limits.memory_budget),
            outputs: OutputMemory::default(),
            reclaim: Reclaim::default(),
            pauses: Pauses::default(),
            driver: DriverTasks::default(),
            clock: None,
            limits,
            partitions: PartitionTable::default(),
            weights: BTreeMap::new(),
            ready: ReadyPartitions::new(1, &BTreeMap::new()),
            quick_turns: QuickTurns::new(limits.quick_workers),
            open_batch: OpenBatch::default(),
            last_timeout: None,
            threads: 1,
            is_closed: false,
        }
    }

    pub(super) fn set_threads(&mut self, threads: usize) {
        assert!(
            self.partitions.iter().next().is_none(),
            "the partitions are in their shards already"
        );
        self.threads = threads;
        self.ready = ReadyPartitions::new(threads, &self.weights);
        self.quick_turns = QuickTurns::new(threads * self.limits.quick_workers);
    }

    pub(super) fn set_priorities(&mut self, weights: BTreeMap<String, u32>) {
        self.weights = weights;
        self.set_threads(self.threads);
    }

    pub(super) fn own(
        &mut self,
        name: TopicPartition,
        start: Position,
        restored: Restored,
    ) -> Owner {
        let is_paused = self.pauses.contains(&name);
        let owner = self.partitions.insert(name, |owner| {
            let mut partition = Partition::new(owner, &self.limits, start, restored);
            partition.set_paused(is_paused);
            if self.outputs.is_used() {
                partition.use_outputs();
            }
            if self.is_closed {
                partition.drain();
            }
            partition
        });
        self.memory.add(owner.index());
        self.ready.add(owner.index(), self.partitions[owner.index()].name.topic());
        self.driver.is_needed |= self.memory.waiting().next().is_some();
        self.update(owner, |_| {});
        owner
    }

    /// Ends an ownership. Returns its records, to be freed once the lock is released.
    pub(super) fn release(&mut self, owner: Owner) -> Option<Partition> {
        let limits = self.limits;
        self.withdraw(owner, Partition::abort)?;
        let ended = self.update(owner, |partition| partition.release(&limits))?;
        self.partitions.remove(owner, ended.counters());
        self.ready.remove(owner.index());
        self.memory.remove(owner.index());
        Some(ended)
    }

    /// Drains every ownership, present and future. A short batch still goes out.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.open_batch.flush();
        self.partitions
            .owners()
            .into_iter()
            .for_each(|owner| _ = self.update(owner, Partition::drain));
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn surroundings(&self) -> Option<Surroundings> {
        self.limits.lanes.affect_starts().then(|| Surroundings {
            clock: self.clock.expect("under rules of lanes, the clock is set first"),
            share: self.memory.equal_share(),
        })
    }

    /// Changes a partition under both locks, and takes its report. The change must be short.
    pub(super) fn update<T>(
        &mut self,
        owner: Owner,
        change: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        let mut partition = self.partitions.get(owner)?.partition.lock();
        self.surroundings().into_iter().for_each(|it| partition.set_surroundings(it));
        let result = change(&mut partition);
        let report = partition.report();
        drop(partition);
        self.hear(report);
        Some(result)
    }

    /// The same, once its records are out of the open batch.
    pub(super) fn withdraw<T>(
        &mut self,
        owner: Owner,
        change: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        let was_batched = std::mem::take(&mut self.partitions.get_mut(owner)?.batched) > 0;
        let mut batch = std::mem::take(&mut self.open_batch);
        let result = self.update(owner, |partition| {
            if was_batched {
                batch.remove(owner, partition);
            }
            change(partition)
        });
        self.open_batch = batch;
        result
    }

    /// Brings the queues, the timers and the memory up to date with a partition.
    pub(super) fn hear(
        &mut self,
        Report { owner, summary: new, has_room, is_drained, steps }: Report,
    ) {
        let driver = &mut self.driver;
        driver.is_needed |= has_room || is_drained || !steps.is_empty();
        driver.resumable.extend(has_room.then_some(owner));
        driver.steps.extend(steps);

        let index = owner.index();
        if let Some(old) = self.partitions.replace_summary(owner, new) {
            driver.is_needed |= new.needs_plan && driver.plans.insert(owner);
            driver.is_needed |= self.outputs.change(old.outputs, new.outputs);
            driver.is_needed |= self.memory.set_bytes(index, new.bytes, new.has_records);
        }
        if let Some(entry) = self.partitions.get(owner) {
            let load = entry.turns.max(entry.summary().running);
            self.ready.set(index, entry.summary().has_work, load);
        }
    }
}

/// # Slots
impl Scheduler {
    /// Takes a slot for the partition whose turn it is, if it can in `thread`'s shard.
    pub(super) fn begin_turn(&mut self, thread: Option<u8>, now: Instant) -> Option<Turn> {
        let is_spare = thread.is_some() && self.quick_turns.are_too_many();
        mark_if(is_spare, Mark::SpareQuickWorker);
        if self.permits.slots.free() == 0
            || self.tokens() == 0
            || is_spare
            || self.permits.is_probing()
        {
            return None;
        }
        let ready = self.ready.kinds();
        let kind = self.permits.next_kind(ready)?;
        let shard = thread.map(|thread| self.ready.shard_of(thread.into()));
        let index = self.ready.choose(kind, shard)?;
        let records = if shard == Some(self.ready.shard_of(index)) { HOME_TURN } else { TURN };
        let entry = &mut self.partitions[index];
        entry.turns += 1;
        self.ready.count_starts(index, 1);
        let (call, granted) = self.permits.begin_turn(kind, records, ready, now);
        let partition = entry.partition.clone();
        let period = thread.map(|_| self.quick_turns.begin());
        let needs_workers = self.workers_needed() > 0;
        Some(Turn { partition, call, thread, period, granted, started: 0, needs_workers })
    }

    /// Takes a turn's unspent tokens back. The report is from after its last record.
    pub(super) fn end_turn(&mut self, turn: &Turn, report: Report) {
        turn.period.into_iter().for_each(|period| self.quick_turns.end(period));
        self.permits.end_turn(turn.granted, turn.started);
        if let Some(entry) = self.partitions.get_mut(report.owner) {
            entry.turns -= 1;
            // A slow handler's turn ends as soon as another topic competes.
            let further = turn.thread.map_or(0, |_| turn.started.saturating_sub(1));
            self.ready.count_starts(report.owner.index(), further.into());
        }
        self.hear(report);
    }

    /// Takes a slot back, and tells the throttle how its calls have ended.
    pub(super) fn end_calls(&mut self, ended: CallsEnded, now: Instant) {
        self.permits.end_calls(ended, || self.partitions.backlog(), now);
    }

    /// Takes a slot and a record for the next probe, if one is due.
    pub(super) fn begin_probe(&mut self, now: Instant) -> Option<Job> {
        while self.permits.slots.free() > 0 && self.tokens() > 0 {
            let (probe, kind, pick) = self.permits.next_probe(self.ready.kinds())?;
            let owner = self.partitions[self.ready.choose_for_probe(kind)?].owner;
            if let Some(record) = self.update(owner, |it| it.start_probe(kind, pick, now))? {
                self.permits.spend(kind, 1, self.ready.kinds());
                return Some(self.permits.begin_job(kind, Some(probe), vec![record], now));
            }
        }
        None
    }

    /// Whether every turn must end with its present record.
    pub(super) fn recalls_workers(&self) -> bool {
        self.permits.recalls_workers()
            || self.outputs.is_full()
            || self.ready.kinds()[AttemptKind::Retry as usize]
    }

    /// See [`ReadyPartitions::least_load`]. While the throttle watches, each turn of a slow handler is to end.
    pub(super) fn least_load(&self) -> Option<usize> {
        if self.permits.is_watching() { Some(0) } else { self.ready.least_load() }
    }

    /// Gathers what is ready. If that makes a batch, takes a slot for it.
    pub(super) fn begin_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Job> {
        if self.permits.slots.free() == 0 || !self.may_call() {
            return None;
        }
        if self.permits.is_probing() {
            // It goes first, because a probe could be the next record of one of its lanes.
            self.open_batch.flush();
        } else {
            self.gather(limits, now);
        }
        if !self.open_batch.is_due() {
            return self.begin_probe(now);
        }
        let (kind, batch) = self.open_batch.take();
        for run in batch.chunk_by(|a, b| a.owner() == b.owner()) {
            let owner = run[0].owner();
            self.partitions[owner.index()].batched = 0;
            self.update(owner, |partition| partition.send_batch(run));
        }
        Some(self.permits.begin_job(kind, None, batch, now))
    }

    /// Each partition in turn gives all that it has ready, so that its lock is taken once.
    fn gather(&mut self, limits: &BatchLimits, now: Instant) {
        let mut batch = std::mem::take(&mut self.open_batch);
        let mut has_space = batch.space(limits) > 0;
        while has_space && self.tokens() > 0 {
            let kind =
                batch.kind().or(self.permits.next_kind(self.ready.kinds())).unwrap_or_default();
            let Some(index) = self.ready.choose(kind, None) else {
                // The other kind must not wait for the linger.
                if !self.ready.is_empty() || batch.is_half() {
                    batch.flush();
                }
                break;
            };
            let (before, most) = (batch.len(), batch.space(limits).min(self.tokens()));
            let fill = |partition: &mut _| batch.fill(partition, kind, most, limits, now);
            has_space = self.update(self.partitions[index].owner, fill) == Some(true);
            let added = batch.len() - before;
            self.partitions[index].batched += added;
            self.ready.count_starts(index, added);
            self.permits.spend(kind, added, self.ready.kinds());
        }
        batch.handle_timeout(now);
        self.open_batch = batch;
        self.flush_if_it_cannot_grow();
    }

    /// Ends the linger if a partition waits for memory that only the open batch can free.
    pub(super) fn flush_if_it_cannot_grow(&mut self) {
        let waits_for_batch = |index: usize| {
            let entry = &self.partitions[index];
            entry.batched > 0
                && entry.summary().running == entry.batched
                && !self.memory.has_needed_room(index)
        };
        if self.open_batch.timeout().is_some()
            && self.ready.is_empty()
            && self.memory.waiting().any(waits_for_batch)
        {
            self.open_batch.flush();
        }
    }

    /// Whether a free slot could be given work now. It is never wrongly `false`.
    pub(super) fn has_work(&self) -> bool {
        self.open_batch.is_due() && self.may_call() || !self.ready.is_empty() && self.tokens() > 0
    }

    /// Whether quick handlers keep the threads busy, so that no worker is added.
    pub(super) fn has_enough_workers(&self) -> bool {
        self.quick_turns.are_enough()
    }

    /// Whether a slot is free, and no record is ready for it.
    pub(super) fn lacks_work(&self) -> bool {
        self.permits.slots.free() > 0 && self.ready.is_empty() && !self.is_closed
    }

    /// How many workers to start. Each worker that finds a record asks again, so slow handlers soon
    /// fill every slot, while quick ones need only a few tasks.
    ///
    /// They start two at a time. tokio runs the last spawned task on the spawning thread (its "LIFO
    /// slot", tokio-rs/tokio#4941), and that thread may be about to run a handler that uses the CPU.
    pub(super) fn workers_needed(&self) -> usize {
        let is_useful = self.has_work() && !self.has_enough_workers();
        if is_useful { self.permits.slots.workers_needed(2 * self.threads).min(2) } else { 0 }
    }

    /// A shutdown's short batch does not wait for the throttle.
    fn may_call(&self) -> bool {
        self.permits.may_call() || self.is_closed
    }

    /// How many records the rate limit, the throttle and the queued outputs let start now.
    fn tokens(&self) -> usize {
        if self.outputs.is_full() { 0 } else { self.permits.tokens() }
    }
}

/// # Time and figures
impl Scheduler {
    pub(super) fn timeout(&self) -> Option<Instant> {
        [
            self.partitions.timeout(),
            self.permits.timeout(),
            self.quick_turns.timeout(),
            self.open_batch.timeout(),
            self.reclaim.timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Refills the rate limit, and ends the linger and the back-offs that are due.
    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.clock.iter_mut().for_each(|clock| clock.note_time(now));
        self.permits.handle_timeout(self.ready.kinds(), || self.partitions.backlog(), now);
        self.open_batch.handle_timeout(now);
        self.quick_turns.handle_timeout(now);
        self.end_backoffs(self.partitions.due(now), Some(now));
        self.note_timeout();
    }

    /// Ends those that are due, or all. No worker can gather meanwhile, so a batch that has failed
    /// comes back whole, however many partitions it spans.
    pub(super) fn end_backoffs(&mut self, owners: Vec<Owner>, due_by: Option<Instant>) {
        for owner in owners {
            self.update(owner, |partition| partition.end_backoffs(due_by));
        }
    }

    /// See [`Reclaim::begin_step`].
    #[must_use]
    pub(super) fn begin_reclaim(&mut self, now: Instant) -> bool {
        // Retries do not count as work, because they can be ready for ever.
        let is_out_of_work = |index: usize| {
            let summary = self.partitions[index].summary();
            summary.may_start && !summary.has_work[AttemptKind::First as usize]
        };
        let is_due = self.reclaim.begin_step(&self.memory, is_out_of_work, now);
        self.note_timeout();
        is_due
    }

    pub(super) fn end_reclaim(&mut self, has_freed: bool, now: Instant) {
        self.reclaim.end_step(has_freed, now);
        self.note_timeout();
    }

    /// The driver need not be woken for a timeout that it has set itself, because it asks for that next.
    fn note_timeout(&mut self) {
        self.last_timeout = self.timeout();
    }

    /// Whether the driver has something new to do, or its timeout has moved closer.
    #[must_use]
    pub(super) fn take_wakeup(&mut self) -> bool {
        let timeout = self.timeout();
        let last = std::mem::replace(&mut self.last_timeout, timeout);
        std::mem::take(&mut self.driver.is_needed)
            || timeout.is_some_and(|at| last.is_none_or(|last| at < last))
            || self.permits.needs_timer()
    }

    /// Each busy partition's part of `bytes` for each thread.
    pub(super) fn share_of(&self, bytes: usize) -> usize {
        bytes * self.threads.max(2) / self.partitions.busy().max(1)
    }

    pub(super) fn verify(&self) {
        self.ready.verify();
        self.memory.verify();
        self.open_batch.verify();
        self.quick_turns.verify();
        self.permits.verify();
        assert_eq!(self.open_batch.len(), self.partitions.iter().map(|entry| entry.batched).sum());
        assert!(
            self.partitions.iter().map(|entry| entry.turns).sum::<usize>()
                <= self.permits.slots.busy()
        );
        self.partitions.verify();
        for entry in self.partitions.iter() {
            assert_eq!(self.memory.bytes(entry.owner.index()), entry.summary().bytes);
        }
    }
}
