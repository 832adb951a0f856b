//! Offsets in an `OffsetStore`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lowmark::{
    ErrorKind, Failure, MemoryStore, OffsetStore, OutOfRange, StoredOffset, TopicPartition,
};
use lowmark_testkit::{
    Gate, Guarantee, Member, Scenario, logged, on_both, on_embedded, on_kafka, until, until_eq,
};

use crate::helpers::*;

on_both!(
    the_store_wins_and_keeps_the_checkpoint,
    a_revoke_saves_before_the_next_owner_loads,
    an_offset_that_was_edited_drops_its_metadata,
    an_offset_beyond_the_end_meets_the_policy,
);
on_embedded!(
    a_failing_store_is_waited_for,
    a_slow_load_shows_before_its_timeout,
    kafka_is_never_ahead_of_the_store,
    a_store_that_cannot_work_stops_the_consumer,
);
on_kafka!(a_recreated_topic_is_noticed, a_classic_revoke_saves_before_the_next_owner_loads);

fn on(s: &Scenario, store: impl OffsetStore) -> Member {
    s.bare_member().with(|builder| builder.partitions(&s.topic, [0]).offset_store(store))
}

fn saved(s: &Scenario, store: &MemoryStore, partition: i32) -> Option<StoredOffset> {
    store.get(&s.group, &TopicPartition::new(&s.topic, partition))
}

fn at(s: &Scenario, offset: i64) -> MemoryStore {
    let store = MemoryStore::new();
    store.set(&s.group, StoredOffset::new(TopicPartition::new(&s.topic, 0), offset, ""));
    store
}

fn the_store_wins_and_keeps_the_checkpoint(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    s.seed_commit(0, 2, "");
    let store = MemoryStore::new();
    let first = on(s, store.clone()).run(stuck_on(|record| record.offset() == 5));
    s.until_checkpoint(0, 5, 6..10);
    first.stop();
    assert_eq!(saved(s, &store, 0).unwrap().offset, 5);

    s.disable_checker(Guarantee::Fenced, "the test moves Kafka's commit");
    s.admin.commit(&s.group, &s.topic, 0, 0, "").unwrap();
    let second = on(s, store.clone()).run(succeed);
    s.until_commit(0, 10);
    second.stop();
    assert_eq!(s.calls(0), [2, 3, 4, 5, 5, 6, 7, 8, 9]);
}

fn a_revoke_saves_before_the_next_owner_loads(s: &Scenario) {
    hand_over(s, || s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer")));
}

/// The embedded broker refuses commits during a classic rebalance.
fn a_classic_revoke_saves_before_the_next_owner_loads(s: &Scenario) {
    hand_over(s, || s.member());
}

fn hand_over(s: &Scenario, member: impl Fn() -> Member) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 5));
    let store = MemoryStore::new();
    let member = || member().with(|b| b.manual_commits().offset_store(store.clone())).run(succeed);
    let first = member();
    until_eq(|| [0, 1].map(|number| first.partition(number, |p| p.watermark)), [Some(5); 2]);
    let second = member();
    until_eq(|| second.partitions().len(), 1);
    let moved = second.partitions()[0];
    assert_eq!(saved(s, &store, moved).unwrap().offset, 5);
    assert_eq!(second.partition(moved, |p| p.watermark), Some(5));
    second.stop();
    until_eq(|| first.partitions().len(), 2);
    first.stop();
    assert_eq!([s.calls(0), s.calls(1)], [all(0..5), all(0..5)]);
}

fn an_offset_that_was_edited_drops_its_metadata(s: &Scenario) {
    s.create(1);
    s.fill(0, 6);
    let store = MemoryStore::new();
    let first = on(s, store.clone()).run(stuck_on(|record| record.offset() == 3));
    s.until_checkpoint(0, 3, 4..6);
    first.stop();

    s.disable_checker(Guarantee::Fenced, "the operator rewinds");
    s.disable_checker(Guarantee::NoNeedlessReplay, "the records run again after the rewind");
    let mut edited = saved(s, &store, 0).unwrap();
    edited.offset = 2;
    store.set(&s.group, edited);
    let second = on(s, store).run(succeed);
    s.until_commit(0, 6);
    second.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 2, 3, 3, 4, 4, 5, 5]);
}

