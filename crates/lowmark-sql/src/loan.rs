//! Keeping a connection from one handler's transaction to the next.
//!
//! The pool pings a connection when it lends it and when it gets it back, and sqlx ends its
//! `Transaction` with a message of its own. A loan pays those three round trips, and the session's
//! settings, once for many records.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ouroboros::self_referencing;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Connection, Transaction};

use crate::dialect::Dialect;
use crate::session::{Session, Sessions};
use crate::{Error, statements};

/// After this a connection is not passed on, so that the pool's other users get their turn.
const LONGEST_LOAN: Duration = Duration::from_millis(100);
/// How long a connection waits for the next transaction.
const LINGER: Duration = Duration::from_millis(2);

/// A session for handlers. Dropping it closes the connection.
#[self_referencing]
pub(crate) struct Loan<DB: Dialect> {
    since: Instant,
    session: Session<DB>,
    /// It spans all of the loan's transactions, so that a handler's own `begin` makes a savepoint.
    #[borrows(mut session)]
    #[not_covariant]
    transaction: Transaction<'this, DB>,
}

type Offer<DB> = Mutex<Option<Loan<DB>>>;

pub(crate) struct Lender<DB: Dialect> {
    pub(crate) sessions: Sessions<DB>,
    /// Tasks own the offers, because sqlx panics if a connection outlives the runtime.
    offers: Mutex<Vec<Weak<Offer<DB>>>>,
}

impl<DB: Dialect> Loan<DB> {
    pub(crate) fn connection(&mut self) -> &mut DB::Connection {
        self.with_transaction_mut(|transaction| &mut **transaction)
    }

    /// Gives the connection back to the pool. It has had [`Dialect::AFTER_HANDLERS`].
    pub(crate) fn release(self) {
        self.into_heads().session.release();
    }
}

impl<DB: Dialect> Lender<DB> {
    pub(crate) fn new(sessions: Sessions<DB>) -> Self {
        Self { sessions, offers: Mutex::default() }
    }

    /// A loan in which a handler's transaction has begun.
    pub(crate) async fn lend(&self) -> Result<Loan<DB>, Error> {
        let sessions = &self.sessions;
        let begin = || statements::begin_handler::<DB>(sessions.idle_timeout);
        let mut loan = match self.take_offer() {
            Some(loan) if DB::CHAINS => loan,
            Some(mut loan) => {
                sessions.send(loan.connection(), begin()).await?;
                loan
            }
            None => {
                let (session, sql) = (sessions.open().await?, AssertSqlSafe(begin()));
                let loan = Loan::try_new_async_send(Instant::now(), session, |session| {
                    Box::pin(session.connection().begin_with(sql))
                });
                sessions.in_time(loan).await?
            }
        };
        sessions.in_time(DB::refuse_commits(loan.connection(), true)).await?;
        Ok(loan)
    }

    /// Offers a loan whose transaction has committed to the next one, and else gives it back.
    pub(crate) fn pass_on(&self, loan: Loan<DB>) {
        let is_over = loan.borrow_since().elapsed() >= LONGEST_LOAN;
        let (offer, sessions) = (Arc::new(Mutex::new(Some(loan))), self.sessions.clone());
        if !is_over {
            self.offers.lock().push(Arc::downgrade(&offer));
        }
        tokio::spawn(async move {
            if !is_over {
                tokio::time::sleep(LINGER).await;
            }
            let Some(mut loan) = offer.lock().take() else { return };
            if sessions.send(loan.connection(), DB::AFTER_HANDLERS.to_owned()).await.is_ok() {
                loan.release();
            }
        });
    }

    fn take_offer(&self) -> Option<Loan<DB>> {
        let mut offers = self.offers.lock();
        std::iter::from_fn(|| offers.pop()).find_map(|offer| offer.upgrade()?.lock().take())
    }
}
