//! Requests to a group's coordinator. librdkafka can abort the process if it routes them itself.

use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;
use lowmark_kafka::admin::Admin;
use lowmark_kafka::{Cause, EmbeddedBroker, Error, Properties};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

fn cluster() -> (EmbeddedBroker, Admin) {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    let admin = Admin::new(&broker.address(), &Properties::default(), Duration::from_millis(500));
    (broker, admin.unwrap())
}

fn eventually<T>(ask: impl Fn() -> Result<T, Error>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        match ask() {
            Ok(answer) => return answer,
            Err(error) => assert!(Instant::now() < deadline, "{error}"),
        }
    }
}

#[test]
fn a_coordinator_may_return_after_a_request_has_timed_out() {
    let (broker, admin) = cluster();
    let partition = TopicPartition::new("orders", 0);
    let set = || admin.set_commits("group", &[(partition.clone(), 7)].into());
    let read = || admin.commits(&[("group", None)]).remove(0);
    eventually(set);
    broker.set_up(false).unwrap();
    for _ in 0..2 {
        assert_eq!([read().unwrap_err().cause, set().unwrap_err().cause], [Cause::Transient; 2]);
    }
    broker.set_up(true).unwrap();
    eventually(set);
    eventually(read);
}

#[test]
fn a_broker_may_say_that_it_is_not_the_coordinator() {
    let (broker, admin) = cluster();
    let read = || admin.commits(&[("group", None)]).remove(0);
    eventually(read);
    broker.fail_next(RDKafkaApiKey::OffsetFetch, &[Code::RD_KAFKA_RESP_ERR_NOT_COORDINATOR]);
    assert_eq!(read().unwrap_err().cause, Cause::Transient);
    eventually(read);
}
