//! Servers on which the fence between two owners holds, and those on which it cannot.

use lowmark::{ErrorKind, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{
    AccountsDb, Broker, DatabaseServer, Engine, Gate, Guarantee, Input, Scenario, Sql,
    apply_record, block_on, until_eq,
};
use sqlx::sqlite::{SqliteJournalMode, SqlitePool};
use sqlx::{MySql, Postgres, Sqlite};

use crate::helpers::*;

on!([postgres]: a_server_that_is_not_postgres_12_or_later_is_refused);
on!([mysql mariadb]: tables_without_transactions_are_refused, the_fence_needs_neither_checks_nor_strict_mode);
on!([sqlite]: a_file_without_a_journal_is_refused);

/// Neither a consumer nor an operator may write.
#[track_caller]
fn assert_refused<DB: Sql>(s: &Scenario, store: &SqlStore<DB>, why: &str) {
    let member =
        run(member(s), store, TestHandler::returning(|_| Err(lowmark::Failure::fatal("it ran"))));
    let error = member.result().unwrap_err();
    assert!(error.kind() == ErrorKind::Store && error.to_string().contains(why), "{error}");
    for result in [block_on(store.migrate()), block_on(store.rewind(&s.group, &partition(s), 0))] {
        let error = result.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[test]
#[ignore = "needs MySQL 5.7: run `just test-real`"]
fn mysql_5_7_is_refused() {
    let server = DatabaseServer::start_old_mysql().unwrap();
    let db = AccountsDb::<MySql>::on(&server.url());
    db.query(SqlStore::<MySql>::MIGRATIONS.concat());
    db.query("CREATE TABLE accounts (id BIGINT, balance BIGINT, applied BIGINT, latest BIGINT, out_of_order BIGINT)");
    Scenario::run(Broker::embedded(), |s| {
        create(s, 1, 1);
        assert_refused(s, &db.store(2), "MySQL 5.7.");
    });
}

/// A function that hides the built-in one makes the server answer as those do.
fn a_server_that_is_not_postgres_12_or_later_is_refused(s: &Scenario, db: &AccountsDb<Postgres>) {
    create(s, 1, 1);
    let options =
        (*db.pool(1).connect_options()).clone().options([("search_path", "public,pg_catalog")]);
    let store = block_on(async { SqlStore::new(sqlx::PgPool::connect_lazy_with(options)) });
    for version in ["CockroachDB CCL v24.3.1", "PostgreSQL 11.22"] {
        db.query(format!(
            "CREATE OR REPLACE FUNCTION public.version() RETURNS text \
             AS $$ SELECT '{version} (x86_64-pc-linux-gnu)' $$ LANGUAGE sql"
        ));
        assert_refused(s, &store, version);
    }
}

fn tables_without_transactions_are_refused(s: &Scenario, db: &AccountsDb<MySql>) {
    create(s, 1, 1);
    db.query("ALTER TABLE lowmark_done ENGINE = MyISAM");
    assert_refused(s, &db.store(2), "MyISAM");
}

fn a_file_without_a_journal_is_refused(s: &Scenario, db: &AccountsDb<Sqlite>) {
    create(s, 1, 1);
    let options = (*db.pool(1).connect_options()).clone().journal_mode(SqliteJournalMode::Off);
    let store = block_on(async { SqlStore::new(SqlitePool::connect_lazy_with(options)) });
    assert_refused(s, &store, "journal_mode");
}

/// MySQL 5.7 drops a table's CHECK when it creates the table, and an upgrade does not bring it back.
fn the_fence_needs_neither_checks_nor_strict_mode(s: &Scenario, db: &AccountsDb<MySql>) {
    drop_tables(db);
    db.query(SqlStore::<MySql>::MIGRATIONS.concat().replace("CHECK (id > 0)", ""));
    s.create(2);
    s.admin.write(&s.topic, [0, 1].map(|number| Input::to(number).key(1)), &[], None).unwrap();
    let (others, has_ended_leases) = (db.pool(1), Gate::default());
    let handler = async move |records: Vec<Record>, tx: &mut sqlx::MySqlConnection| {
        MySql::run(tx, "SET sql_mode = ''").await?;
        if !has_ended_leases.is_open() {
            has_ended_leases.open();
            let take_over = "UPDATE lowmark_offsets SET generation = generation + 1";
            MySql::run(&mut *others.acquire().await?, take_over).await?;
        }
        for record in &records {
            apply_record::<MySql>(record, tx).await?;
        }
        Ok(())
    };
    let member = s.bare_member().with(|builder| builder.partitions(&s.topic, [0, 1]));
    let member = run_batch(member, &db.store(4), 2, handler);
    (0..2).for_each(|number| s.until_commit(number, 1));
    member.stop();
    db.audit([(0, 1, 0), (1, 1, 0)]);
}

/// The owners have more connections than PgBouncer has to the server.
#[test]
#[ignore = "needs Apache Kafka, PostgreSQL and PgBouncer: run `just test-real`"]
fn the_fence_holds_behind_pgbouncer() {
    let mut server = DatabaseServer::start(Engine::Postgres).unwrap();
    let db = AccountsDb::<Postgres>::on(&server.start_pgbouncer(3).unwrap()).with_tables();
    Scenario::run(Broker::shared_kafka(), |s| {
        s.disable_checker(Guarantee::Fenced, "Kafka does not fence members with fixed partitions");
        create(s, 5, 200);
        let freezer = Freezer::new();
        let switch = freezer.switch.clone();
        let handler = async move |record: Record, tx: &mut sqlx::PgConnection| {
            switch.freeze_if(record.offset() == 17);
            apply_record::<Postgres>(&record, tx).await
        };
        let old = run(freezer.member(s), &db.store(2), handler);
        freezer.until_frozen();
        let new = run(member(s), &db.store(8), TestHandler::new());
        until_eq(|| db.applied_count(), 200);
        new.stop();
        freezer.resume();
        until_eq(|| old.partition(0, |p| p.watermark), Some(200));
        old.stop();
        db.audit(records(5, 0..200));
    });
}
