//! Goes through every call into librdkafka. `just valgrind` runs it with 1,000 rebalances.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::fetch::FirstOffsets;
use lowmark_core::{OutputRecord, Position, Query, TopicPartition};
use lowmark_kafka::admin::{Admin, Point};
use lowmark_kafka::*;
use lowmark_login::{Token, TokenHandle};
use lowmark_wire::{ProduceConfig, Producer, Purpose};

const TOPICS: [&str; 2] = ["left", "right"];
const RECORDS: usize = 200;
/// API keys of the Kafka protocol.
const FETCH: i16 = 1;
const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
const TIMEOUT: Duration = Duration::from_secs(120);

struct Fixture {
    group: GroupClient,
    lookup: LookupClient,
    rebalances: usize,
    broker: EmbeddedBroker,
}

/// These logs are never truncated, and no test here asks for an end by time.
struct WholeLogs;

impl LogSearch for WholeLogs {
    fn find_truncations(&self, all: &[(&TopicPartition, Position)], _: Duration) -> FirstOffsets {
        all.iter().map(|&(partition, at)| (partition.clone(), Ok(at.offset))).collect()
    }

    fn find_ends_before(
        &self,
        all: &[(&TopicPartition, Range<i64>)],
        _: i64,
    ) -> Result<Vec<i64>, Error> {
        panic!("it searches {all:?}")
    }
}

fn config(broker: &EmbeddedBroker, properties: &[(&str, &str)]) -> Result<ConsumerConfig, Error> {
    let mut all = Properties::default();
    properties.iter().for_each(|&(name, value)| _ = all.set(name, value));
    ConsumerConfig::new(&broker.address(), "group", &all)
}

/// The `rdkafka` crate's producer would fail under valgrind: `Client::new` never frees a handle of its main queue.
fn send(broker: &EmbeddedBroker, topic: &str, count: usize) {
    let address = broker.address();
    let config = ProduceConfig::new(Purpose::Replay, [("bootstrap.servers", &*address)], []);
    let record = OutputRecord { topic: topic.into(), ..OutputRecord::default() };
    let mut producer = Producer::new(config.unwrap(), TokenHandle::default());
    producer.write_all(&vec![record.into(); count], TIMEOUT).unwrap();
}

impl Fixture {
    fn new(properties: &[(&str, &str)]) -> Self {
        let broker = EmbeddedBroker::start().unwrap();
        let config = config(&broker, properties).unwrap();
        for topic in TOPICS {
            broker.create_topic(topic, 1).unwrap();
            send(&broker, topic, RECORDS);
        }
        let group = GroupClient::new(&Connector::default(), &config).unwrap();
        let lookup = LookupClient::new(&group, &config, Box::new(WholeLogs), true);
        Self { group, lookup, rebalances: 0, broker }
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

    fn commit(&mut self, partition: &TopicPartition) {
        self.group.commit([(partition, Position::at(5), "note".to_owned())]).unwrap();
        let event = self.wait(|fixture| fixture.group.poll());
        assert!(matches!(event, GroupEvent::Committed(Ok(()))), "{event:?}");
    }

    fn join_and_commit(&mut self, topic: &str) {
        let partition = self.join(topic);
        self.commit(&partition);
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
fn a_consumer_goes_through_rebalances() {
    let count = std::env::var("LOWMARK_REBALANCES").map_or(10, |count| count.parse().unwrap());
    let mut fixture = Fixture::new(&[("group.protocol", "consumer")]);
    while fixture.rebalances < count {
        fixture.join_and_commit(TOPICS[fixture.rebalances % 2]);
    }
    let state = fixture.group.state();
    assert!(state.member_id.is_some() && state.generation > Some(0), "{state:?}");
    assert!(!state.is_eager && !state.assignment_lost, "{state:?}");
    fixture.group.rejoin(&[TOPICS[0].to_owned()]).unwrap();
    fixture.await_assignment(TOPICS[0]);
    fixture.close();
}

#[test]
fn each_classic_protocol_commits_and_looks_up() {
    for strategy in ["range", "cooperative-sticky"] {
        let mut fixture = Fixture::new(&[("partition.assignment.strategy", strategy)]);
        fixture.join_and_commit(TOPICS[0]);
        assert_eq!(fixture.group.state().is_eager, strategy == "range");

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
    let tokens = TokenHandle::default();
    let (config, connector) = (config(&broker, &[]).unwrap(), Connector::new(tokens.clone()));
    broker.set_up(false).unwrap();
    let client = GroupClient::new(&connector, &config).unwrap();
    let (value, principal, expires) = ("token".into(), "ann".into(), SystemTime::now() + TIMEOUT);
    let extensions = vec![("name".into(), "value".into())];
    // It is refused where the client has no TLS built in, and else ignored.
    let _ = tokens.supply(Ok(Token { value, principal, expires, extensions }));
    drop(client);
}

#[test]
fn the_group_client_sends_no_fetch() {
    let mut fixture = Fixture::new(&[("group.protocol", "consumer")]);
    for topic in [TOPICS[0], TOPICS[1], TOPICS[0]] {
        fixture.join_and_commit(topic);
        fixture.broker.track_requests();
        send(&fixture.broker, topic, 1);
        // An instance that was fetching would send dozens of requests during these heartbeats.
        fixture.wait(|fixture| {
            assert!(fixture.group.poll().is_none());
            (fixture.broker.count_requests(CONSUMER_GROUP_HEARTBEAT) >= 5).then_some(())
        });
        assert_eq!(fixture.broker.count_requests(FETCH), 0);
    }
    fixture.close();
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
