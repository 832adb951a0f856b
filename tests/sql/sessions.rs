//! The store shares the user's connection pool, and must not disturb its other users.

use std::sync::{Arc, Mutex};

use lowmark::Record;
use lowmark_sql::SqlStore;
use lowmark_testkit::{AccountsDb, Gate, Scenario, Sql, apply_record, block_on, until, until_eq};
use sqlx::{Connection, Pool};

use crate::helpers::*;

on!(every_database:
    one_connection_is_enough,
    a_backlog_does_not_starve_the_pools_other_users,
    each_transaction_of_a_backlog_stands_alone,
);
on!([sqlite]: a_nested_transaction_that_ends_all_leaves_none_open);
on!([mysql mariadb]: a_load_does_not_use_an_old_snapshot);
on!(servers:
    a_connection_is_left_for_saves,
    connections_go_back_as_they_came,
    handlers_read_committed_and_the_pool_keeps_its_own_level,
);

fn one_connection_is_enough<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 5, 50);
    let handler =
        TestHandler::returning(|r| if r.attempt() == 1 { Err("once".into()) } else { Ok(()) });
    let member = run(member(s), &db.store(1), handler);
    s.until_commit(0, 50);
    member.stop();
    db.audit(records(5, 0..50));
}

fn a_backlog_does_not_starve_the_pools_other_users<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    // It is more work than the pool's timeout allows for.
    create(s, 1, 2000);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        tokio::time::sleep(ms(30)).await;
        apply_record::<DB>(&record, tx).await
    };
    let pool = db.pool(1);
    let member = run(member(s).with(|b| b.manual_commits()), &SqlStore::new(pool.clone()), handler);
    until(|| db.applied_count() > 0);
    block_on(async { pool.acquire().await.map(drop) }).unwrap();
    member.stop();
    assert!(db.applied_count() < 2000);
}

/// One lane's records follow each other on one connection.
fn each_transaction_of_a_backlog_stands_alone<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 40);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        let mut nested = tx.begin().await?;
        apply_record::<DB>(&record, &mut nested).await?;
        nested.commit().await?;
        let fails = record.offset() % 5 == 4 && record.attempt() == 1;
        if fails { Err(lowmark::Failure::retry_after("once", ms(1))) } else { Ok(()) }
    };
    let member = run(member(s), &db.store(2), handler);
    s.until_commit(0, 40);
    member.stop();
    db.audit(records(1, 0..40));
}

fn handlers_read_committed_and_the_pool_keeps_its_own_level<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    async fn sees_new_commits<DB: Sql>(tx: &mut DB::Connection, others: &Pool<DB>) -> bool {
        let read = "SELECT latest FROM accounts WHERE id = 0";
        let before = DB::run(tx, read).await.unwrap();
        let change = "UPDATE accounts SET latest = latest + 1 WHERE id = 0";
        DB::run(&mut others.acquire().await.unwrap(), change).await.unwrap();
        DB::run(tx, read).await.unwrap() != before
    }

    create(s, 1, 20);
    let (pool, others) = (db.pool(1), db.pool(1));
    let level = match is_postgres::<DB>() {
        true => "SET default_transaction_isolation = 'repeatable read'",
        false => "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    };
    block_on(async { DB::run(&mut *pool.acquire().await?, level).await }).unwrap();
    let (inner, seen) = (others.clone(), Arc::new(Mutex::new(Vec::new())));
    let noted = seen.clone();
    let handler = async move |_: Record, tx: &mut DB::Connection| {
        let sees = sees_new_commits(tx, &inner).await;
        noted.lock().unwrap().push(sees);
        Ok(())
    };
    let member = run(member(s).with(|b| b.manual_commits()), &SqlStore::new(pool.clone()), handler);
    until_eq(|| member.partition(0, |p| p.watermark), Some(20));
    assert_eq!(*seen.lock().unwrap(), [true; 20]);
    assert!(!block_on(async {
        sees_new_commits(&mut *pool.begin().await.unwrap(), &others).await
    }));
    member.stop();
}

