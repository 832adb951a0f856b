//! MySQL and MariaDB. A lease is locked through its entry in the index of generations, because a
//! save does not touch that entry.

use std::time::Duration;

use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;

use super::{Dialect, version_numbers};

impl Dialect for sqlx::MySql {
    const MIGRATIONS: &'static [&'static str] = &[
        include_str!("../../migrations/mysql/1.sql"),
        include_str!("../../migrations/mysql/2.sql"),
    ];
    const DESCRIBE_SERVER: &'static str = "SELECT version(), max(engine) \
         FROM information_schema.tables WHERE table_schema = database() \
         AND table_name IN ('lowmark_offsets', 'lowmark_done') AND engine <> 'InnoDB';";
    const BEGIN: &'static str =
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION;";
    // The pool's sessions may have autocommit off.
    const AFTER_READ: &'static str = "COMMIT;";
    // With autocommit off, the next statement begins a transaction.
    const UNDO: &'static str = "ROLLBACK;";
    // A deadlock removes the savepoints, as a COMMIT and DDL do.
    const COUNT_ROLLBACKS: Option<&'static str> =
        Some("SHOW SESSION STATUS LIKE 'Handler_rollback';");
    // The next transaction keeps the isolation level, and has no snapshot or lock yet.
    const CHAINS_TRANSACTIONS: bool = true;
    const AFTER_HANDLERS: &'static str = "SET autocommit = @lowmark_autocommit, \
         wait_timeout = @lowmark_wait, net_write_timeout = @lowmark_write;";
    const AROUND_FENCE: (&'static str, &'static str) =
        ("FORCE INDEX (lowmark_generation)", "LOCK IN SHARE MODE");
    const AROUND_INSERT: (&'static str, &'static str) = ("INSERT IGNORE", "");

    /// Earlier releases ignore the tables' CHECK constraints, with which every release of lowmark can
    /// refuse a commit under an ended lease.
    fn check_server(version: &str, other_engine: Option<&str>) -> Result<(), String> {
        let (name, oldest) =
            if version.contains("MariaDB") { ("MariaDB", "10.2.1") } else { ("MySQL", "8.0.16") };
        // Proxies pass on the prefix that MariaDB puts before its version for old clients.
        if version_numbers(version.trim_start_matches("5.5.5-")) < version_numbers(oldest) {
            return Err(format!("{name} {version}: it needs {oldest} or later"));
        }
        match other_engine {
            Some(engine) => {
                Err(format!("{name} {version} with lowmark's tables in {engine}: they need InnoDB"))
            }
            None => Ok(()),
        }
    }

    /// A deadlock rolls the transaction back. If the handler ignored that error, autocommit would
    /// commit its later statements one by one. So autocommit is turned off.
    fn begin_handler(idle: Duration) -> String {
        let (begin, seconds) = (Self::BEGIN, idle.as_millis().div_ceil(1000));
        format!(
            "SET @lowmark_autocommit = @@autocommit, @lowmark_wait = @@wait_timeout, \
             @lowmark_write = @@net_write_timeout, \
             autocommit = 0, wait_timeout = {seconds}, net_write_timeout = {seconds}; {begin}"
        )
    }

    /// MySQL commits each DDL statement by itself, so every statement of a script is safe to repeat.
    fn migration(from: usize) -> String {
        let script = Self::MIGRATIONS[from];
        format!(
            "DO GET_LOCK('lowmark_migration', 3600);{script}\
             COMMIT; DO RELEASE_LOCK('lowmark_migration');"
        )
    }

    fn text(text: &str) -> String {
        format!("X'{}'", hex::encode(text))
    }

    fn is_missing_table(error: &dyn DatabaseError) -> bool {
        error.code().as_deref() == Some("42S02")
    }

    /// The codes are for a full disk or table, a shutdown, three kinds of read-only mode, and a
    /// killed or idle session.
    fn is_outage(error: &dyn DatabaseError) -> bool {
        let number = error.try_downcast_ref().map(MySqlDatabaseError::number);
        matches!(number, Some(1021 | 1114 | 1053 | 1290 | 1792 | 1836 | 1927 | 4031))
    }

    fn is_denied(error: &dyn DatabaseError) -> bool {
        matches!(error.try_downcast_ref().map(MySqlDatabaseError::number), Some(1044 | 1142))
    }

    fn is_storage_failure(error: &dyn DatabaseError) -> bool {
        matches!(error.try_downcast_ref().map(MySqlDatabaseError::number), Some(1021 | 1114))
    }

    fn is_missing_savepoint(error: &dyn DatabaseError) -> bool {
        error.try_downcast_ref().map(MySqlDatabaseError::number) == Some(1305)
    }

    common_methods!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_number() {
        let is_supported = |version| sqlx::MySql::check_server(version, None).is_ok();
        for version in [
            "8.0.16",
            "8.0.100-log",
            "8.4.0",
            "10.0.0",
            "10.2.1-MariaDB",
            "5.5.5-10.11.6-MariaDB-0+deb12u1",
        ] {
            assert!(is_supported(version), "{version}");
        }
        for version in
            ["5.7.44-log", "8.0.2", "8.0.15", "8.0.11-TiDB-v7.5.0", "10.1.48-MariaDB", ""]
        {
            assert!(!is_supported(version), "{version}");
        }
    }
}
