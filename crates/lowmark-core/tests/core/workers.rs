//! A pipeline whose workers the test plays, one call at a time.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use lowmark_core::*;

/// Notes what the pipeline asks for.
#[derive(Default)]
pub(crate) struct TestExecutor {
    wakeup: AtomicBool,
    workers: AtomicUsize,
}

impl TestExecutor {
    pub(crate) fn attach(pipeline: &Pipeline, threads: usize) -> Arc<Self> {
        let executor = Arc::new(Self::default());
        pipeline.attach(executor.clone(), threads);
        executor
    }

    pub(crate) fn take_wakeup(&self) -> bool {
        self.wakeup.swap(false, SeqCst)
    }

    pub(crate) fn take_worker(&self) -> bool {
        self.workers.try_update(SeqCst, SeqCst, |workers| workers.checked_sub(1)).is_ok()
    }
}

impl Executor for TestExecutor {
    fn wake_driver(&self) {
        self.wakeup.store(true, SeqCst);
    }

    fn start_workers(self: Arc<Self>, workers: usize) {
        self.workers.fetch_add(workers, SeqCst);
    }
}

/// A worker with its records. It can end once.
pub(crate) struct Started {
    /// The first record's.
    pub(crate) attempt: Attempt,
    pub(crate) owner: Owner,
    pub(crate) tickets: RefCell<Vec<Ticket>>,
    slot: RefCell<Slot>,
    slots: Slots,
}

impl Started {
    pub(crate) fn offsets(&self) -> Vec<i64> {
        self.tickets.borrow().iter().map(|ticket| ticket.attempt.offset()).collect()
    }

    /// Settles each record, and gives the slot back.
    pub(crate) fn end_each(&self, settlements: &[Settlement]) -> Settled {
        let settled = self.slots.settle_all(self.tickets.take(), settlements, &[]);
        self.slots.rest(&mut self.slot.take(), Instant::now());
        settled
    }

    /// Settles all records alike. Returns whether that counted for the first.
    pub(crate) fn end(&self, settlement: Settlement) -> bool {
        let settlements = vec![settlement; self.tickets.borrow().len()];
        self.end_each(&settlements).counted[0]
    }
}

pub(crate) struct TestPipeline {
    pipeline: Pipeline,
    executor: Arc<TestExecutor>,
}

impl Deref for TestPipeline {
    type Target = Pipeline;

    fn deref(&self) -> &Pipeline {
        &self.pipeline
    }
}

pub(crate) fn pace(is_quick: bool) -> Pace {
    Pace { now: Instant::now(), quick_on: is_quick.then_some(0) }
}

impl TestPipeline {
    pub(crate) fn new(limits: Limits) -> Self {
        Self::around(Pipeline::new(limits), 1)
    }

    pub(crate) fn around(pipeline: Pipeline, threads: usize) -> Self {
        Self { executor: TestExecutor::attach(&pipeline, threads), pipeline }
    }

    /// Starts a record with a new worker.
    pub(crate) fn start(&self) -> Option<Started> {
        self.start_at(pace(false))
    }

    pub(crate) fn start_at(&self, pace: Pace) -> Option<Started> {
        self.next(Slot::default(), None, pace)
    }

    pub(crate) fn start_all(&self) -> Vec<Started> {
        std::iter::from_fn(|| self.start()).collect()
    }

    pub(crate) fn start_batch(&self, limits: &BatchLimits, now: Instant) -> Option<Started> {
        let mut slot = Slot::default();
        Some(self.started(self.slots().next_batch(&mut slot, limits, now)?, slot))
    }

    /// A worker's record has succeeded, and it asks for its next one.
    pub(crate) fn go_on(&self, worker: Started, pace: Pace) -> Option<Started> {
        self.next(worker.slot.take(), worker.tickets.take().pop(), pace)
    }

    fn next(&self, mut slot: Slot, mut ticket: Option<Ticket>, pace: Pace) -> Option<Started> {
        self.slots().next(&mut slot, &mut ticket, pace);
        Some(self.started(vec![ticket?], slot))
    }

    pub(crate) fn admit(&self, owner: Owner, slab: Arc<Slab>) -> Admitted {
        self.intake().admit(owner, vec![slab]).pop().unwrap_or(Admitted::Yes)
    }

    /// The slots that could be given work now.
    pub(crate) fn startable(&self) -> usize {
        let Usage { concurrency, busy_slots, has_work, .. } = self.usage();
        if has_work { concurrency.saturating_sub(busy_slots) } else { 0 }
    }

    /// Whether it has asked for a worker, which the test must then play.
    pub(crate) fn take_worker(&self) -> bool {
        self.executor.take_worker()
    }

    pub(crate) fn take_wakeup(&self) -> bool {
        self.executor.take_wakeup()
    }

    fn started(&self, tickets: Vec<Ticket>, slot: Slot) -> Started {
        let (attempt, owner) = (tickets[0].attempt.clone(), tickets[0].owner());
        Started { attempt, owner, tickets: tickets.into(), slot: slot.into(), slots: self.slots() }
    }
}
