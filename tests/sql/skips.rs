//! An operator's skip.

use lowmark_sql::Error;
use lowmark_testkit::{AccountsDb, Delivery, Gate, Scenario, Sql, block_on, until_eq};

use crate::helpers::*;

on!(every_database: a_record_that_may_not_exist_is_not_skipped);
on!(servers: a_skip_that_arrives_late_is_fenced);

/// Offset 1 of 3 is stuck.
fn leave_a_stuck_record<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 3);
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 1));
    s.until_checkpoint(0, 1, [2]);
    first.stop();
}

fn a_record_that_may_not_exist_is_not_skipped<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_stuck_record(s, db);
    let skip = |offset| block_on(db.store(1).skip(&s.group, &partition(s), offset));
    assert_eq!([0, 1].map(|offset| skip(offset).unwrap()), [false, true]);
    for offset in [3, 4, i64::MAX] {
        let error = skip(offset).unwrap_err().to_string();
        assert!(error.contains(&format!("offset {offset} ")), "{error}");
    }
    let in_log = block_on(db.store(1).skip_in_log(&s.group, &partition(s), 3, 3));
    assert!(matches!(in_log, Err(Error::BeyondLog { offset: 3, end: 3, .. })), "{in_log:?}");
    write(s, 3, 3..6);
    let second = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 6);
    second.stop();
    db.audit(records(3, [0, 2, 3, 4, 5]));
}

fn a_skip_that_arrives_late_is_fenced<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    leave_a_stuck_record(s, db);
    let ((proxy, store), late) = (store_behind_proxy(s, db), Gate::default());
    proxy.cut_at("INTO lowmark_done", Delivery::Delayed(late.clone()));
    block_on(store.skip(&s.group, &partition(s), 1)).unwrap_err();
    late.open();
    until_eq(|| proxy.cuts(), 1);
    assert_eq!(markers(db), [[2, 2]]);
}
