//! An operator's rewind.

use lowmark::{Record, TopicPartition};
use lowmark_sql::Error;
use lowmark_testkit::{AccountsDb, Guarantee, Scenario, Sql, apply_record, block_on, until_eq};

use crate::helpers::*;

on!(every_database:
    an_idle_group_follows_a_rewind,
    a_rewind_cuts_markers_and_skips_nothing,
    a_rewind_of_nothing_is_refused,
);
on!(servers: a_transaction_from_before_a_rewind_is_fenced);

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

fn a_rewind_of_nothing_is_refused<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    let rewind =
        |offset| block_on(db.store(1).rewind(&s.group, &TopicPartition::new("t", 3), offset));
    assert!(matches!(rewind(-1), Err(Error::NegativeOffset(-1))));
    let error = rewind(0).unwrap_err().to_string();
    assert_eq!(error, format!("the store has nothing for t[3] in the group {:?}", s.group));
}
