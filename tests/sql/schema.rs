//! The tables, and the names in them.

use lowmark::{Consumer, ErrorKind, MemoryStore};
use lowmark_sql::{Error, SqlStore};
use lowmark_testkit::{AccountsDb, Scenario, Sql, block_on, until_eq};

use crate::helpers::*;

on!(every_database:
    many_processes_migrate_at_once,
    the_scripts_alone_make_the_tables,
    migrate_keeps_tables_of_format_1_whole,
    a_consumer_upgrades_tables_of_format_1,
    operators_upgrade_tables_of_format_1,
    tables_of_format_2_open_whole,
    tables_that_are_missing_or_too_new_stop_the_consumer,
    names_that_look_alike_stay_apart,
    what_cannot_work_is_refused_at_once,
);

on!(servers: a_user_who_may_not_alter_old_tables_is_told_the_step);
on!([postgres]: a_migration_outlasts_a_deadlock_with_a_running_member);

/// The store can be used from any task.
const _: fn(SqlStore<sqlx::Postgres>, lowmark::TopicPartition) = |store, partition| {
    tokio::spawn(async move {
        store
            .migrate()
            .await
            .and(store.offsets("g").await)
            .and(store.rewind("g", &partition, 0).await)
    });
};

fn many_processes_migrate_at_once<DB: Sql>(_: &Scenario, db: &AccountsDb<DB>) {
    for _ in 0..3 {
        drop_tables(db);
        let stores = [(); 12].map(|()| db.store(1));
        block_on(futures::future::try_join_all(stores.iter().map(SqlStore::migrate))).unwrap();
        assert_eq!(db.query("SELECT version FROM lowmark_schema ORDER BY 1"), [[1], [2]]);
    }
}

fn a_migration_outlasts_a_deadlock_with_a_running_member(
    s: &Scenario,
    db: &AccountsDb<sqlx::Postgres>,
) {
    restore(s, db, 1);
    let mut member = block_on(db.pool(1).begin()).unwrap();
    block_on(sqlx::raw_sql("SELECT FROM lowmark_offsets").execute(&mut *member)).unwrap();
    let store = db.store(1);
    let migration = s.runtime().spawn(async move { store.migrate().await });
    let waits = "SELECT count(*) FROM pg_locks WHERE relation = 'lowmark_offsets'::regclass AND NOT granted";
    until_eq(|| db.value(waits), 1);
    // This read closes the deadlock. PostgreSQL rolls back the migration, unless its one check for a
    // deadlock (`deadlock_timeout`, 1 s) has already passed. The read then fails instead.
    let _ = block_on(sqlx::raw_sql("SELECT FROM lowmark_done").execute(&mut *member));
    block_on(member.rollback()).unwrap();
    block_on(migration).unwrap().unwrap();
    assert_eq!(version(db), 2);
}

fn the_scripts_alone_make_the_tables<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    drop_tables(db);
    db.query(SqlStore::<DB>::MIGRATIONS.concat());
    create(s, 1, 3);
    let member = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 3);
    member.stop();
    block_on(db.store(1).migrate()).unwrap();
    assert_eq!(stored(s, db), Some(3));
}

fn migrate_keeps_tables_of_format_1_whole<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    restore(s, db, 1);
    create(s, 9, 9);
    block_on(db.store(1).migrate()).unwrap();
    assert_eq!(version(db), 2);
    finish_format_1(s, db, &db.store(4));
}

fn a_consumer_upgrades_tables_of_format_1<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    restore(s, db, 1);
    create(s, 9, 9);
    finish_format_1(s, db, &db.store(4));
    assert_eq!(version(db), 2);
}

fn operators_upgrade_tables_of_format_1<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    restore(s, db, 1);
    let stores = [(); 6].map(|()| db.store(1));
    let reads = stores.iter().map(|store| store.offsets(&s.group));
    for offsets in block_on(futures::future::try_join_all(reads)).unwrap() {
        assert_eq!(offsets[&partition(s)], 2);
    }

    restore(s, db, 1);
    block_on(db.store(1).rewind(&s.group, &partition(s), 4)).unwrap();
    assert_eq!(version(db), 2);
    create(s, 9, 9);
    let member = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 9);
    member.stop();
    db.audit(records(9, [2, 4, 5, 6, 7, 8]));
}

fn version<DB: Sql>(db: &AccountsDb<DB>) -> usize {
    block_on(db.store(1).schema_version()).unwrap()
}

