//! The records in memory: which run next, which are finished, and how many more may be read.
//!
//! Each module uses only those on the lines below it:
//!
//! ```text
//! Pipeline, Slots, Intake, QueuedOutputs   what the driver, the workers and the user call
//! locks                                    takes the locks, and wakes whoever must act
//! scheduler                                what the partitions share
//! partition                                one partition's records
//! ticket, history, limits, ids
//! ```

mod history;
mod ids;
mod intake;
mod limits;
mod locks;
mod partition;
mod queued_outputs;
mod scheduler;
mod slots;
mod sync;
mod ticket;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

pub use self::ids::Owner;
pub use self::intake::{Intake, Room};
pub use self::limits::{BatchLimits, Limits, ParkingLimits, ReadAheadLimits, ThrottleLimits};
pub use self::locks::Executor;
use self::locks::Locks;
pub use self::partition::{
    Admitted, LaneFault, LongestAttempt, Oldest, Progress, RefusedRecord, Resolution, ResolveStep,
    Restored, Stuck,
};
pub(crate) use self::partition::{
    Missing, Partition, SecondFetchChange, SecondFetchStart, Selection, Snapshot, SnapshotFor,
};
use self::queued_outputs::QueuedOutputs;
use self::scheduler::Scheduler;
pub use self::scheduler::Throttled;
pub use self::slots::{Pace, Settled, Slot, Slots};
pub use self::ticket::{Counters, Outcome, Settlement, Ticket};
use crate::clock::Clock;
use crate::{Decision, Lease, Position, Span, TopicPartition};

/// The figures of all partitions together.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The number of slots.
    pub concurrency: usize,
    /// How many of them the throttle lets be used.
    pub limit: usize,
    /// Why fewer calls are made than the settings allow, if they are.
    pub throttled: Option<Throttled>,
    /// The slots in use.
    pub busy_slots: usize,
    /// Whether a record may be ready, which a free slot could start now.
    pub has_work: bool,
    /// Whether quick handlers keep the threads busy, so that the free slots wait for a while.
    pub has_enough_workers: bool,
    /// The bytes that the decoded records and the queued outputs count against the budget.
    pub memory: usize,
    /// The queued outputs' part of those.
    pub output_memory: usize,
    /// Whether no record starts until outputs are written.
    pub are_outputs_full: bool,
}

/// The unfinished records of all owned partitions, and the slots that run them. Clones share them, and
/// any thread may call it.
#[derive(Clone)]
pub struct Pipeline(Arc<Locks>);

/// # Its parts
impl Pipeline {
    /// A pipeline with no partitions.
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Locks::new(limits)))
    }

    /// The settings that it was made with.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// From now on the driver is woken and workers are started, on so many threads. No partition may
    /// be owned yet.
    pub fn attach(&self, executor: Arc<dyn Executor>, threads: usize) {
        self.0.set_executor(Some(executor));
        self.0.schedule(|scheduler| scheduler.set_threads(threads));
    }

    /// Gives topics their weights for the slots and the rate. No partition may be owned yet.
    pub fn set_priorities(&self, weights: BTreeMap<String, u32>) {
        self.0.schedule(|scheduler| scheduler.set_priorities(weights));
    }

    /// Drops the executor.
    pub fn detach(&self) {
        self.0.set_executor(None);
    }

    /// What the workers call.
    pub fn slots(&self) -> Slots {
        Slots(self.0.clone())
    }

    /// What the driver's reading calls.
    pub fn intake(&self) -> Intake<'_> {
        Intake(&self.0)
    }

    pub(crate) fn outputs(&self) -> QueuedOutputs<'_> {
        QueuedOutputs(&self.0)
    }

    /// Changes one partition, unless its ownership has ended.
    pub(crate) fn change<T>(
        &self,
        owner: Owner,
        change: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        self.0.change(owner, change)
    }

    /// The same, for a call that changes nothing that the scheduler keeps track of.
    pub(crate) fn read<T>(
        &self,
        owner: Owner,
        read: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        self.0.read(owner, read)
    }

    /// Checks the invariants of every part. No other thread may be in a call.
    pub fn verify(&self) {
        self.0.look(Scheduler::verify);
    }
}

