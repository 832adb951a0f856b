//! What differs between the databases.

use std::time::Duration;

use futures::stream::BoxStream;
use sqlx::error::{DatabaseError, ErrorKind};
use sqlx::{Database, Either};

/// A database that the store runs on: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`.
///
/// It is sealed, and its supertrait's items are internal.
pub trait SqlDatabase: Dialect {}

impl<DB: Dialect> SqlDatabase for DB {}

/// One item of a reply: the end of a statement, or one of its rows.
pub(crate) type ReplyItem<DB> = Either<<DB as Database>::QueryResult, <DB as Database>::Row>;

/// How a transaction holds its group's lock.
#[derive(Clone, Copy)]
pub enum GroupLockMode {
    /// For writing under existing leases.
    Shared,
    /// For ending leases.
    Exclusive,
}

/// Each piece of SQL here is whole statements, unless it says otherwise.
pub trait Dialect: Database {
    /// The script of each schema version, from 1.
    const MIGRATIONS: &'static [&'static str];
    /// A query for one row of two texts, for [`check_server`](Self::check_server).
    const DESCRIBE_SERVER: &'static str;
    /// Whether only one transaction can write at a time.
    const HAS_ONE_WRITER: bool = false;
    /// Begins a transaction in which each statement sees all that was committed before it.
    const BEGIN: &'static str;
    /// Is sent after a query that runs outside a transaction.
    const AFTER_READ: &'static str = "";
    /// Undoes what a handler wrote, and leaves a transaction open. It also works if the database
    /// has already rolled back.
    const UNDO: &'static str;
    /// A query whose second column changes whenever the server rolls back some of the session's work.
    /// It is for a database on which a missing savepoint can mean a rollback as well as a commit.
    const COUNT_ROLLBACKS: Option<&'static str> = None;
    /// Whether a handler's commit also begins the next handler's transaction.
    const CHAINS_TRANSACTIONS: bool = false;
    /// Is sent after the last handler's transaction on a connection. sqlx does not know that the
    /// transaction has ended, and sends a ROLLBACK of its own next (`Drop` in sqlx-core's
    /// `src/transaction.rs`).
    const AFTER_HANDLERS: &'static str;
    /// The clauses after the table and at the end of the query that checks leases for markers.
    const AROUND_FENCE: (&'static str, &'static str) = ("", "");
    /// The words before and after the body of an INSERT that leaves out the rows which exist.
    const AROUND_INSERT: (&'static str, &'static str) = ("INSERT", "ON CONFLICT DO NOTHING");

    /// The script that follows a version, made safe to run from several processes at once.
    fn migration(from: usize) -> String;

    /// Judges the server's version, and a setting. The error names the server, and says what it lacks.
    fn check_server(version: &str, setting: Option<&str>) -> Result<(), String>;

    /// Begins a handler's transaction, which the server ends if the client is silent for `idle`.
    fn begin_handler(idle: Duration) -> String;

    /// Takes a group's lock until the transaction ends: one statement, or none.
    fn lock(_group: &str, _lock: GroupLockMode) -> Option<String> {
        None
    }

    /// Returns an SQL expression for a string, which means the same under every setting of the
    /// server.
    fn text(text: &str) -> String;

    /// Whether an error says that a table does not exist.
    fn is_missing_table(error: &dyn DatabaseError) -> bool;

    /// Whether an error says that the database takes no writes from anyone, or is going down.
    fn is_outage(error: &dyn DatabaseError) -> bool;

    /// Whether an error says that the user lacks a privilege.
    fn is_denied(error: &dyn DatabaseError) -> bool;

    /// Whether an error says that a migration's script was rolled back to end a deadlock.
    fn is_deadlock(_error: &dyn DatabaseError) -> bool {
        false
    }

    /// Whether an error says that the disk is full or broken. The other codes of an outage can also
    /// come from a handler's own mistake.
    fn is_storage_failure(error: &dyn DatabaseError) -> bool;

    /// Whether a COMMIT was refused for what the handler wrote, and so has surely rolled back.
    fn is_deferred_check(error: &dyn DatabaseError) -> bool {
        error.kind() != ErrorKind::Other
    }

    /// Whether an error about the savepoint says that the handler may have committed by itself.
    fn is_ended_by_handler(_error: &dyn DatabaseError) -> bool {
        false
    }

    /// Whether an error says that a savepoint does not exist. Only a database with
    /// [`COUNT_ROLLBACKS`](Self::COUNT_ROLLBACKS) is asked.
    fn is_missing_savepoint(_error: &dyn DatabaseError) -> bool {
        false
    }

    /// Turns every commit into a rollback, or stops doing so, if the database can.
    fn refuse_commits(
        _connection: &mut Self::Connection,
        _refuse: bool,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Sends statements as one message.
    fn send(
        connection: &mut Self::Connection,
        sql: String,
    ) -> BoxStream<'_, sqlx::Result<ReplyItem<Self>>>;

    /// Reads a column of integers.
    fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;

    /// Reads a column of text.
    fn string(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>>;
}

/// The numbers at the start of a version, such as those of `8.0.16-log`.
#[cfg(any(feature = "mysql", feature = "postgres"))]
fn version_numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok()).collect()
}

/// Implements the methods whose code is the same for each database. sqlx has their traits only for
/// each concrete database, so they cannot be default methods.
#[allow(unused_macros, reason = "a build may have no database")]
macro_rules! common_methods {
    () => {
        fn send(
            connection: &mut Self::Connection,
            sql: String,
        ) -> futures::stream::BoxStream<'_, sqlx::Result<super::ReplyItem<Self>>> {
            // `statements` puts only numbers and `Self::text` into its SQL.
            sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).fetch_many(connection)
        }

        fn integer(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
            sqlx::Row::try_get(row, column)
        }

        fn string(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>> {
            sqlx::Row::try_get_unchecked(row, column)
        }
    };
}

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
