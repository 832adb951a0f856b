//! Sends the store's statements on the user's pool, and returns only clean connections to it.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::Pool;
use sqlx::pool::PoolConnection;
use tokio::sync::{Mutex, MutexGuard};

use crate::Error;
use crate::dialect::Dialect;

#[derive(Debug)]
pub(crate) struct StorePool<DB: Dialect> {
    pub(crate) pool: Pool<DB>,
    pub(crate) idle_timeout: Duration,
    /// Queues the writers of a database that allows only one. SQLite's own busy handler would make
    /// them sleep and retry.
    writer: Arc<Mutex<()>>,
}

/// A connection from the pool. A dropped one may be in the middle of a statement or a transaction,
/// or still have the store's settings. So it is closed unless it is [released](Self::release).
pub(crate) struct ConnectionGuard<DB: Dialect>(Option<PoolConnection<DB>>);

impl<DB: Dialect> StorePool<DB> {
    pub(crate) fn new(pool: Pool<DB>, idle_timeout: Duration) -> Self {
        Self { pool, idle_timeout, writer: Arc::default() }
    }

    /// Waits until a transaction may write. The transaction must end before the guard is dropped.
    pub(crate) async fn lock_for_writing(&self) -> Option<MutexGuard<'_, ()>> {
        if DB::HAS_ONE_WRITER { Some(self.writer.lock().await) } else { None }
    }

    pub(crate) async fn acquire(&self) -> Result<ConnectionGuard<DB>, Error> {
        Ok(ConnectionGuard(Some(self.pool.acquire().await?)))
    }

    pub(crate) async fn write(&self, sql: String) -> Result<(), Error> {
        self.write_and_read(sql).await.map(drop)
    }

    pub(crate) async fn write_and_read(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        let _write_lock = self.lock_for_writing().await;
        self.acquire_and_send(sql).await
    }

    pub(crate) async fn read(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        self.acquire_and_send(sql + DB::AFTER_READ).await
    }

    /// Sends one message, and returns its rows.
    pub(crate) async fn send(
        &self,
        connection: &mut DB::Connection,
        sql: String,
    ) -> Result<Vec<DB::Row>, Error> {
        let results = DB::send(connection, sql);
        let rows = results.try_filter_map(|step| std::future::ready(Ok(step.right())));
        self.with_timeout(rows.try_collect()).await
    }

    /// Runs a call to the database, and gives up after the idle timeout.
    pub(crate) async fn with_timeout<T>(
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

    async fn acquire_and_send(&self, sql: String) -> Result<Vec<DB::Row>, Error> {
        let mut guard = self.acquire().await?;
        let rows = self.send(guard.connection(), sql).await?;
        guard.release();
        Ok(rows)
    }
}

impl<DB: Dialect> Clone for StorePool<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), writer: self.writer.clone(), ..*self }
    }
}

impl<DB: Dialect> ConnectionGuard<DB> {
    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        self.0.as_mut().expect("only `release` takes the connection")
    }

    pub(crate) fn release(mut self) {
        self.0 = None;
    }
}

impl<DB: Dialect> Drop for ConnectionGuard<DB> {
    fn drop(&mut self) {
        if let Some(connection) = &mut self.0 {
            connection.close_on_drop();
        }
    }
}
