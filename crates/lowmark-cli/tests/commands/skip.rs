//! `lowmark skip`.

use std::time::Duration;

use lowmark::{Failure, Record};
use lowmark_testkit::{Input, Scenario, on_kafka, until_eq};

use crate::helpers::*;

on_kafka!(a_skip_keeps_the_lane_entries);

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
