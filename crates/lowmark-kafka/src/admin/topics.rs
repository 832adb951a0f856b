//! Which brokers, topics and partitions there are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lowmark_core::{TopicId, TopicPartition};
use rdkafka::bindings as sys;

use super::{Admin, Operation, results, unanswered};
use crate::ffi::error::check;
use crate::ffi::{Queue, array, c_string, codes, millis, text};
use crate::{Cause, Error};

struct Topic {
    id: Option<TopicId>,
    /// Each partition's leader.
    partitions: BTreeMap<i32, Option<i32>>,
}

/// Some topics, as a broker has described them.
#[derive(Default)]
pub struct Topics(BTreeMap<String, Result<Topic, Error>>);

pub(crate) struct Metadata {
    /// A broker that is up.
    pub(super) broker: i32,
    pub(super) brokers: Vec<i32>,
    topics: Vec<String>,
}

impl Admin {
    /// The name of every topic that the user may see.
    pub fn topic_names(&self) -> Result<Vec<String>, Error> {
        Ok(self.metadata(true, self.timeout)?.topics)
    }

    /// Describes topics.
    pub fn topics<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Topics, Error> {
        let names =
            BTreeSet::from_iter(names).into_iter().map(|name| c_string(name, "a topic's name"));
        let names: Vec<_> = names.collect::<Result<_, _>>()?;
        if names.is_empty() {
            return Ok(Topics::default());
        }
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // The client would ask the controller, which may be down, and which a mock cluster lacks.
        let (broker, queue) =
            (self.metadata(false, self.timeout)?.broker, Queue::new(&self.client));
        let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let event = self.request(operation, Some(broker), &queue, |options| {
            // SAFETY: the options are live. The names outlive the collection, which the call copies.
            unsafe {
                let topics = sys::rd_kafka_TopicCollection_of_topic_names(
                    pointers.as_mut_ptr(),
                    pointers.len(),
                );
                sys::rd_kafka_DescribeTopics(self.client.ptr(), topics, options, queue.ptr());
                sys::rd_kafka_TopicCollection_destroy(topics);
            }
        })?;
        // SAFETY: the event is this request's result, and owns the descriptions.
        unsafe {
            let result = sys::rd_kafka_event_DescribeTopics_result(event.ptr());
            let topics = results(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
            Ok(Topics(topics.iter().map(|&topic| read_topic(topic)).collect()))
        }
    }

    pub(crate) fn metadata(&self, all_topics: bool, timeout: Duration) -> Result<Metadata, Error> {
        let (mut metadata, no_topic) = (std::ptr::null(), std::ptr::null_mut());
        // SAFETY: the instance is live, and the answer is ours if the call succeeds.
        unsafe {
            let (client, timeout) = (self.client.ptr(), millis(timeout));
            check(
                codes::rd_kafka_metadata(
                    client,
                    all_topics.into(),
                    no_topic,
                    &mut metadata,
                    timeout,
                )
                .known(),
            )?;
            let answer = &*metadata;
            let listed = array(answer.brokers, answer.broker_cnt as usize).unwrap_or_default();
            // A bootstrap connection has no id.
            let answering = listed.iter().find(|broker| broker.id == answer.orig_broker_id);
            let broker = answering.or(fastrand::choice(listed)).map(|broker| broker.id);
            let brokers = listed.iter().map(|broker| broker.id).collect();
            let topics =
                (0..answer.topic_cnt as usize).map(|at| text((*answer.topics.add(at)).topic));
            let topics = topics.collect();
            sys::rd_kafka_metadata_destroy(metadata);
            Ok(Metadata { broker: broker.ok_or_else(unanswered)?, brokers, topics })
        }
    }
}

impl Topics {
    /// The partitions of a topic.
    pub fn partitions(&self, name: &str) -> Result<Vec<TopicPartition>, Error> {
        Ok(self
            .topic(name)?
            .partitions
            .keys()
            .map(|&number| TopicPartition::new(name, number))
            .collect())
    }

    /// The topic's id, if the partition has a leader. One without would hold up a request for all.
    pub fn led(&self, partition: &TopicPartition) -> Result<Option<TopicId>, Error> {
        let (id, is_led) = self.find(partition)?;
        is_led
            .then_some(id)
            .ok_or_else(|| Error::new(Cause::Transient, "the partition has no leader"))
    }

    /// A partition's topic id, and whether it has a leader.
    pub(crate) fn find(
        &self,
        partition: &TopicPartition,
    ) -> Result<(Option<TopicId>, bool), Error> {
        let (name, number) = (partition.topic(), partition.partition());
        let topic = self.topic(name)?;
        let leader = topic.partitions.get(&number).ok_or_else(|| {
            let count = topic.partitions.len();
            Error::new(
                Cause::Missing,
                format!("topic {name:?} has no partition {number}: it has {count}"),
            )
        })?;
        Ok((topic.id, leader.is_some()))
    }

    pub(super) fn leader(&self, partition: &TopicPartition) -> Option<i32> {
        *self.topic(partition.topic()).ok()?.partitions.get(&partition.partition())?
    }

    fn topic(&self, name: &str) -> Result<&Topic, Error> {
        self.0.get(name).ok_or_else(unanswered)?.as_ref().map_err(|error| match error.cause {
            Cause::Missing => Error::new(Cause::Missing, format!("topic {name:?} does not exist")),
            _ => error.clone().context(format!("topic {name:?}")),
        })
    }
}

/// # Safety
///
/// `topic` is a live description.
unsafe fn read_topic(
    topic: *const sys::rd_kafka_TopicDescription_t,
) -> (String, Result<Topic, Error>) {
    // SAFETY: the description owns its name, error, id and partitions.
    unsafe {
        let name = text(sys::rd_kafka_TopicDescription_name(topic));
        // A null error has the code of no error.
        let found =
            check(codes::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)).known());
        let topic = found.map(|()| {
            let uuid = sys::rd_kafka_TopicDescription_topic_id(topic);
            let high = u128::from(sys::rd_kafka_Uuid_most_significant_bits(uuid) as u64);
            let id =
                high << 64 | u128::from(sys::rd_kafka_Uuid_least_significant_bits(uuid) as u64);
            let partitions =
                results(|count| sys::rd_kafka_TopicDescription_partitions(topic, count));
            let partitions = partitions.iter().map(|&info| {
                let leader = sys::rd_kafka_TopicPartitionInfo_leader(info);
                let id = (!leader.is_null()).then(|| sys::rd_kafka_Node_id(leader));
                (sys::rd_kafka_TopicPartitionInfo_partition(info), id.filter(|&id| id >= 0))
            });
            // Brokers before Kafka 2.8 give zero.
            Topic { id: (id != 0).then_some(TopicId(id)), partitions: partitions.collect() }
        });
        (name, topic)
    }
}
