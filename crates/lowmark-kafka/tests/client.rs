//! Goes through every call into librdkafka. `just valgrind` runs it with 1,000 rebalances.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::{
    Fetch, Limits, Order, Pipeline, Position, Query, RawHeaders, RawRecord, Room, TopicPartition,
    encode_header,
};
use lowmark_kafka::*;

const TOPICS: [&str; 2] = ["left", "right"];
const RECORDS: usize = 200;
const PATIENCE: Duration = Duration::from_secs(120);

struct Rig {
    consumer: Consumer,
    lookup: Lookup,
    /// It gives out the names of ownerships.
    pipeline: Pipeline,
    rebalances: usize,
    _broker: EmbeddedBroker,
}

fn config(broker: &EmbeddedBroker, properties: &[(&str, &str)]) -> Result<ConsumerConfig, Error> {
    let mut all = Properties::default();
    properties.iter().for_each(|&(name, value)| _ = all.set(name, value));
    ConsumerConfig::new(&broker.address(), "group", &all, 1 << 20)
}

/// Sends records with a header, and returns their results.
fn send(config: &ConsumerConfig, topic: &str, count: usize) -> Vec<Result<(), Error>> {
    let config = ProducerConfig::new(config, &Properties::default()).unwrap();
    let producer = Producer::new(&Connector::default(), &config, topic).unwrap();
    let (sender, results) = mpsc::channel();
    let mut headers = Vec::new();
    encode_header(&mut headers, b"\xff", None);
    for _ in 0..count {
        let (payload, headers) = (Some(&b"value"[..]), RawHeaders(&headers));
        let (record, sender) =
            (RawRecord { payload, headers, ..Default::default() }, sender.clone());
        producer.send(record, &[("extra", "1".into())], move |result| _ = sender.send(result));
    }
    results.iter().take(count).collect()
}

impl Rig {
    fn new(properties: &[(&str, &str)]) -> Self {
        let broker = EmbeddedBroker::start().unwrap();
        let config = config(&broker, properties).unwrap();
        for topic in TOPICS {
            broker.create_topic(topic, 1).unwrap();
            assert_eq!(send(&config, topic, RECORDS), vec![Ok(()); RECORDS]);
        }
        let connector = Arc::new(Connector::default());
        let consumer = Consumer::new(&connector, &config).unwrap();
        let limits = Limits { order: Order::Key, concurrency: 1, memory_budget: 1, rate: None };
        let (lookup, pipeline) =
            (Lookup::new(&consumer, connector, &config), Pipeline::new(limits));
        Self { consumer, lookup, pipeline, rebalances: 0, _broker: broker }
    }

    fn wait<T>(&mut self, mut find: impl FnMut(&mut Consumer) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(found) = find(&mut self.consumer) {
                return found;
            }
            assert!(Instant::now() < deadline);
            thread::park_timeout(Duration::from_millis(20));
        }
    }

    /// Subscribes to a topic, reads the start of it so that the rest stays queued, and commits.
    fn visit(&mut self, topic: &str) -> Fetch {
        self.consumer.subscribe(&[topic.to_owned()]).unwrap();
        let (partition, start) = (TopicPartition::new(topic, 0), Position::at(0));
        let owner = self.pipeline.own(partition.clone(), start, Vec::new());
        let fetch = Fetch { partition, from: Some((owner, start)), moved: true };
        loop {
            match self.wait(Consumer::poll) {
                GroupEvent::Revoked { partitions, .. } => self.consumer.unassign(&partitions),
                GroupEvent::Assigned(partitions) if partitions.is_empty() => {
                    self.consumer.assign(&[])
                }
                GroupEvent::Assigned(_) => break,
                other => panic!("{other:?}"),
            }
            .unwrap();
        }
        self.consumer.assign(std::slice::from_ref(&fetch)).unwrap();
        self.rebalances += 1;
        self.read(&fetch, 0);
        self.consumer.commit([(&fetch.partition, Position::at(5), "note".to_owned())]).unwrap();
        assert!(matches!(self.wait(Consumer::poll), GroupEvent::Committed(Ok(()))));
        self.pipeline.release(owner);
        fetch
    }

    fn read(&mut self, fetch: &Fetch, offset: i64) {
        let room = Room { records: 5, bytes: 1 << 20, empty: true };
        let (owner, _) = fetch.from.unwrap();
        let slab = self.wait(|consumer| consumer.read(owner, room)?.1.slabs.into_iter().next());
        let first = lowmark_core::Attempt::new(slab, 0, 1);
        let record = first.record();
        assert_eq!(
            (record.offset, record.key, record.payload),
            (offset, None, Some(&b"value"[..]))
        );
        let headers: [(&[u8], Option<&[u8]>); 2] = [(b"\xff", None), (b"extra", Some(b"1"))];
        assert_eq!(Vec::from_iter(record.headers), headers);
    }

    fn close(self) {
        assert!(self.consumer.close(Instant::now() + PATIENCE));
    }
}