fn an_offset_beyond_the_end_meets_the_policy(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let store = at(s, 50);
    let stopping = on(s, store.clone()).with(|builder| builder.out_of_range(OutOfRange::Stop));
    assert_eq!(stopping.run(succeed).result().unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(saved(s, &store, 0).unwrap().offset, 50);
    let member = on(s, store.clone()).run(succeed);
    s.until_commit(0, 3);
    member.stop();
    assert_eq!(logged(&[&s.topic, "WARN", "the log was cut below offset 50"]).len(), 1);
}

fn a_recreated_topic_is_noticed(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let store = MemoryStore::new();
    let first = on(s, store.clone()).run(succeed);
    s.until_commit(0, 10);
    first.stop();
    s.expect_truncation(0, 0);
    s.admin.delete_topic(&s.topic).unwrap();
    until(|| !s.admin.topics().unwrap().contains(&s.topic));
    s.create(1);
    s.fill(0, 15);
    let second = on(s, store).run(succeed);
    s.until_commit(0, 15);
    second.stop();
    assert_eq!(s.calls(0).len(), 25);
}

/// Until its gate opens, a call fails, hangs or panics, in turn.
#[derive(Default)]
struct FlakyStore {
    store: MemoryStore,
    loads: Gate,
    saves: Gate,
    calls: AtomicU32,
}

impl FlakyStore {
    async fn unless(&self, gate: &Gate) -> Result<(), Failure> {
        match self.calls.fetch_add(1, Ordering::Relaxed) % 3 {
            _ if gate.is_open() => Ok(()),
            0 => Err("no route".into()),
            1 => std::future::pending().await,
            _ => panic!("a bug"),
        }
    }
}

impl OffsetStore for FlakyStore {
    async fn load(
        &self,
        group: &str,
        partitions: &[TopicPartition],
    ) -> Result<Vec<StoredOffset>, Failure> {
        self.unless(&self.loads).await?;
        self.store.load(group, partitions).await
    }

    async fn save(&self, group: &str, offsets: &[StoredOffset]) -> Result<(), Failure> {
        self.unless(&self.saves).await?;
        self.store.save(group, offsets).await
    }
}

fn a_failing_store_is_waited_for(s: &Scenario) {
    s.create(1);
    s.fill(0, 6);
    s.exempt(0, 0..4);
    let store = Arc::new(FlakyStore { store: at(s, 4), ..FlakyStore::default() });
    store.saves.open();
    let member = on(s, store.clone()).with(|builder| builder.hook_timeout(ms(1000))).run(succeed);
    for problem in ["no route", "no answer within 1s", "panicked: a bug"] {
        until(|| member.has_problem(&format!("waiting for the offset store: {problem}")));
    }
    store.loads.open();
    s.until_commit(0, 6);
    until_eq(|| member.control.status().problems, [""; 0]);
    member.stop();
    assert_eq!(s.calls(0), [4, 5]);
}

fn a_slow_load_shows_before_its_timeout(s: &Scenario) {
    struct Slow(Gate);

    impl OffsetStore for Slow {
        async fn load(&self, _: &str, _: &[TopicPartition]) -> Result<Vec<StoredOffset>, Failure> {
            self.0.pass().await;
            Ok(Vec::new())
        }

        async fn save(&self, _: &str, _: &[StoredOffset]) -> Result<(), Failure> {
            Ok(())
        }
    }

    s.create(1);
    s.fill(0, 3);
    let gate = Gate::default();
    let member = on(s, Slow(gate.clone())).with(|b| b.hook_timeout(ms(30_000))).run(succeed);
    until(|| member.has_problem("waiting for the offset store: no answer within 3s"));
    gate.open();
    s.until_commit(0, 3);
    until_eq(|| member.control.status().problems, [""; 0]);
    member.stop();
}

fn kafka_is_never_ahead_of_the_store(s: &Scenario) {
    s.create(1);
    s.fill(0, 6);
    let store = Arc::new(FlakyStore::default());
    store.loads.open();
    let member = on(s, store.clone()).with(|builder| builder.hook_timeout(ms(1000))).run(succeed);
    until_eq(|| member.partition(0, |p| p.watermark), Some(6));
    let error = futures::executor::block_on(member.control.commit()).unwrap_err();
    assert!(error.to_string().contains("the offset store"), "{error}");
    assert_eq!(s.committed(0), None);
    store.saves.open();
    s.until_commit(0, 6);
    member.stop();
}

fn a_store_that_cannot_work_stops_the_consumer(s: &Scenario) {
    s.create(1);
    let error = on(s, at(s, -2)).run(succeed).result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert!(error.to_string().contains("the negative offset -2"), "{error}");
}
