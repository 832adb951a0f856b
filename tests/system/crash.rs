//! Members in processes of their own, one of which is killed.

use lowmark_testkit::{Entry, Input, Scenario, on_kafka, tool, until};
use lowmark_tests::{Variant, Worker, WorkerConfig};

use crate::helpers::WORKER_PROGRAM;

on_kafka!(a_million_records_survive_a_late_joiner_and_a_kill);

const PARTITIONS: i32 = 8;
const RECORDS: i32 = 1_000_000;

fn start_worker(s: &Scenario) -> Worker {
    let variant = Variant { quick: true, ..Variant::default() };
    Worker::start(WORKER_PROGRAM, &WorkerConfig { variant, ..WorkerConfig::new(s) })
}

/// The group's rows in Kafka's own tool, split into columns.
fn describe(s: &Scenario) -> Vec<Vec<String>> {
    let arguments = ["--bootstrap-server", &s.brokers, "--describe", "--group", &s.group];
    let table =
        tool("org.apache.kafka.tools.consumer.group.ConsumerGroupCommand", &arguments).unwrap();
    let rows = table.lines().filter(|line| line.starts_with(&s.group));
    rows.map(|row| row.split_whitespace().map(String::from).collect()).collect()
}

fn a_million_records_survive_a_late_joiner_and_a_kill(s: &Scenario) {
    s.create(PARTITIONS);
    s.write((0..RECORDS).map(|n| Input::to(n % PARTITIONS).key(n % 20_000)));
    let committed = || (0..PARTITIONS).filter_map(|partition| s.committed(partition)).sum::<i64>();

    // Beside other tests the whole log can take longer than one wait may.
    let until_committed = |records: i64| {
        (0..=records).step_by(100_000).for_each(|step| until(|| committed() >= step));
    };

    let first = start_worker(s);
    until_committed(100_000);
    let mut second = start_worker(s);
    until_committed(400_000);
    // This sends SIGKILL.
    drop(first);
    assert!(committed() < i64::from(RECORDS));
    until_committed(RECORDS.into());
    second.stop();

    let history = s.ledger.entries();
    let mut before_the_kill =
        history.iter().take_while(|entry| !matches!(entry, Entry::Killed { .. }));
    assert!(
        before_the_kill.any(
            |entry| matches!(entry, Entry::Started { member, .. } if *member == second.member)
        )
    );
    // The columns are group, topic, partition, current offset, log end and lag.
    let figures: Vec<_> = describe(s).iter().map(|row| row[3..6].join(" ")).collect();
    assert_eq!(figures, ["125000 125000 0"; PARTITIONS as usize]);
}
