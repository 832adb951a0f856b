//! The user's callbacks around commits and rebalances.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::handler::call;
use crate::{Consumer, Control, Failure, TopicPartition};

/// What [`on_assign`](crate::Builder::on_assign) gets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Assigned {
    /// The new partitions. None of their records has started.
    pub partitions: Vec<TopicPartition>,
    /// The consumer's control.
    pub control: Control,
}

/// What [`on_revoke`](crate::Builder::on_revoke) gets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Revoked {
    /// The partitions that go. Their handlers have returned or been aborted.
    pub partitions: Vec<TopicPartition>,
    /// Whether another member may have them already. They were not drained then, and no commit
    /// follows.
    pub lost: bool,
    /// The consumer's control.
    pub control: Control,
}

impl Assigned {
    /// Makes one for a hook's unit test. Its control is that of a consumer which has stopped.
    pub fn new(partitions: impl IntoIterator<Item = TopicPartition>) -> Self {
        Self { partitions: partitions.into_iter().collect(), control: stopped_control() }
    }
}

impl Revoked {
    /// Makes one for a hook's unit test. Its control is that of a consumer which has stopped.
    pub fn new(partitions: impl IntoIterator<Item = TopicPartition>, lost: bool) -> Self {
        Self { partitions: partitions.into_iter().collect(), lost, control: stopped_control() }
    }
}

fn stopped_control() -> Control {
    let builder = Consumer::builder("localhost", "test").topic("test");
    builder.build().expect("the settings are valid").control()
}

tokio::task_local! {
    /// Set while `on_assign` or `on_revoke` is polled.
    pub(crate) static IN_HOOK: ();
}

/// An async callback whose panic is a failure.
pub(crate) type Callback<A, T = ()> =
    Box<dyn Fn(A) -> BoxFuture<'static, Result<T, Failure>> + Send + Sync>;

pub(crate) fn callback<A, T, F, Fut>(function: F) -> Callback<A, T>
where
    A: Send + 'static,
    F: FnOnce(A) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<T, Failure>> + Send,
{
    let function = Arc::new(function);
    Box::new(move |argument| {
        let function = function.clone();
        let run = AssertUnwindSafe(async move { call(F::clone(&function), argument).await });
        run.catch_unwind()
            .map(|ran| ran.unwrap_or_else(|panic| Err(Failure::panicked(panic))))
            .boxed()
    })
}
