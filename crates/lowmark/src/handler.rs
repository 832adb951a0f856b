//! The user's code.

use std::sync::Arc;

use crate::{Failure, Record};

/// Handles one record. `Ok` means that the record is finished, and may be committed.
///
/// An async function or an async closure is a handler. A closure is cloned for each record, so keep
/// its state in an [`Arc`]. A type of your own is shared, and never cloned:
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering};
/// use lowmark::{Failure, Handler, Record};
///
/// struct ByteCount(AtomicUsize);
///
/// impl Handler for ByteCount {
///     async fn handle(&self, record: Record) -> Result<(), Failure> {
///         self.0.fetch_add(record.payload().map_or(0, <[u8]>::len), Ordering::Relaxed);
///         Ok(())
///     }
/// }
/// ```
///
/// The future is dropped if it times out, or is still running when its partition has to go.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark handler",
    note = "a handler looks like `async move |record: Record| {{ ...; Ok(()) }}`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait Handler: Send + Sync + 'static {
    /// Makes one attempt at a record.
    fn handle(&self, record: Record) -> impl Future<Output = Result<(), Failure>> + Send;
}

// `Fn` would refuse an async closure that captures, and `FnOnce + Clone` alone would let one
// change a throwaway clone of its state. `FnOnce` is what names the future, to say it is `Send`.
impl<F, Fut> Handler for F
where
    F: AsyncFn(Record) -> Result<(), Failure> + FnOnce(Record) -> Fut,
    F: Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn handle(&self, record: Record) -> impl Future<Output = Result<(), Failure>> + Send {
        call(self.clone(), record)
    }
}

impl<H: Handler> Handler for Arc<H> {
    fn handle(&self, record: Record) -> impl Future<Output = Result<(), Failure>> + Send {
        H::handle(self, record)
    }
}

/// Handles many records at a time; see [`Consumer::run_batch`](crate::Consumer::run_batch). As with
/// [`Handler`], an async function or closure is one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark batch handler",
    note = "a batch handler looks like `async move |records: Vec<Record>| {{ ...; Ok(()) }}`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait BatchHandler: Send + Sync + 'static {
    /// Makes one attempt at a batch, which is never empty.
    fn handle(&self, records: Vec<Record>) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Fut> BatchHandler for F
where
    F: AsyncFn(Vec<Record>) -> Result<(), Failure> + FnOnce(Vec<Record>) -> Fut,
    F: Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn handle(&self, records: Vec<Record>) -> impl Future<Output = Result<(), Failure>> + Send {
        call(self.clone(), records)
    }
}

impl<H: BatchHandler> BatchHandler for Arc<H> {
    fn handle(&self, records: Vec<Record>) -> impl Future<Output = Result<(), Failure>> + Send {
        H::handle(self, records)
    }
}

/// Calls through `FnOnce`, where a plain call might choose `AsyncFn`.
#[inline]
pub(crate) fn call<A, Fut>(function: impl FnOnce(A) -> Fut, argument: A) -> Fut {
    function(argument)
}

/// Names the future of a closure that borrows its second argument. `AsyncFn` offers no way to require
/// that its future is `Send`, and this trait does.
pub trait SendClosure<'c, Input, Borrowed> {
    /// What the closure returns.
    type Future: Future<Output = Result<(), Failure>> + Send;

    /// Calls it.
    fn call_with(self, input: Input, borrowed: &'c mut Borrowed) -> Self::Future;
}

impl<'c, Input, Borrowed: 'c, F, Fut> SendClosure<'c, Input, Borrowed> for F
where
    F: FnOnce(Input, &'c mut Borrowed) -> Fut,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    type Future = Fut;

    fn call_with(self, input: Input, borrowed: &'c mut Borrowed) -> Fut {
        self(input, borrowed)
    }
}
