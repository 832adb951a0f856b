//! Metadata and DescribeTopics.

use std::collections::BTreeMap;
use std::time::Duration;

use lowmark_core::{ClientError as Error, TopicId};
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};

use super::request::{AdminClient, results};
use crate::ffi::codes;
use crate::ffi::error::{check, unanswered};
use crate::ffi::raw::{array, c_strings, millis, text};

pub(crate) struct Metadata {
    /// A broker that is up.
    pub(crate) broker: i32,
    pub(crate) brokers: Vec<i32>,
    pub(crate) topics: Vec<String>,
}

pub(crate) struct TopicDescription {
    pub(crate) id: Option<TopicId>,
    /// Each partition's leader.
    pub(crate) partitions: BTreeMap<i32, Option<i32>>,
}

type Descriptions = BTreeMap<String, Result<TopicDescription, Error>>;

impl AdminClient {
    pub(crate) fn metadata(&self, all_topics: bool, timeout: Duration) -> Result<Metadata, Error> {
        let (mut metadata, no_topic, timeout) =
            (std::ptr::null(), std::ptr::null_mut(), millis(timeout));
        // SAFETY: the instance is live, and the answer is ours if the call succeeds.
        unsafe {
            let code = codes::rd_kafka_metadata(
                self.ptr(),
                all_topics.into(),
                no_topic,
                &mut metadata,
                timeout,
            );
            check(code.known())?;
            let answer = &*metadata;
            let listed = array(answer.brokers, answer.broker_cnt as usize).unwrap_or_default();
            // A bootstrap connection has no broker id, so any listed broker stands in for it.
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

    /// The cluster's id, as the last Metadata reply had it.
    pub(crate) fn cluster_id(&self) -> Option<String> {
        // SAFETY: the instance is live. The call returns null, or a string that is ours to free.
        unsafe {
            let id = sys::rd_kafka_clusterid(self.ptr(), 0);
            (!id.is_null()).then(|| {
                let copy = text(id);
                sys::rd_kafka_mem_free(self.ptr(), id.cast());
                copy
            })
        }
    }

    pub(crate) fn describe_topics(
        &self,
        broker: i32,
        names: &[&str],
    ) -> Result<Descriptions, Error> {
        let names = c_strings(names, "a topic's name")?;
        let mut pointers = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
        // SAFETY: the reader and the request are this operation's. The names outlive the
        // collection, which the call copies.
        unsafe {
            let mut replies = self.replies(Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, read);
            replies.send(Some(broker), |options, queue| {
                let topics = sys::rd_kafka_TopicCollection_of_topic_names(
                    pointers.as_mut_ptr(),
                    pointers.len(),
                );
                sys::rd_kafka_DescribeTopics(self.ptr(), topics, options, queue);
                sys::rd_kafka_TopicCollection_destroy(topics);
            })?;
            replies.receive()
        }
    }
}

/// # Safety
///
/// `event` is a live result of DescribeTopics.
unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<Descriptions, Error> {
    // SAFETY: the caller's promise; the event owns the descriptions.
    unsafe {
        let result = sys::rd_kafka_event_DescribeTopics_result(event);
        let topics = results(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
        Ok(topics.iter().map(|&topic| read_topic(topic)).collect())
    }
}

/// # Safety
///
/// `topic` is a live description.
unsafe fn read_topic(
    topic: *const sys::rd_kafka_TopicDescription_t,
) -> (String, Result<TopicDescription, Error>) {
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
            // Brokers before Kafka 2.8 have no topic ids (KIP-516), and give zero.
            TopicDescription {
                id: (id != 0).then_some(TopicId(id)),
                partitions: partitions.collect(),
            }
        });
        (name, topic)
    }
}
