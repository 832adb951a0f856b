//! `lowmark skip` and `lowmark store skip`.

use std::time::Duration;

use lowmark::{Failure, Record};
use lowmark_testkit::{AccountsDb, Input, Scenario, apply_record, on_kafka, until_eq};
use sqlx::{Sqlite, SqliteConnection};

use crate::helpers::*;

on_kafka!(
    a_skip_keeps_the_lane_entries,
    a_skip_that_a_consumer_with_fixed_partitions_undoes_is_an_error,
    a_store_skips_only_a_record_that_exists,
);

/// Keys 0 and 1 are stuck, and have half of the records.
fn a_skip_keeps_the_lane_entries(s: &Scenario) {
    const RECORDS: i64 = 8000;
    s.create(1);
    s.write((0..RECORDS).map(|n| Input::to(0).key(if n % 4 < 2 { n % 4 } else { n })));
    let first =
        s.member().memory_budget(256 << 10, 0).run(async |record: Record| match record.offset() {
            0 | 1 => Err(Failure::retry_after("stuck", Duration::from_secs(3600))),
            _ => Ok(()),
        });
    until_eq(|| s.calls(0).len(), 4002);
    first.stop();
    assert_eq!(s.committed_lanes(0), 2);

    let skip = |offset: i64| {
        let line = format!(
            "skip --group {} --topic {} --partition 0 --offset {offset} --execute",
            s.group, s.topic
        );
        lowmark(&s.brokers, &line)
    };
    skip(2).expect(1, "finished already");
    skip(RECORDS).expect(1, "has no offset");
    skip(401).expect(1, "has the same key");
    for offset in [1, 5, 0] {
        s.exempt(0, offset..offset + 1);
        skip(offset).expect(0, "");
    }
    assert_eq!((s.committed(0), s.committed_lanes(0)), (Some(1), 2));

    let second = s.member().run(succeed);
    s.until_commit(0, RECORDS);
    second.stop();
    assert_eq!(s.calls(0), Vec::from_iter((0..RECORDS).filter(|&offset| offset != 5)));
}

fn a_skip_that_a_consumer_with_fixed_partitions_undoes_is_an_error(s: &Scenario) {
    s.disable_checker(lowmark_testkit::Guarantee::Fenced, "the member's commit undoes the skip");
    s.create(1);
    s.fill(0, 3);
    let member = s.bare_member().with(|builder| builder.partitions(&s.topic, [0]));
    let member = member.run(async |record: Record| match record.offset() {
        1 => Err(Failure::retry_after("stuck", Duration::from_secs(3600))),
        _ => Ok(()),
    });
    s.until_checkpoint(0, 1, [2]);
    s.exempt(0, 1..2);
    let line =
        format!("skip --group {} --topic {} --partition 0 --offset 1 --execute", s.group, s.topic);
    lowmark(&s.brokers, &line).expect(1, "has undone the skip");
    member.stop();
    lowmark(&s.brokers, &line).expect(0, "");
    assert_eq!(s.committed(0), Some(3));
}

/// The stuck record is the last, so the store alone cannot tell it from the log's end.
fn a_store_skips_only_a_record_that_exists(s: &Scenario) {
    let db = AccountsDb::in_file().with_tables();
    let write = || s.admin.write(&s.topic, vec![Input::to(0).key(1); 2], &[], None).unwrap();
    s.create(1);
    write();
    let handler = async |record: Record, tx: &mut SqliteConnection| match record.offset() {
        1 => Err(Failure::retry_after("stuck", Duration::from_secs(3600))),
        _ => apply_record::<Sqlite>(&record, tx).await,
    };
    let member = s.member().start(|consumer| db.store(2).run(consumer, handler));
    s.until_commit(0, 1);

    let line = |offset: i64| {
        format!(
            "store skip --database-url {} --group {} --topic {} --partition 0 --offset {offset} --execute",
            db.url, s.group, s.topic
        )
    };
    for offset in [1, 2, 3] {
        let mut without_brokers = std::process::Command::new(env!("CARGO_BIN_EXE_lowmark"));
        let output = without_brokers.args(line(offset).split(' ')).output().unwrap();
        CommandOutput::from(output).expect(1, "--bootstrap-server");
    }
    lowmark(&s.brokers, &line(2)).expect(1, "has no offset 2");
    lowmark(&s.brokers, &line(1)).expect(0, "");
    write();
    s.until_commit(0, 4);
    member.stop();
    db.audit([0, 2, 3].map(|offset| (0, 1, offset)));
}
