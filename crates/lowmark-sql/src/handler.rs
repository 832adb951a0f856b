//! The traits for the user's handlers.

use lowmark::__transactional::SendClosure;
use lowmark::{Failure, Record};
use sqlx::Database;

/// Handles one record in an open transaction. lowmark commits that if the handler returns `Ok`,
/// and else rolls it back. What the handler does outside the transaction is at least once.
///
/// An async function or an async closure is a handler, as with [`lowmark::Handler`]. To unit-test
/// one, give it a [`Record::builder`] record and any connection.
///
/// The handler may nest transactions with `begin`, which makes a savepoint. It must not end the
/// transaction itself: no `COMMIT`, and on MySQL nothing that commits implicitly, such as DDL.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark-sql handler for `{DB}`",
    note = "it looks like `async move |record: Record, tx: &mut PgConnection| {{ ...; Ok(()) }}`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait SqlHandler<DB: Database>: Send + Sync + 'static {
    /// Makes one attempt at a record.
    fn handle(
        &self,
        record: Record,
        tx: &mut DB::Connection,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Handles many records in one transaction; see [`SqlStore::run_batch`](crate::SqlStore::run_batch)
/// and [`SqlHandler`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a lowmark-sql batch handler for `{DB}`",
    note = "it looks like `async move |records: Vec<Record>, tx: &mut PgConnection| {{ ... }}`",
    note = "what it captures must be `Clone + Send + Sync`, and it may not change it: use an `Arc`"
)]
pub trait SqlBatchHandler<DB: Database>: Send + Sync + 'static {
    /// Makes one attempt at a batch, which is never empty.
    fn handle(
        &self,
        records: Vec<Record>,
        tx: &mut DB::Connection,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Implements a handler trait for async closures and functions.
macro_rules! handlers {
    ($handler:ident, $input:ty) => {
        impl<DB: Database, F> $handler<DB> for F
        where
            F: AsyncFn($input, &mut DB::Connection) -> Result<(), Failure>,
            F: for<'c> SendClosure<'c, $input, DB::Connection> + Clone + Send + Sync + 'static,
        {
            fn handle(
                &self,
                input: $input,
                tx: &mut DB::Connection,
            ) -> impl Future<Output = Result<(), Failure>> + Send {
                self.clone().call_with(input, tx)
            }
        }
    };
}

handlers!(SqlHandler, Record);
handlers!(SqlBatchHandler, Vec<Record>);

/// Adapts a handler of single records to batches, which then always have one record.
pub(crate) struct SingleRecordHandler<H>(pub(crate) H);

impl<DB: Database, H: SqlHandler<DB>> SqlBatchHandler<DB> for SingleRecordHandler<H> {
    fn handle(
        &self,
        mut records: Vec<Record>,
        tx: &mut DB::Connection,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.0.handle(records.swap_remove(0), tx)
    }
}