/// # For the driver
impl Pipeline {
    /// Begins an ownership at `start`. Records in `restored` will not run.
    pub fn own(
        &self,
        name: TopicPartition,
        start: Position,
        restored: impl Into<Restored>,
    ) -> Owner {
        self.0.schedule(|scheduler| scheduler.own(name, start, restored.into()))
    }

    /// Starts no more records of an ownership, not even in the short batch of a shutdown.
    pub fn drain(&self, owner: Owner) {
        self.0.schedule(|scheduler| scheduler.withdraw(owner, Partition::drain));
    }

    /// Cancels an ownership's records. No later result moves its watermark.
    pub fn abort(&self, owner: Owner) {
        self.0.schedule(|scheduler| scheduler.withdraw(owner, Partition::abort));
    }

    /// Ends an ownership, and frees its records.
    pub fn release(&self, owner: Owner) {
        drop(self.0.schedule(|scheduler| scheduler.release(owner)));
    }

    /// Says what the wall clock shows at `now`. Under rules of lanes, call it before any record comes.
    pub fn set_clock(&self, now: Instant, wall: SystemTime) {
        self.0.schedule(|scheduler| scheduler.clock = Some(Clock::new(now, wall)));
    }

    /// Says that the time is `now` or later.
    pub(crate) fn note_time(&self, now: Instant) {
        self.0.schedule(|scheduler| scheduler.clock.iter_mut().for_each(|it| it.note_time(now)));
    }

    pub(crate) fn clock(&self) -> Option<Clock> {
        self.0.look(|scheduler| scheduler.clock)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        self.0.look(Scheduler::timeout)
    }

    /// Ends the back-offs and the linger that are due, refills the rate limit, and frees memory.
    pub fn handle_timeout(&self, now: Instant) {
        self.0.schedule(|scheduler| scheduler.handle_timeout(now));
        self.intake().reclaim(now);
    }

    /// Makes the driver look again.
    pub(crate) fn request_wakeup(&self) {
        self.0.schedule(|scheduler| scheduler.driver.is_needed = true);
    }

    /// An ownership's progress, as it will be once the selected records are finished.
    pub(crate) fn snapshot(
        &self,
        owner: Owner,
        purpose: SnapshotFor,
        selection: &Selection,
    ) -> Option<Snapshot> {
        self.0.read(owner, |partition| partition.snapshot(self.limits(), purpose, selection))
    }

    /// Takes in an operator's decision about a record. The answer is among the resolve steps.
    pub(crate) fn resolve(
        &self,
        owner: Option<Owner>,
        offset: i64,
        decision: Decision,
        request: u64,
    ) {
        self.0.schedule(|scheduler| {
            let resolve =
                |owner| scheduler.withdraw(owner, |it| it.resolve(offset, decision, request));
            if let Err(why) = owner.and_then(resolve).unwrap_or(Err(Resolution::NotOwned)) {
                scheduler.driver.steps.push(ResolveStep::Answer(request, why));
            }
        });
    }

    pub(crate) fn take_resolve_steps(&self) -> Vec<ResolveStep> {
        self.0.schedule(|scheduler| std::mem::take(&mut scheduler.driver.steps))
    }
}

/// # For any thread
impl Pipeline {
    /// Drains every ownership, present and future. A short batch still goes out.
    pub fn close(&self) {
        self.0.schedule(Scheduler::close);
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.0.look(Scheduler::is_closed)
    }

    /// Aborts the ownerships with these leases, so that no record of theirs starts before the driver has
    /// heard that they must be loaded again.
    pub fn abort_leases(&self, leases: &[Lease]) {
        for owner in self.0.look(|it| it.partitions.owners()) {
            if self.0.read(owner, |it| it.lease()).flatten().is_some_and(|it| leases.contains(&it))
            {
                self.abort(owner);
            }
        }
    }

