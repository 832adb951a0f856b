//! SQLite. A transaction that writes locks the whole file, so no other lock is needed.

use std::time::Duration;

use sqlx::SqliteConnection;
use sqlx::error::DatabaseError;

use super::Dialect;

impl Dialect for sqlx::Sqlite {
    const MIGRATIONS: &'static [&'static str] = &[
        include_str!("../../migrations/sqlite/1.sql"),
        include_str!("../../migrations/sqlite/2.sql"),
    ];
    const DESCRIBE_SERVER: &'static str =
        "SELECT sqlite_version(), journal_mode FROM pragma_journal_mode;";
    const HAS_ONE_WRITER: bool = true;
    const BEGIN: &'static str = "BEGIN IMMEDIATE;";
    // A savepoint begins a transaction if there is none.
    const UNDO: &'static str = "SAVEPOINT lowmark; ROLLBACK; BEGIN;";
    // sqlx skips its ROLLBACK if no transaction is open (sqlx-sqlite's `src/connection/worker.rs`).
    const AFTER_HANDLERS: &'static str = "";

    fn migration(from: usize) -> String {
        format!("{}{}COMMIT;", Self::BEGIN, Self::MIGRATIONS[from])
    }

    fn check_server(version: &str, journal_mode: Option<&str>) -> Result<(), String> {
        match journal_mode {
            Some("off") => {
                Err(format!("SQLite {version} with journal_mode=OFF: it cannot roll back"))
            }
            _ => Ok(()),
        }
    }

    fn begin_handler(_: Duration) -> String {
        Self::BEGIN.to_owned()
    }

    /// The doubled quote is SQLite's only escape, so quoting is safe. Hex is not used, because
    /// SQLite would decode the bytes in the file's encoding.
    fn text(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }

    fn is_missing_table(error: &dyn DatabaseError) -> bool {
        error.message().starts_with("no such table")
    }

    /// SQLITE_READONLY, SQLITE_IOERR and SQLITE_FULL, with their extended codes.
    fn is_outage(error: &dyn DatabaseError) -> bool {
        matches!(primary_code(error), Some(8 | 10 | 13))
    }

    fn is_denied(_: &dyn DatabaseError) -> bool {
        false
    }

    fn is_storage_failure(error: &dyn DatabaseError) -> bool {
        matches!(primary_code(error), Some(10 | 13))
    }

    /// Some errors roll the transaction back. If the handler ignored such an error, its later
    /// statements would commit one by one. So a commit hook refuses them.
    async fn refuse_commits(connection: &mut SqliteConnection, refuse: bool) -> sqlx::Result<()> {
        let mut handle = connection.lock_handle().await?;
        if refuse {
            handle.set_commit_hook(|| false);
        } else {
            handle.remove_commit_hook();
        }
        Ok(())
    }

    common_methods!();
}

fn primary_code(error: &dyn DatabaseError) -> Option<i32> {
    error.code()?.parse().ok().map(|code: i32| code & 0xff)
}
