//! Drain, commit, fence, and the hooks, under each group protocol.

use std::time::Duration;

use lowmark::{Batching, ErrorKind, Record, Revoked, TopicPartition};
use lowmark_testkit::{
    Gate, Input, Member, Running, Scenario, logged, on_both, on_embedded, on_kafka, until, until_eq,
};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::helpers::*;

// The embedded broker refuses commits during a classic rebalance.
on_kafka!(eager_hands_over, cooperative_hands_over, eager_drains, cooperative_drains);
on_both!(
    consumer_protocol_hands_over,
    consumer_protocol_drains,
    a_stale_completion_moves_nothing,
    a_full_partition_goes_on_after_a_rebalance,
    a_single_thread_drains,
    a_classic_member_without_partitions_is_ready,
    a_consumer_protocol_member_without_partitions_is_ready,
    an_aborted_batch_runs_again_where_it_is_kept,
);
on_embedded!(
    a_lost_partition_is_aborted_at_once,
    hooks_run_in_order_and_may_use_control,
    a_failed_hook_stops_the_consumer
);

type Protocol = fn(&Scenario) -> Member;

fn eager(s: &Scenario) -> Member {
    s.member().with(|b| b.set("partition.assignment.strategy", "range"))
}

fn consumer_protocol(s: &Scenario) -> Member {
    s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer"))
}

fn eager_hands_over(s: &Scenario) {
    hands_over(s, eager);
}

fn cooperative_hands_over(s: &Scenario) {
    hands_over(s, Scenario::member);
}

fn consumer_protocol_hands_over(s: &Scenario) {
    hands_over(s, consumer_protocol);
}

/// A member joins and another leaves while records run, and each record runs once.
fn hands_over(s: &Scenario, member: Protocol) {
    s.create(4);
    s.write((0..40_000).map(|n| Input::to(n % 4).key(n % 101)));
    let handler = async |record: Record| {
        tokio::time::sleep(ms(if record.offset() % 97 == 0 { 100 } else { 1 })).await;
        Ok(())
    };
    let first = member(s).with(|b| b.rate_limit(300)).run(handler);
    until(|| s.committed(0) > Some(0));
    let second = member(s).with(|b| b.rate_limit(300)).run(handler);
    until(|| first.partitions().len() == 2 && second.partitions().len() == 2);
    first.stop();
    until(|| second.partitions().len() == 4);
    let third = member(s).run(succeed);
    until(|| third.partitions().len() == 2);
    second.stop();
    (0..4).for_each(|partition| s.until_commit(partition, 10_000));
    third.stop();
    (0..4).for_each(|partition| assert!(s.calls(partition) == all(0..10_000)));
}

fn eager_drains(s: &Scenario) {
    drains(s, eager);
}

fn cooperative_drains(s: &Scenario) {
    drains(s, Scenario::member);
}

fn consumer_protocol_drains(s: &Scenario) {
    drains(s, consumer_protocol);
}

fn is_rebalancing(member: &Running) -> bool {
    member.control.status().state == lowmark::State::Rebalancing
}

/// Runs until a second member's arrival waits for the first one's held records, and lets them go.
fn drain_first(s: &Scenario, first: Member, second: Member) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 5));
    let (gate, handler) = holding(|record| record.offset() == 2);
    let first = first.with(|b| b.manual_commits()).run(handler);
    until(|| (0..2).all(|partition| s.calls(partition).len() == 5));
    let second = second.run(succeed);
    until(|| is_rebalancing(&first));
    gate.open();
    until(|| second.partitions().len() == 1 && first.partitions().len() == 1);
    assert_eq!(s.committed(second.partitions()[0]), Some(5));
    first.stop();
    second.stop();
    assert_eq!(
        [0, 1].map(|p| (s.committed(p), s.calls(p))),
        [(Some(5), all(0..5)), (Some(5), all(0..5))]
    );
}

