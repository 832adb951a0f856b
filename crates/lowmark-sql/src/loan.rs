//! Borrowing connections from the user's pool.
//!
//! The pool pings a connection when it lends it and when it gets it back, which would be two of a
//! record's five round trips. So a transaction passes its connection on to the next one.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool};

/// After this a connection is not passed on, so that the pool's other users get their turn.
const LONGEST_LOAN: Duration = Duration::from_millis(100);
/// How long a connection waits for the next transaction.
const LINGER: Duration = Duration::from_millis(2);

/// A connection, which goes back to the pool when this is dropped.
#[derive(Debug)]
pub(crate) struct Loan<DB: Database> {
    pub(crate) connection: PoolConnection<DB>,
    since: Instant,
}

type Offer<DB> = Mutex<Option<Loan<DB>>>;

#[derive(Debug)]
pub(crate) struct Lender<DB: Database> {
    pub(crate) pool: Pool<DB>,
    /// Tasks own the offers, because sqlx panics if a connection outlives the runtime.
    offers: Mutex<Vec<Weak<Offer<DB>>>>,
}

impl<DB: Database> Lender<DB> {
    pub(crate) fn new(pool: Pool<DB>) -> Self {
        Self { pool, offers: Mutex::default() }
    }

    pub(crate) async fn lend(&self) -> sqlx::Result<Loan<DB>> {
        match self.take_offer() {
            Some(loan) => Ok(loan),
            None => Ok(Loan { connection: self.pool.acquire().await?, since: Instant::now() }),
        }
    }

    pub(crate) fn pass_on(&self, loan: Loan<DB>) {
        if loan.since.elapsed() < LONGEST_LOAN {
            let offer = Arc::new(Mutex::new(Some(loan)));
            self.offers.lock().push(Arc::downgrade(&offer));
            tokio::spawn(async move {
                tokio::time::sleep(LINGER).await;
                drop(offer);
            });
        }
    }

    fn take_offer(&self) -> Option<Loan<DB>> {
        let mut offers = self.offers.lock();
        std::iter::from_fn(|| offers.pop()).find_map(|offer| offer.upgrade()?.lock().take())
    }
}
