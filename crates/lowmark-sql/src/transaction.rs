//! One transaction of the user's handler, and who is to blame if it fails.

use std::ops::ControlFlow;

use futures::TryStreamExt;
use lowmark::__transactional::{Called, Ending, Transactor, TransactionScope};
use lowmark::Failure;
use sqlx::error::DatabaseError;

use crate::dialect::Dialect;
use crate::loan::Lender;
use crate::{Error, SqlBatchHandler, statements};

pub(crate) struct Transactions<DB: Dialect, H> {
    pub(crate) lender: Lender<DB>,
    pub(crate) handler: H,
}

/// How a transaction ended, and whether its connection may be used again.
enum Connected {
    Yes(Ending),
    No(Ending),
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> Transactor for Transactions<DB, H> {
    async fn transact(&self, turn: TransactionScope<'_>) -> Ending {
        let begin = async {
            let turn_to_write = self.lender.sessions.turn_to_write().await;
            self.lender.lend().await.map(|loan| (turn_to_write, loan))
        };
        let (_turn_to_write, mut loan) = match turn.unless_aborted(begin).await {
            Some(Ok(begun)) => begun,
            Some(Err(error)) => return refused(error),
            None => return Ending::Aborted,
        };
        match self.run(turn, loan.connection()).await {
            Connected::Yes(Ending::Committed) => {
                self.lender.pass_on(loan);
                Ending::Committed
            }
            Connected::Yes(ending) => {
                loan.release();
                ending
            }
            Connected::No(ending) => ending,
        }
    }
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> Transactions<DB, H> {
    async fn run(&self, mut turn: TransactionScope<'_>, connection: &mut DB::Connection) -> Connected {
        let ending = match turn.call(|records| self.handler.handle(records, connection)).await {
            Called::Succeeded => match self.commit(&turn, connection).await {
                ControlFlow::Break(over) => return over,
                ControlFlow::Continue(ending) => ending,
            },
            Called::Failed(failure) => Ending::Failed(failure),
            Called::Dropped(ending) => return Connected::No(ending),
        };
        let (_, undone) = self.end(connection, statements::roll_back_handler::<DB>()).await;
        let is_clean = undone.is_ok();
        let ending = match ending {
            Ending::Failed(failure) if !failure.is_fatal() => blame::<DB>(failure, undone),
            ending => ending,
        };
        if is_clean { Connected::Yes(ending) } else { Connected::No(ending) }
    }

    /// It is not cancelled, because then nobody would know its result. It continues if the
    /// transaction is still to be rolled back.
    async fn commit(
        &self,
        turn: &TransactionScope<'_>,
        connection: &mut DB::Connection,
    ) -> ControlFlow<Connected, Ending> {
        let (sql, before_commit) = statements::commit_handler::<DB>(turn.group(), turn.markers());
        let (done, Err(error)) = self.end(connection, sql).await else {
            return ControlFlow::Break(Connected::Yes(Ending::Committed));
        };
        let ending = match &error {
            Error::Database(sqlx::Error::Database(why)) => match done {
                0 if !DB::is_outage(&**why) => {
                    return ControlFlow::Continue(Ending::Failed(spoiled::<DB>(&**why)));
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
        ControlFlow::Break(Connected::No(ending))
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
            let mut steps = DB::send(connection, sql);
            while let Some(step) = steps.try_next().await? {
                done += usize::from(step.is_left());
            }
            Ok(())
        };
        let result = self.lender.sessions.in_time(send).await;
        (done, result)
    }
}

fn refused(error: Error) -> Ending {
    Ending::Refused(error.into_failure())
}

/// Who is to blame for a handler's failure, given how its rollback went.
fn blame<DB: Dialect>(failure: Failure, undone: Result<(), Error>) -> Ending {
    let own = failure.downcast_ref::<sqlx::Error>().and_then(sqlx::Error::as_database_error);
    let error = match undone {
        Ok(()) if own.is_some_and(DB::is_outage) => {
            return Ending::Refused(failure.to_string().into());
        }
        Ok(()) => return Ending::Failed(failure),
        Err(error) => error,
    };
    match &error {
        Error::Database(sqlx::Error::Database(why)) if DB::is_ended_by_handler(&**why) => {
            Ending::Failed(spoiled::<DB>(&**why))
        }
        // It is the late error of something that the handler had sent.
        Error::Database(sqlx::Error::Database(why)) if !DB::is_outage(&**why) => {
            Ending::Failed(failure)
        }
        _ => refused(error),
    }
}

/// The failure of a handler whose transaction cannot commit.
fn spoiled<DB: Dialect>(error: &dyn DatabaseError) -> Failure {
    if DB::is_ended_by_handler(error) {
        Failure::fatal("the handler ended lowmark's transaction, and may have committed its writes")
    } else {
        format!("the handler returned Ok, but its transaction had failed or ended: {error}").into()
    }
}
