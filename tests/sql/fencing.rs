//! Two consumers that both believe that they own a partition.

use std::time::Duration;

use lowmark::{Batching, Failure, Order, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{
    AccountsDb, Gate, Guarantee, Input, Running, Scenario, Sql, apply_record, logged, until,
    until_eq,
};
use sqlx::Pool;
use sqlx::pool::PoolOptions;

use crate::helpers::*;

on!(every_database: the_old_owner_applies_nothing, competing_owners_apply_each_record_once);
on!(servers:
    the_old_owner_applies_nothing_from_an_old_snapshot,
    the_old_owner_cannot_apply_what_was_skipped,
    the_old_owners_failure_does_not_count,
    the_old_owner_cannot_move_the_watermark_back,
    a_frozen_process_loses_its_row_locks,
    a_batch_needs_every_lease,
);

/// Starts a member that freezes in the transaction of 17, after it has read and before it writes.
fn freeze_in_17<DB: Sql>(s: &Scenario, pool: Pool<DB>, freezer: &Freezer, fails: bool) -> Running {
    s.disable_checker(Guarantee::Fenced, "Kafka does not fence members with fixed partitions");
    create(s, 1, 20);
    let switch = freezer.switch.clone();
    let handler = async move |record: Record, tx: &mut DB::Connection| {
        DB::run(tx, "SELECT count(*) FROM lowmark_offsets").await?;
        switch.freeze_if(record.offset() == 17);
        apply_record::<DB>(&record, tx).await?;
        if fails && record.offset() == 17 { Err(Failure::permanent("a duplicate")) } else { Ok(()) }
    };
    let old = run(freezer.member(s), &SqlStore::new(pool), handler);
    freezer.until_frozen();
    old
}

/// Resumes the frozen owner, and waits until it has loaded the position that the new owner stored.
fn resume_old_owner<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, freezer: &Freezer, old: Running) {
    freezer.resume();
    until_eq(|| old.partition(0, |p| p.watermark), Some(20));
    old.stop();
    assert_eq!(stored(s, db), Some(20));
}

fn take_over<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, pool: Pool<DB>, fails: bool) {
    let freezer = Freezer::new();
    let old = freeze_in_17(s, pool, &freezer, fails);
    let new = run(member(s), &db.store(4), TestHandler::new());
    if is_sqlite::<DB>() {
        // The frozen transaction has the whole file.
        until(|| new.has_problem("database is locked"));
        freezer.resume();
    }
    until_eq(|| db.applied_count(), 20);
    new.stop();
    resume_old_owner(s, db, &freezer, old);
    db.audit(records(1, 0..20));
}

fn the_old_owner_applies_nothing<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    take_over(s, db, db.pool(4), false);
}

fn the_old_owners_failure_does_not_count<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    take_over(s, db, db.pool(4), true);
}

fn the_old_owner_applies_nothing_from_an_old_snapshot<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let strict = match is_postgres::<DB>() {
        true => "SET default_transaction_isolation = 'repeatable read'",
        false => "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET autocommit = 0",
    };
    let _runtime = s.runtime().enter();
    let pool = PoolOptions::<DB>::new()
        .after_connect(move |connection, _| {
            Box::pin(async move { DB::run(connection, strict).await.map(drop) })
        })
        .connect_lazy(&db.url);
    let freezer = Freezer::new();
    let old = freeze_in_17(s, pool.unwrap(), &freezer, false);
    // It takes the lease and writes nothing else, so no conflict of rows saves the old owner.
    let new = run(member(s).paused(), &db.store(4), TestHandler::new());
    until(|| new.partitions() == [0]);
    new.stop();
    old.control.pause();
    freezer.resume();
    until(|| !logged(&[&s.topic, "is loaded from the store again"]).is_empty());
    until_eq(|| old.control.status().busy_slots, 0);
    db.audit(records(1, 0..17));
    old.control.resume();
    resume_old_owner(s, db, &freezer, old);
    db.audit(records(1, 0..20));
}

