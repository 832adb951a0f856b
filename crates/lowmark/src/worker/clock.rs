//! A worker's sense of time. Reading the clock costs as much as a quick record, so it reads it only
//! once for several such records.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use lowmark_core::Pace;
use tokio::time::{Sleep, sleep_until};

/// A worker whose handler never waits gives its thread back to the runtime after this long. A handler
/// that takes less than this for each record is quick.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// The most attempts between two readings.
const LONGEST_STRIDE: u8 = 16;

pub(crate) struct WorkerClock {
    read_at: Instant,
    /// For how many nanoseconds it has kept its thread, up to `read_at`.
    running_nanos: u32,
    /// The attempts between two readings, and those since the last one.
    stride: u8,
    attempts: u8,
    /// Whether a handler has waited since the last reading.
    has_waited: bool,
    is_quick: bool,
    /// It is set for some attempt's timeout, and serves the later ones until it fires.
    timer: Option<Pin<Box<Sleep>>>,
}

impl WorkerClock {
    pub(crate) fn new() -> Self {
        Self {
            read_at: Instant::now(),
            running_nanos: 0,
            stride: 1,
            attempts: 0,
            has_waited: false,
            is_quick: false,
            timer: None,
        }
    }

    #[inline]
    pub(super) fn pace(&self) -> Pace {
        Pace { now: self.read_at, is_quick: self.is_quick, thread: thread_number }
    }

    #[inline]
    pub(crate) fn note_wait(&mut self) {
        self.has_waited = true;
    }

    /// Counts an attempt that has ended, and returns whether the worker must now yield. With `is_exact`
    /// it reads the clock after each one.
    #[inline]
    #[must_use]
    pub(super) fn end_attempt(&mut self, is_exact: bool) -> bool {
        self.attempts += 1;
        (is_exact || self.attempts >= self.stride) && self.read()
    }

    /// The worker has its thread again.
    pub(super) fn end_yield(&mut self) {
        self.read_at = Instant::now();
        self.running_nanos = 0;
    }

    #[inline]
    fn read(&mut self) -> bool {
        let now = Instant::now();
        let took = now.saturating_duration_since(std::mem::replace(&mut self.read_at, now));
        let has_waited = std::mem::take(&mut self.has_waited);
        self.is_quick = took < TIME_SLICE * u32::from(std::mem::take(&mut self.attempts));
        let may_skip_more = if has_waited { self.is_quick } else { took < TIME_SLICE / 2 };
        self.stride = if may_skip_more { LONGEST_STRIDE.min(2 * self.stride) } else { 1 };
        let nanos = took.min(TIME_SLICE).subsec_nanos();
        self.running_nanos = if has_waited { 0 } else { self.running_nanos + nanos };
        self.running_nanos >= TIME_SLICE.subsec_nanos()
    }

    /// Whether the present attempt has run for `timeout`. The clock must have been read as it began. If
    /// not, the task is woken by then. Call it from one task, with one timeout.
    #[inline]
    pub(super) fn poll_timeout(&mut self, timeout: Duration, task: &mut Context<'_>) -> Poll<()> {
        if self.timer.as_ref().is_some_and(|timer| !timer.is_elapsed()) {
            return Poll::Pending;
        }
        let deadline = (self.read_at + timeout).into();
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        // A handler that uses up tokio's cooperative budget on every poll must still time out.
        pin!(tokio::task::coop::unconstrained(timer)).poll(task)
    }
}

/// tokio's own `worker_index` is unstable, so the threads are numbered as they first run a worker.
fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|&number| number)
}
