//! The only place that takes the scheduler's lock. Whatever a caller changes, the driver is then woken
//! and workers are started as that calls for.
//!
//! The scheduler's lock comes before a partition's. Whoever holds a partition's lock takes no other, and
//! neither is held across user code.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::ids::Owner;
use super::limits::Limits;
use super::partition::Partition;
use super::scheduler::{Scheduler, SharedPartition};
use super::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard};
use crate::Trouble;

/// Runs what the pipeline needs. It is called with no lock held, from any thread.
pub trait Executor: Send + Sync {
    /// The driver has something to do, or its timeout has moved closer.
    fn wake_driver(&self);

    /// Starts workers, each of which asks [`Slots`](crate::Slots) for work.
    fn start_workers(self: Arc<Self>, workers: usize);
}

pub(super) struct Locks {
    pub(super) limits: Limits,
    hints: Hints,
    locked: Mutex<Locked>,
}

struct Locked {
    scheduler: Scheduler,
    executor: Option<Arc<dyn Executor>>,
}

/// What a worker reads for each record, to tell whether its turn goes on. It has its own cache line, and
/// is written only when it changes.
#[repr(align(128))]
struct Hints {
    recalls_workers: AtomicBool,
    least_load: AtomicUsize,
    /// An index in [`Trouble::ALL`].
    trouble: AtomicUsize,
}

impl Locks {
    pub(super) fn new(limits: Limits) -> Self {
        let hints = Hints {
            recalls_workers: AtomicBool::new(false),
            least_load: AtomicUsize::new(usize::MAX),
            trouble: AtomicUsize::new(Trouble::None as usize),
        };
        let locked = Mutex::new(Locked { scheduler: Scheduler::new(limits), executor: None });
        Self { limits, hints, locked }
    }

    /// Returns the executor that it had.
    pub(super) fn set_executor(
        &self,
        executor: Option<Arc<dyn Executor>>,
    ) -> Option<Arc<dyn Executor>> {
        std::mem::replace(&mut self.locked.lock().executor, executor)
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&Scheduler) -> T) -> T {
        look(&self.locked.lock().scheduler)
    }

    pub(super) fn schedule<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        self.schedule_then(true, change)
    }

    /// The same, but it starts no workers. The caller sees to that with a later call.
    pub(super) fn schedule_alone<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        self.schedule_then(false, change)
    }

    fn schedule_then<T>(
        &self,
        starts_workers: bool,
        change: impl FnOnce(&mut Scheduler) -> T,
    ) -> T {
        let mut locked = self.locked.lock();
        let Locked { scheduler, executor } = &mut *locked;
        let result = change(scheduler);
        self.hints.publish(scheduler);
        let Some(executor) = executor else { return result };
        let wakes_driver = scheduler.take_wakeup();
        let workers = if starts_workers { scheduler.workers_needed() } else { 0 };
        if !wakes_driver && workers == 0 {
            return result;
        }
        scheduler.permits.slots.begin_search(workers);
        let executor = executor.clone();
        drop(locked);
        if wakes_driver {
            executor.wake_driver();
        }
        if workers > 0 {
            executor.start_workers(workers);
        }
        result
    }

    /// Changes a partition under its own lock alone, and then gives the scheduler its report.
    pub(super) fn change<T>(
        &self,
        owner: Owner,
        change: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        let find =
            |it: &Scheduler| Some((it.partitions.get(owner)?.partition.clone(), it.surroundings()));
        let (partition, surroundings) = self.look(find)?;
        let mut partition = lock_unless_released(&partition)?;
        surroundings.into_iter().for_each(|it| partition.set_surroundings(it));
        let result = change(&mut partition);
        let report = partition.report();
        drop(partition);
        self.schedule(|scheduler| scheduler.hear(report));
        Some(result)
    }

    /// The same, for a call that changes nothing that the scheduler keeps track of.
    pub(super) fn read<T>(
        &self,
        owner: Owner,
        read: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        let partition =
            self.look(|scheduler| Some(scheduler.partitions.get(owner)?.partition.clone()))?;
        lock_unless_released(&partition).map(|mut partition| read(&mut partition))
    }

    pub(super) fn partitions(&self) -> Vec<SharedPartition> {
        self.look(|scheduler| {
            scheduler.partitions.iter().map(|entry| entry.partition.clone()).collect()
        })
    }

    pub(super) fn trouble(&self) -> Trouble {
        Trouble::ALL[self.hints.trouble.load(Relaxed)]
    }

    /// Whether a worker may start another record in its turn, at a partition with so many running. One with
    /// a quick handler soon ends its turn anyway. Any other makes way for a partition with fewer slots.
    #[inline]
    pub(super) fn may_stay(&self, running: usize, is_quick: bool) -> bool {
        let is_fair = || self.hints.least_load.load(Relaxed) >= running.max(1);
        !self.hints.recalls_workers.load(Relaxed) && (is_quick || is_fair())
    }
}

impl Hints {
    fn publish(&self, scheduler: &Scheduler) {
        let (recalls, least_load) =
            (scheduler.recalls_workers(), scheduler.least_load().unwrap_or(usize::MAX));
        if self.recalls_workers.load(Relaxed) != recalls {
            self.recalls_workers.store(recalls, Relaxed);
        }
        if self.least_load.load(Relaxed) != least_load {
            self.least_load.store(least_load, Relaxed);
        }
        let trouble = scheduler.permits.trouble() as usize;
        if self.trouble.load(Relaxed) != trouble {
            self.trouble.store(trouble, Relaxed);
        }
    }
}

/// The ownership may have ended since the partition was looked up.
fn lock_unless_released(partition: &SharedPartition) -> Option<MutexGuard<'_, Partition>> {
    Some(partition.lock()).filter(|partition| !partition.is_released())
}
