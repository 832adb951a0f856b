//! Exactly once through rebalances, lost answers and members that have been replaced.

use lowmark::{Builder, Revoked};
use lowmark_testkit::{
    CountedKafka, Gate, Guarantee, LinkState, Request, Step, Traffic, on_counted_kafka, on_kafka,
    until, until_eq,
};

use super::*;
use crate::helpers::{HOUR, SharedList, ms};

on_kafka!(
    through_eager_rebalances,
    through_cooperative_rebalances,
    through_rebalances_of_the_consumer_protocol,
    two_processes_with_the_same_fixed_partitions,
);
on_counted_kafka!(
    an_answer_that_never_comes_at_each_step,
    the_generation_fences_a_member_that_was_replaced,
    a_new_owner_waits_for_the_open_transaction,
    a_transaction_that_outlasts_a_revoke_is_aborted,
);

async fn slowly(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    tokio::time::sleep(ms(fastrand::u64(..20))).await;
    forward(record, out).await
}

fn through_rebalances(s: &Scenario, protocol: impl Fn(Builder) -> Builder) {
    prepare(s, 4, 2000);
    let start = || {
        run(s.bare_member().with(|b| protocol(b).topic(&s.topic)), Output::exactly_once(), slowly)
    };
    let has_committed = |member: &Running| {
        until(|| member.control.status().output.is_some_and(|it| it.written > 0));
    };
    let join = || {
        let member = start();
        write(s, 4, 400);
        // The others may finish every record before it has a partition.
        until(|| !member.partitions().is_empty());
        write(s, 4, 100);
        has_committed(&member);
        member
    };
    let first = start();
    has_committed(&first);
    let second = join();
    first.abandon();
    let third = join();
    finish(s, [second, third], (4, 3000)).assert_exactly_once();
}

fn through_eager_rebalances(s: &Scenario) {
    through_rebalances(s, |b| s.classic(b).set("partition.assignment.strategy", "range"));
}

fn through_cooperative_rebalances(s: &Scenario) {
    through_rebalances(s, |b| s.classic(b));
}

fn through_rebalances_of_the_consumer_protocol(s: &Scenario) {
    through_rebalances(s, |b| b.set("group.protocol", "consumer"));
}

fn two_processes_with_the_same_fixed_partitions(s: &Scenario) {
    s.disable_checker(Guarantee::Fenced, "nothing keeps both from reading the partition");
    prepare(s, 1, 700);
    let start = || {
        run(s.bare_member().with(|b| b.partitions(&s.topic, [0])), Output::exactly_once(), slowly)
    };
    let members = [start(), start()];
    let fenced = || {
        members.iter().filter_map(|it| it.control.status().output).map(|it| it.unknown_transactions)
    };
    until(|| fenced().sum::<u64>() > 0);
    s.until_commit(0, 700);
    // The one that was fenced last may not know it yet, and its last commit then fails.
    members.into_iter().for_each(|member| _ = member.shut_down());
    s.audit_outputs(1, Order::Key).assert_exactly_once();
}

/// The held requests all reach the broker in the end, long after their transactions.
fn an_answer_that_never_comes_at_each_step(s: &Scenario, traffic: &Traffic) {
    prepare(s, 1, 0);
    let member =
        run(s.member(), Output::exactly_once().set("transaction.timeout.ms", 1500), forward);
    let mut holds = Vec::new();
    for (step, round) in Step::all(true).zip(1..) {
        holds.push(traffic.hold(step));
        write(s, 1, 20);
        until_eq(|| (step, holds.last().unwrap().is_reached()), (step, true));
        s.until_commit(0, 20 * round);
    }
    drop(holds);
    write(s, 1, 20);
    finish(s, [member], (1, 140)).assert_exactly_once();
}

