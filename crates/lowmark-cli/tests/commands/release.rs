//! What the releases promised to scripts: the command's flags, its output, its exit codes and the
//! exporter's metrics. New flags, JSON fields and metrics pass.
//!
//! A transcript has a block for each command: `$` and its arguments, `exit` and its code, and then
//! each line of standard output after `|`. A line after `~` is a regular expression for a line of
//! output that varies, and a line after `!` is a text that standard error must contain.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use lowmark::{Consumer, Failure, Record};
use lowmark_testkit::{
    AccountsDb, Admin, Input, Kafka, KafkaOptions, describe_series, free_port, missing_lines,
    until, until_eq,
};
use regex::Regex;
use serde_json::Value;

use crate::helpers::*;

macro_rules! fixture {
    ($name:literal) => {
        include_str!(concat!("../fixtures/release-0.1.0/", $name))
    };
}

/// Runs a command line after replacing each of the variables in it.
fn run(line: &str, variables: &[(&str, &str)]) -> CommandOutput {
    let expand = |word: &str| {
        variables.iter().fold(word.to_owned(), |word, (name, value)| word.replace(name, value))
    };
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    command.args(line.split(' ').map(expand)).env_remove("DATABASE_URL").output().unwrap().into()
}

fn check_transcript(transcript: &str, variables: &[(&str, &str)]) {
    assert!(transcript.starts_with("$ "));
    for block in transcript[2..].split("\n$ ") {
        let mut lines = block.lines();
        let line = lines.next().unwrap();
        let output = run(line, variables);
        let context = format!("lowmark {line}\n{}{}", output.out, output.err);
        assert_eq!(lines.next().unwrap(), format!("exit {}", output.code), "{context}");
        let mut printed = output.out.lines();
        for expected in lines.filter(|line| !line.is_empty()) {
            let holds = match expected.split_at(1) {
                ("|", text) => printed.next() == Some(text),
                ("~", pattern) => {
                    let pattern = Regex::new(&format!("^{pattern}$")).unwrap();
                    printed.next().is_some_and(|line| pattern.is_match(line))
                }
                ("!", text) => output.err.contains(text),
                _ => panic!("the transcript has the line {expected:?}"),
            };
            assert!(holds, "expected {expected:?} from {context}");
        }
        assert_eq!(printed.next(), None, "{context}");
    }
}

/// Adds a line for a command, and for each fact about its arguments that its help states. Then it
/// does the same for its subcommands.
fn describe_command(path: &str, facts: &mut BTreeSet<String>) {
    let help = run(format!("{path} -h").trim_start(), &[]).expect(0, "").out;
    let name = format!("lowmark {path}").trim_end().to_owned();
    let subcommands = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    for line in subcommands.take_while(|line| !line.is_empty()) {
        let word = line.strip_prefix("  ").and_then(|line| line.split(' ').next()).unwrap();
        if !["", "help"].contains(&word) {
            describe_command(format!("{path} {word}").trim_start(), facts);
        }
    }
    let argument = Regex::new(r"^ {2,6}(?:(-\w), )?(--[\w-]+|<\w+>)( <| \[<)?").unwrap();
    let detail =
        Regex::new(r"\[(default|env|possible values|alias(?:es)?): ([^\]]+?)=?\]").unwrap();
    let mut flag = String::new();
    for line in help.lines().take_while(|&line| line != "Examples:") {
        if let Some(parts) = argument.captures(line) {
            flag = format!("{name} {}", &parts[2]);
            facts.insert(match parts.get(3).map(|value| value.as_str()) {
                None => flag.clone(),
                Some(" <") => format!("{flag} takes a value"),
                Some(_) => format!("{flag} may take a value"),
            });
            facts.extend(parts.get(1).map(|short| format!("{flag} short: {}", short.as_str())));
        }
        for parts in detail.captures_iter(line) {
            facts
                .extend(parts[2].split(", ").map(|value| format!("{flag} {}: {value}", &parts[1])));
        }
    }
    facts.insert(name);
}

#[test]
fn every_command_flag_value_and_default_remains() {
    let mut facts = BTreeSet::new();
    describe_command("", &mut facts);
    for released in [fixture!("flags.txt"), include_str!("../fixtures/release-0.2.0/flags.txt")] {
        assert_eq!(missing_lines(released, &facts), [""; 0]);
    }
}

/// A command line that gets as far as the refused connection has been accepted.
#[test]
fn command_lines_are_accepted_or_refused_as_before() {
    let closed = format!("127.0.0.1:{}", free_port().unwrap());
    let empty = tempfile::NamedTempFile::new().unwrap();
    let variables = [("$CLOSED", &*closed), ("$EMPTY_FILE", empty.path().to_str().unwrap())];
    // The commands are independent, and each takes a moment to give up on the connection.
    std::thread::scope(|scope| {
        for block in fixture!("arguments.txt").split("\n\n") {
            scope.spawn(move || check_transcript(block, &variables));
        }
    });
}

