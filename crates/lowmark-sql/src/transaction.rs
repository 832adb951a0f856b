//! One transaction of the user's handler, and who is to blame if it fails.

use futures::TryStreamExt;
use lowmark::__transactional::{Called, Ending, Transactor, Turn};
use lowmark::Failure;
use sqlx::error::{DatabaseError, ErrorKind};
use sqlx::{AssertSqlSafe, Connection};

use crate::dialect::Dialect;
use crate::session::Sessions;
use crate::{Error, SqlBatchHandler, statements};

pub(crate) struct Transactions<DB: Dialect, H> {
    pub(crate) sessions: Sessions<DB>,
    pub(crate) handler: H,
}

/// How a transaction ended, and whether its connection may be used again.
enum Connected {
    Yes(Ending),
    No(Ending),
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> Transactor for Transactions<DB, H> {
    async fn transact(&self, turn: Turn<'_>) -> Ending {
        let mut session = match turn.unless_aborted(self.sessions.open(true)).await {
            Some(Ok(session)) => session,
            Some(Err(error)) => return refused(error),
            None => return Ending::Aborted,
        };
        match self.run(turn, &mut session.connection).await {
            Connected::Yes(ending) => {
                session.release();
                ending
            }
            Connected::No(ending) => ending,
        }
    }
}

impl<DB: Dialect, H: SqlBatchHandler<DB>> Transactions<DB, H> {
    async fn run(&self, mut turn: Turn<'_>, connection: &mut DB::Connection) -> Connected {
        // Begun through sqlx, so that the handler's own `begin` makes a savepoint.
        let begin = self.sessions.in_time(async {
            let sql = statements::begin_handler::<DB>(self.sessions.idle_timeout);
            let mut transaction = connection.begin_with(AssertSqlSafe(sql)).await?;
            DB::refuse_commits(&mut transaction, true).await.map(|()| transaction)
        });
        let mut transaction = match turn.unless_aborted(begin).await {
            Some(Ok(transaction)) => transaction,
            Some(Err(error)) => return Connected::No(refused(error)),
            None => return Connected::No(Ending::Aborted),
        };
        let connection = &mut *transaction;
        let ending = match turn.call(|records| self.handler.handle(records, connection)).await {
            Called::Succeeded => match self.commit(&turn, connection).await {
                Ending::Committed => return Connected::Yes(Ending::Committed),
                ending @ Ending::InDoubt(_) => return Connected::No(ending),
                ending => ending,
            },
            Called::Failed(failure) => Ending::Failed(failure),
            Called::Dropped(ending) => return Connected::No(ending),
        };
        match (self.end(connection, statements::roll_back_handler::<DB>()).await.1, ending) {
            (Ok(()), ending) => Connected::Yes(ending),
            (Err(_), Ending::Failed(failure)) if failure.is_fatal() => {
                Connected::No(Ending::Failed(failure))
            }
            // The connection broke under the handler.
            (Err(error), Ending::Failed(_)) => Connected::No(refused(error)),
            (Err(_), ending) => Connected::No(ending),
        }
    }

    /// It is not cancelled, because then nobody would know its result.
    async fn commit(&self, turn: &Turn<'_>, connection: &mut DB::Connection) -> Ending {
        let (sql, before_commit) = statements::commit_handler::<DB>(turn.group(), turn.markers());
        let (done, Err(error)) = self.end(connection, sql).await else { return Ending::Committed };
        match &error {
            Error::Database(sqlx::Error::Database(refusal)) => match done {
                0 => Ending::Failed(spoiled::<DB>(&**refusal)),
                _ if done < before_commit => refused(error),
                _ if done == before_commit && is_deferred_check(&**refusal) => {
                    Ending::Failed(error.into())
                }
                _ => Ending::InDoubt(error.into()),
            },
            Error::NotMigrated => refused(error),
            _ => Ending::InDoubt(error.into()),
        }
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
        let result = self.sessions.in_time(send).await;
        (done, result)
    }
}

fn refused(error: Error) -> Ending {
    Ending::Refused(error.into_failure())
}

/// The failure of a handler that returned `Ok` from a transaction that cannot commit.
fn spoiled<DB: Dialect>(error: &dyn DatabaseError) -> Failure {
    if DB::is_ended_by_handler(error) {
        Failure::fatal("the handler ended lowmark's transaction, and may have committed its writes")
    } else {
        format!("the handler returned Ok, but its transaction had failed or ended: {error}").into()
    }
}

/// Whether a COMMIT was refused for what the handler wrote: by a constraint, or a trigger's RAISE.
fn is_deferred_check(error: &dyn DatabaseError) -> bool {
    error.kind() != ErrorKind::Other || error.code().is_some_and(|code| code.starts_with("P0"))
}