/// Replaces the tables with those of a format. The fixtures are what users have stored, and never change.
fn restore<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, format: usize) {
    let fixture = |format: usize, name: &str| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/fixtures");
        std::fs::read_to_string(format!("{folder}/format-{format}/{name}.sql")).unwrap()
    };
    let database = match DB::NAME {
        "PostgreSQL" => "postgres",
        "SQLite" => "sqlite",
        _ => "mysql",
    };
    let scripts = Vec::from_iter((1..=format).map(|format| fixture(format, database)));
    assert_eq!(SqlStore::<DB>::MIGRATIONS[..format], scripts);
    let rows = fixture(format, "rows").replace("{group}", &s.group).replace("{topic}", &s.topic);
    drop_tables(db);
    db.query(scripts.concat() + &rows);
}

/// Runs nine records, of which only those that format 1's rows have as unfinished may be applied.
fn finish_format_1<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, store: &SqlStore<DB>) {
    let member = run(member(s), store, TestHandler::new());
    s.until_commit(0, 9);
    member.stop();
    db.audit(records(9, [2, 5, 6, 8]));
}

fn tables_of_format_2_open_whole<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    restore(s, db, 2);
    block_on(db.store(1).migrate()).unwrap();
    create(s, 3, 12);
    let member = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 12);
    member.stop();
    db.audit(records(3, [0, 3, 6, 9, 11]));
}

fn tables_that_are_missing_or_too_new_stop_the_consumer<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    create(s, 1, 3);
    let stops = |why: &str| {
        let error = run(member(s), &db.store(4), TestHandler::new()).result().unwrap_err();
        assert!(error.kind() == ErrorKind::Store && error.to_string().contains(why), "{error}");
    };
    db.query("INSERT INTO lowmark_schema VALUES (3)");
    assert!(matches!(block_on(db.store(1).migrate()), Err(Error::NewerSchema(3))));
    stops("have version 3");
    drop_tables(db);
    stops("call `SqlStore::migrate`");
    db.audit([]);
}

fn names_that_look_alike_stay_apart<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 2);
    let ends = ["o", "O", "o ", "ö", "o\u{308}", "o'; DROP TABLE accounts; --", "o\\'", "o$1?🦀"];
    let groups = ends.map(|end| format!("{}{end}", s.group));
    for group in groups.iter().chain([&format!("{:x<255}", s.group)]) {
        let consumer =
            Consumer::builder(&s.brokers, group).partitions(&s.topic, [0]).build().unwrap();
        let (control, store) = (consumer.control(), db.store(2));
        let running = s.runtime().spawn(store.run(consumer, TestHandler::new()));
        until_eq(
            || block_on(db.store(1).offsets(group)).unwrap(),
            std::collections::BTreeMap::from([(partition(s), 2)]),
        );
        until_eq(|| control.status().partitions[0].watermark, Some(2));
        control.shutdown();
        block_on(running).unwrap().unwrap();
    }
    db.audit(records(1, [0, 1].repeat(9)));
}

fn what_cannot_work_is_refused_at_once<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let builder = |group: &str| Consumer::builder(&s.brokers, group).topic(&s.topic);
    for (builder, why) in [
        (builder(&"ö".repeat(128)), "has 256 bytes, and a SQL store takes at most 255"),
        (builder("g").offset_store(MemoryStore::new()), "with an offset_store"),
    ] {
        let error =
            block_on(db.store(2).run(builder.build().unwrap(), TestHandler::new())).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(why), "{error}");
    }
}

fn a_user_who_may_not_alter_old_tables_is_told_the_step<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    restore(s, db, 1);
    create(s, 9, 9);
    let user = format!("lowmark_{:x}", fastrand::u64(..));
    let (tables, drop_grants) = match is_postgres::<DB>() {
        true => ("ALL TABLES IN SCHEMA public", format!("DROP OWNED BY {user};")),
        false => ("*", String::new()),
    };
    db.query(format!(
        "CREATE USER {user}; GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {user}"
    ));
    let (scheme, _) = db.url.split_once("://").unwrap();
    let (_, address) = db.url.rsplit_once('@').unwrap();
    let pool = block_on(sqlx::Pool::<DB>::connect(&format!("{scheme}://{user}@{address}")));
    let store = SqlStore::new(pool.unwrap());

    let error = run(member(s), &store, TestHandler::new()).result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert!(error.to_string().contains("run `lowmark store migrate` once"), "{error}");
    assert!(matches!(block_on(store.migrate()), Err(Error::OldSchema(1))));
    assert!(matches!(block_on(store.offsets(&s.group)), Err(Error::OldSchema(1))));
    assert_eq!(version(db), 1);

    block_on(db.store(1).migrate()).unwrap();
    block_on(store.migrate()).unwrap();
    finish_format_1(s, db, &store);
    db.query(format!("{drop_grants} DROP USER {user}"));
}
