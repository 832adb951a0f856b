//! Runs one transaction of the user's handler, and decides whether a failure is the handler's or
//! the database's.

use std::ops::ControlFlow;

use futures::TryStreamExt;
use lowmark::__transactional::{Called, Ending, TransactionScope, Transactor};
use lowmark::Failure;
use sqlx::error::DatabaseError;

use crate::broken_connections::{ConnectionState, Suspects, Witness};
use crate::connection_cache::{ConnectionCache, HandlerConnection};
use crate::dialect::Dialect;
use crate::pool::StorePool;
use crate::{Error, SqlBatchHandler, statements};

pub(crate) struct SqlTransactor<DB: Dialect, H> {
    connections: ConnectionCache<DB>,
    suspects: Suspects,
    handler: H,
}

/// How a transaction ended, and whether its connection may be used again.
enum TransactionEnd {
    Reusable(Ending),
    MustClose(Ending),
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> Transactor for SqlTransactor<DB, H> {
    async fn transact(&self, mut attempt: TransactionScope<'_>) -> Ending {
        let pool = &self.connections.pool;
        let is_suspect = self.suspects.has_any(attempt.markers());
        let begin = async {
            let witness = if is_suspect { Witness::connect(pool).await } else { None };
            let write_lock = pool.lock_for_writing().await;
            self.connections
                .begin_transaction()
                .await
                .map(|connection| (witness, write_lock, connection))
        };
        let (witness, _write_lock, mut connection) = match attempt.unless_aborted(begin).await {
            Some(Ok(begun)) => begun,
            Some(Err(error)) => return refused(error),
            None => return Ending::Aborted,
        };
        let end = self.run(&mut attempt, &mut connection, witness).await;
        if is_suspect && matches!(end, TransactionEnd::Reusable(_)) {
            self.suspects.remove(attempt.markers());
        }
        match end {
            TransactionEnd::Reusable(Ending::Committed) => {
                self.connections.keep_for_reuse(connection);
                Ending::Committed
            }
            TransactionEnd::Reusable(ending) => {
                connection.release();
                ending
            }
            TransactionEnd::MustClose(ending) => {
                if matches!(ending, Ending::Refused(_) | Ending::InDoubt(_)) {
                    self.suspects.add(attempt.markers());
                }
                ending
            }
        }
    }
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> SqlTransactor<DB, H> {
    pub(crate) fn new(pool: StorePool<DB>, handler: H) -> Self {
        Self { connections: ConnectionCache::new(pool), suspects: Suspects::default(), handler }
    }

    async fn run(
        &self,
        attempt: &mut TransactionScope<'_>,
        connection: &mut HandlerConnection<DB>,
        witness: Option<Witness<DB>>,
    ) -> TransactionEnd {
        let raw = connection.raw_mut();
        let failure = match attempt.call(|records| self.handler.handle(records, raw)).await {
            Called::Succeeded => None,
            Called::Failed(failure) => Some(failure),
            Called::Dropped(ending) => return TransactionEnd::MustClose(ending),
        };
        if let Some(witness) = witness.filter(|_| !failure.as_ref().is_some_and(Failure::is_fatal))
        {
            match witness.judge(&self.connections.pool, connection.raw_mut()).await {
                ConnectionState::Sound => {}
                ConnectionState::BrokenAlone(error) => {
                    let failure = failure.unwrap_or_else(|| lost_connection(&error));
                    return TransactionEnd::MustClose(Ending::Failed(failure));
                }
                ConnectionState::BrokenWithOthers(error) => {
                    return TransactionEnd::MustClose(refused(error));
                }
            }
        }
        let ending = match failure {
            Some(failure) => Ending::Failed(failure),
            None => match self.commit(attempt, connection.raw_mut()).await {
                ControlFlow::Break(end) => return end,
                ControlFlow::Continue(ending) => ending,
            },
        };
        self.roll_back(connection, ending).await
    }

    async fn roll_back(
        &self,
        connection: &mut HandlerConnection<DB>,
        mut ending: Ending,
    ) -> TransactionEnd {
        if matches!(&ending, Ending::Failed(failure) if !failure.is_fatal())
            && connection.has_committed(&self.connections.pool).await
        {
            ending = Ending::Failed(ended_by_handler());
        }
        let (_, rolled_back) =
            self.end(connection.raw_mut(), statements::roll_back_handler::<DB>()).await;
        let is_clean = rolled_back.is_ok();
        let ending = match ending {
            Ending::Failed(failure) if !failure.is_fatal() => {
                classify_failure::<DB>(failure, rolled_back)
            }
            ending => ending,
        };
        if is_clean { TransactionEnd::Reusable(ending) } else { TransactionEnd::MustClose(ending) }
    }

    /// Commits the transaction. A cancelled commit would have an unknown result, so this is never
    /// cancelled. It returns `Continue` if the transaction must still be rolled back.
    async fn commit(
        &self,
        attempt: &TransactionScope<'_>,
        connection: &mut DB::Connection,
    ) -> ControlFlow<TransactionEnd, Ending> {
        let (sql, before_commit) =
            statements::commit_handler::<DB>(attempt.group(), attempt.markers());
        let (done, Err(error)) = self.end(connection, sql).await else {
            return ControlFlow::Break(TransactionEnd::Reusable(Ending::Committed));
        };
        let ending = match &error {
            Error::Database(sqlx::Error::Database(why)) => match done {
                0 if !DB::is_outage(&**why) => {
                    return ControlFlow::Continue(Ending::Failed(uncommittable::<DB>(&**why)));
                }
                _ if done < before_commit => return ControlFlow::Continue(refused(error)),
                _ if done == before_commit && DB::is_deferred_check(&**why) => {
                    Ending::Failed(error.into())
                }
                _ => Ending::InDoubt(error.into()),
            },
            Error::NotMigrated if done < before_commit => refused(error),
            _ => Ending::InDoubt(error.into()),
        };
        ControlFlow::Break(TransactionEnd::MustClose(ending))
    }

    /// Sends the message that ends the transaction, and counts its statements that succeed.
    async fn end(
        &self,
        connection: &mut DB::Connection,
        sql: String,
    ) -> (usize, Result<(), Error>) {
        let mut done = 0;
        let send = async {
            DB::refuse_commits(connection, false).await?;
            let mut results = DB::send(connection, sql);
            while let Some(result) = results.try_next().await? {
                done += usize::from(result.is_left());
            }
            Ok(())
        };
        let result = self.connections.pool.with_timeout(send).await;
        (done, result)
    }
}

fn refused(error: Error) -> Ending {
    Ending::Refused(error.into_failure())
}

/// Decides whether a handler's failure counts against its record or is an outage of the database,
/// given the result of the rollback.
fn classify_failure<DB: Dialect>(failure: Failure, rolled_back: Result<(), Error>) -> Ending {
    let own = failure.downcast_ref::<sqlx::Error>().and_then(sqlx::Error::as_database_error);
    let error = match rolled_back {
        // The rollback has shown that the connection is sound, and that the database takes writes.
        Ok(()) if own.is_some_and(DB::is_storage_failure) => {
            return Ending::Refused(failure.to_string().into());
        }
        Ok(()) => return Ending::Failed(failure),
        Err(error) => error,
    };
    match &error {
        Error::Database(sqlx::Error::Database(why)) if DB::is_ended_by_handler(&**why) => {
            Ending::Failed(uncommittable::<DB>(&**why))
        }
        // The rollback received the delayed error of a statement that the handler had sent.
        Error::Database(sqlx::Error::Database(why)) if !DB::is_outage(&**why) => {
            Ending::Failed(failure)
        }
        _ => refused(error),
    }
}

/// The failure of a handler whose transaction cannot commit.
fn uncommittable<DB: Dialect>(error: &dyn DatabaseError) -> Failure {
    if DB::is_ended_by_handler(error) {
        ended_by_handler()
    } else {
        format!("the handler returned Ok, but its transaction had failed or ended: {error}").into()
    }
}

fn ended_by_handler() -> Failure {
    Failure::fatal("the handler ended lowmark's transaction, and may have committed its writes")
}

/// The failure of a handler that returned `Ok` on a connection which only it has lost.
fn lost_connection(error: &Error) -> Failure {
    format!("the handler lost its connection, as after a pause of over the store's idle_timeout: {error}").into()
}
