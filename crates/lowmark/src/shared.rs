//! What the driver, the workers and [`Control`](crate::Control) share.
//!
//! One lock guards the core, and each partition has a lock of its own, which is taken second. The
//! driver takes the core's lock for each read, and a worker for each record whose handler waits.
//! Neither lock is held across an await, user code or a call into a client.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Instant, SystemTime};

use lowmark_core::{Decision, Event, Member, RefusedRecord, Resolution, SeekError, Started, Usage};
use parking_lot::Mutex;
use slab::Slab as Arena;
use tokio::sync::{mpsc, oneshot, watch};

use crate::hooks::IN_HOOK;
use crate::metrics::Meters;
use crate::problems::Problems;
use crate::requests::Requests;
use crate::{Committed, Error, OutputStatus, PartitionStatus, State, Status};

/// What the `run` future is told.
pub(crate) enum Notification {
    Commit(Result<Committed, Error>),
    Stopping,
    Stopped,
}

/// Starts worker tasks.
pub(crate) trait SpawnWorkers: Send + Sync {
    fn spawn(self: Arc<Self>, workers: usize);

    /// Starts a task that applies the failure policy to records whose outputs were refused.
    fn settle_refused(self: Arc<Self>, refused: Vec<RefusedRecord>);

    /// Skips or dead-letters a held record, at an operator's request.
    fn give_up(&self, record: Started, decision: Decision, last_error: Option<Arc<str>>);

    /// Finishes a held record that a later one of its key stands for.
    fn supersede(&self, record: Started);

    fn has_dead_letters(&self) -> bool;
}

pub(crate) struct Core {
    pub(crate) member: Member,
    /// Who waits for each request for a commit. Calls share a request until its commit is sent.
    pub(crate) requests: HashMap<u64, Vec<oneshot::Sender<Result<Committed, Error>>>>,
    last_request: u64,
    /// Present while the consumer runs. It holds the handler, which may hold a `Control`.
    pub(crate) pool: Option<Arc<dyn SpawnWorkers>>,
    /// Every worker, to interrupt it.
    pub(crate) workers: Arena<Waker>,
    /// The workers that are about to look for a record, and the most that may be.
    pub(crate) searching: usize,
    pub(crate) most_searching: usize,
    pub(crate) last_contact: Option<Instant>,
    pub(crate) last_commit: Option<Instant>,
    /// The totals of the outputs, if there are any.
    pub(crate) output: Option<OutputStatus>,
    /// The first error that stopped the consumer.
    pub(crate) error: Option<Error>,
    /// Whether a bounded run has finished all before its end.
    pub(crate) has_reached_end: bool,
    stopped: bool,
}

impl Core {
    pub(crate) fn output_status(&self) -> Option<OutputStatus> {
        let Usage { output_memory: memory, are_outputs_full: is_full, .. } = self.member.usage();
        Some(OutputStatus { memory, is_full, ..self.output.clone()? })
    }

    /// How many workers to start. Each worker that finds a record asks again, so slow handlers soon
    /// fill every slot, while quick ones need only a few tasks.
    ///
    /// They start two at a time. tokio runs the last spawned task on the spawning thread (its "LIFO
    /// slot", tokio-rs/tokio#4941), and that thread may be about to run a handler that uses the CPU.
    #[inline]
    pub(crate) fn workers_needed(&mut self) -> usize {
        let wanted = self.member.startable().min(self.most_searching);
        let workers = wanted.saturating_sub(self.searching).min(2);
        self.searching += workers;
        workers
    }
}

