//! Goes through every call into librdkafka. `just valgrind` runs it with 1,000 rebalances.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::fetch::{Fetch, Fetcher, Next, Read};
use lowmark_core::{
    Limits, Order, OutputRecord, Owner, Pipeline, Position, Query, Room, TopicPartition,
    encode_header,
};
use lowmark_kafka::admin::{Admin, Point};
use lowmark_kafka::*;

const TOPICS: [&str; 2] = ["left", "right"];
const RECORDS: usize = 200;
/// API keys of the Kafka protocol.
const FETCH: i16 = 1;
const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
const ROOM: Room = Room { records: 1, bytes: 1 << 20, empty: true };
const TIMEOUT: Duration = Duration::from_secs(120);

struct Fixture {
    group: GroupClient,
    fetcher: RdKafkaFetcher,
    lookup: LookupClient,
    /// It only supplies `Owner`s.
    pipeline: Pipeline,
    /// The ownership that was started last.
    owner: Option<Owner>,
    rebalances: usize,
    /// The time that the fetcher was last told. The tests move it forward.
    now: Instant,
    config: ConsumerConfig,
    broker: EmbeddedBroker,
}

fn config(broker: &EmbeddedBroker, properties: &[(&str, &str)]) -> Result<ConsumerConfig, Error> {
    let mut all = Properties::default();
    properties.iter().for_each(|&(name, value)| _ = all.set(name, value));
    ConsumerConfig::new(&broker.address(), "group", &all, 1 << 20)
}

/// Sends records with a header, and returns their results.
fn send(config: &ConsumerConfig, topic: &str, count: usize) -> Vec<Result<(), Error>> {
    let config = ProducerConfig::new(config, &Properties::default()).unwrap();
    let producer = Producer::new(&Connector::default(), &config).unwrap();
    let (sender, results) = mpsc::channel();
    let mut headers = Vec::new();
    encode_header(&mut headers, b"\xff", None);
    encode_header(&mut headers, b"extra", Some(b"1"));
    let (topic, payload) = (topic.into(), Some(b"value"[..].into()));
    let record = OutputRecord { topic, payload, headers, ..Default::default() };
    for sender in std::iter::repeat_n(sender, count) {
        producer.send(&record, move |result| _ = sender.send(result));
    }
    results.iter().take(count).collect()
}

impl Fixture {
    fn new(properties: &[(&str, &str)]) -> Self {
        let broker = EmbeddedBroker::start().unwrap();
        let config = config(&broker, properties).unwrap();
        for topic in TOPICS {
            broker.create_topic(topic, 1).unwrap();
            assert_eq!(send(&config, topic, RECORDS), vec![Ok(()); RECORDS]);
        }
        let connector = Arc::new(Connector::default());
        let group = GroupClient::new(&connector, &config).unwrap();
        let fetcher = RdKafkaFetcher::new(&connector, &config).unwrap();
        let limits = Limits {
            order: Order::Key,
            concurrency: 1,
            memory_budget: 1,
            rate: None,
            read_ahead: lowmark_core::ReadAheadLimits::DEFAULT,
            parking: lowmark_core::ParkingLimits::DEFAULT,
            quick_workers: Limits::QUICK_WORKERS,
            lanes: lowmark_core::LaneRules::NONE,
        };
        let (lookup, pipeline) = (
            LookupClient::new(&group, connector, &config, Box::new(|_, _| None), true),
            Pipeline::new(limits),
        );
        Self {
            group,
            fetcher,
            lookup,
            pipeline,
            owner: None,
            rebalances: 0,
            now: Instant::now(),
            config,
            broker,
        }
    }

