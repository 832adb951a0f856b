//! A worker's sense of time. Reading the clock costs as much as a quick record, so it reads it only
//! once for several such records.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use lowmark_core::Pace;
use tokio::time::{Sleep, sleep_until};

/// A worker whose handler never waits gives its thread back to the runtime after this long. A handler
/// that takes less than this for each record is quick.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// The most attempts between two readings.
const LONGEST_STRIDE: u8 = 16;

/// The driver advances it once a second, and each worker then reads the clock after its present attempt.
/// So one whose handler has turned slow does not pass for quick until its stride ends.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Beat(AtomicU8);

impl Beat {
    pub(crate) fn advance(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

pub(crate) struct WorkerClock {
    read_at: Instant,
    /// When the present stride of attempts began.
    stride_began: Instant,
    /// For how many nanoseconds it has kept its thread, up to `stride_began`.
    running_nanos: u32,
    /// The attempts in a stride, at whose end it reads the clock, and those that have ended in this one.
    stride: u8,
    attempts: u8,
    /// The [`Beat`] as it was after the last attempt.
    beat: u8,
    /// Whether a handler has waited in this stride.
    has_waited: bool,
    /// See [`Pace::quick_on`].
    quick_on: Option<u8>,
    /// It is set for some attempt's timeout, and serves the later ones until it fires.
    timer: Option<Pin<Box<Sleep>>>,
}

impl WorkerClock {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self {
            read_at: now,
            stride_began: now,
            running_nanos: 0,
            stride: 1,
            attempts: 0,
            beat: 0,
            has_waited: false,
            quick_on: None,
            timer: None,
        }
    }

    #[inline]
    pub(super) fn pace(&self) -> Pace {
        Pace { now: self.read_at, quick_on: self.quick_on }
    }

    #[inline]
    pub(crate) fn note_wait(&mut self) {
        self.has_waited = true;
    }

    /// Counts an attempt that has ended, and returns whether the worker must now yield. With `is_exact`
    /// it reads the clock after each one.
    #[inline]
    #[must_use]
    pub(super) fn end_attempt(&mut self, is_exact: bool, beat: &Beat) -> bool {
        self.attempts += 1;
        let last_beat = std::mem::replace(&mut self.beat, beat.0.load(Ordering::Relaxed));
        let ends_stride = self.attempts >= self.stride || self.beat != last_beat;
        if is_exact || ends_stride {
            self.read_at = Instant::now();
        }
        ends_stride && self.end_stride()
    }

    /// The worker has its thread again.
    pub(super) fn end_yield(&mut self) {
        self.read_at = Instant::now();
        self.stride_began = self.read_at;
        self.running_nanos = 0;
        self.quick_on = self.quick_on.map(|_| thread_number());
    }

    fn end_stride(&mut self) -> bool {
        let took = self.read_at - std::mem::replace(&mut self.stride_began, self.read_at);
        let has_waited = std::mem::take(&mut self.has_waited);
        let is_quick = took < TIME_SLICE * u32::from(std::mem::take(&mut self.attempts));
        self.quick_on = is_quick.then(thread_number);
        let may_skip_more = if has_waited { is_quick } else { took < TIME_SLICE / 2 };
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
fn thread_number() -> u8 {
    static THREADS: AtomicU8 = AtomicU8::new(0);
    thread_local!(static NUMBER: u8 = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|&number| number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_turns_slow_is_not_quick_after_the_next_beat() {
        let (mut clock, beat) = (WorkerClock::new(), Beat::default());
        while clock.stride < LONGEST_STRIDE {
            let _ = clock.end_attempt(false, &beat);
        }
        assert!(clock.pace().quick_on.is_some());
        clock.stride_began -= Duration::from_secs(1);
        beat.advance();
        assert!(clock.end_attempt(false, &beat), "it has kept its thread for a second");
        assert_eq!(clock.pace().quick_on, None);
    }
}
