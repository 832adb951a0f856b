//! PostgreSQL. The group's lock is advisory, because a shared row lock is a write to that row.

use std::time::Duration;

use sqlx::error::DatabaseError;

use super::{Dialect, GroupLockMode, version_numbers};

/// The first key of lowmark's advisory locks: "lowm" in ASCII. Migrations use the next number.
const LOCK_CLASS: i32 = 1_819_244_397;

impl Dialect for sqlx::Postgres {
    const MIGRATIONS: &'static [&'static str] = &[
        include_str!("../../migrations/postgres/1.sql"),
        include_str!("../../migrations/postgres/2.sql"),
    ];
    const DESCRIBE_SERVER: &'static str = "SELECT version(), NULL;";
    const BEGIN: &'static str = "BEGIN ISOLATION LEVEL READ COMMITTED;";
    const UNDO: &'static str = "ROLLBACK TO SAVEPOINT lowmark;";
    // In a chained transaction `now()` is the time at which the previous commit was sent, so it
    // could go backwards within a lane.
    const CHAINS_TRANSACTIONS: bool = false;
    // PostgreSQL logs a warning for a ROLLBACK outside a transaction, so this opens one for the
    // ROLLBACK that sqlx sends.
    const AFTER_HANDLERS: &'static str = "BEGIN;";

    /// Other databases speak the protocol too, but need not have the advisory locks that the fence is
    /// made of. Version 12 added `tcp_user_timeout`.
    fn check_server(version: &str, _: Option<&str>) -> Result<(), String> {
        let numbers = version.strip_prefix("PostgreSQL ").map(version_numbers).unwrap_or_default();
        if numbers.first().is_some_and(|&major| major >= 12) {
            return Ok(());
        }
        Err(format!("{version}: it needs PostgreSQL 12 or later"))
    }

    /// A script that changes nothing still locks both tables, and could deadlock with the reads of the
    /// process that has just run it. So the version is read again under the lock.
    fn migration(from: usize) -> String {
        let script = Self::MIGRATIONS[from];
        format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(1819244398, 0); \
             DO $$ BEGIN \
                 IF to_regclass('lowmark_schema') IS NOT NULL THEN \
                     IF (SELECT max(version) FROM lowmark_schema) > {from} THEN RETURN; END IF; \
                 END IF; \
                 {script} \
             END $$; \
             COMMIT;"
        )
    }

    fn begin_handler(idle: Duration) -> String {
        let (begin, ms) = (Self::BEGIN, idle.as_millis());
        format!(
            "{begin} SET LOCAL idle_in_transaction_session_timeout = {ms}; \
             SET LOCAL tcp_user_timeout = {ms};"
        )
    }

    fn lock(group: &str, lock: GroupLockMode) -> Option<String> {
        let function = match lock {
            GroupLockMode::Shared => "pg_advisory_xact_lock_shared",
            GroupLockMode::Exclusive => "pg_advisory_xact_lock",
        };
        Some(format!(
            "SELECT {function}({LOCK_CLASS}, {});",
            crc32fast::hash(group.as_bytes()) >> 1
        ))
    }

    fn text(text: &str) -> String {
        format!("convert_from(decode('{}', 'hex'), 'UTF8') COLLATE \"C\"", hex::encode(text))
    }

    fn is_missing_table(error: &dyn DatabaseError) -> bool {
        has_code(error, &["42P01"])
    }

    /// The codes are for connection errors, an operator's intervention, system errors, an idle
    /// timeout, read-only mode and a full disk.
    fn is_outage(error: &dyn DatabaseError) -> bool {
        has_code(error, &["08", "57P", "58", "25P03", "25006", "53100"])
    }

    fn is_denied(error: &dyn DatabaseError) -> bool {
        has_code(error, &["42501"])
    }

    fn is_deadlock(error: &dyn DatabaseError) -> bool {
        has_code(error, &["40P01"])
    }

    fn is_storage_failure(error: &dyn DatabaseError) -> bool {
        has_code(error, &["53100", "58030"])
    }

    /// A deferred trigger can raise any code. So every code counts as the handler's, except those
    /// that come from the server's own state.
    fn is_deferred_check(error: &dyn DatabaseError) -> bool {
        !Self::is_outage(error) && !has_code(error, &["40", "53", "57", "XX"])
    }

    fn is_ended_by_handler(error: &dyn DatabaseError) -> bool {
        // 25P01 means that no transaction is open. 3B001 means that a savepoint is missing, so the
        // transaction is another one; sqlx has savepoints of its own, so the name is checked too.
        has_code(error, &["25P01"])
            || has_code(error, &["3B001"]) && error.message().contains("lowmark")
    }

    common_methods!();
}

fn has_code(error: &dyn DatabaseError, prefixes: &[&str]) -> bool {
    error.code().is_some_and(|code| prefixes.iter().any(|prefix| code.starts_with(prefix)))
}
