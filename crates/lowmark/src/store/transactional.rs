//! What `lowmark-sql` is built on. It is internal, and may change in any release.

use std::sync::Arc;

pub use lowmark_core::{
    Amendment, Commit, Holding, Kept, Lease, Marker, NO_EPOCH, Position, Query, Rewind, Span,
    TopicId,
};

pub use super::backend::{Answer, LeasedStore, Store};
use crate::worker::{Batches, Records, Transactions};
pub use crate::worker::{Called, Turn};
use crate::{Batching, Consumer, Error, Failure};

/// Runs the user's handler in a transaction that also writes the markers.
pub trait Transactor: Send + Sync + 'static {
    /// Makes one transaction. The future is not dropped while the runtime lives.
    fn transact(&self, turn: Turn<'_>) -> impl Future<Output = Ending> + Send;
}

/// How a transaction ended.
pub enum Ending {
    /// It is committed.
    Committed,
    /// It is rolled back, because its records were aborted.
    Aborted,
    /// It is rolled back, and the handler is to blame.
    Failed(Failure),
    /// It is rolled back, because a lease has ended or the database is in trouble.
    Refused(Failure),
    /// It may be committed.
    InDoubt(Failure),
}

/// Runs a consumer on a store with leases, with at most `slots` transactions at once.
pub async fn run(
    mut consumer: Consumer,
    store: Arc<dyn LeasedStore>,
    slots: usize,
    batching: Option<Batching>,
    transactor: impl Transactor,
) -> Result<(), Error> {
    let keeper = consumer.keep(store)?;
    keeper.shared.with(|core| core.member.pipeline.cap_concurrency(slots));
    let runner = Transactions::new(transactor, keeper, batching.is_some());
    match batching {
        None => consumer.run_work(Records(runner)).await,
        Some(batching) => consumer.run_work(Batches { limits: batching.check()?, runner }).await,
    }
}
