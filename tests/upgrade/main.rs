//! A group of the last release is changed over to this code, on Apache Kafka and PostgreSQL.
//! `just upgrade` builds that release's member, and runs these tests.

mod group;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use lowmark_testkit::{Input, block_on, until, until_eq};

use crate::group::{Group, PARTITIONS, Release};

#[test]
fn a_rolling_upgrade_loses_nothing() {
    for protocol in ["classic", "consumer"] {
        Group::run("kafka", protocol, replace_the_members);
    }
}

/// The first new member upgrades the tables while the old ones write to them.
#[test]
fn a_rolling_upgrade_applies_nothing_twice_in_sql() {
    for protocol in ["classic", "consumer"] {
        Group::run("sql", protocol, |group| {
            replace_the_members(group);
            group.assert_once_and_in_order();
            assert_eq!(block_on(group.db.store(1).schema_version()).unwrap(), 2);
        });
    }
}

/// Each partition's first record fails throughout, so all other progress is in checkpoints or markers.
fn replace_the_members(group: &Group<'_>) {
    let s = group.scenario;
    let healthy = |count: i32| (0..count).map(|n| Input::to(n % PARTITIONS).key(n % 29));
    group.write((0..PARTITIONS).map(|partition| Input::to(partition).key("dead")));
    group.write(healthy(100 * PARTITIONS));
    let mut members = Vec::from_iter((0..3).map(|_| group.start(Release::Old)));
    (0..PARTITIONS).for_each(|partition| s.until_checkpoint(partition, 0, 1..=100));
    let first_rows = "SELECT count(*) FROM applied WHERE record_offset BETWEEN 1 AND 100";
    let applied_before = group.db.value(first_rows);

    let (is_done, admin, topic) = (AtomicBool::new(false), &s.admin, &s.topic);
    thread::scope(|scope| {
        // The sleep sets the load. The count ends it if the test fails.
        scope.spawn(|| {
            for _ in (0..3000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                admin.write(topic, healthy(10 * PARTITIONS), &[], None).unwrap();
                thread::sleep(Duration::from_millis(100));
            }
        });
        for step in 0..members.len() {
            let leaving = members.remove(0);
            // The second member is killed instead.
            if step == 1 {
                drop(leaving)
            } else {
                leaving.stop()
            }
            let joining = group.start(Release::New);
            until(|| joining.applied() >= 100);
            members.push(joining);
        }
        is_done.store(true, Ordering::Relaxed);
    });

    group.mend_and_finish();
    assert_eq!(group.db.value(first_rows), applied_before, "finished records ran again");
}

/// The dead key's backlog is three times the budget.
#[test]
fn a_lane_that_the_old_release_has_parked_runs_once() {
    for offsets in ["kafka", "sql"] {
        Group::run(offsets, "classic", |group| {
            group.db.query(include_str!("../sql/fixtures/format-2/postgres.sql"));
            let key = |n: i32| if n % 2 == 0 { "dead".to_owned() } else { n.to_string() };
            group.write((0..6000).map(|n| Input::to(0).key(key(n)).payload([b'x'; 1000])));
            let old = group.start(Release::Old);
            until_eq(|| old.applied(), 3000);
            old.stop();
            assert_eq!(group.scenario.committed_lanes(0), 1);

            let _new = group.start(Release::New);
            group.mend_and_finish();
            group.assert_once_and_in_order();
        });
    }
}