fn drains(s: &Scenario, member: Protocol) {
    drain_first(s, member(s), member(s));
}

fn a_single_thread_drains(s: &Scenario) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (handle, done) = (runtime.handle().clone(), Gate::default());
    let until_done = done.clone();
    std::thread::spawn(move || runtime.block_on(until_done.pass()));
    drain_first(s, consumer_protocol(s).on(handle), consumer_protocol(s));
    done.open();
}

/// Has another member take one of two partitions and give it back. Returns that partition.
fn move_partition_away_and_back(s: &Scenario, first: &Running) -> i32 {
    let second = consumer_protocol(s).paused().run(succeed);
    until(|| second.partitions().len() == 1);
    let moved = second.partitions()[0];
    second.stop();
    until(|| first.partitions().len() == 2);
    moved
}

fn a_stale_completion_moves_nothing(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 10));
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(6).enable_all().build().unwrap();
    let (old, new) = (Gate::default(), Gate::default());
    let ((returned, inner), gates) = (SharedList::new(), (old.clone(), new.clone()));
    let first = consumer_protocol(s).on(runtime.handle().clone()).timeouts(ms(100), ms(10_000));
    let first = first.run(async move |record: Record| {
        if record.offset() == 5 {
            // It blocks its thread, so it cannot be aborted.
            tokio::task::block_in_place(|| {
                until(|| if record.is_cancelled() { &gates.0 } else { &gates.1 }.is_open())
            });
            inner.push(record.partition());
        }
        Ok(())
    });
    (0..2).for_each(|partition| s.until_checkpoint(partition, 5, 6..10));
    let moved = move_partition_away_and_back(s, &first);
    until_eq(|| s.calls(moved).len(), 11);
    assert_eq!(logged(&[&s.group, "1 aborted records are still running"]).len(), 1);

    old.open();
    until_eq(|| (returned.all(), first.control.status().busy_slots), (vec![moved], 2));
    futures::executor::block_on(first.control.commit()).unwrap();
    assert_eq!(s.committed(moved), Some(5));
    new.open();
    s.until_commit(moved, 10);
    first.stop();
}

fn a_full_partition_goes_on_after_a_rebalance(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 20));
    let (gate, handler) = holding(|record| record.offset() == 5);
    let first =
        consumer_protocol(s).memory_budget(1, 1000).timeouts(ms(100), ms(10_000)).run(handler);
    (0..2).for_each(|partition| s.until_commit(partition, 5));
    move_partition_away_and_back(s, &first);
    gate.open();
    (0..2).for_each(|partition| s.until_commit(partition, 20));
    first.stop();
}

fn an_aborted_batch_runs_again_where_it_is_kept(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 2));
    let (batches, inner) = SharedList::new();
    let first = consumer_protocol(s).timeouts(ms(100), ms(10_000)).paused();
    let first = first.run_batch(Batching::new(4, ms(50)), async move |records: Vec<Record>| {
        inner.push(Vec::from_iter(records.iter().map(Record::attempt)));
        if records.len() == 4 { std::future::pending().await } else { Ok(()) }
    });
    until(|| (0..2).all(|n| first.partition(n, |p| Some(p.buffered)) == Some(2)));
    first.control.resume();
    until_eq(|| batches.all().len(), 1);
    let second = consumer_protocol(s).run(succeed);
    (0..2).for_each(|partition| s.until_commit(partition, 2));
    assert_eq!(batches.all(), [vec![1; 4], vec![1; 2]]);
    first.stop();
    second.stop();
}

fn a_classic_member_without_partitions_is_ready(s: &Scenario) {
    ready_without_partitions(s, Scenario::member);
}

fn a_consumer_protocol_member_without_partitions_is_ready(s: &Scenario) {
    ready_without_partitions(s, consumer_protocol);
}