pub(crate) struct Shared {
    pub(crate) group: String,
    pub(crate) core: Mutex<Core>,
    /// Events from other threads. The driver handles them after the group's own.
    pub(crate) inbox: Mutex<Vec<Event>>,
    /// What the fetcher holds of the memory budget.
    pub(crate) fetcher_memory: AtomicUsize,
    pub(crate) problems: Problems,
    pub(crate) meters: Meters,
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
        member: Member,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Notification>) {
        let (notifications, receiver) = mpsc::unbounded_channel();
        let core = Core {
            member,
            requests: HashMap::new(),
            last_request: 0,
            pool: None,
            workers: Arena::new(),
            searching: 0,
            most_searching: 0,
            last_contact: None,
            last_commit: None,
            output: None,
            error: None,
            has_reached_end: false,
            stopped: false,
        };
        let shared = Self {
            group: group.to_owned(),
            core: Mutex::new(core),
            inbox: Mutex::default(),
            fetcher_memory: AtomicUsize::new(0),
            problems: Problems::new(group),
            meters: Meters::new(group),
            catch_ups: Requests::default(),
            resolutions: Requests::default(),
            seeks: Requests::default(),
            driver: OnceLock::new(),
            stopped: watch::Sender::new(false),
            notifications,
        };
        (Arc::new(shared), receiver)
    }

    /// Changes the core, and then wakes the driver and starts workers as the change calls for.
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.core.lock();
        let result = change(&mut core);
        let wakeup = core.member.take_wakeup();
        let workers = core.workers_needed();
        let pool = core.pool.as_ref().filter(|_| workers > 0).cloned();
        drop(core);
        if wakeup {
            self.wake_driver();
        }
        if let Some(pool) = pool {
            pool.spawn(workers);
        }
        result
    }

    pub(crate) fn wake_driver(&self) {
        if let Some(driver) = self.driver.get() {
            driver.unpark();
        }
    }

    /// Wakes every worker, so that those whose records were aborted drop them.
    pub(crate) fn interrupt(&self) {
        let workers: Vec<_> = self.core.lock().workers.iter().map(|(_, w)| w.clone()).collect();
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
        self.with(|core| core.member.stop_starting());
        self.send(how);
        self.notify(Notification::Stopping);
    }

    pub(crate) fn fail(&self, error: Error) {
        let mut core = self.core.lock();
        let is_first = core.error.is_none();
        core.error.get_or_insert_with(|| error.clone());
        drop(core);
        if is_first {
            self.shut_down(Event::Shutdown);
            tracing::error!(target: "lowmark", group = self.group, "stopping: {error}");
        }
    }

    pub(crate) fn request_commit(&self) -> oneshot::Receiver<Result<Committed, Error>> {
        let ((answer, receiver), is_from_hook) =
            (oneshot::channel(), IN_HOOK.try_with(|()| ()).is_ok());
        self.with(|core| {
            if core.pool.is_some() {
                let (last, mut inbox) = (core.last_request, self.inbox.lock());
                let is_unsent = core.member.is_request_waiting(last)
                    || matches!(inbox.last(), Some(&Event::CommitRequested(it)) if it == last);
                if is_from_hook || !is_unsent {
                    core.last_request += 1;
                    let event = if is_from_hook {
                        Event::HookRequestedCommit
                    } else {
                        Event::CommitRequested
                    };
                    inbox.push(event(core.last_request));
                }
                let waiting = core.requests.entry(core.last_request).or_default();
                if waiting.len() == waiting.capacity() {
                    waiting.retain(|answer| !answer.is_closed());
                }
                waiting.push(answer);
            } else if !core.stopped {
                // It has not started, so there is nothing to commit.
                let _ = answer.send(Ok(Committed::default()));
            }
        });
        self.wake_driver();
        receiver
    }

    /// Shows the consumer as stopped, and drops the handler.
    pub(crate) fn mark_stopped(&self) {
        let mut core = self.core.lock();
        core.stopped = true;
        core.most_searching = 0;
        let unused = (core.pool.take(), std::mem::take(&mut core.requests));
        drop(core);
        drop(unused);
        self.catch_ups.close();
        self.resolutions.close();
        self.seeks.close();
        self.stopped.send_replace(true);
        self.notify(Notification::Stopped);
    }

    /// The member's usage, with the fetcher's memory.
    pub(crate) fn usage(&self, core: &Core) -> Usage {
        let usage = core.member.usage();
        Usage { memory: usage.memory + self.fetcher_memory.load(Ordering::Relaxed), ..usage }
    }

    pub(crate) fn status(&self) -> Status {
        let (problems, now) = (self.problems.list(), SystemTime::now());
        let core = self.core.lock();
        let (usage, partitions) = (self.usage(&core), core.member.partitions());
        let state = if core.stopped { State::Stopped } else { core.member.state() };
        let (last_broker_contact, last_commit) = (core.last_contact, core.last_commit);
        let output = core.output_status();
        drop(core);
        let partitions = partitions.views().into_iter();
        Status {
            state,
            problems,
            last_broker_contact,
            last_commit,
            concurrency: usage.concurrency,
            busy_slots: usage.busy_slots,
            memory: usage.memory,
            partitions: partitions.map(|view| PartitionStatus::new(view, now)).collect(),
            output,
        }
    }
}
