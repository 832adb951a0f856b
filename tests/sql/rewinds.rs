//! An operator's rewind.

use lowmark::{Record, TopicPartition};
use lowmark_sql::Error;
use lowmark_testkit::{
    AccountsDb, Delivery, Gate, Guarantee, Scenario, Sql, apply_record, block_on, until_eq,
};
use sqlx::Connection;

use crate::helpers::*;

on!(every_database:
    an_idle_group_follows_a_rewind,
    a_rewind_cuts_markers_and_skips_nothing,
    a_rewind_of_nothing_is_refused,
);
on!(servers:
    a_transaction_from_before_a_rewind_is_fenced,
    a_rewind_that_arrives_late_leaves_the_next_owner_alone,
);
on!([postgres]: a_rewind_that_meets_a_load_is_made_again);

fn rewind<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, offset: i64) {
    s.disable_checker(Guarantee::Fenced, "the commit falls with the position");
    block_on(db.store(1).rewind(&s.group, &partition(s), offset)).unwrap();
}

fn an_idle_group_follows_a_rewind<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 10);
    let member = run(s.member(), &db.store(4), TestHandler::new());
    s.until_commit(0, 10);
    member.control.pause();
    rewind(s, db, 4);
    s.until_commit(0, 4);
    member.control.resume();
    s.until_commit(0, 10);
    member.stop();
    db.audit(records(3, (0..10).chain(4..10)));
}

fn a_rewind_cuts_markers_and_skips_nothing<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 20, 20);
    let handler = async |records: Vec<Record>, tx: &mut DB::Connection| {
        let mut failed = lowmark::FailedRecords::new();
        for record in &records {
            apply_record::<DB>(record, tx).await?;
            if record.offset() == 2 {
                failed.push(record, lowmark::Failure::retry_after("stuck", HOUR));
            }
        }
        failed.into_result()
    };
    let first = run_full_batches(member(s), &db.store(4), 20, handler);
    s.until_checkpoint(0, 2, 3..20);
    first.stop();
    rewind(s, db, 15);
    assert_eq!((stored(s, db), markers(db)), (Some(2), vec![vec![3, 14]]));
    let second = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 20);
    second.stop();
    db.audit(records(20, (0..20).chain(15..20)));
}

fn a_transaction_from_before_a_rewind_is_fenced<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 10);
    let freezer = Freezer::new();
    let switch = freezer.switch.clone();
    let handler = TestHandler::returning(move |record| {
        switch.freeze_if(record.offset() == 7);
        Ok(())
    });
    let member = run(freezer.member(s), &db.store(4), handler);
    freezer.until_frozen();
    rewind(s, db, 0);
    freezer.resume();
    until_eq(|| stored(s, db), Some(10));
    member.stop();
    db.audit(records(1, (0..7).chain(0..10)));
}

/// The operator's second connection is cut too, so only the next owner's load can fence the rewind.
fn a_rewind_that_arrives_late_leaves_the_next_owner_alone<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    let run_up_to = |end| {
        let member = run(member(s), &db.store(4), TestHandler::new());
        s.until_commit(0, end);
        member.stop();
    };
    create(s, 3, 5);
    run_up_to(5);
    let ((proxy, store), late) = (store_behind_proxy(s, db), Gate::default());
    proxy.cut_at("DELETE FROM lowmark_done", Delivery::Delayed(late.clone()));
    proxy.cut_at("UPDATE lowmark_offsets", Delivery::Dropped);
    block_on(store.rewind(&s.group, &partition(s), 2)).unwrap_err();
    write(s, 3, 5..10);
    run_up_to(10);
    let before = proxy.cuts();
    late.open();
    until_eq(|| proxy.cuts(), before + 1);
    assert_eq!(stored(s, db), Some(10));
}

/// The load has the partition's row when the rewind reads the lease, and commits before it writes.
fn a_rewind_that_meets_a_load_is_made_again<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 5);
    let member = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 5);
    member.stop();
    let mut load = block_on(DB::Connection::connect(&db.url)).unwrap();
    block_on(DB::run(&mut load, "BEGIN; UPDATE lowmark_offsets SET generation = 1")).unwrap();
    let (store, group, name) = (db.store(1), s.group.clone(), partition(s));
    let rewind = s.runtime().spawn(async move { store.rewind(&group, &name, 2).await });
    let waiting = "SELECT count(*) FROM pg_stat_activity \
                   WHERE datname = current_database() AND wait_event_type = 'Lock'";
    until_eq(|| db.value(waiting), 1);
    block_on(DB::run(&mut load, "COMMIT")).unwrap();
    block_on(rewind).unwrap().unwrap();
    assert_eq!(stored(s, db), Some(2));
}

fn a_rewind_of_nothing_is_refused<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let rewind =
        |offset| block_on(db.store(1).rewind(&s.group, &TopicPartition::new("t", 3), offset));
    assert!(matches!(rewind(-1), Err(Error::NegativeOffset(-1))));
    let error = rewind(0).unwrap_err().to_string();
    assert_eq!(error, format!("the store has nothing for t[3] in the group {:?}", s.group));
}