fn a_connection_is_left_for_saves<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 20, 20);
    let gate = Gate::default();
    let inner = gate.clone();
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        if record.offset() > 0 {
            inner.pass().await;
        }
        apply_record::<DB>(&record, tx).await
    };
    let member = run(member(s), &db.store(4), handler);
    s.until_commit(0, 1);
    member.control.set_concurrency(100).unwrap();
    until_eq(|| (member.control.status().concurrency, member.control.status().busy_slots), (3, 3));
    futures::executor::block_on(member.control.commit()).unwrap();
    gate.open();
    s.until_commit(0, 20);
    member.stop();
}

fn connections_go_back_as_they_came<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.create(1);
    let settings = match is_postgres::<DB>() {
        true => "SELECT setting::BIGINT FROM pg_settings WHERE name LIKE 'idle_in_transaction%'",
        false => "SELECT @@autocommit, @@wait_timeout, @@net_write_timeout",
    };
    let pool = db.pool(1);
    let on_pool =
        |sql: &str| block_on(async { DB::run(&mut *pool.acquire().await?, sql).await }).unwrap();
    let before = on_pool(settings);
    // The last transaction is committed, rolled back, and cancelled.
    for last in 0..3 {
        write(s, 1, last..last + 1);
        let has_run = Gate::default();
        let ran = has_run.clone();
        let handler = async move |_: Record, _: &mut DB::Connection| {
            ran.open();
            match last {
                0 => Ok(()),
                1 => Err(lowmark::Failure::retry_after("stuck", HOUR)),
                _ => std::future::pending().await,
            }
        };
        let member = member(s).timeouts(ms(1000), ms(10_000));
        let member = run(member, &SqlStore::new(pool.clone()), handler);
        until_eq(|| has_run.is_open(), true);
        member.stop();
        assert_eq!(on_pool(settings), before);
        on_pool(&format!("UPDATE accounts SET latest = {last} WHERE id = 0"));
        assert_eq!(db.value("SELECT latest FROM accounts WHERE id = 0"), last);
    }
}

fn a_nested_transaction_that_ends_all_leaves_none_open<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 1);
    let handler = async |_: Record, tx: &mut DB::Connection| {
        let mut nested = tx.begin().await?;
        let failed = DB::run(&mut nested, "INSERT OR ROLLBACK INTO accounts (id) VALUES (1)").await;
        Err(lowmark::Failure::retry_after(failed.unwrap_err(), HOUR))
    };
    let pool = db.pool(1);
    let member = run(member(s).with(|b| b.manual_commits()), &SqlStore::new(pool.clone()), handler);
    until_eq(|| member.partition(0, |p| Some(p.failing)), Some(1));
    block_on(async {
        DB::run(&mut *pool.acquire().await?, "UPDATE accounts SET latest = 7").await
    })
    .unwrap();
    assert_eq!(db.value("SELECT latest FROM accounts WHERE id = 0"), 7);
    member.stop();
}

/// The pool hands its connections out in turn: to the checks of the server and the schema, the claim
/// and the read.
fn a_load_does_not_use_an_old_snapshot<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let finish = |store: &SqlStore<DB>, end| {
        let member = run(member(s), store, TestHandler::new());
        until_eq(|| member.partition(0, |p| p.watermark), Some(end));
        member.stop();
    };
    create(s, 1, 3);
    finish(&db.store(4), 3);
    let pool = db.pool(4);
    let mut connections = [(); 4].map(|()| block_on(pool.acquire()).unwrap());
    let stale = "SET autocommit = 0; SELECT count(*) FROM lowmark_offsets";
    block_on(DB::run(&mut connections[3], stale)).unwrap();
    for (connection, idle) in connections.into_iter().zip(1..) {
        block_on(async { drop(connection) });
        until_eq(|| pool.num_idle(), idle);
    }
    write(s, 1, 3..6);
    finish(&db.store(4), 6);
    finish(&SqlStore::new(pool), 6);
    db.audit(records(1, 0..6));
}
