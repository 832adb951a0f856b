//! Where a partition starts, and stored positions that the log no longer has.

use std::cell::RefCell;
use std::sync::Mutex;

use lowmark::{ErrorKind, Failure, OutOfRange, Record, Start};
use lowmark_testkit::{
    AccountsDb, Broker, Engine, Guarantee, Kafka, KafkaOptions, Scenario, Sql, logged, until,
    until_eq,
};

use crate::helpers::*;

on!(every_database:
    a_group_that_moves_to_the_store_starts_from_its_commit,
    the_database_wins_over_kafka,
    the_start_is_stored_before_any_record,
    an_offset_beyond_the_end_meets_the_policy,
);
on!([sqlite_on_kafka postgres mysql mariadb]:
    retention_meets_the_policy,
    a_recreated_topic_meets_the_policy,
);

fn finish<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, end: i64) {
    let member = run(member(s), &db.store(4), TestHandler::new());
    until_eq(|| member.partition(0, |p| p.watermark), Some(end));
    s.until_commit(0, end);
    member.stop();
}

/// Checks that the policy to stop does so, and leaves the store as it was.
fn stop_at<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>, why: &str) {
    let before = (stored(s, db), markers(db));
    let member = member(s).with(|builder| builder.out_of_range(OutOfRange::Stop));
    let error = run(member, &db.store(4), TestHandler::new()).result().unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfRange && error.to_string().contains(why), "{error}");
    assert_eq!((stored(s, db), markers(db)), before);
}

fn a_group_that_moves_to_the_store_starts_from_its_commit<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) {
    create(s, 10, 10);
    let handler = async |record: Record| match record.offset() {
        4 | 7 => Err(Failure::retry_after("stuck", HOUR)),
        _ => Ok(()),
    };
    let earlier = member(s).start(|consumer| consumer.run(handler));
    s.until_checkpoint(0, 4, [5, 6, 8, 9]);
    earlier.stop();
    finish(s, db, 10);
    db.audit(records(10, [4, 7]));
}

fn the_database_wins_over_kafka<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "the test moves Kafka's commit");
    create(s, 2, 10);
    finish(s, db, 10);
    for (commit, end) in [(3, 15), (20, 20)] {
        write(s, 2, end - 5..end);
        s.admin.commit(&s.group, &s.topic, 0, commit, "").unwrap();
        finish(s, db, end);
    }
    db.audit(records(2, 0..20));
}

fn the_start_is_stored_before_any_record<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 1, 5);
    let latest = || member(s).with(|builder| builder.start(Start::Latest));
    let first = run(latest(), &db.store(4), TestHandler::new());
    until(|| first.partitions() == [0]);
    assert_eq!(stored(s, db), Some(5));
    first.stop();
    write(s, 1, 5..8);
    let second = run(latest(), &db.store(4), TestHandler::new());
    s.until_commit(0, 8);
    second.stop();
    db.audit(records(1, 5..8));
}

fn an_offset_beyond_the_end_meets_the_policy<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "the commit falls with the position");
    create(s, 1, 3);
    finish(s, db, 3);
    db.query("UPDATE lowmark_offsets SET next_offset = 50, leader_epoch = -1");
    stop_at(s, db, "the log was cut below offset 50");
    let member = run(member(s), &db.store(4), TestHandler::new());
    until_eq(|| db.applied_count(), 6);
    member.stop();
    db.audit(records(1, (0..3).chain(0..3)));
}

fn retention_meets_the_policy<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 20, 20);
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|n| n == 3 || n == 12));
    s.until_checkpoint(0, 3, (4..20).filter(|&offset| offset != 12));
    first.stop();
    s.admin.delete_records(&s.topic, 0, 10).unwrap();
    stop_at(s, db, "offsets 3 to 9 were deleted");
    finish(s, db, 20);
    assert_eq!(logged(&[&s.topic, "WARN", "offsets 3 to 9 were deleted"]).len(), 1);
    db.audit(records(20, (0..20).filter(|&offset| offset != 3)));
}

fn a_recreated_topic_meets_the_policy<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    s.disable_checker(Guarantee::Fenced, "the commit falls with the position");
    create(s, 10, 10);
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 3));
    s.until_checkpoint(0, 3, 4..10);
    first.stop();
    s.admin.delete_topic(&s.topic).unwrap();
    until(|| !s.admin.topics().unwrap().contains(&s.topic));
    create(s, 10, 15);
    stop_at(s, db, "the topic was recreated");
    finish(s, db, 15);
    db.audit(records(10, (0..10).filter(|&offset| offset != 3).chain(0..15)));
}

/// In each log the records from 6 on are replaced: under a watermark, under markers, and under a
/// consumer that is running.
fn replace_records<DB: Sql>(db: impl Fn() -> AccountsDb<DB>) {
    // A truncation restarts the broker, and several starting at once would starve the other tests.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let kafka = RefCell::new(Kafka::start(KafkaOptions::default()).unwrap());
    let address = kafka.borrow().address();
    for (stuck, is_running) in [(-1, false), (2, false), (2, true)] {
        let db = &db().with_tables();
        Scenario::run(Broker::Kafka(address.clone()), |s| {
            s.disable_checker(Guarantee::Fenced, "the commit falls with the position");
            create(s, 40, 6);
            write(s, 40, 6..10);
            let handler =
                if stuck < 0 { TestHandler::new() } else { TestHandler::stuck_on(|n| n == 2) };
            let mut first = Some(run(member(s), &db.store(4), handler));
            until_eq(|| db.applied_count(), 10 - i64::from(stuck > 0));
            first.take_if(|_| !is_running).into_iter().for_each(|member| member.stop());
            kafka.borrow_mut().truncate_logs(&s.topic, &[(0, 6)]).unwrap();
            write(s, 40, 6..15);
            if let Some(member) = first {
                until_eq(|| db.applied_count(), 18);
                member.stop();
            }
            finish(s, db, 15);
            db.audit(records(40, (0..10).chain(6..15)));
        });
    }
}

mod a_cut_log_voids_the_markers_of_what_it_lost {
    use super::*;

    macro_rules! on_own_kafka {
        ($($test:ident: $db:expr,)*) => {$(
            #[test]
            #[ignore = "needs Apache Kafka and the database: run `just test-real`"]
            fn $test() {
                replace_records(|| $db);
            }
        )*};
    }

    on_own_kafka! {
        sqlite: AccountsDb::in_file(),
        postgres: AccountsDb::<sqlx::Postgres>::on(&Engine::Postgres.shared_url()),
        mysql: AccountsDb::<sqlx::MySql>::on(&Engine::MySql.shared_url()),
        mariadb: AccountsDb::<sqlx::MySql>::on(&Engine::MariaDb.shared_url()),
    }
}
