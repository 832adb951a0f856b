//! The reader that the commands print records with.

use lowmark::TopicPartition;
use lowmark_core::Cause;
use lowmark_testkit::{Scenario, on_embedded};
use lowmark_wire::{FetchConfig, LogReader, TokenHandle};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::helpers::*;

on_embedded!(a_refusal_is_not_waited_out, first_records_come_from_more_than_its_memory_holds);

fn reader(s: &Scenario) -> LogReader {
    LogReader::new(&FetchConfig::new(&s.brokers, [], 0).unwrap(), TokenHandle::default())
}

fn a_refusal_is_not_waited_out(s: &Scenario) {
    s.create(1);
    s.admin.write(&s.topic, backlog(0..1, 1, |input, _| input), &[], None).unwrap();
    let refusal = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
    s.embedded().fail_next(RDKafkaApiKey::Fetch, &[refusal]);
    let first = reader(s).seek(TopicPartition::new(&*s.topic, 0), 0..1).next().unwrap();
    assert_eq!(first.err().map(|error| error.cause), Some(Cause::Refused));
}

fn first_records_come_from_more_than_its_memory_holds(s: &Scenario) {
    s.create(16);
    let inputs = backlog(0..16, 3, |input, _| input.payload(vec![7; 700_000]));
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    let ranges = (0..16).map(|number| (TopicPartition::new(&*s.topic, number), 1..3));
    let records = reader(s).first_records(ranges).unwrap();
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.offset())), [1; 16]);
}
