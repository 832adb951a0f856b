//! One call of the handler, guarded against panics, hangs and aborts.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use lowmark_core::Started;
use tracing::Span;

use super::span::SpanLevels;
use crate::Failure;
use crate::shared::Shared;

/// A worker whose handler never waits stays with one partition for this long, and then gives its
/// thread back to the runtime.
const TIME_SLICE: Duration = Duration::from_micros(100);

/// What every attempt needs besides its handler.
pub(crate) struct AttemptContext {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) span_levels: SpanLevels,
}

/// The time as a worker last read it, which is once for each attempt.
pub(crate) struct WorkerClock {
    now: Instant,
    yielded_at: Instant,
    /// Whether the last handler returned without waiting for anything.
    was_quick: bool,
}

impl WorkerClock {
    pub(crate) fn new(now: Instant) -> Self {
        Self { now, yielded_at: now, was_quick: false }
    }

    /// Reads the time after an attempt that called no handler.
    pub(super) fn read(&mut self) {
        self.now = Instant::now();
    }

    #[inline]
    pub(super) fn now(&self) -> Instant {
        self.now
    }

    #[inline]
    pub(super) fn should_yield(&self) -> bool {
        self.now.saturating_duration_since(self.yielded_at) > TIME_SLICE
    }

    /// Whether the worker may stay with its partition, without asking whose turn it is.
    #[inline]
    pub(super) fn may_stay(&self) -> bool {
        self.was_quick && !self.should_yield()
    }
}

pub(crate) type Ended = lowmark_core::Ended<Failure>;

/// Runs the handler on `records`. Its future has been dropped when this returns.
pub(crate) async fn attempt<F: Future<Output = Result<(), Failure>>>(
    context: &AttemptContext,
    clock: &mut WorkerClock,
    records: &mut [Started],
    span: Span,
    call: impl FnOnce(&[Started]) -> F,
) -> Ended {
    let start = clock.now;
    let mut waited = false;
    // Its ownership has ended, or an operator has resolved it.
    let is_aborted = || records.iter().any(|record| record.attempt.is_cancelled());
    // The future is made and dropped in place, because moving it is a large part of a record's cost.
    let (mut call, mut handler, mut timer) = (Some(call), pin!(None), None);
    let mut step = |task: &mut Context<'_>| {
        if let Some(call) = call.take() {
            handler.set(Some(call(records)));
        }
        if is_aborted() {
            return Poll::Ready(Ended::Aborted);
        }
        let running = handler.as_mut().as_pin_mut().expect("it has been called");
        if let Poll::Ready(result) = running.poll(task) {
            return Poll::Ready(result.map_or_else(Ended::Failed, |()| Ended::Succeeded));
        }
        waited = true;
        let Some(timeout) = context.timeout else { return Poll::Pending };
        let sleep = || Box::pin(tokio::time::sleep_until((start + timeout).into()));
        // A handler that uses up tokio's cooperative budget on every poll must still time out.
        let timer = tokio::task::coop::unconstrained(timer.get_or_insert_with(sleep));
        pin!(timer).poll(task).map(|()| Ended::Failed(Failure::timed_out(timeout)))
    };
    let panicked = |panic| Ended::Failed(Failure::panicked(panic));
    let ended = poll_fn(|task| {
        let stepped = catch_unwind(AssertUnwindSafe(|| span.in_scope(|| step(task))));
        stepped.unwrap_or_else(|panic| Poll::Ready(panicked(panic)))
    })
    .await;
    let dropped = catch_unwind(AssertUnwindSafe(|| span.in_scope(|| handler.set(None))));
    let ended = dropped.map_or_else(panicked, |()| ended);

    (clock.now, clock.was_quick) = (Instant::now(), !waited);
    if waited {
        clock.yielded_at = clock.now;
    }
    context.shared.meters.time_attempt(start, clock.now);
    // A handler that sees one record of its batch cancelled may return early from them all.
    if is_aborted() {
        return cancel(records, Ended::Aborted);
    }
    if let Ended::Failed(failure) = &ended
        && !failure.is_deferred()
    {
        span.record("error.type", failure.cause().name()).record("otel.status_code", "ERROR");
        if failure.is_timeout() {
            return cancel(records, ended);
        }
    }
    ended
}

fn cancel(records: &mut [Started], ended: Ended) -> Ended {
    records.iter_mut().for_each(|record| record.attempt.cancel_clones());
    ended
}
