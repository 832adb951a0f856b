//! Records that break their own connections, which must not pass for an outage.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowmark::Record;
use lowmark_testkit::{AccountsDb, Scenario, Sql, apply_record};
use sqlx::Connection;

use crate::helpers::*;

on!(servers:
    a_handler_that_pauses_too_long_uses_up_its_attempts,
    a_batch_is_halved_until_the_record_that_breaks_it_is_alone,
);
on!([mariadb]: a_value_that_is_too_large_uses_up_its_attempts);
on!([postgres]: breaks_of_every_connection_count_against_no_record);

/// The first pause ends in `Ok`, and the second in a statement.
fn a_handler_that_pauses_too_long_uses_up_its_attempts<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 4, 4);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        if let 1 | 2 = record.offset() {
            tokio::time::sleep(ms(3000)).await;
        }
        if record.offset() == 2 {
            DB::run(tx, "SELECT 1").await?;
        }
        Ok(())
    };
    let member = member(s).with(|b| b.max_attempts(2).skip_failed());
    let member = run(member, &db.store(4).idle_timeout(ms(1500)), handler);
    s.until_commit(0, 4);
    member.stop();
    db.audit(records(4, [0, 3]));
}

fn a_batch_is_halved_until_the_record_that_breaks_it_is_alone<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    create(s, 8, 8);
    let handler = async |records: Vec<Record>, tx: &mut DB::Connection| {
        let end_session = match is_postgres::<DB>() {
            true => "SELECT pg_terminate_backend(pg_backend_pid())::int",
            false => "KILL CONNECTION_ID()",
        };
        for record in &records {
            apply_record::<DB>(record, tx).await?;
            if record.offset() == 5 {
                DB::run(tx, end_session).await?;
            }
        }
        Ok(())
    };
    let member = member(s).with(|b| b.max_attempts(1).skip_failed());
    let member = run_batch(member, &db.store(4), 8, handler);
    s.until_commit(0, 8);
    member.stop();
    db.audit(records(8, (0..8).filter(|&offset| offset != 5)));
}

fn a_value_that_is_too_large_uses_up_its_attempts<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let limit = db.value("SELECT @@max_allowed_packet") as usize;
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        let value = "x".repeat(if record.offset() == 1 { limit } else { 1 });
        DB::run(tx, format!("SELECT length('{value}')")).await?;
        apply_record::<DB>(&record, tx).await
    };
    let member = run(member(s).with(|b| b.max_attempts(1).skip_failed()), &db.store(4), handler);
    s.until_commit(0, 3);
    member.stop();
    db.audit(records(1, [0, 2]));
}

/// As a server does that restarts again and again, and is back at once.
fn breaks_of_every_connection_count_against_no_record<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 1);
    let (url, calls) = (db.url.clone(), Arc::new(AtomicUsize::new(0)));
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        if calls.fetch_add(1, Ordering::Relaxed) < 4 {
            let end_others = "SELECT pg_terminate_backend(pid, 30000)::int FROM pg_stat_activity \
                              WHERE datname = current_database() AND pid <> pg_backend_pid()";
            DB::run(&mut DB::Connection::connect(&url).await?, end_others).await?;
        }
        apply_record::<DB>(&record, tx).await
    };
    let member = run(member(s).with(|b| b.max_attempts(1).skip_failed()), &db.store(4), handler);
    s.until_commit(0, 1);
    member.stop();
    db.audit(records(1, [0]));
}
