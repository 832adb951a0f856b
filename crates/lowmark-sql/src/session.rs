//! Using a connection, and giving it back as it was.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::Pool;
use tokio::sync::{Mutex, MutexGuard};

use crate::Error;
use crate::dialect::Dialect;
use crate::loan::{Lender, Loan};

#[derive(Debug)]
pub(crate) struct Sessions<DB: Dialect> {
    pub(crate) lender: Arc<Lender<DB>>,
    pub(crate) idle_timeout: Duration,
    /// The queue for a database with one writer, whose own way is to sleep and try again.
    writer: Arc<Mutex<()>>,
}

/// A connection. Unless it is [released](Self::release) it is closed, because it may be in the
/// middle of a statement or a transaction, or have the store's settings.
pub(crate) struct Session<'a, DB: Dialect> {
    loan: Option<Loan<DB>>,
    _turn: Option<MutexGuard<'a, ()>>,
}

impl<DB: Dialect> Sessions<DB> {
    pub(crate) fn new(pool: Pool<DB>, idle_timeout: Duration) -> Self {
        Self { lender: Arc::new(Lender::new(pool)), idle_timeout, writer: Arc::default() }
    }

    pub(crate) async fn open(&self, writes: bool) -> Result<Session<'_, DB>, Error> {
        let _turn =
            if writes && DB::HAS_ONE_WRITER { Some(self.writer.lock().await) } else { None };
        Ok(Session { loan: Some(self.lender.lend().await?), _turn })
    }

    pub(crate) async fn write(&self, sql: String) -> Result<(), Error> {
        self.send(sql, true).await.map(drop)
    }

    pub(crate) async fn read(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        self.send(sql + DB::AFTER_READ, false).await
    }

    /// Gives up on the database after the idle timeout.
    pub(crate) async fn in_time<T>(
        &self,
        call: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T, Error> {
        match tokio::time::timeout(self.idle_timeout, call).await {
            Ok(Err(sqlx::Error::Database(error))) if DB::is_missing_table(&*error) => {
                Err(Error::NotMigrated)
            }
            Ok(result) => Ok(result?),
            Err(_) => Err(Error::TimedOut(self.idle_timeout)),
        }
    }

    async fn send(&self, sql: String, writes: bool) -> Result<Vec<DB::Row>, Error> {
        let mut session = self.open(writes).await?;
        let steps = DB::send(session.connection(), sql);
        let rows = steps.try_filter_map(|step| std::future::ready(Ok(step.right())));
        let rows = self.in_time(rows.try_collect()).await?;
        session.release();
        Ok(rows)
    }
}

impl<DB: Dialect> Clone for Sessions<DB> {
    fn clone(&self) -> Self {
        Self { lender: self.lender.clone(), writer: self.writer.clone(), ..*self }
    }
}

impl<DB: Dialect> Session<'_, DB> {
    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        &mut self.loan.as_mut().expect("only the session's end takes its loan").connection
    }

    pub(crate) fn release(mut self) {
        self.loan = None;
    }

    /// Releases it to the next session, if one comes soon.
    pub(crate) fn pass_on(mut self, lender: &Lender<DB>) {
        self.loan.take().into_iter().for_each(|loan| lender.pass_on(loan));
    }
}

impl<DB: Dialect> Drop for Session<'_, DB> {
    fn drop(&mut self) {
        if let Some(loan) = &mut self.loan {
            loan.connection.close_on_drop();
        }
    }
}
