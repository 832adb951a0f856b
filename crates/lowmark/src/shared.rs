//! What the driver, the workers and [`Control`](crate::Control) share.
//!
//! The member is not among it, because only the driver touches that. Other threads send it events, and
//! read what the driver has published. None of these locks is held while another is taken.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Instant, SystemTime};

use lowmark_core::{Assignment, Event, Member, Pipeline, Resolution, SeekError, Slots, Usage};
use parking_lot::Mutex;
use slab::Slab as Arena;
use tokio::sync::{mpsc, watch};

use crate::metrics::Meters;
use crate::problems::Problems;
use crate::requests::{CommitRequests, Requests};
use crate::worker::Beat;
use crate::{Committed, Error, OutputStatus, PartitionStatus, State, Status};

/// What the `run` future is told.
pub(crate) enum Notification {
    Commit(Result<Committed, Error>),
    Stopping,
    Stopped,
}

/// What the driver and its helper threads note for the status, and for the result of `run`.
#[derive(Default)]
pub(crate) struct Figures {
    pub(crate) last_contact: Option<Instant>,
    pub(crate) last_commit: Option<Instant>,
    /// The totals of the outputs, if there are any.
    pub(crate) output: Option<OutputStatus>,
    /// The first error that stopped the consumer.
    pub(crate) error: Option<Error>,
    /// Whether a bounded run has finished all before its end.
    pub(crate) has_reached_end: bool,
}

pub(crate) struct Shared {
    pub(crate) group: String,
    pub(crate) has_dead_letters: bool,
    pub(crate) pipeline: Pipeline,
    pub(crate) slots: Slots,
    /// The driver replaces it before it carries out what the member has decided.
    assignment: Mutex<Arc<Assignment>>,
    /// The driver sets it at the same point; see [`Member::is_transaction_outdated`].
    pub(crate) is_transaction_outdated: AtomicBool,
    /// The driver sets it to what the fetcher holds of the memory budget.
    pub(crate) fetcher_memory: AtomicUsize,
    pub(crate) figures: Mutex<Figures>,
    /// Events from other threads. The driver handles them after the group's own.
    pub(crate) inbox: Mutex<Vec<Event>>,
    /// Every worker, to interrupt it.
    workers: Mutex<Arena<Waker>>,
    pub(crate) beat: Beat,
    pub(crate) problems: Problems,
    pub(crate) meters: Meters,
    pub(crate) commits: CommitRequests,
    pub(crate) catch_ups: Requests<()>,
    pub(crate) resolutions: Requests<Resolution>,
    pub(crate) seeks: Requests<Result<i64, SeekError>>,
    pub(crate) driver: OnceLock<Thread>,
    pub(crate) stopped: watch::Sender<bool>,
    notifications: mpsc::UnboundedSender<Notification>,
}

impl Shared {
    pub(crate) fn new(
        group: &str,
        member: &Member,
        has_dead_letters: bool,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Notification>) {
        let (notifications, receiver) = mpsc::unbounded_channel();
        let shared = Self {
            group: group.to_owned(),
            has_dead_letters,
            pipeline: member.pipeline().clone(),
            slots: member.pipeline().slots(),
            assignment: Mutex::new(Arc::new(member.assignment())),
            is_transaction_outdated: AtomicBool::new(false),
            fetcher_memory: AtomicUsize::new(0),
            figures: Mutex::default(),
            inbox: Mutex::default(),
            workers: Mutex::default(),
            beat: Beat::default(),
            problems: Problems::new(group),
            meters: Meters::new(group),
            commits: CommitRequests::default(),
            catch_ups: Requests::default(),
            resolutions: Requests::default(),
            seeks: Requests::default(),
            driver: OnceLock::new(),
            stopped: watch::Sender::new(false),
            notifications,
        };
        (Arc::new(shared), receiver)
    }

    /// The member's partitions and state, as the driver has last published them.
    pub(crate) fn assignment(&self) -> Arc<Assignment> {
        self.assignment.lock().clone()
    }

    pub(crate) fn publish(&self, member: &Member) {
        self.is_transaction_outdated.store(member.is_transaction_outdated(), Ordering::SeqCst);
        let assignment = Arc::new(member.assignment());
        *self.assignment.lock() = assignment;
    }

    pub(crate) fn wake_driver(&self) {
        if let Some(driver) = self.driver.get() {
            driver.unpark();
        }
    }

    /// Returns the key for [`remove_worker`](Self::remove_worker).
    pub(crate) fn add_worker(&self, waker: &Waker) -> usize {
        self.workers.lock().insert(waker.clone())
    }

    pub(crate) fn remove_worker(&self, key: usize) {
        self.workers.lock().remove(key);
    }

    /// Wakes every worker, so that those whose records were aborted drop them.
    pub(crate) fn interrupt(&self) {
        let workers = Vec::from_iter(self.workers.lock().iter().map(|(_, waker)| waker.clone()));
        workers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn send(&self, event: Event) {
        if !*self.stopped.borrow() {
            self.inbox.lock().push(event);
            self.wake_driver();
        }
    }

    pub(crate) fn notify(&self, notification: Notification) {
        // Nobody listens once the `run` future is gone.
        let _ = self.notifications.send(notification);
    }

    /// No record starts after this returns.
    pub(crate) fn shut_down(&self, how: Event) {
        self.pipeline.close();
        self.send(how);
        self.notify(Notification::Stopping);
    }

    pub(crate) fn fail(&self, error: Error) {
        let mut figures = self.figures.lock();
        let is_first = figures.error.is_none();
        figures.error.get_or_insert_with(|| error.clone());
        drop(figures);
        if is_first {
            self.shut_down(Event::Shutdown);
            tracing::error!(target: "lowmark", group = self.group, "stopping: {error}");
        }
    }

    /// Drops the handler, and shows the consumer as stopped.
    pub(crate) fn mark_stopped(&self) {
        // The handler may hold a `Control`, and with it this.
        self.pipeline.detach();
        self.commits.close();
        self.catch_ups.close();
        self.resolutions.close();
        self.seeks.close();
        self.stopped.send_replace(true);
        self.notify(Notification::Stopped);
    }

    /// The pipeline's usage, with the fetcher's memory.
    pub(crate) fn usage(&self) -> Usage {
        let usage = self.pipeline.usage();
        Usage { memory: usage.memory + self.fetcher_memory.load(Ordering::Relaxed), ..usage }
    }

    pub(crate) fn output_status(&self, usage: &Usage) -> Option<OutputStatus> {
        let totals = self.figures.lock().output.clone()?;
        Some(OutputStatus {
            memory: usage.output_memory,
            is_full: usage.are_outputs_full,
            ..totals
        })
    }

    pub(crate) fn status(&self) -> Status {
        let is_stopped = self.commits.is_closed();
        let (assignment, usage, now) = (self.assignment(), self.usage(), SystemTime::now());
        let Figures { last_contact, last_commit, .. } = *self.figures.lock();
        let partitions = assignment.views().into_iter();
        let (throttle, limit) = crate::Throttle::of(&usage);
        Status {
            state: if is_stopped { State::Stopped } else { assignment.state() },
            problems: self.problems.list(),
            last_broker_contact: last_contact,
            last_commit,
            concurrency: usage.concurrency,
            limit,
            throttle,
            busy_slots: usage.busy_slots,
            memory: usage.memory,
            partitions: partitions.map(|view| PartitionStatus::new(view, now)).collect(),
            output: self.output_status(&usage),
        }
    }
}
