//! A classic group's rebalance waits for a member that has crashed, until that one's session ends.

use lowmark_testkit::{
    Broker, CountedKafka, Entry, LinkState, Member, Running, Scenario, on_kafka, until, until_eq,
};
use lowmark_tests::{Worker, WorkerConfig, Workload};

use crate::helpers::*;

on_kafka!(
    a_cooperative_member_commits_and_leaves,
    a_static_member_commits_and_stays,
    an_eager_member_leaves
);

/// Longer than any wait of a test, so the rebalance outlasts the scenario.
const SESSION_MS: u32 = 290_000;

fn named(s: &Scenario, client_id: &str, strategy: &str) -> Member {
    s.member().with(|builder| {
        builder
            .set("client.id", client_id)
            .set("session.timeout.ms", SESSION_MS)
            .set("partition.assignment.strategy", strategy)
    })
}

/// A second member takes one of the survivor's two partitions, crashes, and is replaced. Returns
/// the replacement and the partition that the survivor kept, once both wait for the crashed member.
fn crash_and_replace(s: &Scenario, survivor: &Running, strategy: &str) -> (Running, i32) {
    until_eq(|| survivor.partitions(), [0, 1]);
    let properties = [
        ("client.id", "crashed"),
        ("session.timeout.ms", &SESSION_MS.to_string()),
        ("heartbeat.interval.ms", "200"),
        ("partition.assignment.strategy", strategy),
    ];
    let config = WorkerConfig {
        properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        workload: Some(Workload::default()),
        ..WorkerConfig::new(s)
    };
    let crashed = Worker::start(WORKER_PROGRAM, &config);
    let is_its_assignment =
        |entry: &Entry| matches!(*entry, Entry::Assigned { member, .. } if member == config.member);
    until(|| s.ledger.entries().iter().any(is_its_assignment) && survivor.partitions().len() == 1);
    let kept = survivor.partitions()[0];
    // This sends SIGKILL.
    drop(crashed);
    let replacement = named(s, "replacement", strategy).run(succeed);
    s.until_members(&["crashed", "replacement", "survivor"]);
    for member in [survivor, &replacement] {
        until(|| member.has_problem("waiting for the group's rebalance"));
    }
    (replacement, kept)
}

/// Returns once the survivor has stopped, with the replacement.
fn commits_during_the_wait(s: &Scenario, survivor: Member) -> Running {
    s.create(2);
    let (gate, handler) = holding(|record| record.offset() == 5);
    let survivor = survivor.run(handler);
    let (replacement, kept) = crash_and_replace(s, &survivor, "cooperative-sticky");
    s.fill(kept, 10);
    s.until_checkpoint(kept, 5, 6..10);
    survivor.control.shutdown();
    gate.open();
    survivor.stop();
    assert_eq!((s.committed(kept), s.calls(kept)), (Some(10), all(0..10)));
    replacement
}

fn a_cooperative_member_commits_and_leaves(s: &Scenario) {
    let replacement = commits_during_the_wait(s, named(s, "survivor", "cooperative-sticky"));
    s.until_members(&["crashed", "replacement"]);
    replacement.stop();
    s.until_members(&["crashed"]);
}

fn a_static_member_commits_and_stays(s: &Scenario) {
    let survivor = named(s, "survivor", "cooperative-sticky");
    commits_during_the_wait(s, survivor.with(|b| b.set("group.instance.id", "one"))).stop();
    s.until_members(&["crashed", "survivor"]);
}

fn an_eager_member_leaves(s: &Scenario) {
    s.create(2);
    let survivor = named(s, "survivor", "range").run(succeed);
    let (replacement, _) = crash_and_replace(s, &survivor, "range");
    survivor.stop();
    replacement.stop();
    s.until_members(&["crashed"]);
}

/// A commit that is made without a connection waits in the client. When the connection is back, the
/// client sends its JoinGroup first.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_shutdown_passes_a_commit_that_is_stuck_behind_the_join() {
    let CountedKafka { kafka, link } = &CountedKafka::start();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        s.create(2);
        s.route(link);
        let (gate, handler) = holding(|record| record.offset() == 5);
        let survivor = named(s, "survivor", "cooperative-sticky").run(handler);
        let (replacement, kept) = crash_and_replace(s, &survivor, "cooperative-sticky");
        s.fill(kept, 10);
        s.until_checkpoint(kept, 5, 6..10);
        link.set(LinkState::Cut);
        until(|| !survivor.has_problem("waiting for the group's rebalance"));
        gate.open();
        until(|| survivor.has_problem("to answer a commit"));
        link.set(LinkState::Up);
        until(|| survivor.has_problem("waiting for the group's rebalance"));
        s.fill(kept, 5);
        until_eq(|| survivor.partition(kept, |it| it.watermark), Some(15));
        survivor.stop();
        assert_eq!(s.committed(kept), Some(15));
        replacement.stop();
        s.until_members(&["crashed"]);
    });
}
