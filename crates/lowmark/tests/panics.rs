//! A panic in one of the consumer's own threads or tasks ends `run` with an error.
//!
//! A service's log subscriber runs on all of them, so these tests cause the panics with one. It is
//! global, which is why they have a process of their own.

use std::fmt::Debug;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures::FutureExt;
use lowmark::__transactional::{
    self as transactional, Answer, Commit, Ending, Lease, LeasedStore, Marker, Position, Query,
    Store, Stored, StoredProgress, TransactionScope, Transactor,
};
use lowmark::{Builder, Consumer, Error, Failure, Message, Outbox, Output, Record, TopicPartition};
use lowmark_core::OutputRecord;
use lowmark_kafka::EmbeddedBroker;
use lowmark_wire::{ProduceConfig, Producer, Purpose, TokenHandle};
use tracing::span::{Attributes, Id};
use tracing::{Event, Metadata, Subscriber};

const PATIENCE: Duration = Duration::from_secs(60);

/// It panics at the span of a write, and at the warning about a dead letter.
struct FaultySubscriber;

impl Subscriber for FaultySubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "lowmark"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        assert!(span.metadata().name() != "send", "a bug");
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn Debug| {
            assert!(!format!("{value:?}").contains("waits for the dead-letter topic"), "a bug");
        });
    }

    fn record(&self, _: &Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn write(broker: &EmbeddedBroker) {
    let config =
        ProduceConfig::new(Purpose::Replay, [("bootstrap.servers", &*broker.address())], []);
    let record = OutputRecord { topic: "orders".into(), ..OutputRecord::default() };
    Producer::new(config.unwrap(), TokenHandle::default())
        .write_all(&[record.into()], PATIENCE)
        .unwrap();
}

/// A broker with one record, and a consumer's settings for it.
fn start() -> (EmbeddedBroker, Builder) {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| tracing::subscriber::set_global_default(FaultySubscriber).unwrap());
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    write(&broker);
    let builder = Consumer::builder(broker.address(), "billing").partitions("orders", [0]);
    (broker, builder.close_timeout(Duration::from_secs(1)))
}

async fn assert_stops(run: impl Future<Output = Result<(), Error>>, why: &str) {
    let error = tokio::time::timeout(PATIENCE, run).await.expect("`run` ends").unwrap_err();
    assert!(error.to_string().contains(&format!("{why} panicked: a bug")), "{error}");
}

#[tokio::test]
async fn a_panic_of_the_output_thread_is_an_error() {
    let (_broker, builder) = start();
    // The stop must not wait for the outputs that can no longer be written.
    let consumer = builder.drain_timeout(PATIENCE * 2).build().unwrap();
    let copy = async |_: Record, out: &mut Outbox| {
        out.send(Message::to("copies"));
        Ok(())
    };
    assert_stops(consumer.run_with_output(Output::at_least_once(), copy), "the output thread")
        .await;
}

#[tokio::test]
async fn a_panic_of_the_dead_letter_task_is_an_error() {
    let (broker, builder) = start();
    broker.hide_topic("letters").unwrap();
    let consumer = builder.dead_letter("letters").build().unwrap();
    let run = consumer.run(async |_: Record| Err(Failure::permanent("bad")));
    assert_stops(run, "the dead-letter task").await;
}

/// A store that panics in the call with this name, before it returns a future.
struct FaultyStore(&'static str);

impl FaultyStore {
    fn answer<T: Send + 'static>(&self, call: &str, value: T) -> Answer<'static, T> {
        assert!(call != self.0, "a bug");
        async { Ok(value) }.boxed()
    }
}

impl Store for FaultyStore {
    fn load<'a>(
        &'a self,
        _: &'a str,
        queries: &'a [Query],
    ) -> Answer<'a, Vec<(TopicPartition, Stored)>> {
        let progress = StoredProgress::new(Position::at(0), None, Vec::new());
        let stored = Stored::Leased(Lease { generation: 1, id: 1 }, progress);
        self.answer("load", vec![(queries[0].partition.clone(), stored)])
    }

    fn save<'a>(&'a self, _: &'a str, _: &'a [Commit], _: usize) -> Answer<'a, ()> {
        self.answer("save", ())
    }
}

impl LeasedStore for FaultyStore {
    fn check_group(&self, _: &str) -> Result<(), Failure> {
        Ok(())
    }

    fn ended<'a>(&'a self, _: &'a [Lease]) -> Answer<'a, Vec<Lease>> {
        self.answer("ended", Vec::new())
    }

    fn mark<'a>(&'a self, _: &'a str, _: &'a [Marker]) -> Answer<'a, ()> {
        self.answer("mark", ())
    }
}

struct Refuses;

impl Transactor for Refuses {
    async fn transact(&self, _: TransactionScope<'_>) -> Ending {
        Ending::Failed(Failure::permanent("bad"))
    }
}

async fn assert_store_stops(call: &'static str) {
    let (_broker, builder) = start();
    let consumer = builder.skip_failed().drain_timeout(Duration::from_secs(1)).build().unwrap();
    let run = transactional::run(consumer, Arc::new(FaultyStore(call)), 1, None, Refuses);
    assert_stops(run, "a call to the offset store").await;
}

#[tokio::test]
async fn a_panic_of_any_task_of_the_store_is_an_error() {
    futures::future::join_all(["load", "save", "ended", "mark"].map(assert_store_stops)).await;
}
