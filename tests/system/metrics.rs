//! The metrics, as a Prometheus exporter shows them. Their names are API.

use lowmark::{Failure, Record};
use lowmark_testkit::{Guarantee, Scenario, on_both, on_embedded, until, until_eq};

use crate::helpers::*;

on_both!(partitions_report_while_paused_and_stop_when_revoked);
on_embedded!(outcomes_and_failures_are_counted);

fn partitions_report_while_paused_and_stop_when_revoked(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "the consumer ends paused");
    let metric = scraper(s);
    s.create(2);
    s.fill(0, 10);
    s.fill(1, 2);
    let member = s.member().run(stuck_on(|record| record.offset() == 4));
    s.until_checkpoint(0, 4, 5..10);
    member.control.pause();
    s.fill(0, 5);
    let first = |name| metric(&format!("partition_{name}"), "partition=\"0\"");
    let names =
        ["watermark", "committed_offset", "lag", "lead", "buffered_records", "failing_records"];
    until_eq(|| names.map(first), [4.0, 4.0, 11.0, 4.0, 6.0, 1.0].map(Some));
    let overall = ["lag_max", "lead_min", "partitions", "rebalances_total", "busy_slots"];
    until_eq(|| overall.map(|name| metric(name, "")), [11.0, 2.0, 2.0, 1.0, 0.0].map(Some));
    assert!(first("oldest_unfinished_age_seconds") > Some(0.0));
    for name in ["memory_bytes", "commits_total", "commit_duration_seconds_count"] {
        assert!(metric(name, "") > Some(0.0), "{name}");
    }

    member.stop();
    assert!(names.map(first).iter().all(|value| value.unwrap().is_nan()));
    assert_eq!(metric("partitions", ""), Some(0.0));
}

fn outcomes_and_failures_are_counted(s: &Scenario) {
    use rdkafka::types::{RDKafkaApiKey::OffsetCommit, RDKafkaRespErr::*};
    let metric = scraper(s);
    s.create(1);
    s.create_topic("letters", 1, &[]);
    s.fill(0, 10);
    s.embedded().fail_next(OffsetCommit, &[RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS]);
    let member = s.member();
    let recorder = member.recorder.clone();
    let skip_4 = move |record: &Record, _: &_, decision| {
        recorder
            .decided(record, if record.offset() == 4 { lowmark::Decision::Skip } else { decision })
    };
    let member =
        member.with(|b| b.handler_timeout(ms(300)).dead_letter("letters").on_failure(skip_4));
    let member = member.run(async |record: Record| match (record.offset(), record.attempt()) {
        (0, 1) => Err("once".into()),
        (1, 1) => panic!("once"),
        (2, 1) => std::future::pending().await,
        (3 | 4, _) => Err(Failure::permanent("always")),
        _ => Ok(()),
    });
    s.until_commit(0, 10);
    let outcomes = ["succeeded", "skipped", "dead_lettered"];
    until_eq(
        || outcomes.map(|outcome| metric("records_total", outcome)),
        [8.0, 1.0, 1.0].map(Some),
    );
    let causes = ["\"error", "\"timeout", "\"panic"];
    until_eq(|| causes.map(|cause| metric("failures_total", cause)), [3.0, 1.0, 1.0].map(Some));
    let names = ["retries_total", "commit_failures_total", "handler_duration_seconds_count"];
    until_eq(|| names.map(|name| metric(name, "")), [3.0, 1.0, 13.0].map(Some));
    until(|| metric("handler_duration_seconds_sum", "") >= Some(0.3));
    member.stop();
}
