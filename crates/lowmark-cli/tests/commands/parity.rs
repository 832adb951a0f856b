//! `lowmark groups` beside Kafka's own tool, output against output.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::Consumer;
use lowmark_testkit::{Broker, Input, Kafka, KafkaOptions, Scenario, tool_command, until_eq};

use crate::helpers::*;

const TOOL: &str = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand";

fn kafka_tool(s: &Scenario, line: &str) -> CommandOutput {
    let mut command = tool_command(TOOL).unwrap();
    command.args(line.split(' ')).args(["--bootstrap-server", &s.brokers]).output().unwrap().into()
}

fn ours(s: &Scenario, line: &str) -> CommandOutput {
    lowmark(&s.brokers, &format!("groups {line}"))
}

/// Kafka's rows are in no order. It prints some warnings among them, which lowmark keeps apart.
fn lines(output: &CommandOutput) -> Vec<&str> {
    let is_compared =
        |line: &&str| !line.is_empty() && !line.starts_with("WARN") && !line.starts_with("SLF4J");
    let mut lines =
        Vec::from_iter(output.out.lines().chain(output.err.lines()).filter(is_compared));
    lines.sort();
    lines
}

#[track_caller]
fn compare(s: &Scenario, code: i32, line: &str) -> CommandOutput {
    let (ours, kafka_tool) = (ours(s, line).expect(code, ""), kafka_tool(s, line));
    assert_eq!(lines(&ours), lines(&kafka_tool), "{line}");
    assert!(!lines(&ours).is_empty(), "{line}");
    ours
}

/// `orders` has 10 records in each of two partitions, an hour apart, and has lost the first two of
/// partition 0. The group `gone` has commits there, and `lagging` one that retention has passed.
fn fill(s: &Scenario) {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    s.admin.create_topic("orders", 2, &[]).unwrap();
    let input = |n: i64| Input {
        timestamp: Some(now - (10 - n / 2) * 3_600_000),
        ..Input::to(n as i32 % 2)
    };
    s.admin.write("orders", (0..20).map(input), &[], None).unwrap();
    s.admin.commit_all("gone", "orders", 2, 5).unwrap();
    s.admin.commit("lagging", "orders", 0, 1, "").unwrap();
    s.admin.delete_records("orders", 0, 2).unwrap();
}

fn join(s: &Scenario, group: &str, properties: &[(&str, &str)]) -> lowmark::Control {
    let builder = Consumer::builder(&s.brokers, group).topic("orders");
    let builder =
        properties.iter().fold(builder, |builder, &(name, value)| builder.set(name, value));
    let consumer = builder.build().unwrap();
    let control = consumer.control();
    s.runtime().spawn(consumer.run(succeed));
    control
}

fn on_own_broker(scenario: fn(&Scenario)) {
    let kafka = Kafka::start(KafkaOptions::default()).unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        fill(s);
        scenario(s);
    });
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn lists_and_descriptions_match_kafkas_tool() {
    on_own_broker(|s| {
        let eager = [("partition.assignment.strategy", "range"), ("heartbeat.interval.ms", "200")];
        let _members = [
            join(s, "a-group-with-a-long-name", &eager),
            join(s, "a-group-with-a-long-name", &eager),
            join(s, "a-group-with-a-long-name", &eager),
            join(s, "static", &[("group.instance.id", "one")]),
            join(s, "modern", &[("group.protocol", "consumer")]),
        ];
        let count = |line, text| ours(s, line).out.matches(text).count();
        until_eq(|| count("--describe --all-groups --members", "/127.0.0.1"), 5);
        until_eq(|| count("--list --state", "Stable"), 3);
        until_eq(|| count("--describe --all-groups", " 10              10 "), 6);
        for line in [
            "--list",
            "--list --state",
            "--list --type consumer --state stable,empty",
            "--describe --all-groups",
            "--describe --group gone --group static --offsets --verbose --timeout 20000",
            "--describe --all-groups --members",
            "--describe --group a-group-with-a-long-name --members --verbose",
            "--describe --all-groups --state",
            "--describe --group static --state --verbose",
        ] {
            compare(s, 0, line);
        }
        compare(s, 1, "--reset-offsets --group modern --all-topics --to-earliest --execute");
        let output = ours(s, "--describe --group nobody --group gone")
            .expect(1, "Consumer group 'nobody' does not exist.");
        assert!(output.out.contains("gone"), "{output:?}");
    });
}

/// Its coordinator is still to be made and loaded.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn the_first_group_of_a_cluster_can_be_reset() {
    let kafka = Kafka::start(KafkaOptions::default()).unwrap();
    let admin = lowmark_testkit::Admin::new(&kafka.address());
    admin.create_topic("t", 1, &[]).unwrap();
    let line = "groups --reset-offsets --group g --topic t --to-latest --execute";
    lowmark(&kafka.address(), line).expect(0, "");
    assert_eq!(admin.committed("g", "t", 1).unwrap(), [Some(0)]);
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn resets_match_kafkas_tool() {
    on_own_broker(|s| {
        let commits = |group| s.admin.committed(group, "orders", 2).unwrap();
        let five_hours_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_mins(330);
        let datetime =
            format!("--topic orders --to-datetime {}", five_hours_ago.strftime("%FT%T.000"));
        for target in [
            "--all-topics --to-earliest",
            "--topic orders:1 --to-latest --dry-run",
            "--topic orders --to-offset 1",
            "--topic orders:0,1 --shift-by -4 --export",
            "--all-topics --shift-by 100",
            "--all-topics --by-duration PT2H30M",
            "--all-topics --by-duration PT1M",
            &datetime,
        ] {
            compare(s, 0, &format!("--reset-offsets --group gone {target}"));
        }
        compare(s, 0, "--reset-offsets --group lagging --topic orders --to-current");
        assert_eq!(commits("gone"), [Some(5); 2]);

        let plan = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &plan,
            compare(s, 0, "--reset-offsets --all-groups --all-topics --shift-by 2 --export").out,
        )
        .unwrap();
        let from_file =
            format!("--reset-offsets --all-groups --from-file {}", plan.path().display());
        compare(s, 0, &from_file);
        ours(s, &format!("{from_file} --execute")).expect(0, "");
        assert_eq!([commits("gone"), commits("lagging")], [[Some(7); 2], [Some(3), None]]);

        ours(s, "--reset-offsets --group new --topic orders --to-offset 99 --execute")
            .expect(0, "higher than latest");
        assert_eq!(commits("new"), [Some(10); 2]);
        ours(s, "--reset-offsets --group typo --all-topics --to-latest")
            .expect(1, "no offsets to reset");
        for (scope, error_text) in [
            ("--topic orders:7 --to-latest", "has no partition 7"),
            ("--topic nothing --to-latest", "does not exist"),
            ("--topic orders:x --to-latest", "Invalid partition 'x'"),
            ("--topic orders --shift-by 1", "Cannot shift offset for partition orders-1"),
        ] {
            ours(s, &format!("--reset-offsets --group lagging {scope} --execute"))
                .expect(1, error_text);
        }
        assert_eq!(commits("lagging"), [Some(3), None]);
    });
}