/// With no broker left, the producer starts again from the bootstrap servers. It then still takes a
/// broker that it has dropped for the group's coordinator.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn transactions_go_on_after_an_outage_of_an_idle_producer() {
    let kafka = CountedKafka::start();
    kafka.run(|s, _| {
        prepare(s, 1, 20);
        let member =
            run(s.member(), Output::exactly_once().set("transaction.timeout.ms", 3000), forward);
        s.until_commit(0, 20);
        until(|| member.control.status().output.unwrap().committed_transactions > 0);
        kafka.link.set(LinkState::Cut);
        until(|| member.has_problem("cannot fetch"));
        // The sleep is the length of the fault.
        std::thread::sleep(ms(3000));
        kafka.link.set(LinkState::Up);
        until(|| member.control.status().problems.is_empty());
        write(s, 1, 20);
        finish(s, [member], (1, 40)).assert_exactly_once();
    });
}

/// Runs a member until its transaction is held at a step, and stops it. Its producer goes on.
fn leave_behind(s: &Scenario, traffic: &Traffic, step: Step) -> lowmark_testkit::Hold {
    prepare(s, 1, 50);
    let hold = traffic.hold(step);
    let output = Output::exactly_once().set("transaction.timeout.ms", 60_000);
    let member = s.member().timeouts(ms(100), ms(300)).with(|b| b.commit_interval(HOUR));
    let member = run(member, output, forward);
    // A timed transaction could begin before any record has run, and have no outputs.
    until_eq(|| member.partition(0, |it| Some(it.queued)), Some(50));
    drop(member.control.commit());
    until(|| hold.is_reached());
    assert!(member.shut_down().is_err());
    hold
}

fn the_generation_fences_a_member_that_was_replaced(s: &Scenario, traffic: &Traffic) {
    let hold = leave_behind(s, traffic, Step::Before(Request::TxnOffsetCommit));
    let second = run(s.member(), Output::exactly_once(), forward);
    s.until_commit(0, 50);
    // The first transaction is still open, and hides the second one from readers.
    assert!(visible(s).is_empty());
    drop(hold);
    until(|| !visible(s).is_empty() && s.outputs().len() >= 49);
    finish(s, [second], (1, 50)).assert_exactly_once();
}

fn a_new_owner_waits_for_the_open_transaction(s: &Scenario, traffic: &Traffic) {
    let hold = leave_behind(s, traffic, Step::Before(Request::EndTxn));
    let second = run(s.member(), Output::exactly_once(), forward);
    until(|| second.has_problem("reading the group's commits"));
    drop(hold);
    until(|| second.partitions() == [0]);
    finish(s, [second], (1, 50)).assert_exactly_once();
}

/// The broker does not raise the epoch of a member that has a second revoke ahead, and so accepts its
/// offsets for the partition that it gave up in the first.
fn a_transaction_that_outlasts_a_revoke_is_aborted(s: &Scenario, traffic: &Traffic) {
    prepare(s, 3, 20);
    let hold = traffic.hold(Step::Before(Request::TxnOffsetCommit));
    let member = || s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer"));
    let first = member().timeouts(ms(100), ms(2000));
    let (gates, (revoked, revokes)) = ([Gate::default(), Gate::default()], SharedList::new());
    let (recorder, hook_gates, seen) = (first.recorder.clone(), gates.clone(), revoked.clone());
    let on_revoke = async move |event: Revoked| {
        let gate = hook_gates[seen.all().len().min(1)].clone();
        revokes.push(event.partitions[0].partition());
        gate.pass().await;
        recorder.revoked(&event)
    };
    let first =
        first.with(|b| b.commit_interval(HOUR).hook_timeout(HOUR / 20).on_revoke(on_revoke));
    let first = run(first, Output::exactly_once().set("transaction.timeout.ms", 180_000), forward);
    (0..3).for_each(|number| until_eq(|| first.partition(number, |it| Some(it.queued)), Some(20)));
    drop(first.control.commit());
    until(|| hold.is_reached());

    let second = run(member(), Output::exactly_once(), forward);
    until_eq(|| revoked.all().len(), 1);
    let third = run(member(), Output::exactly_once(), forward);
    until(|| third.control.status().is_ready());
    gates[0].open();
    s.until_commit(revoked.all()[0], 20);
    until_eq(|| revoked.all().len(), 2);

    drop(hold);
    let output = || first.control.status().output.unwrap();
    until(|| output().aborted_transactions + output().committed_transactions > 0);
    gates[1].open();
    until(|| first.partitions().len() == 1);
    first.stop();
    finish(s, [second, third], (3, 20)).assert_exactly_once();
}