#[test]
fn store_prints_the_same() {
    let db = AccountsDb::in_file().with_tables();
    db.query(
        "INSERT INTO lowmark_offsets (id, group_name, topic, partition_id, generation, next_offset, leader_epoch) \
         VALUES (1, 'g', 't', 0, 1, 40, 0), (2, 'g', 't', 1, 2, 50, 0)",
    );
    check_transcript(fixture!("store.txt"), &[("$URL", &db.url)]);
}

/// `demo.rs` checks the fields of its JSON.
#[test]
fn demo_prints_the_same_table() {
    check_transcript(fixture!("demo.txt"), &[]);
}

/// Checks that `current` has all that `released` has. The string `"<number>"` stands for any number,
/// and `"<text>"` for any string.
fn assert_has(current: &Value, released: &Value, path: &str) {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            for (key, value) in released {
                let path = format!("{path}.{key}");
                assert_has(current.get(key).unwrap_or_else(|| panic!("no {path}")), value, &path);
            }
        }
        (Value::Array(current), Value::Array(released)) if current.len() == released.len() => {
            current.iter().zip(released).for_each(|(one, other)| assert_has(one, other, path));
        }
        (Value::Number(_), _) if released == "<number>" => {}
        (Value::String(_), _) if released == "<text>" => {}
        _ => assert_eq!(current, released, "{path}"),
    }
}

/// Both partitions of `orders` have 10 records, and partition 0 has lost its first two. The group
/// `live` has a member that is stuck at offset 3 of partition 1, `idle` has commits at 5, `done` at
/// the end, and retention has passed the commit of `late`.
fn create_groups(brokers: &str, runtime: &tokio::runtime::Runtime) {
    let admin = Admin::new(brokers);
    admin.create_topic("orders", 2, &[]).unwrap();
    // The tables show this age, and the time until retention, in days and hours.
    let written = UNIX_EPOCH.elapsed().unwrap() - Duration::from_hours(48);
    let input = |n| Input { timestamp: Some(written.as_millis() as i64), ..Input::to(n % 2) };
    admin.write("orders", (0..20).map(input), &[], None).unwrap();
    admin.commit_all("idle", "orders", 2, 5).unwrap();
    admin.commit_all("done", "orders", 2, 10).unwrap();
    admin.commit("late", "orders", 0, 1, "").unwrap();
    admin.delete_records("orders", 0, 2).unwrap();
    let consumer = Consumer::builder(brokers, "live").topic("orders").build().unwrap();
    runtime.spawn(consumer.run(async |record: Record| {
        match (record.partition(), record.offset()) {
            (1, 3) => Err(Failure::retry_after("stuck", Duration::from_secs(3600))),
            _ => Ok(()),
        }
    }));
    until(|| {
        let report = lowmark(brokers, "lag --group live --format json").out;
        let group = &serde_json::from_str(&report).unwrap_or(Value::Null)["groups"][0];
        group["lag"] == 7 && group["unfinished_lag"] == 1 && group["unknown_partitions"] == 0
    });
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn groups_lag_and_the_exporter_print_the_same() {
    let kafka = Kafka::start(KafkaOptions::default()).unwrap();
    let (brokers, runtime) = (kafka.address(), tokio::runtime::Runtime::new().unwrap());
    create_groups(&brokers, &runtime);

    let report = lowmark(&brokers, "lag --format json --group live --group late").expect(0, "").out;
    let [current, released] = [&report, fixture!("lag.json")].map(serde_json::from_str::<Value>);
    assert_has(&current.unwrap(), &released.unwrap(), "");

    let usual = fixture!("exporter-metrics.txt");
    let both = [usual, fixture!("kafka-lag-exporter-metrics.txt")].concat();
    for (flags, released, text) in [
        ("--timeout 10000", usual, "lowmark_group_lag{consumergroup=\"live\"} 7\n"),
        ("--kafka-lag-exporter", &both, "cluster_name=\"default\""),
    ] {
        let exporter = Exporter::start(&brokers, flags);
        let series = || describe_series(&exporter.get("/metrics").1, "");
        until_eq(|| missing_lines(released, &series()), [""; 0]);
        until(|| exporter.has(text));
    }

    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, "orders,0,7\norders,1,8\n").unwrap();
    let variables = [("$BROKERS", &*brokers), ("$PLAN", plan.path().to_str().unwrap())];
    check_transcript(fixture!("lag.txt"), &variables);
    check_transcript(fixture!("groups.txt"), &variables);
}
