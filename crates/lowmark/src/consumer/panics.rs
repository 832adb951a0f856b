//! Stops the consumer when one of its own threads or tasks panics. The records that wait for that
//! one would otherwise wait for ever.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use lowmark_core::Event;

use crate::shared::Shared;
use crate::{Error, ErrorKind, Failure};

/// Makes `run` return an error that names `what`. There is no drain, because it might not end.
pub(crate) fn stop_after_panic(shared: &Shared, what: &str, panic: Box<dyn Any + Send>) {
    shared.fail(Error::new(ErrorKind::Client, format!("{what} {}", Failure::panicked(panic))));
    shared.shut_down(Event::Abandon);
}

/// Runs a future. If it panics, this stops the consumer and returns `None`.
pub(crate) async fn stop_on_panic<T>(
    shared: &Shared,
    what: &str,
    future: impl Future<Output = T>,
) -> Option<T> {
    let result = AssertUnwindSafe(future).catch_unwind().await;
    result.map_err(|panic| stop_after_panic(shared, what, panic)).ok()
}
