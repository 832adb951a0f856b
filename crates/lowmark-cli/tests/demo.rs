//! Runs the `lowmark demo` binary.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use lowmark_testkit::{Admin, Kafka, KafkaOptions, free_port, tool, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn demo(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    command.arg("demo").args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn error_text(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn assert_only_auto_commit_loses(arguments: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = demo(arguments);
    command.args(["--format", "json"]).current_dir(&folder).env("TMPDIR", folder.path());
    let output = command.output().unwrap();
    assert_eq!((output.status.success(), error_text(&output).as_str()), (true, ""));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let names = Vec::from_iter(rows.iter().map(|row| row["strategy"].as_str().unwrap()));
    assert_eq!(names, ["auto-commit", "sync-commit", "barrier", "lowmark", "lowmark-sql"]);
    for row in &rows {
        let fields = Vec::from_iter(row.as_object().unwrap().keys());
        assert_eq!(
            fields,
            ["duplicates", "lost", "out_of_order", "records_per_second", "strategy"]
        );
        assert!(row["records_per_second"].as_f64().unwrap() > 0.0, "{row}");
    }
    assert!(rows[0]["lost"].as_u64().unwrap() > 0, "{}", rows[0]);
    assert!(rows[1]["duplicates"].as_u64().unwrap() > 0, "{}", rows[1]);
    assert_eq!(rows[4]["duplicates"], 0);
    for row in &rows[1..] {
        assert!(row["lost"] == 0 && row["out_of_order"] == 0, "{row}");
    }
}

/// Sends a signal once the demo has a child at work. The child shares the demo's standard error,
/// so this returns only when both are gone.
fn signal_midway(mut parent: Child, signal: Signal) -> Output {
    let lines = BufReader::new(parent.stderr.as_mut().unwrap()).lines();
    assert!(lines.map(Result::unwrap).any(|line| line == "auto-commit: running"));
    kill_process(Pid::from_child(&parent), signal).unwrap();
    parent.wait_with_output().unwrap()
}

#[test]
fn on_the_embedded_broker_only_auto_commit_loses_records() {
    assert_only_auto_commit_loses(&[]);
}

#[test]
fn beside_a_dead_key_only_lowmark_finishes_the_other_keys() {
    let output = demo(&["--dead-key", "--format", "json"]).output().unwrap();
    assert_eq!((output.status.success(), error_text(&output).as_str()), (true, ""));
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let finished = |row: &Value| row["others_finished_percent"].as_f64().unwrap();
    assert!(rows[..3].iter().all(|row| finished(row) < 100.0), "{rows:?}");
    for row in &rows[3..] {
        assert!(finished(row) == 100.0 && row["lost"] == 0 && row["out_of_order"] == 0, "{row}");
    }
    assert_eq!(rows[4]["duplicates"], 0);
}

#[test]
fn in_an_outage_only_the_fixed_limit_gives_good_orders_up() {
    let output = demo(&["--outage", "--format", "json"]).output().unwrap();
    assert_eq!((output.status.success(), error_text(&output).as_str()), (true, ""));
    let [fixed, own]: [Value; 2] = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&fixed["strategy"], &own["strategy"]], ["fixed-limit", "lowmark"]);
    assert!(fixed["given_up"].as_u64() > Some(0) && own["given_up"] == 0, "{fixed} {own}");
    for less in ["refused_percent", "calls_in_outage"] {
        assert!(own[less].as_f64().unwrap() < fixed[less].as_f64().unwrap(), "{fixed} {own}");
    }
}

#[test]
fn no_child_outlives_an_interrupt_or_a_kill() {
    let output = signal_midway(demo(&[]).spawn().unwrap(), Signal::INT);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(130), 0));
    signal_midway(demo(&[]).spawn().unwrap(), Signal::KILL);
}

#[test]
fn tls_is_built_in_and_an_unreachable_broker_is_named() {
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let arguments = ["--bootstrap-server", &address, "-X", "security.protocol=ssl"];
    let output = demo(&arguments).output().unwrap();
    let text = error_text(&output);
    assert_eq!(output.status.code(), Some(1));
    assert!(text.contains(&address) && text.contains("Connection refused"), "{text}");
}

#[test]
fn a_wrong_property_is_named_without_its_value() {
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    for (property, cause) in [("sasl.pasword=hunter2", "sasl.pasword"), ("hunter2", "NAME=VALUE")] {
        let output = demo(&["--bootstrap-server", &address, "-X", property]).output().unwrap();
        let text = error_text(&output);
        assert!(!output.status.success() && text.contains(cause), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn on_kafka_it_leaves_no_topic_or_group_behind() {
    let kafka = Kafka::start(KafkaOptions::default()).unwrap();
    let arguments = ["--bootstrap-server", &kafka.address()];
    assert_only_auto_commit_loses(&arguments);
    let output = signal_midway(demo(&arguments).spawn().unwrap(), Signal::INT);
    assert_eq!((output.status.code(), error_text(&output).as_str()), (Some(130), ""));

    until(|| Admin::new(arguments[1]).topics().unwrap() == ["__consumer_offsets"]);
    let groups = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand";
    assert_eq!(tool(groups, &[arguments[0], arguments[1], "--list"]).unwrap().trim(), "");
}

/// The README's `cargo run` needs exactly one default among the workspace's binaries.
#[test]
fn it_is_what_cargo_runs() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    let workspace: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = workspace["packages"].as_array().unwrap().iter();
    let defaults = Vec::from_iter(packages.filter_map(|package| package["default_run"].as_str()));
    assert_eq!(defaults, ["lowmark"]);
}
