//! Reuses a connection from one handler's transaction to the next, without returning it to the
//! pool.
//!
//! sqlx's pool pings a connection when it is acquired and when it is released (sqlx-core's
//! `src/pool/inner.rs` and `src/pool/connection.rs`), and sqlx ends its `Transaction` with a
//! message of its own (`src/transaction.rs`). With reuse, many records share those three round
//! trips and the setup of the session's settings.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ouroboros::self_referencing;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Connection, Transaction};

use crate::dialect::Dialect;
use crate::pool::{ConnectionGuard, StorePool};
use crate::{Error, statements};

/// A connection is reused for at most this long, so that the pool's other users also get one.
const MAX_REUSE: Duration = Duration::from_millis(100);
/// How long an idle connection is kept for the next transaction before it returns to the pool.
const LINGER: Duration = Duration::from_millis(2);

/// A connection that is set up for handlers' transactions. Dropping it closes the connection.
#[self_referencing]
pub(crate) struct HandlerConnection<DB: Dialect> {
    acquired_at: Instant,
    /// The session's [count of rollbacks](Dialect::COUNT_ROLLBACKS) at that time.
    rollbacks: Option<String>,
    guard: ConnectionGuard<DB>,
    /// sqlx makes a savepoint for a handler's own `begin` only if it knows of an open transaction.
    /// So this one stays open across all the handlers' transactions on the connection.
    #[borrows(mut guard)]
    #[not_covariant]
    transaction: Transaction<'this, DB>,
}

/// An idle connection, until the next transaction or the task that releases it takes it.
type IdleConnection<DB> = Mutex<Option<HandlerConnection<DB>>>;

pub(crate) struct ConnectionCache<DB: Dialect> {
    pub(crate) pool: StorePool<DB>,
    /// The idle connections. Dropping a pooled connection spawns a task, which panics once the
    /// runtime is gone (sqlx-core's `src/pool/connection.rs`). So a task owns each one, and this
    /// list has only weak references.
    idle: Mutex<Vec<Weak<IdleConnection<DB>>>>,
}

impl<DB: Dialect> HandlerConnection<DB> {
    pub(crate) fn raw_mut(&mut self) -> &mut DB::Connection {
        self.with_transaction_mut(|transaction| &mut **transaction)
    }

    /// Whether the handler's transaction is gone although the server has rolled nothing back, so that
    /// the handler must have committed it. Call it only before a rollback.
    pub(crate) async fn has_committed(&mut self, pool: &StorePool<DB>) -> bool {
        let Some(before) = self.borrow_rollbacks().clone() else { return false };
        let released =
            pool.send(self.raw_mut(), statements::RELEASE_SAVEPOINT.to_owned()).await.map(drop);
        matches!(released, Err(Error::Database(sqlx::Error::Database(why))) if DB::is_missing_savepoint(&*why))
            && count_rollbacks(pool, self.raw_mut()).await.is_ok_and(|now| now == Some(before))
    }

    /// Returns the connection to the pool. The caller must have sent [`Dialect::AFTER_HANDLERS`].
    pub(crate) fn release(self) {
        self.into_heads().guard.release();
    }
}

impl<DB: Dialect> ConnectionCache<DB> {
    pub(crate) fn new(pool: StorePool<DB>) -> Self {
        Self { pool, idle: Mutex::default() }
    }

    /// Returns a connection on which a handler's transaction has begun.
    pub(crate) async fn begin_transaction(&self) -> Result<HandlerConnection<DB>, Error> {
        let pool = &self.pool;
        let begin = || statements::begin_handler::<DB>(pool.idle_timeout);
        let mut connection = match self.take_idle() {
            Some(connection) if DB::CHAINS_TRANSACTIONS => connection,
            Some(mut connection) => {
                pool.send(connection.raw_mut(), begin()).await?;
                connection
            }
            None => {
                let (mut guard, sql) = (pool.acquire().await?, AssertSqlSafe(begin()));
                let rollbacks = count_rollbacks(pool, guard.connection()).await?;
                let connection = HandlerConnection::try_new_async_send(
                    Instant::now(),
                    rollbacks,
                    guard,
                    |guard| Box::pin(guard.connection().begin_with(sql)),
                );
                pool.with_timeout(connection).await?
            }
        };
        pool.with_timeout(DB::refuse_commits(connection.raw_mut(), true)).await?;
        Ok(connection)
    }

    /// Keeps a connection whose transaction has committed for the next transaction. If none takes
    /// it in time, or it has been reused for too long, it returns to the pool.
    pub(crate) fn keep_for_reuse(&self, connection: HandlerConnection<DB>) {
        let is_expired = connection.borrow_acquired_at().elapsed() >= MAX_REUSE;
        let (entry, pool) = (Arc::new(Mutex::new(Some(connection))), self.pool.clone());
        if !is_expired {
            self.idle.lock().push(Arc::downgrade(&entry));
        }
        tokio::spawn(async move {
            if !is_expired {
                tokio::time::sleep(LINGER).await;
            }
            let Some(mut connection) = entry.lock().take() else { return };
            if pool.send(connection.raw_mut(), DB::AFTER_HANDLERS.to_owned()).await.is_ok() {
                connection.release();
            }
        });
    }

    fn take_idle(&self) -> Option<HandlerConnection<DB>> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| idle.pop()).find_map(|entry| entry.upgrade()?.lock().take())
    }
}

async fn count_rollbacks<DB: Dialect>(
    pool: &StorePool<DB>,
    connection: &mut DB::Connection,
) -> Result<Option<String>, Error> {
    let Some(query) = DB::COUNT_ROLLBACKS else { return Ok(None) };
    let rows = pool.send(connection, query.to_owned()).await?;
    Ok(rows.first().map(|row| DB::string(row, 1)).transpose()?.flatten())
}
