//! A database that is down, and connections that break.

use std::cell::RefCell;

use lowmark::{ErrorKind, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{
    AccountsDb, Broker, DatabaseServer, Delivery, Engine, Gate, Scenario, Sql, apply_record,
    block_on, logged, until, until_eq,
};

use crate::helpers::*;

on!(servers:
    a_commit_without_an_answer_is_applied_once,
    a_commit_that_arrives_late_is_fenced,
    a_database_that_takes_no_writes_is_waited_out,
    a_marker_without_an_answer_is_written_again,
);
on!(every_database: a_closed_pool_stops_the_consumer);

fn a_commit_without_an_answer_is_applied_once<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 10);
    let (proxy, store) = store_behind_proxy(s, db);
    [Delivery::Delivered, Delivery::Dropped, Delivery::Delivered]
        .into_iter()
        .for_each(|f| proxy.cut_at_commit(f));
    let member = run(member(s).with(|b| b.max_attempts(1)), &store, TestHandler::new());
    s.until_commit(0, 10);
    member.stop();
    until_eq(|| proxy.cuts(), 3);
    db.audit(records(1, 0..10));
}

fn a_commit_that_arrives_late_is_fenced<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    db.query("CREATE TABLE notes (n BIGINT)");
    let ((proxy, store), late) = (store_behind_proxy(s, db), Gate::default());
    proxy.cut_at_commit(Delivery::Delayed(late.clone()));
    // It locks no row that the second try needs.
    let handler = async |record: Record, tx: &mut DB::Connection| {
        Ok(DB::run(tx, format!("INSERT INTO notes VALUES ({})", record.offset()))
            .await
            .map(drop)?)
    };
    let member = run(member(s), &store, handler);
    s.until_commit(0, 3);
    late.open();
    until_eq(|| proxy.cuts(), 1);
    member.stop();
    assert_eq!(db.query("SELECT n FROM notes ORDER BY n"), [[0], [1], [2]]);
}

fn a_marker_without_an_answer_is_written_again<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 2);
    let (proxy, store) = store_behind_proxy(s, db);
    proxy.cut_at("INSERT INTO lowmark_done", Delivery::Delivered);
    let handler = TestHandler::returning(|r| {
        if r.offset() == 0 { Err(Failure::permanent("no")) } else { Ok(()) }
    });
    let member = run(member(s).with(|b| b.skip_failed()), &store, handler.clone());
    s.until_commit(0, 2);
    member.stop();
    until_eq(|| proxy.cuts(), 1);
    assert_eq!(handler.offsets(), [0, 1]);
    db.audit(records(1, 1..2));
}

/// The handler hides the error's type, and each record has only one attempt.
fn a_database_that_takes_no_writes_is_waited_out<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 0);
    let handler = async |record: Record, tx: &mut DB::Connection| {
        apply_record::<DB>(&record, tx)
            .await
            .map_err(|failure| Failure::permanent(failure.to_string()))
    };
    let pool = db.pool(1);
    let member = run(member(s), &SqlStore::new(pool.clone()), handler);
    s.until_commit(0, 0);
    let read_only = match is_postgres::<DB>() {
        true => "SET default_transaction_read_only = on",
        false => "SET SESSION TRANSACTION READ ONLY",
    };
    block_on(async { DB::run(&mut *pool.acquire().await?, read_only).await }).unwrap();
    // The failed rollback closes that connection, and so ends the outage.
    write(s, 1, 0..3);
    until_eq(|| db.applied_count(), 3);
    member.stop();
    assert_eq!(
        logged(&[&s.group, "waiting for the offset store", "only"]).len()
            + logged(&[&s.group, "READ ONLY"]).len(),
        1
    );
}

fn a_closed_pool_stops_the_consumer<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let pool = db.pool(4);
    let member = run(
        member(s).timeouts(ms(1000), ms(500)),
        &SqlStore::new(pool.clone()),
        TestHandler::new(),
    );
    s.until_commit(0, 3);
    block_on(pool.close());
    let error = member.result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert!(error.to_string().contains("closed pool"), "{error}");
}

#[test]
#[ignore = "needs PostgreSQL: run `just test-real`"]
fn a_full_disk_is_an_outage_of_the_downstream() {
    let db = AccountsDb::<sqlx::Postgres>::on(&Engine::Postgres.shared_url()).with_tables();
    Scenario::run(Broker::embedded(), |s| {
        create(s, 4, 0);
        let member = run(member(s).with(|b| b.max_attempts(1)), &db.store(6), TestHandler::new());
        s.until_commit(0, 0);
        db.query("CREATE FUNCTION fill() RETURNS trigger AS $$ BEGIN RAISE disk_full; END $$ LANGUAGE plpgsql");
        db.query("CREATE TRIGGER fill BEFORE INSERT ON lowmark_done EXECUTE FUNCTION fill()");
        write(s, 4, 0..50);
        until(|| member.has_problem("the downstream seems to be down"));
        db.query("DROP TRIGGER fill ON lowmark_done");
        until_eq(|| db.applied_count(), 50);
        until_eq(|| member.control.status().problems, [""; 0]);
        member.stop();
        db.audit(records(4, 0..50));
    });
}

/// Each record has one attempt, so the consumer would stop if the outage counted as a failure.
fn wait_out_a_crash<DB: Sql>(engine: Engine) {
    let server = RefCell::new(DatabaseServer::start(engine).unwrap());
    let db = AccountsDb::<DB>::on(&server.borrow().url()).with_tables();
    Scenario::run(Broker::shared_kafka(), |s| {
        create(s, 4, 20);
        let (has_begun, has_crashed) = (Gate::default(), Gate::default());
        let (begun, crashed) = (has_begun.clone(), has_crashed.clone());
        let handler = async move |record: Record, tx: &mut DB::Connection| {
            if record.offset() == 10 {
                begun.open();
                crashed.pass().await;
            }
            apply_record::<DB>(&record, tx).await
        };
        let member = || s.member().with(|builder| builder.max_attempts(1).hook_timeout(ms(3000)));
        let first = run(member(), &db.store(6), handler);
        until(|| has_begun.is_open());
        server.borrow_mut().kill();
        has_crashed.open();
        until(|| first.has_problem("waiting for the offset store"));
        server.borrow_mut().restart().unwrap();
        s.until_commit(0, 20);
        until_eq(|| first.control.status().problems, [""; 0]);
        first.stop();

        server.borrow_mut().kill();
        write(s, 4, 20..30);
        let second = run(member(), &db.store(6), TestHandler::new());
        until(|| second.has_problem("waiting for the offset store"));
        server.borrow_mut().restart().unwrap();
        s.until_commit(0, 30);
        until_eq(|| second.control.status().problems, [""; 0]);
        second.stop();
        db.audit(records(4, 0..30));
    });
}

#[test]
#[ignore = "needs Apache Kafka and the database: run `just test-real`"]
fn a_crash_of_postgres_is_waited_out() {
    wait_out_a_crash::<sqlx::Postgres>(Engine::Postgres);
}

#[test]
#[ignore = "needs Apache Kafka and the database: run `just test-real`"]
fn a_crash_of_mysql_is_waited_out() {
    wait_out_a_crash::<sqlx::MySql>(Engine::MySql);
}

#[test]
#[ignore = "needs Apache Kafka and the database: run `just test-real`"]
fn a_crash_of_mariadb_is_waited_out() {
    wait_out_a_crash::<sqlx::MySql>(Engine::MariaDb);
}
