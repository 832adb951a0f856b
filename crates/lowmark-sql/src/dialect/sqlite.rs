//! SQLite. A transaction that writes has the whole file, so there is no other lock.

use std::time::Duration;

use sqlx::SqliteConnection;
use sqlx::error::DatabaseError;

use super::Dialect;

impl Dialect for sqlx::Sqlite {
    const MIGRATIONS: &'static [&'static str] = &[include_str!("../../migrations/sqlite/1.sql")];
    const AROUND_MIGRATION: (&'static str, &'static str) = (Self::BEGIN, "COMMIT;");
    const HAS_ONE_WRITER: bool = true;
    const BEGIN: &'static str = "BEGIN IMMEDIATE;";
    // A ROLLBACK outside a transaction is an error. A savepoint begins one if there is none.
    const ROLLBACK: &'static str = "SAVEPOINT lowmark; ROLLBACK;";
    const AFTER_HANDLER: &'static str = "BEGIN;";

    fn begin_handler(_: Duration) -> String {
        Self::BEGIN.to_owned()
    }

    /// SQLite has no escapes but the doubled quote, and would cast bytes by the file's encoding.
    fn text(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }

    fn is_missing_table(error: &dyn DatabaseError) -> bool {
        error.message().starts_with("no such table")
    }

    /// Some errors end the transaction, and a handler that went on would commit its later statements.
    async fn refuse_commits(connection: &mut SqliteConnection, refuse: bool) -> sqlx::Result<()> {
        let mut handle = connection.lock_handle().await?;
        if refuse {
            handle.set_commit_hook(|| false);
        } else {
            handle.remove_commit_hook();
        }
        Ok(())
    }

    plumbing!();
}