fn ready_without_partitions(s: &Scenario, member: Protocol) {
    s.create(1);
    let first = member(s).run(succeed);
    s.until_commit(0, 0);
    let second = member(s).run(succeed);
    until(|| second.control.status().is_ready());
    assert_eq!((first.partitions(), second.partitions()), (vec![0], vec![]));
    second.stop();
    first.stop();
}

/// Records whether each revoke was a loss.
fn recording_losses(member: Member) -> (SharedList<bool>, Member) {
    let ((losses, inner), recorder) = (SharedList::new(), member.recorder.clone());
    let hook = async move |event: Revoked| {
        inner.push(event.lost);
        recorder.revoked(&event)
    };
    (losses, member.with(|b| b.on_revoke(hook)))
}

fn a_lost_partition_is_aborted_at_once(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let (gate, handler) = holding(|record| record.offset() == 5);
    let (losses, member) =
        recording_losses(s.member().timeouts(Duration::from_secs(200), ms(5000)));
    let member = member.with(|b| b.manual_commits()).run(handler);
    until_eq(|| member.partition(0, |p| Some((p.watermark, p.buffered))), Some((Some(5), 1)));
    s.embedded().fail_next(
        RDKafkaApiKey::Heartbeat,
        &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID],
    );
    until_eq(|| losses.all(), [true]);
    until_eq(|| s.calls(0).len(), 20);
    assert_eq!(s.committed(0), None);
    gate.open();
    member.stop();
    assert_eq!((losses.all(), s.committed(0)), (vec![true, false], Some(10)));
}

fn hooks_run_in_order_and_may_use_control(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    let (member, (steps, inner)) = (s.member(), SharedList::new());
    let [assign, revoke] = [(); 2].map(|()| (member.recorder.clone(), inner.clone()));
    let (gate, partitions) = (Gate::default(), [TopicPartition::new(&s.topic, 0)]);
    let held = gate.clone();
    let member = member.with(|b| {
        b.manual_commits()
            .on_assign(async move |event| {
                assert_eq!(event.partitions, partitions);
                event.control.commit().await?;
                assign.1.push("assigned".to_owned());
                assign.0.assigned(&event)
            })
            .on_revoke(async move |event| {
                let status = event.control.status().partitions.remove(0);
                revoke.1.push(format!(
                    "revoked at {:?}, committed {:?}",
                    status.watermark, status.committed
                ));
                event.control.commit().await?;
                revoke.0.revoked(&event)
            })
    });
    let member = member.run(async move |_: Record| {
        inner.push("started".to_owned());
        held.pass().await;
        Ok(())
    });
    until_eq(|| steps.all().len(), 2);
    member.control.shutdown();
    gate.open();
    member.stop();
    assert_eq!(steps.all(), ["assigned", "started", "revoked at Some(1), committed Some(0)"]);
    assert_eq!(s.committed(0), Some(1));
}

fn a_failed_hook_stops_the_consumer(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let member = || s.bare_member().with(|b| b.partitions(&s.topic, [0]).manual_commits());
    let expect = |result: Result<(), lowmark::Error>, message: &str| {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Hook, message));
        assert_eq!(s.committed(0), None);
    };
    let fails = member().with(|b| b.on_assign(async |_| Err("no state".into())));
    expect(fails.run(succeed).result(), "on_assign failed: no state");
    let panics = member().with(|b| b.on_assign(async |_| panic!("a bug")));
    expect(panics.run(succeed).result(), "on_assign failed: panicked: a bug");
    let hangs = member().with(|b| b.hook_timeout(ms(300)));
    let hangs = hangs.with(|b| b.on_assign(async |_| std::future::pending().await));
    expect(hangs.run(succeed).result(), "on_assign missed its deadline");
    assert_eq!(s.calls(0), [0; 0]);

    let running = member().with(|b| b.on_revoke(async |_| Err("cannot flush".into()))).run(succeed);
    until_eq(|| running.partition(0, |p| p.watermark), Some(3));
    expect(running.shut_down(), "on_revoke failed: cannot flush");
}
