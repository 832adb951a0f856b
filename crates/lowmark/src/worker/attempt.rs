//! One call of the handler, guarded against panics, hangs and aborts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use lowmark_core::Ticket;
use tracing::{Level, Span};

use super::clock::WorkerClock;
use super::span::{SpanLevels, span};
use crate::Failure;
use crate::shared::Shared;

/// What every attempt needs besides its handler.
pub(crate) struct AttemptContext {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) span_levels: SpanLevels,
}

pub(crate) type Ended = lowmark_core::Ended<Failure>;

/// What is recorded of an attempt. Most attempts have neither.
struct Watch {
    span: Span,
    /// Its start, if it is in the sample that is timed.
    start: Option<Instant>,
}

pin_project_lite::pin_project! {
    /// The future of [`attempt`]. Each slot has one, so it is written by hand: an `async fn` would be
    /// several times its size.
    pub(crate) struct Attempting<'a, C, F> {
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
        watch: Option<Box<Watch>>,
        call: Option<C>,
        // It is made and dropped in place, because moving it is a large part of a record's cost.
        #[pin]
        handler: Option<F>,
    }
}

/// Runs the handler on `records`. Its future has been dropped when this ends.
#[inline]
pub(crate) fn attempt<'a, C, F>(
    context: &'a AttemptContext,
    clock: &'a mut WorkerClock,
    records: &'a mut [Ticket],
    is_batch: bool,
    call: C,
) -> Attempting<'a, C, F>
where
    C: FnOnce(&[Ticket]) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    let level = context.span_levels.enabled_for(records);
    let is_timed = context.shared.meters.is_sampled();
    let watch =
        (level.is_some() || is_timed).then(|| watch(context, records, is_batch, level, is_timed));
    Attempting { context, clock, records, watch, call: Some(call), handler: None }
}

#[inline(never)]
fn watch(
    context: &AttemptContext,
    records: &[Ticket],
    is_batch: bool,
    level: Option<Level>,
    is_timed: bool,
) -> Box<Watch> {
    let span =
        level.map_or_else(Span::none, |it| span(&context.shared.group, it, records, is_batch));
    Box::new(Watch { span, start: is_timed.then(Instant::now) })
}

impl<C, F> Attempting<'_, C, F> {
    /// The attempt's `process` span.
    pub(crate) fn span(&self) -> Span {
        self.watch.as_ref().map_or_else(Span::none, |watch| watch.span.clone())
    }
}

impl<C, F> Future for Attempting<'_, C, F>
where
    C: FnOnce(&[Ticket]) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    type Output = Ended;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Ended> {
        let mut this = self.project();
        let entered = this.watch.as_ref().map(|watch| watch.span.enter());
        let step = || {
            if let Some(call) = this.call.take() {
                this.handler.set(Some(call(this.records)));
            }
            if is_cancelled(this.records) {
                return Poll::Ready(Ended::Aborted);
            }
            let handler = this.handler.as_mut().as_pin_mut().expect("it has been called");
            if let Poll::Ready(result) = handler.poll(task) {
                return Poll::Ready(result.map_or_else(Ended::Failed, |()| Ended::Succeeded));
            }
            this.clock.note_wait();
            let Some(timeout) = this.context.timeout else { return Poll::Pending };
            ready!(this.clock.poll_timeout(timeout, task));
            Poll::Ready(Ended::Failed(Failure::timed_out(timeout)))
        };
        let panicked = |panic| Ended::Failed(Failure::panicked(panic));
        let mut ended =
            ready!(catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|it| panicked(it).into()));
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| this.handler.set(None))) {
            ended = panicked(panic);
        }
        drop(entered);

        // A handler that sees one record of its batch cancelled may return early from them all.
        if is_cancelled(this.records) {
            ended = Ended::Aborted;
        }
        if this.watch.is_some() || !matches!(ended, Ended::Succeeded) {
            wrap_up(this.context, this.records, this.watch.take(), &ended);
        }
        Poll::Ready(ended)
    }
}

/// Whether an ownership has ended, or an operator has resolved a record.
#[inline]
fn is_cancelled(records: &[Ticket]) -> bool {
    records.iter().any(|record| record.attempt.is_cancelled())
}

/// Records how an attempt has ended, and tells the work that a dropped handler may have left behind.
#[inline(never)]
fn wrap_up(
    context: &AttemptContext,
    records: &mut [Ticket],
    watch: Option<Box<Watch>>,
    ended: &Ended,
) {
    let failure = if let Ended::Failed(failure) = ended { Some(failure) } else { None };
    if let Some(Watch { span, start }) = watch.as_deref() {
        start.iter().for_each(|start| context.shared.meters.time_attempt(start.elapsed()));
        if let Some(failure) = failure.filter(|it| !it.is_deferred()) {
            span.record("error.type", failure.cause().name()).record("otel.status_code", "ERROR");
        }
    }
    if matches!(ended, Ended::Aborted) || failure.is_some_and(Failure::is_timeout) {
        records.iter_mut().for_each(|record| record.attempt.cancel_clones());
    }
}
