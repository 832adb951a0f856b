//! `on_revoke` and `on_assign` run whenever a partition goes back, and have the time that they need.

use lowmark::{Assigned, Outbox, Output, Record, Revoked, SeekTo, TopicPartition};
use lowmark_testkit::{
    Guarantee, Input, Member, Request, Scenario, Step, Traffic, on_counted_kafka, on_embedded,
    on_kafka, send_outputs, until, until_eq,
};

use crate::helpers::*;

on_embedded!(a_seek_runs_the_hooks, a_seek_from_on_assign_does_not);
on_kafka!(on_assign_outlasts_a_dead_owners_transaction);
on_counted_kafka!(a_transaction_whose_result_is_unknown_runs_the_hooks);

/// Adds what the hooks are told to a list.
fn with_hooks(s: &Scenario, history: &SharedList<String>) -> Member {
    let (assigned, revoked) = (history.clone(), history.clone());
    s.member().with(|builder| {
        let builder = builder.on_assign(async move |_: Assigned| {
            assigned.push("assigned".to_owned());
            Ok(())
        });
        builder.on_revoke(async move |event: Revoked| {
            revoked.push(if event.lost { "lost" } else { "revoked" }.to_owned());
            Ok(())
        })
    })
}

fn a_seek_runs_the_hooks(s: &Scenario) {
    s.disable_checker(Guarantee::Fenced, "a seek lowers the commit");
    s.create(1);
    s.admin.write(&s.topic, keyed(["a"; 2]), &[], None).unwrap();
    let (history, inner) = SharedList::new();
    let handler = async move |record: Record| {
        inner.push(record.offset().to_string());
        Ok(())
    };
    let member = with_hooks(s, &history).start(|consumer| consumer.run(handler));
    s.until_commit(0, 2);
    answer(s, member.control.seek([TopicPartition::new(&s.topic, 0)], SeekTo::Offset(1))).unwrap();
    until_eq(|| history.all().iter().filter(|it| *it == "1").count(), 2);
    member.stop();
    assert_eq!(history.all(), ["assigned", "0", "1", "revoked", "assigned", "1", "revoked"]);
}

/// No record has run, so there is nothing to forget. The hook would otherwise seek for ever.
fn a_seek_from_on_assign_does_not(s: &Scenario) {
    s.create(1);
    s.admin.write(&s.topic, keyed(["a"; 3]), &[], None).unwrap();
    let ((history, inner), (calls, called)) = (SharedList::new(), SharedList::new());
    let seek = async move |event: Assigned| {
        inner.push(event.partitions.len());
        drop(event.control.seek(event.partitions, SeekTo::Offset(2)));
        Ok(())
    };
    let handler = async move |record: Record| {
        called.push(record.offset());
        Ok(())
    };
    let member = s.member().with(|builder| builder.on_assign(seek)).start(|it| it.run(handler));
    s.until_commit(0, 3);
    member.stop();
    assert_eq!((history.all(), calls.all()), (vec![1], vec![2]));
}

fn a_transaction_whose_result_is_unknown_runs_the_hooks(s: &Scenario, traffic: &Traffic) {
    crate::outputs::prepare(s, 1, 0);
    let (history, inner) = SharedList::new();
    let handler = async move |record: Record, out: &mut Outbox| {
        inner.push(record.offset().to_string());
        send_outputs(&record, out);
        Ok(())
    };
    let output = Output::exactly_once().set("transaction.timeout.ms", 1500);
    let output = output.set("request.timeout.ms", 1500);
    let member = with_hooks(s, &history).start(|it| it.run_with_output(output, handler));
    let hold = traffic.hold(Step::Before(Request::EndTxn));
    s.admin.write(&s.topic, keyed(["a"; 2]), &[], None).unwrap();
    until(|| hold.is_reached());
    // The first retry of EndTxn is held too, or it could commit before the transaction times out.
    let _repeat = traffic.hold(Step::Before(Request::EndTxn));
    s.until_commit(0, 2);
    member.stop();
    assert_eq!(history.all(), ["assigned", "0", "1", "lost", "assigned", "0", "1", "revoked"]);
}

/// The hook restores its state from the outputs, which an open transaction holds back. With the
/// defaults, the broker aborts a dead owner's after up to 30 s.
fn on_assign_outlasts_a_dead_owners_transaction(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    let state = format!("{}.state", s.topic);
    s.create_topic(&state, 1, &[]);
    let properties = [("transactional.id", &*s.group), ("transaction.timeout.ms", "19000")];
    let dead_owner = s.admin.producer(&state, &properties).unwrap();
    dead_owner.begin_transaction().unwrap();
    dead_owner.write(&state, [Input::to(0)]).unwrap();
    let (member, brokers) = (s.member(), s.brokers.clone());
    let recorder = member.recorder.clone();
    let restore = async move |event: Assigned| {
        let (admin, state) = (lowmark_testkit::Admin::new(&brokers), state.clone());
        // The abort's marker follows the record.
        tokio::task::spawn_blocking(move || until(|| admin.log_end(&state, 0).unwrap() == 2))
            .await?;
        recorder.assigned(&event)
    };
    let member = member.with(|builder| builder.on_assign(restore)).run(succeed);
    until(|| s.committed(0) == Some(1) || member.control.status().state == lowmark::State::Stopped);
    member.stop();
}
