//! A key that keeps failing: its lane is parked, and a checkpoint replaces the markers beside it.

use std::ops::Range;

use lowmark::{ErrorKind, FailedRecords, Failure, Order, Record};
use lowmark_testkit::{
    AccountsDb, Input, Member, Running, Scenario, Sql, apply_record, block_on, key_number, until_eq,
};

use crate::helpers::*;

on!(every_database:
    the_markers_beside_a_dead_key_stay_few,
    a_parked_lane_that_moves_before_a_crash_is_applied_once,
    a_rewind_voids_the_checkpoint_from_its_offset_on,
    another_order_applies_each_record_once,
    a_damaged_checkpoint_stops_the_consumer,
);

const RECORDS: i64 = 3000;
const HEALTHY: i64 = RECORDS * 2 / 3;

/// Every third record has key 1.
fn key(offset: i64) -> i64 {
    if offset % 3 == 0 { 1 } else { 2 + offset % 30 }
}

fn keyed(offsets: Range<i64>) -> impl Iterator<Item = (i32, i64, i64)> {
    offsets.map(|offset| (0, key(offset), offset))
}

fn fill(s: &Scenario) {
    s.create(1);
    s.admin.write(&s.topic, (0..RECORDS).map(|n| Input::to(0).key(key(n))), &[], None).unwrap();
}

/// Runs batches, in which the records of key 1 fail from offset `dead_from` on. The budget holds
/// some 350 records.
fn run_with<DB: Sql>(member: Member, db: &AccountsDb<DB>, dead_from: i64) -> Running {
    let handler = async move |records: Vec<Record>, tx: &mut DB::Connection| {
        let mut failed = FailedRecords::new();
        let is_dead = |r: &&Record| key_number(r.key()) == 1 && r.offset() >= dead_from;
        records.iter().filter(is_dead).for_each(|record| failed.push(record, "down"));
        failed.into_result()?;
        for record in &records {
            apply_record::<DB>(record, tx).await?;
        }
        Ok(())
    };
    let store = db.store(4);
    let batching = lowmark::Batching::new(20, ms(5));
    member.memory_budget(64 << 10, 0).start(|consumer| store.run_batch(consumer, batching, handler))
}

fn leave_a_dead_key<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    fill(s);
    let first = run_with(member(s), db, 0);
    until_eq(|| db.applied_count(), HEALTHY);
    assert!(first.partition(0, |p| Some(p.parked_lanes)) >= Some(1));
    first.stop();
}

fn finish<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let member = run_with(member(s), db, RECORDS);
    s.until_commit(0, RECORDS);
    member.stop();
    let checkpoints = db.value("SELECT count(checkpoint) FROM lowmark_offsets");
    assert_eq!((markers(db).len(), checkpoints), (0, 0));
}

fn the_markers_beside_a_dead_key_stay_few<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_dead_key(s, db);
    assert_eq!((markers(db).len(), stored(s, db)), (0, Some(0)));
    assert!(db.value("SELECT length(checkpoint) FROM lowmark_offsets") < 200);
    finish(s, db);
    db.audit(keyed(0..RECORDS));
}

fn a_parked_lane_that_moves_before_a_crash_is_applied_once<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    leave_a_dead_key(s, db);
    let crashing = run_with(member_without_commits(s), db, 900);
    until_eq(|| db.applied_count(), HEALTHY + 300);
    crashing.shut_down().unwrap_err();

    // Its saves must keep the markers of records that the checkpoint has as unfinished.
    let third = run_with(member(s), db, 1800);
    s.until_commit(0, 1800);
    third.stop();
    finish(s, db);
    db.audit(keyed(0..RECORDS));
}

fn a_rewind_voids_the_checkpoint_from_its_offset_on<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_dead_key(s, db);
    block_on(db.store(1).rewind(&s.group, &partition(s), 2700)).unwrap();
    finish(s, db);
    db.audit(keyed(0..RECORDS).chain(keyed(2700..RECORDS).filter(|record| record.1 != 1)));
}

fn another_order_applies_each_record_once<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_dead_key(s, db);
    s.set_order(Order::Partition);
    let second = run_with(member(s), db, 900);
    s.until_commit(0, 900);
    second.stop();
    finish(s, db);
    db.audit(keyed(0..RECORDS));
}

fn a_damaged_checkpoint_stops_the_consumer<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_dead_key(s, db);
    db.query("UPDATE lowmark_offsets SET checkpoint = substr(checkpoint, 1, 20)");
    let handler = TestHandler::returning(|_| Err(Failure::fatal("nothing may run")));
    let error = run(member(s), &db.store(4), handler).result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert!(error.to_string().contains("the checkpoint of"), "{error}");
}