    fn wait<T>(&mut self, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(found) = find(self) {
                return found;
            }
            assert!(Instant::now() < deadline);
            thread::park_timeout(Duration::from_millis(20));
        }
    }

    /// Subscribes to a topic, and answers rebalances until it is assigned.
    fn join(&mut self, topic: &str) -> TopicPartition {
        self.group.subscribe(&[topic.to_owned()]).unwrap();
        self.await_assignment(topic)
    }

    fn await_assignment(&mut self, topic: &str) -> TopicPartition {
        loop {
            match self.wait(|fixture| fixture.group.poll()) {
                GroupEvent::Revoked(partitions) => {
                    let owner = self.owner.take();
                    self.fetcher.stop(owner.as_slice()).unwrap();
                    self.group.unassign(&partitions).unwrap();
                }
                GroupEvent::Assigned(partitions) if partitions.is_empty() => {
                    self.group.assign(&[]).unwrap();
                }
                GroupEvent::Assigned(mut partitions) => {
                    assert_eq!(partitions, [TopicPartition::new(topic, 0)]);
                    self.group.assign(&partitions).unwrap();
                    self.rebalances += 1;
                    return partitions.remove(0);
                }
                other => panic!("{other:?}"),
            }
        }
    }

    /// Starts a fetch for a new ownership.
    fn start(&mut self, partition: TopicPartition, offset: i64) -> Fetch {
        let from = Position::at(offset);
        let owner = self.pipeline.own(partition.clone(), from, Vec::new());
        self.pipeline.release(owner);
        self.owner = Some(owner);
        let fetch =
            Fetch { owner, partition, from, leader_epoch: lowmark_core::NO_EPOCH, topic_id: None };
        self.fetcher.start(vec![fetch.clone()]).unwrap();
        fetch
    }

    fn commit(&mut self, partition: &TopicPartition) {
        self.group.commit([(partition, Position::at(5), "note".to_owned())]).unwrap();
        let event = self.wait(|fixture| fixture.group.poll());
        assert!(matches!(event, GroupEvent::Committed(Ok(()))), "{event:?}");
    }

    /// Joins a topic, reads the start of it so that the rest stays queued, and commits.
    fn consume_some(&mut self, topic: &str) -> Fetch {
        let partition = self.join(topic);
        let fetch = self.start(partition, 0);
        self.read(&fetch, 0);
        self.commit(&fetch.partition);
        fetch
    }

    /// Polls the fetcher once for each of so many seconds, without waiting for them.
    fn advance(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            assert_eq!(self.fetcher.poll(self.now), None);
        }
    }

    /// Waits for a read that does not end with an empty queue.
    fn next(&mut self, owner: Owner) -> Next {
        self.wait(|fixture| {
            Some(fixture.fetcher.read(owner, ROOM).next).filter(|n| *n != Next::Empty)
        })
    }

    /// Reads one record, which must have this offset.
    fn read(&mut self, fetch: &Fetch, offset: i64) {
        let slab = self.wait(|fixture| fixture.fetcher.read(fetch.owner, ROOM).slabs.pop());
        let first = lowmark_core::Attempt::new(slab, 0, 1);
        let record = first.record();
        assert_eq!(
            (record.offset, record.key, record.payload),
            (offset, None, Some(&b"value"[..]))
        );
        let headers: [(&[u8], Option<&[u8]>); 2] = [(b"\xff", None), (b"extra", Some(b"1"))];
        assert_eq!(Vec::from_iter(record.headers), headers);
    }

    fn close(mut self) {
        self.group.begin_close().unwrap();
        self.wait(|fixture| {
            while let Some(event) = fixture.group.poll() {
                match event {
                    GroupEvent::Revoked(partitions) => fixture.group.unassign(&partitions).unwrap(),
                    other => panic!("{other:?}"),
                }
            }
            fixture.group.is_closed().then_some(())
        });
        assert!(!self.group.is_dead());
    }
}

#[test]
fn a_consumer_goes_through_rebalances_with_records_queued() {
    let count = std::env::var("LOWMARK_REBALANCES").map_or(10, |count| count.parse().unwrap());
    let mut fixture = Fixture::new(&[("group.protocol", "consumer")]);
    while fixture.rebalances < count {
        fixture.consume_some(TOPICS[fixture.rebalances % 2]);
    }
    let state = fixture.group.state();
    assert!(state.member_id.is_some() && state.generation > Some(0), "{state:?}");
    assert!(!state.is_eager && !state.assignment_lost, "{state:?}");
    fixture.group.rejoin(&[TOPICS[0].to_owned()]).unwrap();
    fixture.await_assignment(TOPICS[0]);
    fixture.close();
}

