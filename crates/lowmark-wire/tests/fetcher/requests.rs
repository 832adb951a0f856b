//! What the planner asks for, and when.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError::*;
use lowmark_core::fetch::Fetch;
use lowmark_core::{Owner, Position, TopicPartition};
use lowmark_wire::plan::{
    Channel, Command, EpochEnds, FetchReply, FetchRequest, Leader, Metadata, PartitionReply,
    Planner, Report, Request, TopicMetadata,
};
use lowmark_wire::{Address, FetchConfig};

const MIB: usize = 1 << 20;

/// A planner that reads `t[0]` from broker 0, and has asked for the metadata.
struct Fixture {
    planner: Planner,
    now: Instant,
}

impl Fixture {
    fn new(properties: &[(&str, &str)], seed: u64, now: Instant) -> Self {
        let config = FetchConfig::new("a:1", properties.iter().copied(), 256 * MIB).unwrap();
        let mut planner = Planner::new(Arc::new(config), seed);
        let (owner, partition) = (Owner::outside_pipeline(0), TopicPartition::new("t", 0));
        planner.start(Fetch {
            owner,
            partition,
            from: Position::at(0),
            leader_epoch: 3,
            topic_id: None,
        });
        planner.plan(now);
        assert!(matches!(planner.poll(), Some((Channel::Metadata, _))));
        Self { planner, now }
    }

    fn take_metadata(&mut self) {
        let leaders = [(0, Leader { broker: 0, epoch: 3 })].into_iter().collect();
        let topics = vec![TopicMetadata {
            name: "t".into(),
            id: None,
            error: None,
            partition_count: 1,
            leaders,
        }];
        let metadata = Metadata {
            error: None,
            cluster_id: String::new(),
            brokers: vec![(0, Address::new("a", 1))],
            topics,
        };
        self.planner.handle(Channel::Metadata, Report::Metadata(metadata), self.now);
    }

    /// Lets time pass until the next Fetch request, and gives it a reply without records.
    fn fetch(&mut self) -> FetchRequest {
        loop {
            self.planner.plan(self.now);
            match self.planner.poll() {
                Some((channel, Command::Send(_, Request::Fetch(request)))) => {
                    let (diverges_at, preferred_replica, aborted, records) = Default::default();
                    let part = PartitionReply {
                        partition: TopicPartition::new("t", 0),
                        error: None,
                        end: 0,
                        diverges_at,
                        preferred_replica,
                        aborted,
                        records,
                    };
                    let reply = FetchReply { partitions: vec![part], ..FetchReply::default() };
                    self.planner.handle(channel, Report::Fetched(reply), self.now);
                    return request;
                }
                Some((Channel::Metadata, _)) => self.take_metadata(),
                Some(other) => panic!("{other:?}"),
                None => self.now = self.planner.timeout().unwrap(),
            }
        }
    }
}

#[test]
fn fetch_sizes_above_the_usual_ones_are_asked_for() {
    let sizes = [("max.partition.fetch.bytes", "33554432"), ("fetch.min.bytes", "12582912")];
    let mut fixture = Fixture::new(&sizes, 0, Instant::now());
    fixture.take_metadata();
    let backlog = fixture.fetch();
    assert_eq!((backlog.max_bytes, backlog.partitions[0].max_bytes), (32 * MIB, 32 * MIB));
    let poll = fixture.fetch();
    assert_eq!([poll.min_bytes, poll.max_bytes, poll.partitions[0].max_bytes], [12 * MIB; 3]);
}

#[test]
fn a_fetch_size_that_the_budget_cannot_hold_is_named() {
    let config =
        |name, bytes: usize| FetchConfig::new("a:1", [(name, &*bytes.to_string())], 64 * MIB);
    for name in ["fetch.max.bytes", "max.partition.fetch.bytes"] {
        assert_eq!(config(name, 24 * MIB).unwrap().unused(), []);
        assert_eq!(config(name, 25 * MIB).unwrap().unused()[0].property, name);
    }
    assert!(config("fetch.min.bytes", 16 * MIB).is_ok());
    assert_eq!(config("fetch.min.bytes", 17 * MIB).unwrap_err().property, "fetch.min.bytes");
}

#[test]
fn consumers_that_lose_a_broker_at_once_connect_again_at_different_times() {
    let now = Instant::now();
    let next_try = |seed| {
        let Fixture { mut planner, .. } = Fixture::new(&[], seed, now);
        planner.handle(Channel::Metadata, Report::Failed("it is down".into()), now);
        planner.plan(now);
        planner.timeout().unwrap()
    };
    assert_eq!(BTreeSet::from_iter((0..20).map(next_try)).len(), 20);
}

#[test]
fn only_a_check_that_no_client_may_make_is_left_out() {
    let mut fixture = Fixture::new(&[], 0, Instant::now());
    fixture.take_metadata();
    let request = fixture.fetch();
    let partition = &request.partitions[0].partition;
    for (answer, expected) in [
        (Some(Err(ClusterAuthorizationFailed)), None),
        (Some(Err(TopicAuthorizationFailed)), Some(TopicAuthorizationFailed)),
        (Some(Ok(None)), Some(OffsetOutOfRange)),
        (None, Some(UnknownServerError)),
    ] {
        let part = PartitionReply {
            error: None,
            ..PartitionReply::failed(partition.clone(), UnknownServerError)
        };
        let mut reply = FetchReply { partitions: vec![part], ..FetchReply::default() };
        let ends = EpochEnds(answer.map(|it| (partition.clone(), it)).into_iter().collect());
        ends.apply(&request, &mut reply);
        assert_eq!(reply.partitions[0].error, expected);
    }
}
