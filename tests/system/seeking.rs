//! A seek of a running consumer. Records run again on purpose, so their calls are not in the ledger.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::{Error, ErrorKind, MemoryStore, Outbox, Output, Record, SeekTo, TopicPartition};
use lowmark_testkit::{
    Gate, Guarantee, Input, Member, Running, Scenario, on_both, on_embedded, on_kafka,
    send_outputs, until, until_eq,
};

use crate::helpers::*;

on_both!(a_seek_goes_back_and_forward, a_result_from_before_a_seek_does_not_move_the_position);
on_embedded!(a_seek_drains_first, a_refused_seek_repeats_nothing, a_refused_seek_changes_nothing);
on_kafka!(
    a_seek_moves_the_offset_store,
    a_seek_finds_a_time,
    a_seek_is_committed_between_transactions
);

fn prepare(s: &Scenario, inputs: impl IntoIterator<Item = Input>) {
    s.disable_checker(Guarantee::Fenced, "a seek lowers the commit");
    s.create(1);
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
}

/// Lists the offsets that it starts. The first call for `held` waits for the gate.
fn start(member: Member, held: i64) -> (Running, SharedList<i64>, Gate) {
    let ((calls, inner), gate) = (SharedList::new(), Gate::default());
    let waited_for = gate.clone();
    let handler = async move |record: Record| {
        let is_first = !inner.all().contains(&held);
        inner.push(record.offset());
        if record.offset() == held && is_first {
            waited_for.pass().await;
        }
        Ok(())
    };
    (member.start(|consumer| consumer.run(handler)), calls, gate)
}

fn seek(s: &Scenario, member: &Running, to: SeekTo) -> Result<i64, Error> {
    let partition = TopicPartition::new(&s.topic, 0);
    Ok(answer(s, member.control.seek([partition.clone()], to))?.offsets[&partition])
}

fn a_seek_goes_back_and_forward(s: &Scenario) {
    prepare(s, keyed(["a"; 6]));
    let (member, calls, _) = start(s.member(), -1);
    s.until_commit(0, 6);
    assert_eq!(seek(s, &member, SeekTo::Offset(4)).unwrap(), 4);
    until_eq(|| calls.all(), [0, 1, 2, 3, 4, 5, 4, 5]);

    member.control.pause();
    assert_eq!((seek(s, &member, SeekTo::Earliest).unwrap(), s.committed(0)), (0, Some(0)));
    assert_eq!((seek(s, &member, SeekTo::Latest).unwrap(), s.committed(0)), (6, Some(6)));
    member.control.resume();
    s.admin.write(&s.topic, keyed(["a"]), &[], None).unwrap();
    s.until_commit(0, 7);
    member.stop();
    assert_eq!(calls.all()[8..], [6]);
}

fn a_seek_drains_first(s: &Scenario) {
    prepare(s, keyed(["a"; 3]));
    let (member, calls, gate) = start(s.member(), 1);
    until_eq(|| calls.all(), [0, 1]);
    let seeking = s
        .runtime()
        .spawn(member.control.seek([TopicPartition::new(&s.topic, 0)], SeekTo::Earliest));
    // The commit's request is behind the seek's.
    answer(s, member.control.commit()).unwrap();
    assert!(!seeking.is_finished());
    gate.open();
    answer(s, seeking).unwrap().unwrap();
    s.until_commit(0, 3);
    member.stop();
    assert_eq!(calls.all(), [0, 1, 0, 1, 2]);
}

/// The handler blocks its thread past the drain, and returns after the seek.
fn a_result_from_before_a_seek_does_not_move_the_position(s: &Scenario) {
    prepare(s, vec![Input::to(0); 3]);
    let (gate, (calls, inner)) = (Gate::default(), SharedList::new());
    let waited_for = gate.clone();
    let handler = async move |record: Record| {
        inner.push(record.offset());
        if record.offset() == 0 {
            tokio::task::block_in_place(|| futures::executor::block_on(waited_for.pass()));
        }
        Ok(())
    };
    let member = s.member().timeouts(ms(50), ms(10_000)).start(|consumer| consumer.run(handler));
    s.until_checkpoint(0, 0, [1, 2]);
    member.control.pause();
    assert_eq!(seek(s, &member, SeekTo::Earliest).unwrap(), 0);
    gate.open();
    until_eq(|| member.control.status().busy_slots, 0);
    member.stop();
    s.until_checkpoint(0, 0, []);
    assert_eq!(calls.all().len(), 3);
}

