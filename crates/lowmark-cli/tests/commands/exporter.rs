//! `lowmark exporter`, its alert rules and its dashboard.

use std::cell::RefCell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use lowmark_testkit::{Broker, Kafka, KafkaOptions, Prometheus, Scenario, until, until_eq};
use serde_json::Value;

use crate::helpers::*;
use crate::library::delete_group;

/// A name that would break out of a label.
const ODD: &str = "odd\"} 1\n\\é";

fn monitoring(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../monitoring").join(file)
}

/// The broker takes connections and never answers, and the timeout is an hour.
#[test]
fn a_scrape_does_not_wait_for_kafka() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let exporter = Exporter::start(&silent.local_addr().unwrap().to_string(), "--timeout 3600000");
    assert_eq!(exporter.get("/health").0, 503);
    assert!(exporter.has("\nlowmark_exporter_stale 1\n") && !exporter.has("last_look"));
}

#[test]
#[ignore = "needs Prometheus: run `just test-real`"]
fn the_alert_rules_pass_their_tests() {
    let output: CommandOutput = Command::new("promtool")
        .args(["test", "rules"])
        .arg(monitoring("alerts_test.yml"))
        .output()
        .unwrap()
        .into();
    output.expect(0, "");
}

#[test]
#[ignore = "needs Apache Kafka and Prometheus: run `just test-real`"]
fn prometheus_scrapes_it_and_answers_the_dashboard() {
    let kafka = RefCell::new(Kafka::start(KafkaOptions::default()).unwrap());
    let address = kafka.borrow().address();
    Scenario::run(Broker::Kafka(address), |s| {
        let member = stuck_member(s);
        s.admin.create_topic("unread", 3, &[]).unwrap();
        for (group, offset) in [(ODD, 20), ("hidden", 0)] {
            s.admin.commit(group, &s.topic, 0, offset, "").unwrap();
        }
        let exporter = Exporter::start(
            &s.brokers,
            "--stall-after 1s --group-exclude hid.* --kafka-lag-exporter prod",
        );
        let prometheus = Prometheus::start(&exporter.1, &monitoring("alerts.yml")).unwrap();
        let values = |query: &str| {
            Vec::from_iter(prometheus.query(query).unwrap().into_iter().map(|(_, value)| value))
        };
        until_eq(|| values("ALERTS{alertname='KafkaGroupHeld'}"), [1.0]);

        let (group, topic) = (format!("'{}'", s.group), format!("topic='{}'", s.topic));
        let (ours, theirs) =
            (format!("consumergroup={group}"), format!("cluster_name='prod',group={group}"));
        let member_labels =
            "member_host='/127.0.0.1',client_id='lowmark',consumer_id=~'lowmark-.+'";
        for (query, value) in [
            (format!("kafka_consumergroup_lag{{{ours},{topic},partition='0'}}"), 17),
            (format!("kafka_consumergroup_current_offset{{{ours},{topic},partition='0'}}"), 3),
            (format!("kafka_consumergroup_lag_sum{{{ours},{topic}}}"), 17),
            (format!("kafka_consumergroup_current_offset_sum{{{ours},{topic}}}"), 3),
            (format!("kafka_consumergroup_members{{{ours}}}"), 1),
            (format!("kafka_topic_partition_current_offset{{{topic},partition='0'}}"), 20),
            (format!("kafka_topic_partition_oldest_offset{{{topic},partition='0'}}"), 0),
            ("kafka_topic_partitions{topic='unread'}".to_owned(), 3),
            (
                format!(
                    "kafka_consumergroup_group_offset{{{theirs},{topic},partition='0',{member_labels}}}"
                ),
                3,
            ),
            (format!("kafka_consumergroup_group_lag{{{theirs},{member_labels}}}"), 17),
            (format!("kafka_consumergroup_group_lag_seconds{{{theirs}}} > bool 0"), 1),
            (format!("kafka_consumergroup_group_max_lag{{{theirs}}}"), 17),
            (format!("kafka_consumergroup_group_max_lag_seconds{{{theirs}}} > bool 0"), 1),
            (format!("kafka_consumergroup_group_sum_lag{{{theirs}}}"), 17),
            (format!("kafka_consumergroup_group_topic_sum_lag{{{theirs},{topic}}}"), 17),
            (
                format!(
                    "kafka_partition_latest_offset{{cluster_name='prod',{topic},partition='0'}}"
                ),
                20,
            ),
            (format!("kafka_partition_earliest_offset{{cluster_name='prod',{topic}}}"), 0),
            (format!("lowmark_group_unfinished_lag{{{ours}}}"), 1),
            (format!("lowmark_partition_held_by_offset{{{ours}}}"), 3),
            ("count(lowmark_group_lag)".to_owned(), 2),
        ] {
            // A scrape that times out hides every series until the next one.
            until_eq(|| (&query, values(&query)), (&query, vec![f64::from(value)]));
        }
        until(|| {
            let series = prometheus.query("lowmark_group_lag == 0").unwrap();
            series.first().is_some_and(|(labels, _)| labels["consumergroup"] == ODD)
        });

        let dashboard: Value =
            serde_json::from_slice(&std::fs::read(monitoring("dashboard.json")).unwrap()).unwrap();
        let targets = dashboard["panels"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|panel| panel["targets"].as_array().unwrap());
        let queries = Vec::from_iter(
            targets.map(|target| target["expr"].as_str().unwrap().replace("$group", "(?s).+")),
        );
        assert!(queries.len() > 10);
        for query in &queries {
            until_eq(|| (query, values(query).is_empty()), (query, false));
        }

        let mut check = Command::new("promtool");
        let mut check = check
            .args(["check", "metrics"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        check.stdin.take().unwrap().write_all(exporter.get("/metrics").1.as_bytes()).unwrap();
        // The names that end in `_sum` are kafka_exporter's.
        let warnings = CommandOutput::from(check.wait_with_output().unwrap()).err;
        assert!(warnings.lines().all(|line| line.contains("\"_sum\" suffix")), "{warnings}");

        member.stop();
        delete_group(&s.brokers, ODD);
        until_eq(|| values("count(lowmark_group_lag)"), [1.0]);
        until_eq(|| values("kafka_consumergroup_group_lag{client_id='unknown'}"), [17.0]);
        until_eq(|| exporter.get("/health"), (200, "ok\n".to_owned()));

        // The exporter polls all the time, so a kill is likely to come in the middle of a poll.
        for _ in 0..3 {
            kafka.borrow_mut().kill();
            until_eq(|| values("lowmark_exporter_stale"), [1.0]);
            until_eq(|| exporter.get("/health").0, 503);
            until_eq(|| values("lowmark_group_lag"), [17.0]);
            kafka.borrow_mut().restart().unwrap();
            until_eq(|| values("lowmark_exporter_stale"), [0.0]);
            until_eq(|| values("lowmark_group_lag"), [17.0]);
        }
    });
}
