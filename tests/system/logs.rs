//! What a healthy consumer logs. librdkafka's lines name no group, so each member has a process.

use std::fs;

use lowmark_testkit::{
    Broker, Entry, Guarantee, Input, Kafka, KafkaOptions, OUTPUT_PARTITIONS, Scenario,
    output_topic, until,
};
use lowmark_tests::{Worker, WorkerConfig, Workload};

use crate::helpers::*;

/// Kafka's own defaults, in place of the test kit's quicker ones.
const DEFAULTS: &str = "
offsets.topic.num.partitions=50
group.initial.rebalance.delay.ms=3000
group.consumer.session.timeout.ms=45000
group.consumer.heartbeat.interval.ms=5000
broker.session.timeout.ms=9000
";

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_start_a_rebalance_and_a_stop_are_one_line_each_under_the_classic_protocol() {
    let strategy = "partition.assignment.strategy";
    on_a_new_broker(&[(strategy, "cooperative-sticky"), (strategy, "range")], 0);
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_start_a_rebalance_and_a_stop_are_one_line_each_under_the_consumer_protocol() {
    on_a_new_broker(&[("group.protocol", "consumer")], 0);
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_start_a_rebalance_and_a_stop_are_one_line_each_with_transactions() {
    let protocols =
        [("partition.assignment.strategy", "cooperative-sticky"), ("group.protocol", "consumer")];
    on_a_new_broker(&protocols, 10);
}

/// The workers have exactly-once outputs of `output_bytes`, unless that is 0.
fn on_a_new_broker(protocols: &[(&str, &str)], output_bytes: usize) {
    let options = KafkaOptions { properties: DEFAULTS.to_owned(), ..KafkaOptions::default() };
    let kafka = Kafka::start(options).unwrap();
    for &protocol in protocols {
        Scenario::run(Broker::Kafka(kafka.address()), |s| {
            a_second_member_comes(s, protocol, output_bytes)
        });
    }
}

/// Records run throughout, so that commits meet the rebalance.
fn a_second_member_comes(s: &Scenario, (name, value): (&str, &str), output_bytes: usize) {
    // Nothing asks about the group before its first member does.
    s.admin.create_topic(&s.topic, 2, &[]).unwrap();
    s.admin.create_topic(&output_topic(&s.topic), OUTPUT_PARTITIONS, &[]).unwrap();
    s.write((0..20_000).map(|n| Input::to(n % 2)));
    s.disable_checker(Guarantee::NoStall, "it stops early");
    if output_bytes > 0 {
        s.disable_checker(
            Guarantee::NoSkip,
            "the calls of a handler with outputs are not recorded",
        );
    }
    let start = || {
        let workload =
            Workload { concurrency: 2, handler_time: ms(50), output_bytes, ..Workload::default() };
        let (workload, properties) = (Some(workload), vec![(name.to_owned(), value.to_owned())]);
        let config = WorkerConfig { workload, properties, ..WorkerConfig::new(s) };
        let worker = Worker::start(WORKER_PROGRAM, &config);
        let has_committed = Entry::CommitAcknowledged { member: worker.member };
        until(|| s.ledger.entries().contains(&has_committed));
        (worker, config)
    };
    let (mut first, first_config) = start();
    s.watch(2);
    let (mut second, second_config) = start();
    first.stop();
    let is_its_own =
        |it: &&Entry| matches!(**it, Entry::Assigned { member, .. } if member == second.member);
    // An eager member is given its own partition again.
    let assignments = if value == "range" { 3 } else { 2 };
    until(|| s.ledger.entries().iter().filter(is_its_own).count() >= assignments);
    second.stop();

    let first = ["INFO started", "INFO assigned", "INFO revoked", "INFO stopped"];
    let second = ["INFO started", "INFO assigned", "INFO assigned", "INFO stopped"];
    assert_eq!([lines(&first_config), lines(&second_config)], [first, second], "{value}");
}

/// A worker's lines above DEBUG. An INFO line of lowmark's is cut after its first word.
fn lines(worker: &WorkerConfig) -> Vec<String> {
    let summary = |line: &str| {
        let (_time, line) = line.split_once(' ')?;
        let (level, rest) = line.trim_start().split_once(' ')?;
        match (level, rest.split_once("lowmark: ")) {
            ("DEBUG", _) => None,
            ("INFO", Some((_, text))) => Some(format!("INFO {}", text.split([':', ' ']).next()?)),
            _ => Some(format!("{level} {rest}")),
        }
    };
    fs::read_to_string(worker.log_file()).unwrap().lines().filter_map(summary).collect()
}