fn a_refused_seek_repeats_nothing(s: &Scenario) {
    prepare(s, keyed(["a"; 3]));
    let (member, calls, _) = start(s.member().with(|b| b.commit_interval(HOUR)), -1);
    until_eq(|| member.partition(0, |it| it.watermark), Some(3));
    let outside = seek(s, &member, SeekTo::Offset(4)).unwrap_err();
    assert!(
        outside.kind() == ErrorKind::Seek && outside.to_string().contains("0 to 3"),
        "{outside}"
    );
    let both = [0, 1].map(|number| TopicPartition::new(&s.topic, number));
    let unowned = answer(s, member.control.seek(both, SeekTo::Earliest)).unwrap_err();
    assert!(unowned.to_string().contains("does not have the partition"), "{unowned}");
    s.admin.write(&s.topic, keyed(["a"]), &[], None).unwrap();
    until(|| calls.all().contains(&3));
    member.stop();
    assert_eq!(calls.all(), all(0..4));
}

/// A drain would abort the running record at once, and it would then start again.
fn a_refused_seek_changes_nothing(s: &Scenario) {
    s.create(2);
    s.admin.write(&s.topic, [0, 0, 0, 1].map(|it| Input::to(it).key("a")), &[], None).unwrap();
    let (member, calls, gate) = start(s.member().timeouts(ms(0), ms(10_000)), 1);
    until_eq(|| calls.all().len(), 3);
    // Only the second partition lacks this offset.
    let both = [0, 1].map(|number| TopicPartition::new(&s.topic, number));
    let error = answer(s, member.control.seek(both.clone(), SeekTo::Offset(3))).unwrap_err();
    assert_eq!(error.partition(), Some(&both[1]), "{error}");
    gate.open();
    s.until_commit(0, 3);
    member.stop();
    let mut calls = calls.all();
    calls.sort();
    assert_eq!(calls, [0, 0, 1, 2]);
}

fn a_seek_moves_the_offset_store(s: &Scenario) {
    prepare(s, keyed(["a"; 4]));
    let store = MemoryStore::default();
    let with_store = || start(s.member().with(|builder| builder.offset_store(store.clone())), -1);
    let (first, ..) = with_store();
    s.until_commit(0, 4);
    first.control.pause();
    assert_eq!(seek(s, &first, SeekTo::Offset(2)).unwrap(), 2);
    first.stop();
    s.admin.commit(&s.group, &s.topic, 0, 0, "").unwrap();
    let (second, calls, _) = with_store();
    until_eq(|| calls.all(), [2, 3]);
    second.stop();
}

fn a_seek_finds_a_time(s: &Scenario) {
    let now = SystemTime::now();
    let ago = |hours: u32| {
        let timestamp = (now - HOUR * hours).duration_since(UNIX_EPOCH).unwrap().as_millis();
        Input { timestamp: Some(timestamp as i64), ..Input::to(0) }
    };
    prepare(s, [5, 3, 1].map(ago));
    let (member, ..) = start(s.member(), -1);
    s.until_commit(0, 3);
    let find = |hours| seek(s, &member, SeekTo::At(now - HOUR * hours)).unwrap();
    assert_eq!([4, 0, 6].map(find), [1, 3, 0]);
    member.stop();
}

fn a_seek_is_committed_between_transactions(s: &Scenario) {
    prepare(s, keyed(["a"; 6]));
    s.create_outputs(&[]);
    let forward = async |record: Record, out: &mut Outbox| {
        send_outputs(&record, out);
        Ok(())
    };
    let member =
        s.member().start(|consumer| consumer.run_with_output(Output::exactly_once(), forward));
    s.until_commit(0, 6);
    let firsts = || Vec::from_iter(s.outputs().into_iter().filter(|it| it.1 == 0).map(|it| it.0.1));
    until_eq(firsts, [1, 2, 4, 5]);
    assert_eq!(seek(s, &member, SeekTo::Offset(4)).unwrap(), 4);
    until_eq(firsts, [1, 2, 4, 5, 4, 5]);
    s.until_commit(0, 6);
    member.stop();
}