#[test]
fn each_classic_protocol_refetches_and_looks_up() {
    for strategy in ["range", "cooperative-sticky"] {
        let mut fixture = Fixture::new(&[("partition.assignment.strategy", strategy)]);
        let mut fetch = fixture.consume_some(TOPICS[0]);
        assert_eq!(fixture.group.state().is_eager, strategy == "range");
        fetch.from = Position::at(150);
        fixture.fetcher.start(vec![fetch.clone()]).unwrap();
        fixture.read(&fetch, 150);

        let query = |topic| {
            let (partition, time) = (TopicPartition::new(topic, 0), Some(SystemTime::UNIX_EPOCH));
            Query {
                serial: 0,
                partition,
                position: None,
                time,
                needs_start: true,
                is_seek: false,
                store_change: None,
                stored: None,
            }
        };
        let found = fixture.lookup.locate(&["left", "right"].map(query), None).unwrap();
        let [left, right] = [0, 1].map(|n| found[&query(TOPICS[n]).partition].clone().unwrap());
        assert_eq!((left.commit.unwrap().metadata, right.commit), (b"note".into(), None));
        assert_eq!(right.log.bounds.end, RECORDS as i64);
        let missing = fixture.lookup.check_exist(&[TopicPartition::new("left", 7)]).unwrap_err();
        assert_eq!(missing.cause, Cause::Missing);
        fixture.close();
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
    let producer = Producer::new(&connector, &config).unwrap();
    let (value, principal, expires) = ("token".into(), "ann".into(), SystemTime::now() + TIMEOUT);
    let extensions = vec![("name".into(), "value".into())];
    // It is refused where the client has no TLS built in, and else ignored.
    let _ = connector.set_token(Token { value, principal, expires, extensions });
    let (sender, results) = mpsc::channel();
    producer.send(&OutputRecord { topic: "left".into(), ..Default::default() }, move |result| {
        _ = sender.send(result)
    });
    drop(producer);
    assert!(results.recv().unwrap().is_err());
}

#[test]
fn an_unread_partition_keeps_its_records_and_then_asks_for_a_new_fetch() {
    let mut fixture = Fixture::new(&[("group.protocol", "consumer")]);
    let fetch = fixture.consume_some(TOPICS[0]);
    let (mut offset, mut restarts) = (1, 0);
    while offset < RECORDS as i64 {
        fixture.advance(2);
        let Read { slabs, next } = fixture.wait(|fixture| {
            let read = fixture.fetcher.read(fetch.owner, ROOM);
            (!read.slabs.is_empty() || read.next == Next::OutOfRange).then_some(read)
        });
        for slab in slabs {
            assert_eq!(slab.offsets(), offset..offset + 1);
            offset += 1;
        }
        if next == Next::OutOfRange {
            restarts += 1;
            let again = Fetch { from: Position::at(offset), ..fetch.clone() };
            fixture.fetcher.start(vec![again]).unwrap();
        }
    }
    assert!(restarts > 0);
    for topic in [1, 0, 1] {
        fixture.consume_some(TOPICS[topic]);
        fixture.advance(2);
    }
    fixture.close();
}

#[test]
fn the_group_client_sends_no_fetch() {
    let mut fixture = Fixture::new(&[("group.protocol", "consumer")]);
    for topic in [TOPICS[0], TOPICS[1], TOPICS[0]] {
        let partition = fixture.join(topic);
        fixture.commit(&partition);
        fixture.broker.track_requests();
        assert_eq!(send(&fixture.config, topic, 1), [Ok(())]);
        // An instance that was fetching would send dozens of requests during these heartbeats.
        fixture.wait(|fixture| {
            assert!(fixture.group.poll().is_none());
            (fixture.broker.count_requests(CONSUMER_GROUP_HEARTBEAT) >= 5).then_some(())
        });
        assert_eq!(fixture.broker.count_requests(FETCH), 0);
    }
    let fetch = fixture.start(TopicPartition::new(TOPICS[0], 0), 0);
    fixture.read(&fetch, 0);
    assert!(fixture.broker.count_requests(FETCH) > 0);
    fixture.close();
}

#[test]
fn a_new_owner_replaces_a_fetch_that_was_out_of_range() {
    let (mut fixture, partition) = (Fixture::new(&[]), TopicPartition::new(TOPICS[0], 0));
    let old = fixture.start(partition.clone(), 1_000);
    assert_eq!(fixture.next(old.owner), Next::OutOfRange);
    let new = fixture.start(partition, 195);
    fixture.fetcher.stop(&[old.owner]).unwrap();
    assert!(fixture.fetcher.take_readable().contains(&new.owner));
    fixture.read(&new, 195);
    assert_eq!(fixture.fetcher.read(old.owner, ROOM).next, Next::Empty);
    fixture.wait(|fixture| (fixture.next(new.owner) == Next::End(RECORDS as i64)).then_some(()));
}

#[test]
fn a_fetch_waits_out_a_broker_that_is_down() {
    let mut fixture = Fixture::new(&[]);
    fixture.broker.set_up(false).unwrap();
    let fetch = fixture.start(TopicPartition::new(TOPICS[0], 0), 0);
    for _ in 0..20 {
        assert_eq!(fixture.fetcher.read(fetch.owner, ROOM).next, Next::Empty);
        fixture.now += Duration::from_secs(1);
        while fixture.fetcher.poll(fixture.now).is_some() {}
    }
    fixture.broker.set_up(true).unwrap();
    fixture.read(&fetch, 0);
}

#[test]
fn admin_results_are_read_as_what_was_asked_for() {
    let fixture = Fixture::new(&[]);
    let (mut properties, partition) = (Properties::default(), TopicPartition::new(TOPICS[0], 0));
    let admin =
        Admin::new(&fixture.broker.address(), properties.set("group.id", ""), TIMEOUT).unwrap();
    admin.reach().unwrap();
    assert_eq!(admin.topic_names().unwrap(), TOPICS);
    assert_eq!(admin.topics(TOPICS).unwrap().partitions(TOPICS[0]), Ok(vec![partition.clone()]));
    let ends = admin.offsets([(&partition, Point::End)], false).unwrap();
    assert_eq!(ends[&partition].clone().unwrap().position.offset, RECORDS as i64);

    admin.set_commits("other", &[(partition.clone(), 7)].into()).unwrap();
    let commits = admin.commits(&[("other", None), ("other", Some(-1))]);
    assert!(commits[0].is_ok(), "{:?}", commits[0]);
    assert_eq!(commits[1].clone().unwrap_err().cause, Cause::Transient);
}
