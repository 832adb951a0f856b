//! Handlers that fail, or that break their transaction.

use lowmark::{ErrorKind, FailedRecords, Failure, Record};
use lowmark_testkit::{AccountsDb, Gate, Scenario, Sql, apply_record, block_on, until, until_eq};
use sqlx::Connection;

use crate::helpers::*;

on!(every_database:
    a_failed_attempt_leaves_no_trace,
    a_nested_transaction_is_a_savepoint,
    a_batch_runs_again_without_its_failed_records,
    a_batch_is_halved_until_its_bad_record_is_alone,
    failing_a_record_outside_the_batch_fails_the_whole_batch,
    a_drain_that_times_out_rolls_back,
);
on!([sqlite postgres]: a_swallowed_error_loses_nothing, a_deferred_constraint_is_the_handlers_fault);
on!([mysql mariadb]: a_swallowed_deadlock_applies_nothing_twice, ddl_that_commits_stops_the_consumer);
on!(servers:
    a_handler_that_commits_stops_the_consumer,
    a_handler_that_commits_and_fails_stops_the_consumer,
);
on!([postgres]: late_and_deferred_errors_of_any_kind_count);
on!([postgres]: a_mistake_with_the_code_of_an_outage_is_the_handlers_failure);
on!([sqlite]: a_handler_cannot_commit);

fn a_failed_attempt_leaves_no_trace<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 2, 6);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        match (record.offset(), record.attempt()) {
            (1, 1) => Err("a passing fault".into()),
            (2, 1) => panic!("a bug"),
            (3, 1) => std::future::pending().await,
            (4, 1) => Ok(DB::run(tx, "SELECT 1 FROM nowhere").await.map(drop)?),
            _ => Ok(()),
        }
    };
    let member = run(member(s).with(|b| b.handler_timeout(ms(1000))), &db.store(4), handler);
    s.until_commit(0, 6);
    member.stop();
    db.audit(records(2, 0..6));
}

fn a_nested_transaction_is_a_savepoint<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        let mut dropped = tx.begin().await?;
        apply_record::<DB>(&record, &mut dropped).await?;
        drop(dropped);
        let mut kept = tx.begin().await?;
        apply_record::<DB>(&record, &mut kept).await?;
        kept.commit().await?;
        if record.attempt() == 1 { Err("after the inner commit".into()) } else { Ok(()) }
    };
    let member = run(member(s), &db.store(4), handler);
    s.until_commit(0, 3);
    member.stop();
    db.audit(records(1, 0..3));
}

fn a_swallowed_error_loses_nothing<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        if record.attempt() == 1 {
            let how = if is_sqlite::<DB>() { "OR ROLLBACK" } else { "" };
            DB::run(tx, format!("INSERT {how} INTO accounts (id) VALUES (1)")).await.unwrap_err();
            let _ = apply_record::<DB>(&record, tx).await;
        }
        Ok(())
    };
    let member = run(member(s), &db.store(4), handler);
    s.until_commit(0, 3);
    member.stop();
    db.audit(records(1, 0..3));
}

fn a_swallowed_deadlock_applies_nothing_twice<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 1);
    let lock = |ids: &str| format!("UPDATE accounts SET latest = latest - 1 WHERE id {ids}");
    // The smaller transaction is the victim, and that is the handler's.
    let mut competitor = block_on(DB::Connection::connect(&db.url)).unwrap();
    block_on(DB::run(&mut competitor, format!("BEGIN; {}", lock("> 100")))).unwrap();
    let (has_locked, has_lost) = (Gate::default(), Gate::default());
    let (locked, lost) = (has_locked.clone(), has_lost.clone());
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        if record.attempt() == 1 {
            DB::run(tx, lock("= 2")).await?;
            locked.open();
            if DB::run(tx, lock("= 101")).await.is_err_and(|e| e.to_string().contains("Deadlock")) {
                lost.open();
            }
        }
        apply_record::<DB>(&record, tx).await
    };
    let member = run(member(s), &db.store(4), handler);
    until(|| has_locked.is_open());
    block_on(DB::run(&mut competitor, format!("{}; ROLLBACK", lock("= 2")))).unwrap();
    s.until_commit(0, 1);
    member.stop();
    assert!(has_lost.is_open());
    db.audit(records(1, 0..1));
}

fn a_deferred_constraint_is_the_handlers_fault<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    db.query(
        "CREATE TABLE cards (account BIGINT REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)",
    );
    let handler = async |record: Record, tx: &mut DB::Connection| {
        let account = if record.offset() == 1 { -1 } else { 1 };
        DB::run(tx, format!("INSERT INTO cards VALUES ({account})")).await?;
        apply_record::<DB>(&record, tx).await
    };
    let member = run(member(s).with(|b| b.max_attempts(2).skip_failed()), &db.store(4), handler);
    s.until_commit(0, 3);
    member.stop();
    db.audit(records(1, [0, 2]));
}

async fn commit_by_itself<DB: Sql>(record: Record, tx: &mut DB::Connection) -> Result<(), Failure> {
    apply_record::<DB>(&record, tx).await?;
    let _ = DB::run(tx, "COMMIT").await;
    Ok(())
}

fn a_handler_that_commits_stops_the_consumer<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let member = member(s).with(|builder| builder.max_attempts(3));
    let error = run(member, &db.store(4), commit_by_itself::<DB>).result().unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Handler, Some(0)));
    assert!(error.to_string().contains("the handler ended lowmark's transaction"), "{error}");
}

