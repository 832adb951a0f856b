//! `lowmark lag`.

use lowmark_testkit::{Scenario, on_kafka};
use serde_json::{Value, json};

use crate::helpers::*;

on_kafka!(the_table_and_the_json_have_the_figures, limits_have_an_exit_code_of_their_own);

fn the_table_and_the_json_have_the_figures(s: &Scenario) {
    let member = stuck_member(s);
    let lag = |flags: &str| {
        lowmark(&s.brokers, &format!("lag --group {} {flags}", s.group)).expect(0, "").out
    };
    let table = lag("--partitions --watch 1s --stall-after 500ms");
    let [titles, row] = [0, 1].map(|at| {
        table.lines().nth(at).unwrap().split("  ").map(str::trim).filter(|cell| !cell.is_empty())
    });
    let cells = std::collections::HashMap::<_, _>::from_iter(titles.zip(row));
    let shown =
        ["LAG", "UNFINISHED", "HELD-BY", "LEAD", "OUT/S", "VERDICT"].map(|title| cells[title]);
    assert_eq!(shown, ["17", "1", "3", "3", "0", "held"], "{table}");

    let report: Value = serde_json::from_str(&lag("--format json")).unwrap();
    let (group, row) = (&report["groups"][0], &report["groups"][0]["partitions"][0]);
    let found = json!([
        group["lag"],
        group["topics"][0]["unfinished_lag"],
        group["consume_rate"],
        group["protocol"]
    ]);
    assert_eq!(found, json!([17, 1, null, "classic"]));
    let found = json!([
        row["committed"],
        row["log_start"],
        row["stable"],
        row["log_end"],
        row["member"]["client_id"]
    ]);
    assert_eq!(found, json!([3, 0, 20, 20, "lowmark"]));
    member.stop();
}

fn limits_have_an_exit_code_of_their_own(s: &Scenario) {
    stuck_member(s).stop();
    let odd = format!("{}\x1b[2J", s.group);
    s.admin.commit(&odd, &s.topic, 0, 20, "").unwrap();
    let lag = |flags: &str| lowmark(&s.brokers, &format!("lag --topic-filter {} {flags}", s.topic));
    let table = lag("--max-lag 17 --min-lead 3").expect(0, "").out;
    assert!(
        table.lines().count() == 3 && table.contains("\\u{1b}[2J") && !table.contains('\x1b'),
        "{table}"
    );
    lag("--max-lag 16").expect(3, "has a lag of 17, which is above 16");
    lag("--min-lead 4").expect(3, "has a lead of 3");
    // The other group has nothing to read, so its lead does not count.
    lag(&format!("--min-lead 100 --group-exclude {}", s.group)).expect(0, "");
    lag("--max-lag 100 --group-filter mistyped").expect(1, "no group was found");
    s.admin.commit(&odd, &s.topic, 0, 99, "").unwrap();
    lag("--max-lag 100").expect(1, "is beyond the log's end");
    lag("--max-lag 100 --group nobody").expect(1, "Consumer group 'nobody' does not exist.");
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_limit_fails_for_a_group_whose_topic_the_user_may_not_describe() {
    let kafka = lowmark_testkit::Kafka::with_acls().unwrap();
    let (brokers, admin) = (kafka.address(), lowmark_testkit::Admin::new(&kafka.address()));
    admin.create_topic("t", 1, &[]).and_then(|()| admin.commit_all("g", "t", 1, 0)).unwrap();
    lowmark(&brokers, "lag --group g --max-lag 100").expect(0, "");
    kafka.deny("t", "Describe").unwrap();
    lowmark(&brokers, "lag --group g --max-lag 100").expect(1, "that this user may describe");
}
