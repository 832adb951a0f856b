//! Tells a record that breaks its own connection from an outage.
//!
//! A handler that pauses for longer than the idle timeout loses its connection, and so does one that
//! sends MySQL too large a value. From that connection alone, it looks as if the server had gone. So
//! the record's next transactions have a second, idle connection beside them. If that one outlives
//! the handler's, neither the server nor the network was the cause.

use std::collections::BTreeSet;

use lowmark::__transactional::Marker;
use parking_lot::Mutex;
use sqlx::{ConnectOptions, Connection};

use crate::Error;
use crate::dialect::Dialect;
use crate::pool::StorePool;

/// A record that is given up stays in the set, so its size needs a limit. One that is dropped too
/// early only costs another transaction.
const MOST_SUSPECTS: usize = 4096;

/// The records whose transactions have lost a connection: their partitions' ids, and their offsets.
#[derive(Default)]
pub(crate) struct Suspects(Mutex<BTreeSet<(i64, i64)>>);

impl Suspects {
    pub(crate) fn add(&self, markers: &[Marker]) {
        let mut suspects = self.0.lock();
        for record in records(markers) {
            if suspects.len() >= MOST_SUSPECTS {
                suspects.pop_first();
            }
            suspects.insert(record);
        }
    }

    pub(crate) fn has_any(&self, markers: &[Marker]) -> bool {
        let suspects = self.0.lock();
        !suspects.is_empty() && records(markers).any(|record| suspects.contains(&record))
    }

    pub(crate) fn remove(&self, markers: &[Marker]) {
        let mut suspects = self.0.lock();
        records(markers).for_each(|record| _ = suspects.remove(&record));
    }
}

fn records(markers: &[Marker]) -> impl Iterator<Item = (i64, i64)> {
    markers.iter().flat_map(|it| (it.span.start..it.span.end).map(|offset| (it.lease.id, offset)))
}

/// The idle connection. It is not from the pool, which may have none to spare.
pub(crate) struct Witness<DB: Dialect>(DB::Connection);

/// What became of a handler's connection.
pub(crate) enum ConnectionState {
    Sound,
    BrokenAlone(Error),
    BrokenWithOthers(Error),
}

impl<DB: Dialect> Witness<DB> {
    pub(crate) async fn connect(pool: &StorePool<DB>) -> Option<Self> {
        pool.with_timeout(pool.pool.connect_options().connect()).await.ok().map(Self)
    }

    /// Call it before a COMMIT is sent, so that a broken connection has surely committed nothing.
    pub(crate) async fn judge(
        mut self,
        pool: &StorePool<DB>,
        handlers: &mut DB::Connection,
    ) -> ConnectionState {
        let mut answer = pool.with_timeout(handlers.ping()).await;
        // It may be the delayed error of one of the handler's statements.
        if let Err(first @ Error::Database(sqlx::Error::Database(_))) = answer {
            answer = pool.with_timeout(handlers.ping()).await.map_err(|_| first);
        }
        let state = match answer {
            Ok(()) => ConnectionState::Sound,
            Err(error) => match pool.with_timeout(self.0.ping()).await {
                Ok(()) => ConnectionState::BrokenAlone(error),
                Err(_) => return ConnectionState::BrokenWithOthers(error),
            },
        };
        // It has served its purpose, whether or not the server hears of its end.
        let _ = pool.with_timeout(self.0.close()).await;
        state
    }
}
