//! What is kept of the records that finish beyond the watermark.

use lowmark::{Failure, Order, Record};
use lowmark_testkit::{AccountsDb, Scenario, Sql, until_eq};

use crate::helpers::*;

on!(every_database:
    nothing_runs_again_after_a_restart,
    markers_stand_in_for_a_checkpoint,
    markers_behind_a_stuck_record_are_merged,
    a_batch_has_one_marker,
    a_record_that_is_given_up_has_a_marker,
);

fn nothing_runs_again_after_a_restart<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 3, 10);
    let handler = TestHandler::new();
    let first = run(s.member(), &db.store(4), handler.clone());
    s.until_commit(0, 10);
    first.stop();
    assert!(markers(db).is_empty());
    write(s, 3, 10..11);
    let second = run(s.member(), &db.store(4), handler.clone());
    s.until_commit(0, 11);
    second.stop();
    assert_eq!(handler.offsets(), Vec::from_iter(0..11));
    db.audit(records(3, 0..11));
}

fn markers_stand_in_for_a_checkpoint<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 5, 20);
    let first =
        run(member_without_commits(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 7));
    until_eq(|| db.applied_count(), 17);
    first.shut_down().unwrap_err();
    assert_eq!(db.value("SELECT next_offset FROM lowmark_offsets"), 0);
    assert_eq!(stored(s, db), Some(7));

    let handler = TestHandler::new();
    let second = run(member(s), &db.store(4), handler.clone());
    s.until_commit(0, 20);
    second.stop();
    assert_eq!((handler.offsets(), markers(db)), (vec![7, 12, 17], vec![]));
    db.audit(records(5, 0..20));
}

fn markers_behind_a_stuck_record_are_merged<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.set_order(Order::Unordered);
    s.create(1);
    s.admin.write(&s.topic, vec![lowmark_testkit::Input::to(0); 1200], &[], None).unwrap();
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 2));
    until_eq(|| markers(db), [[3, 1199]]);
    first.stop();
    let handler = TestHandler::new();
    let second = run(member(s), &db.store(4), handler.clone());
    s.until_commit(0, 1200);
    second.stop();
    assert_eq!((handler.offsets(), markers(db)), (vec![2], vec![]));
    db.audit((0..1200).map(|offset| (0, 0, offset)));
}

fn a_batch_has_one_marker<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 30);
    let member = run_full_batches(member_without_commits(s), &db.store(4), 10, TestHandler::new());
    until_eq(|| markers(db), [[0, 9], [10, 19], [20, 29]]);
    member.shut_down().unwrap_err();
    db.audit(records(1, 0..30));
}

fn a_record_that_is_given_up_has_a_marker<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 6);
    let dead = format!("{}-dead", s.topic);
    s.create_topic(&dead, 1, &[]);
    let outcome = |record: &Record| match record.offset() {
        1 | 3 => Err(Failure::permanent("no")),
        _ => Ok(()),
    };
    let first = member_without_commits(s).with(|builder| {
        builder.dead_letter(&*dead).on_failure(|record, _, decision| {
            if record.offset() == 1 { lowmark::Decision::Skip } else { decision }
        })
    });
    let first = run(first, &db.store(4), TestHandler::returning(outcome));
    until_eq(|| db.applied_count(), 4);
    first.shut_down().unwrap_err();
    assert_eq!((stored(s, db), s.admin.read(&dead, 0).unwrap().len()), (Some(6), 1));
    db.audit(records(1, [0, 2, 4, 5]));
}
