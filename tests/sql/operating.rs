//! An operator's decisions and seeks, with the store.

use lowmark::{Decision, Failure, Record, Resolution, SeekTo};
use lowmark_testkit::{
    AccountsDb, Guarantee, Scenario, Sql, apply_record, block_on, until, until_eq,
};

use crate::helpers::*;

on!(every_database: a_skip_survives_a_crash_and_rolls_its_attempt_back, a_seek_moves_the_store);

fn a_skip_survives_a_crash_and_rolls_its_attempt_back<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 3);
    let hang_on_1 = async |record: Record, tx: &mut DB::Connection| -> Result<(), Failure> {
        apply_record::<DB>(&record, tx).await?;
        if record.offset() == 1 {
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let store = db.store(4);
    let crashing = member_without_commits(s).start(|consumer| store.run(consumer, hang_on_1));
    until(|| crashing.control.stuck().iter().any(|record| record.offset == 1));
    crashing.control.pause();
    let skip = crashing.control.resolve(partition(s), 1, Decision::Skip);
    assert_eq!(block_on(skip).unwrap(), Resolution::Done);
    crashing.shut_down().unwrap_err();

    let second = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 3);
    second.stop();
    db.audit(records(1, [0, 2]));
}

fn a_seek_moves_the_store<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "a seek lowers the commit");
    create(s, 6, 6);
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 1));
    until_eq(|| db.applied_count(), 5);
    first.control.pause();
    block_on(first.control.seek([partition(s)], SeekTo::Offset(4))).unwrap();
    assert_eq!((stored(s, db), markers(db).len(), s.committed(0)), (Some(4), 0, Some(4)));
    first.control.resume();
    s.until_commit(0, 6);
    first.stop();
    db.audit(records(6, [0, 2, 3, 4, 5, 4, 5]));
}
