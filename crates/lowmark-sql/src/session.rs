//! Using a connection, and giving it back as it was.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::Pool;
use sqlx::pool::PoolConnection;
use tokio::sync::{Mutex, MutexGuard};

use crate::Error;
use crate::dialect::Dialect;

#[derive(Debug)]
pub(crate) struct Sessions<DB: Dialect> {
    pub(crate) pool: Pool<DB>,
    pub(crate) idle_timeout: Duration,
    /// The queue for a database with one writer, whose own way is to sleep and try again.
    writer: Arc<Mutex<()>>,
}

/// A connection. Unless it is [released](Self::release) it is closed, because it may be in the
/// middle of a statement or a transaction, or have the store's settings.
pub(crate) struct Session<DB: Dialect>(Option<PoolConnection<DB>>);

impl<DB: Dialect> Sessions<DB> {
    pub(crate) fn new(pool: Pool<DB>, idle_timeout: Duration) -> Self {
        Self { pool, idle_timeout, writer: Arc::default() }
    }

    /// Waits until a transaction may write. It must be over before the guard is dropped.
    pub(crate) async fn turn_to_write(&self) -> Option<MutexGuard<'_, ()>> {
        if DB::HAS_ONE_WRITER { Some(self.writer.lock().await) } else { None }
    }

    pub(crate) async fn open(&self) -> Result<Session<DB>, Error> {
        Ok(Session(Some(self.pool.acquire().await?)))
    }

    pub(crate) async fn write(&self, sql: String) -> Result<(), Error> {
        let _turn = self.turn_to_write().await;
        self.send_alone(sql).await.map(drop)
    }

    pub(crate) async fn read(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        self.send_alone(sql + DB::AFTER_READ).await
    }

    /// Sends one message, and returns its rows.
    pub(crate) async fn send(
        &self,
        connection: &mut DB::Connection,
        sql: String,
    ) -> Result<Vec<DB::Row>, Error> {
        let steps = DB::send(connection, sql);
        let rows = steps.try_filter_map(|step| std::future::ready(Ok(step.right())));
        self.in_time(rows.try_collect()).await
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

    async fn send_alone(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        let mut session = self.open().await?;
        let rows = self.send(session.connection(), sql).await?;
        session.release();
        Ok(rows)
    }
}

impl<DB: Dialect> Clone for Sessions<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), writer: self.writer.clone(), ..*self }
    }
}

impl<DB: Dialect> Session<DB> {
    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        self.0.as_mut().expect("only the session's end takes its connection")
    }

    pub(crate) fn release(mut self) {
        self.0 = None;
    }
}

impl<DB: Dialect> Drop for Session<DB> {
    fn drop(&mut self) {
        if let Some(connection) = &mut self.0 {
            connection.close_on_drop();
        }
    }
}