fn a_handler_that_commits_and_fails_stops_the_consumer<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        commit_by_itself::<DB>(record, tx).await.and(Err("afterwards".into()))
    };
    let error =
        run(member(s).with(|b| b.max_attempts(3)), &db.store(4), handler).result().unwrap_err();
    assert!(error.to_string().contains("the handler ended lowmark's transaction"), "{error}");
    db.audit(records(1, 0..1));
}

/// The connection has had a rollback before, which must not make this look like a deadlock.
fn ddl_that_commits_stops_the_consumer<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        match (record.offset(), record.attempt()) {
            (0, 1) => Err("a passing fault".into()),
            (1, _) => {
                Ok(DB::run(tx, "CREATE TABLE IF NOT EXISTS notes (n BIGINT)").await.map(drop)?)
            }
            _ => Ok(()),
        }
    };
    let error =
        run(member(s).with(|b| b.max_attempts(3)), &db.store(1), handler).result().unwrap_err();
    assert!(error.to_string().contains("the handler ended lowmark's transaction"), "{error}");
    db.audit(records(1, 0..2));
}

fn late_and_deferred_errors_of_any_kind_count<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 4);
    db.query(
        "CREATE TABLE cards (n BIGINT); \
         CREATE FUNCTION divide() RETURNS trigger AS 'BEGIN PERFORM 1 / NEW.n; RETURN NEW; END' \
         LANGUAGE plpgsql; CREATE CONSTRAINT TRIGGER later AFTER INSERT ON cards \
         INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION divide()",
    );
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        DB::run(tx, format!("INSERT INTO cards VALUES ({})", record.offset())).await?;
        if record.offset() == 1 {
            DB::run(tx, "SELECT 1 / 0").await.unwrap_err();
            tx.begin().await?;
        }
        Ok(())
    };
    let member = run(member(s).with(|b| b.max_attempts(2).skip_failed()), &db.store(4), handler);
    s.until_commit(0, 4);
    member.stop();
    db.audit(records(1, 2..4));
}

fn a_handler_cannot_commit<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let member = member(s).with(|builder| builder.max_attempts(2));
    let error = run(member, &db.store(4), commit_by_itself::<DB>).result().unwrap_err();
    assert!(error.to_string().contains("its transaction had failed or ended"), "{error}");
    db.audit([]);
}

fn a_batch_runs_again_without_its_failed_records<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 12);
    // It stops at the first bad record, so that each is found in a run of its own.
    let handler = async |records: Vec<Record>, tx: &mut DB::Connection| {
        let mut failed = FailedRecords::new();
        for record in &records {
            apply_record::<DB>(record, tx).await?;
            match record.offset() {
                4 => failed.push(record, Failure::retry_after("stuck", HOUR)),
                5 => failed.push(record, Failure::permanent("bad")),
                _ => continue,
            }
            break;
        }
        failed.into_result()
    };
    let member = run_batch(member(s).with(|b| b.skip_failed()), &db.store(4), 12, handler);
    s.until_checkpoint(0, 4, [5, 6, 8, 9, 11]);
    assert_eq!(member.partition(0, |p| p.oldest_unfinished).unwrap().failures, 1);
    member.stop();
    db.audit(records(3, [0, 1, 2, 3, 6, 8, 9, 11]));
}

fn a_batch_is_halved_until_its_bad_record_is_alone<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 16);
    let handler = TestHandler::returning(|r| {
        if r.offset() == 5 { Err(Failure::permanent("bad")) } else { Ok(()) }
    });
    let member = run_batch(member(s).with(|b| b.skip_failed()), &db.store(4), 16, handler);
    s.until_commit(0, 16);
    member.stop();
    db.audit(records(3, (0..16).filter(|&offset| offset != 5)));
}

/// The second run names a record that only the first had, which must not finish the others.
fn failing_a_record_outside_the_batch_fails_the_whole_batch<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    create(s, 4, 4);
    let handler = async |records: Vec<Record>, tx: &mut DB::Connection| {
        let mut failed = FailedRecords::new();
        for record in &records {
            apply_record::<DB>(record, tx).await?;
        }
        if records[0].attempt() == 1 {
            failed.push(&Record::builder().topic(records[0].topic()).offset(3).build(), "bad");
        }
        failed.into_result()
    };
    let member = run_batch(member(s), &db.store(4), 4, handler);
    s.until_commit(0, 4);
    member.stop();
    db.audit(records(4, 0..4));
}

fn a_drain_that_times_out_rolls_back<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let has_written = Gate::default();
    let written = has_written.clone();
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx).await?;
        written.open();
        std::future::pending().await
    };
    let first = run(member(s).timeouts(ms(50), ms(10_000)), &db.store(4), handler);
    until(|| has_written.is_open());
    first.stop();
    let second = run(member(s), &db.store(4), TestHandler::new());
    until_eq(|| stored(s, db), Some(3));
    second.stop();
    db.audit(records(1, 0..3));
}

fn a_mistake_with_the_code_of_an_outage_is_the_handlers_failure(
    s: &Scenario,
    db: &AccountsDb<sqlx::Postgres>,
) {
    create(s, 1, 4);
    let handler = async |record: Record, tx: &mut sqlx::PgConnection| {
        let mistake = match record.offset() {
            0 => "SELECT $1::bigint",
            1 => "SELECT pg_read_file('no such file')",
            2 => "SET TRANSACTION READ ONLY",
            _ => "SELECT 1",
        };
        sqlx::query(mistake).execute(&mut *tx).await?;
        apply_record::<sqlx::Postgres>(&record, tx).await
    };
    let member = run(member(s).with(|b| b.max_attempts(2).skip_failed()), &db.store(4), handler);
    s.until_commit(0, 4);
    member.stop();
    db.audit(records(1, [3]));
}
