//! What `lowmark-sql` is built on. It is internal, and may change in any release.

mod runner;
mod transactor;

use std::sync::Arc;

pub use lowmark_core::{
    Checkpoint, Commit, Lease, Marker, NO_EPOCH, Position, Query, Rewind, SavedCheckpoint, Span,
    StoreChange, Stored, StoredProgress, TopicId,
};

use self::runner::Transactions;
pub use self::transactor::{Called, Ending, TransactionScope, Transactor};
pub use crate::handler::SendClosure;
pub use crate::store::backend::{Answer, LeasedStore, Store};
use crate::worker::{Batches, Records};
use crate::{Batching, Consumer, Error};

/// Runs a consumer on a store with leases, with at most `slots` transactions at once.
pub async fn run(
    mut consumer: Consumer,
    store: Arc<dyn LeasedStore>,
    slots: usize,
    batching: Option<Batching>,
    transactor: impl Transactor,
) -> Result<(), Error> {
    let store = consumer.use_leased_store(store, slots)?;
    let runner = Transactions::new(transactor, store, batching.is_some());
    match batching {
        None => consumer.run_work(Records(runner)).await,
        Some(batching) => consumer.run_work(Batches { limits: batching.check()?, runner }).await,
    }
}