    /// Pauses or resumes everything, also what is assigned later.
    pub fn set_all_paused(&self, is_paused: bool) {
        self.0.schedule(|scheduler| {
            scheduler.pauses.set_all(is_paused);
            apply_pauses(scheduler);
        });
    }

    /// Pauses or resumes some partitions, owned or not.
    pub fn set_paused(&self, names: Vec<TopicPartition>, is_paused: bool) {
        self.0.schedule(|scheduler| {
            names.into_iter().for_each(|name| scheduler.pauses.set(name, is_paused));
            apply_pauses(scheduler);
        });
    }

    /// Whether a partition is paused.
    pub fn is_paused(&self, name: &TopicPartition) -> bool {
        self.0.look(|scheduler| scheduler.pauses.contains(name))
    }

    /// Changes the number of slots. Work that runs is left to finish.
    pub fn set_concurrency(&self, concurrency: usize) {
        self.0.schedule(|scheduler| scheduler.permits.slots.set_concurrency(concurrency));
    }

    /// Limits the number of slots, whatever is set now or later.
    pub fn cap_concurrency(&self, most: usize) {
        self.0.schedule(|scheduler| scheduler.permits.slots.cap(most));
    }

    /// Ends every back-off and deferral. A record that waits for a delay or a rate limit waits on.
    pub fn retry_now(&self) {
        self.0.schedule(|scheduler| scheduler.end_backoffs(scheduler.partitions.owners(), None));
    }

    /// The partition of an ownership, unless that has ended.
    pub fn partition(&self, owner: Owner) -> Option<TopicPartition> {
        self.0.look(|scheduler| Some(scheduler.partitions.get(owner)?.name.clone()))
    }

    /// How far an ownership has come, unless it has ended.
    pub fn progress(&self, owner: Owner) -> Option<Progress> {
        self.0.read(owner, |partition| partition.progress())
    }

    /// The first `most` spans that an ownership has finished from its watermark on, as far as spans
    /// alone can say it.
    pub fn finished(&self, owner: Owner, most: usize) -> Vec<Span> {
        self.0.read(owner, |partition| partition.finished(most)).unwrap_or_default()
    }

    /// The slots and the memory.
    pub fn usage(&self) -> Usage {
        self.0.look(|scheduler| Usage {
            concurrency: scheduler.permits.slots.concurrency(),
            limit: scheduler.permits.slots.limit(),
            throttled: scheduler.permits.throttled(),
            busy_slots: scheduler.permits.slots.busy(),
            has_work: scheduler.has_work(),
            has_enough_workers: scheduler.has_enough_workers(),
            memory: scheduler.memory.used() + scheduler.outputs.used(),
            output_memory: scheduler.outputs.used(),
            are_outputs_full: scheduler.outputs.is_full(),
        })
    }

    /// The totals so far. Only the driver may ask, because it alone ends ownerships.
    pub fn counters(&self) -> Counters {
        let mut totals = self.0.look(|it| it.partitions.past_counters());
        self.0.partitions().iter().for_each(|partition| totals += partition.lock().counters());
        totals
    }

    /// Notes which records run now, to find those that run for long. Call it about once a second.
    pub fn sample_running(&self, now: Instant) {
        self.0.partitions().iter().for_each(|partition| partition.lock().sample_running(now));
    }

    /// Each partition's oldest records that have failed, or have been running for long.
    pub fn stuck(&self, now: Instant) -> Vec<Stuck> {
        self.0.partitions().iter().flat_map(|partition| partition.lock().stuck(now)).collect()
    }
}

fn apply_pauses(scheduler: &mut Scheduler) {
    let states =
        scheduler.partitions.iter().map(|it| (it.owner, scheduler.pauses.contains(&it.name)));
    for (owner, is_paused) in Vec::from_iter(states) {
        let pause = |partition: &mut Partition| partition.set_paused(is_paused);
        if is_paused {
            scheduler.withdraw(owner, pause)
        } else {
            scheduler.update(owner, pause)
        };
    }
}