fn the_old_owner_cannot_apply_what_was_skipped<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let freezer = Freezer::new();
    let old = freeze_in_17(s, db.pool(4), &freezer, false);
    let refuse = |r: &Record| if r.offset() == 17 { Err(Failure::permanent("no")) } else { Ok(()) };
    let new =
        run(member(s).with(|b| b.skip_failed()), &db.store(4), TestHandler::returning(refuse));
    until_eq(|| db.applied_count(), 19);
    new.stop();
    resume_old_owner(s, db, &freezer, old);
    db.audit(records(1, (0..20).filter(|&offset| offset != 17)));
}

fn the_old_owner_cannot_move_the_watermark_back<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 20);
    let old = member(s).with(|builder| builder.manual_commits());
    let old = run(old, &db.store(4), TestHandler::stuck_on(|offset| offset == 5));
    until_eq(|| old.partition(0, |p| Some(p.failing)), Some(1));
    db.query("UPDATE lowmark_offsets SET generation = 1, next_offset = 20");
    // It fails, unless a check of the lease came first and left nothing to commit.
    let _ = futures::executor::block_on(old.control.commit());
    until_eq(|| old.partition(0, |p| p.watermark), Some(20));
    old.stop();
    assert_eq!((stored(s, db), s.committed(0)), (Some(20), Some(20)));
}

fn a_frozen_process_loses_its_row_locks<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "Kafka does not fence members with fixed partitions");
    create(s, 1, 20);
    let freezer = Freezer::new();
    let switch = freezer.switch.clone();
    let handler = TestHandler::returning(move |record| {
        switch.freeze_if(record.offset() == 17);
        Ok(())
    });
    let old = run(freezer.member(s), &db.store(4).idle_timeout(Duration::from_secs(2)), handler);
    freezer.until_frozen();
    let new = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 20);
    new.stop();
    resume_old_owner(s, db, &freezer, old);
    db.audit(records(1, 0..20));
}

/// Each takes the lease back whenever it loses it, in the middle of the other's transactions.
fn competing_owners_apply_each_record_once<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "Kafka does not fence members with fixed partitions");
    s.set_order(Order::Key);
    create(s, 40, 1500);
    let competitor = || member(s).with(|builder| builder.rate_limit(300));
    let competitors = [
        run(competitor(), &db.store(8), TestHandler::new()),
        run_batch(competitor(), &db.store(8), 7, TestHandler::new()),
        run_batch(competitor(), &db.store(8), 20, TestHandler::new()),
    ];
    until_eq(|| stored(s, db), Some(1500));
    // A member's last save may be fenced by another's lease, so its shutdown may fail.
    competitors.into_iter().for_each(|competitor| drop(competitor.shut_down()));
    db.audit(records(40, 0..1500));
    assert!(logged(&[&s.topic, "is loaded from the store again"]).len() > 1);
}

fn a_batch_needs_every_lease<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "Kafka does not fence members with fixed partitions");
    s.create(2);
    s.admin.write(&s.topic, [Input::to(0).key(1), Input::to(1).key(2)], &[], None).unwrap();
    let (has_begun, is_taken) = (Gate::default(), Gate::default());
    let (begun, taken) = (has_begun.clone(), is_taken.clone());
    let handler = async move |records: Vec<Record>, tx: &mut DB::Connection| {
        begun.open();
        taken.pass().await;
        for record in &records {
            apply_record::<DB>(record, tx).await?;
        }
        Ok(())
    };
    let reading =
        |numbers: &[i32]| s.bare_member().with(|b| b.partitions(&s.topic, numbers.to_vec()));
    let (store, batching) = (db.store(4), Batching::new(2, Duration::from_secs(5)));
    let old = reading(&[0, 1]).start(|consumer| store.run_batch(consumer, batching, handler));
    until(|| has_begun.is_open());
    let new = run(reading(&[1]), &db.store(4), TestHandler::new());
    until_eq(|| db.applied_count(), 1);
    is_taken.open();
    until(|| db.applied_count() > 1);
    new.stop();
    old.stop();
    db.audit([(0, 1, 0), (1, 2, 0)]);
}
