//! The traits for handlers with outputs, and how those are called.

use std::sync::Arc;

use lowmark_core::Ticket;
use tracing::Span;

use super::{BatchOutbox, Outbox};
use crate::handler::SendClosure;
use crate::worker::{AttemptContext, Ended, Runner, WorkerClock, attempt};
use crate::{FailedRecords, Failure, Record};

/// Handles one record, and puts its outputs in an [`Outbox`]; see
/// [`Consumer::run_with_output`](crate::Consumer::run_with_output). As with
/// [`Handler`](crate::Handler), an async function or closure is one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark handler with outputs",
    note = "it looks like `async move |record: Record, out: &mut Outbox| {{ ...; Ok(()) }}`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait OutputHandler: Send + Sync + 'static {
    /// Makes one attempt at a record.
    fn handle(
        &self,
        record: Record,
        out: &mut Outbox,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Handles many records at a time, and puts their outputs in a [`BatchOutbox`]; see
/// [`Consumer::run_batch_with_output`](crate::Consumer::run_batch_with_output).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark batch handler with outputs",
    note = "it looks like `async move |records: Vec<Record>, out: &mut BatchOutbox| {{ ...; Ok(()) }}`",
    note = "and it sends with `out.of(&record).send(message)`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait BatchOutputHandler: Send + Sync + 'static {
    /// Makes one attempt at a batch, which is never empty.
    fn handle(
        &self,
        records: Vec<Record>,
        out: &mut BatchOutbox,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Implements a handler trait for async closures and functions, and for a shared handler.
macro_rules! handlers {
    ($handler:ident, $input:ty, $outbox:ty) => {
        impl<F> $handler for F
        where
            F: AsyncFn($input, &mut $outbox) -> Result<(), Failure>,
            F: for<'a> SendClosure<'a, $input, $outbox> + Clone + Send + Sync + 'static,
        {
            fn handle(
                &self,
                input: $input,
                out: &mut $outbox,
            ) -> impl Future<Output = Result<(), Failure>> + Send {
                self.clone().call_with(input, out)
            }
        }

        impl<H: $handler> $handler for Arc<H> {
            fn handle(
                &self,
                input: $input,
                out: &mut $outbox,
            ) -> impl Future<Output = Result<(), Failure>> + Send {
                H::handle(self, input, out)
            }
        }
    };
}

handlers!(OutputHandler, Record, Outbox);
handlers!(BatchOutputHandler, Vec<Record>, BatchOutbox);

/// Calls an [`OutputHandler`].
pub(crate) struct OneWithOutput<H>(pub(crate) H);

impl<H: OutputHandler> Runner for OneWithOutput<H> {
    async fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> Ended {
        let mut outbox = Outbox::new();
        let attempt = attempt(context, clock, records, false, |job| {
            self.0.handle(Record::of(&job[0]), &mut outbox)
        });
        let (span, ended) = (attempt.span(), attempt.await);
        if matches!(ended, Ended::Succeeded) {
            records[0].outputs = outbox.into_outputs(&span, &records[0].attempt);
        }
        ended
    }
}

/// Calls a [`BatchOutputHandler`].
pub(crate) struct ManyWithOutput<H>(pub(crate) H);

impl<H: BatchOutputHandler> Runner for ManyWithOutput<H> {
    async fn run<'a>(
        &'a self,
        context: &'a AttemptContext,
        clock: &'a mut WorkerClock,
        records: &'a mut [Ticket],
    ) -> Ended {
        let mut outboxes = BatchOutbox::new();
        let ended = attempt(context, clock, records, true, |batch| {
            self.0.handle(Record::all(batch), &mut outboxes)
        })
        .await;
        let ended = FailedRecords::split(records, ended);
        let has_failed = |index: usize| match &ended {
            Ended::Succeeded => false,
            Ended::SomeFailed(failures) => failures[index].is_some(),
            _ => true,
        };
        for (index, record) in records.iter_mut().enumerate() {
            let outbox =
                outboxes.0.remove(&(record.attempt.partition().clone(), record.attempt.offset()));
            // The batch's span is in none of its records' traces.
            let outbox = outbox.filter(|_| !has_failed(index)).unwrap_or_default();
            record.outputs = outbox.into_outputs(&Span::none(), &record.attempt);
        }
        match outboxes.0.keys().next() {
            None => ended,
            Some((partition, offset)) => Ended::Failed(Failure::fatal(format!(
                "the handler has an output for {partition} offset {offset}, which is not in its batch"
            ))),
        }
    }
}