#[test]
fn a_consumer_goes_through_rebalances_with_records_queued() {
    let count = std::env::var("LOWMARK_REBALANCES").map_or(10, |count| count.parse().unwrap());
    let mut rig = Rig::new(&[("group.protocol", "consumer")]);
    while rig.rebalances < count {
        rig.visit(TOPICS[rig.rebalances % 2]);
    }
    assert!(rig.consumer.has_member_epoch());
    rig.close();
}

#[test]
fn each_classic_protocol_refetches_and_looks_up() {
    for strategy in ["range", "cooperative-sticky"] {
        let mut rig = Rig::new(&[("partition.assignment.strategy", strategy)]);
        let mut fetch = rig.visit(TOPICS[0]);
        fetch.from = fetch.from.map(|(owner, _)| (owner, Position::at(150)));
        rig.consumer.refetch(vec![fetch.clone()]).unwrap();
        rig.read(&fetch, 150);

        let query = |topic| {
            let (partition, time) = (TopicPartition::new(topic, 0), Some(SystemTime::UNIX_EPOCH));
            Query { serial: 0, partition, position: None, time, amendment: None, kept: None }
        };
        let found = rig.lookup.locate(&["left", "right"].map(query)).unwrap();
        let [left, right] = [0, 1].map(|n| found[&query(TOPICS[n]).partition].clone().unwrap());
        assert_eq!((left.commit.unwrap().metadata, right.commit), (b"note".into(), None));
        assert_eq!(right.survey.bounds.end, RECORDS as i64);
        let missing = rig.lookup.check_exist(&[TopicPartition::new("left", 7)]).unwrap_err();
        assert_eq!(missing.cause, Cause::Missing);
        rig.close();
    }
}

#[test]
fn failures_free_what_they_took() {
    let broker = EmbeddedBroker::start().unwrap();
    for property in [("no.such.property", "1"), ("fetch.max.bytes", "1")] {
        assert_eq!(config(&broker, &[property]).unwrap_err().cause, Cause::Config);
    }
    let (config, connector) = (config(&broker, &[]).unwrap(), Connector::default());
    broker.set_up(false).unwrap();
    let config = ProducerConfig::new(&config, &Properties::default()).unwrap();
    let producer = Producer::new(&connector, &config, "left").unwrap();
    let (value, principal, expires) = ("token".into(), "ann".into(), SystemTime::now() + PATIENCE);
    let extensions = vec![("name".into(), "value".into())];
    // It is refused where the client has no TLS built in, and else ignored.
    let _ = connector.set_token(Token { value, principal, expires, extensions });
    let (sender, results) = mpsc::channel();
    producer.send(RawRecord::default(), &[], move |result| _ = sender.send(result));
    drop(producer);
    assert!(results.recv().unwrap().is_err());
}

#[test]
fn a_shelved_partition_goes_on_in_order_also_in_its_next_assignment() {
    let mut rig = Rig::new(&[("group.protocol", "consumer")]);
    let shelve = |rig: &mut Rig| (0..2).for_each(|_| rig.consumer.shelve_unread());
    let fetch = rig.visit(TOPICS[0]);
    shelve(&mut rig);
    let (owner, room) = (fetch.from.unwrap().0, Room { records: 1, bytes: 1 << 20, empty: true });
    for offset in 5..RECORDS as i64 {
        let slab = rig.wait(|consumer| consumer.read(owner, room)?.1.slabs.pop());
        assert_eq!(lowmark_core::Attempt::new(slab, 0, 1).record().offset, offset);
    }
    for topic in [1, 0, 1] {
        rig.visit(TOPICS[topic]);
        shelve(&mut rig);
    }
    rig.close();
}
