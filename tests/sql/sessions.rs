//! The store as a guest in the user's pool.

use lowmark::Record;
use lowmark_sql::SqlStore;
use lowmark_testkit::{Books, Gate, Scenario, Sql, post, until_eq, wait};

use crate::helpers::*;

on!(every_database: one_connection_is_enough);
on!(servers: a_connection_is_left_for_saves, connections_go_back_as_they_came);

fn one_connection_is_enough<DB: Sql>(s: &Scenario, books: &Books<DB>) {
    create(s, 5, 50);
    let teller = Teller::judging(|r| if r.attempt() == 1 { Err("once".into()) } else { Ok(()) });
    let member = run(member(s), &books.store(1), teller);
    s.until_commit(0, 50);
    member.stop();
    books.audit(records(5, 0..50));
}

fn a_connection_is_left_for_saves<DB: Sql>(s: &Scenario, books: &Books<DB>) {
    create(s, 20, 20);
    let gate = Gate::default();
    let inner = gate.clone();
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        if record.offset() > 0 {
            inner.pass().await;
        }
        post::<DB>(&record, tx).await
    };
    let member = run(member(s), &books.store(4), handler);
    s.until_commit(0, 1);
    member.control.set_concurrency(100).unwrap();
    until_eq(|| (member.control.status().concurrency, member.control.status().busy_slots), (3, 3));
    futures::executor::block_on(member.control.commit()).unwrap();
    gate.open();
    s.until_commit(0, 20);
    member.stop();
}

fn connections_go_back_as_they_came<DB: Sql>(s: &Scenario, books: &Books<DB>) {
    s.create(1);
    let settings = match is_postgres::<DB>() {
        true => "SELECT setting::BIGINT FROM pg_settings WHERE name LIKE 'idle_in_transaction%'",
        false => "SELECT @@autocommit, @@wait_timeout, @@net_write_timeout",
    };
    let pool = books.pool(1);
    let on_pool =
        |sql: &str| wait(async { DB::run(&mut *pool.acquire().await?, sql).await }).unwrap();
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
        assert_eq!(books.value("SELECT latest FROM accounts WHERE id = 0"), last);
    }
}
