//! The group starts another rebalance while a member is still in a hook or a drain.

use lowmark::{Assigned, Revoked};
use lowmark_testkit::{
    Broker, CountedKafka, Gate, Link, LinkState, Member, Scenario, logged, on_embedded, on_kafka,
    until, until_eq,
};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use crate::helpers::*;

on_kafka!(
    an_eager_assignment_is_lost,
    an_eager_drain_is_cut_short,
    a_cooperative_drain_is_cut_short
);

on_embedded!(an_eager_assignment_ends_with_its_generation);

/// Records each hook. `on_assign` waits at the gate.
fn recording_hooks(s: &Scenario, strategy: &str, gate: Gate) -> (SharedList<String>, Member) {
    let (member, (hooks, inner)) = (s.member().timeouts(ms(200_000), ms(5000)), SharedList::new());
    let [assign, revoke] = [(); 2].map(|()| (member.recorder.clone(), inner.clone()));
    let member = member.with(|b| {
        b.set("partition.assignment.strategy", strategy)
            .hook_timeout(ms(60_000))
            .on_assign(async move |event: Assigned| {
                assign.1.push(format!("assigned {}", event.partitions.len()));
                gate.pass().await;
                assign.0.assigned(&event)
            })
            .on_revoke(async move |event: Revoked| {
                revoke.1.push(if event.lost { "lost" } else { "revoked" }.to_owned());
                revoke.0.revoked(&event)
            })
    });
    (hooks, member)
}

fn an_eager_assignment_is_lost(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let gate = Gate::default();
    let (hooks, member) = recording_hooks(s, "range", gate.clone());
    let member = member.run(succeed);
    until_eq(|| hooks.all(), ["assigned 1"]);
    s.grow(2);
    until(|| !logged(&[&s.group, "lost: "]).is_empty());
    gate.open();
    s.fill(1, 3);
    (0..2).for_each(|partition| s.until_commit(partition, 3));
    assert_eq!(hooks.all(), ["assigned 1", "lost", "assigned 2"]);
    member.stop();
}

/// The client joins a new generation, but never receives its new assignment. Kafka would accept
/// its commits for the old partitions, so lowmark must treat those as lost.
fn an_eager_assignment_ends_with_its_generation(s: &Scenario) {
    s.create(1);
    let gate = Gate::default();
    let (hooks, member) = recording_hooks(s, "range", gate.clone());
    let more = format!("{}-more", s.topic);
    s.create_topic(&more, 1, &[]);
    let member =
        member.with(|b| b.topic(&more).set("topic.metadata.propagation.max.ms", 0)).run(succeed);
    until_eq(|| hooks.all(), ["assigned 2"]);
    // Neither answer tells the client of the loss, and no later assignment comes to show it.
    let requests = [RDKafkaApiKey::OffsetCommit, RDKafkaApiKey::SyncGroup];
    let refusals = [Code::RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS; 20_000];
    requests.iter().for_each(|&request| s.embedded().fail_next(request, &refusals));
    s.embedded().hide_topic(&more).unwrap();
    let commit = || futures::executor::block_on(member.control.commit());
    until(|| commit().is_err_and(|error| error.to_string().contains("the partitions were lost")));
    requests.iter().for_each(|&request| s.embedded().stop_failing(request));
    gate.open();
    until_eq(|| hooks.all(), ["assigned 2", "lost", "assigned 1"]);
    member.stop();
}

fn an_eager_drain_is_cut_short(s: &Scenario) {
    drain_is_cut_short(s, "range");
}

fn a_cooperative_drain_is_cut_short(s: &Scenario) {
    drain_is_cut_short(s, "cooperative-sticky");
}

fn drain_is_cut_short(s: &Scenario, strategy: &str) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 3));
    let (open, (gate, handler)) = (Gate::default(), holding(|record| record.offset() == 1));
    open.open();
    let (hooks, first) = recording_hooks(s, strategy, open.clone());
    let first = first.run(handler);
    (0..2).for_each(|partition| s.until_checkpoint(partition, 1, [2]));
    let second = recording_hooks(s, strategy, open).1.run(succeed);
    until_eq(|| first.control.status().state, lowmark::State::Rebalancing);
    s.grow(3);
    until_eq(|| hooks.all().get(1).cloned(), Some("lost".to_owned()));
    gate.open();
    s.fill(2, 3);
    (0..3).for_each(|partition| s.until_commit(partition, 3));
    // The first member must still take part in later rebalances.
    second.stop();
    until_eq(|| first.partitions().len(), 3);
    first.stop();
}

/// After a heartbeat's connection has broken, the client tells the broker what it had before the
/// assignment. So the broker gives a partition away without waiting for its revoke.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn an_unconfirmed_assignment_is_lost() {
    let CountedKafka { link, .. } = &CountedKafka::start();
    Scenario::run(Broker::Kafka(link.brokers()), |s| reassign_without_revoke(s, link));
}

fn reassign_without_revoke(s: &Scenario, link: &Link) {
    s.create(2);
    let (gate, (hooks, hook_calls)) = (Gate::default(), SharedList::new());
    let first = s.bare_member().timeouts(ms(200_000), ms(5000));
    let [assign, revoke] =
        [(); 2].map(|()| (first.recorder.clone(), hook_calls.clone(), gate.clone()));
    let first = first.with(|b| {
        b.topic(&s.topic)
            .set("group.protocol", "consumer")
            .hook_timeout(ms(60_000))
            .on_assign(async move |event: Assigned| {
                assign.1.push("assigned");
                assign.2.pass().await;
                assign.0.assigned(&event)
            })
            .on_revoke(async move |event: Revoked| {
                revoke.1.push(if event.lost { "lost" } else { "revoked" });
                revoke.0.revoked(&event)
            })
    });
    let first = first.run(succeed);
    until_eq(|| hooks.all(), ["assigned"]);
    let second = s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer"));
    let second = second.run(succeed);
    until(|| second.control.status().is_ready());
    // The sleeps are the fault schedule. It repeats, because a cut may miss every heartbeat.
    until(|| {
        for (state, duration_ms) in
            [(LinkState::Delayed(ms(500)), 500), (LinkState::Cut, 50), (LinkState::Up, 2500)]
        {
            link.set(state);
            std::thread::sleep(ms(duration_ms));
        }
        second.partitions().len() == 1
    });
    gate.open();
    until(|| hooks.all().len() > 1);
    assert_eq!(hooks.all(), ["assigned", "lost"]);
    (0..2).for_each(|partition| s.fill(partition, 3));
    (0..2).for_each(|partition| s.until_commit(partition, 3));
    first.stop();
    second.stop();
}
