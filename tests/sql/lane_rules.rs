//! The rules of lanes, and bounded runs, with the store.

use lowmark::{Builder, End, ErrorKind, Failure, Record};
use lowmark_testkit::{
    AccountsDb, Input, Member, Running, Scenario, Sql, key_number, until, until_eq,
};

use crate::helpers::*;

on!([sqlite postgres]:
    a_crash_never_applies_a_superseded_record_after_its_successor,
    a_bounded_run_with_rules_applies_each_record_once,
    another_lane_by_stops_at_lane_entries,
);

fn resume_when_read(member: Running, records: usize) -> Running {
    until_eq(|| member.partition(0, |it| Some(it.buffered)), Some(records));
    member.control.resume();
    member
}

fn a_crash_never_applies_a_superseded_record_after_its_successor<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    create(s, 2, 6);
    let latest = member_without_commits(s).with(Builder::latest_only).paused();
    let stuck = TestHandler::stuck_on(|offset| offset == 4);
    let crashing = resume_when_read(run(latest, &db.store(4), stuck.clone()), 6);
    until(|| db.applied_count() == 1 && stuck.offsets() == [4, 5]);
    crashing.shut_down().unwrap_err();

    // Without `latest_only`, every record that has no marker runs.
    let second = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 6);
    second.stop();
    db.audit(records(2, [0, 2, 4, 5]));
}

fn by_key(member: Member, name: &str) -> Member {
    member.with(|builder| {
        builder.lane_by(name, |it: &Record| Some(key_number(it.key()).to_be_bytes()))
    })
}

fn a_bounded_run_with_rules_applies_each_record_once<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 5, 100);
    let member = by_key(member(s), "account")
        .with(|b| b.lane_rate_limit(200).delay(ms(20)).until(End::AtStart));
    let handler =
        TestHandler::returning(|record| match record.offset() % 9 == 0 && fastrand::bool() {
            true => Err(Failure::defer(ms(2))),
            false => Ok(()),
        });
    run(member.with(|b| b.max_attempts(1)), &db.store(4), handler).result().unwrap();
    assert_eq!(stored(s, db), Some(100));
    db.audit(records(5, 0..100));
}

fn another_lane_by_stops_at_lane_entries<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.create(1);
    let key = |offset: i64| if offset % 3 == 0 { 1 } else { 2 + offset % 30 };
    s.admin.write(&s.topic, (0..1500).map(|n| Input::to(0).key(key(n))), &[], None).unwrap();
    let start = |name, handler| {
        run(by_key(member(s), name).memory_budget(32 << 10, 0), &db.store(4), handler)
    };
    let first = start("old", TestHandler::stuck_on(|offset| offset == 0));
    until_eq(|| db.applied_count(), 1000);
    first.stop();

    let error = start("new", TestHandler::new()).result().unwrap_err();
    assert!(error.kind() == ErrorKind::Store && error.to_string().contains("lane_by"), "{error}");
    let third = start("old", TestHandler::new());
    s.until_commit(0, 1500);
    third.stop();
    db.audit((0..1500).map(|offset| (0, key(offset), offset)));
}
