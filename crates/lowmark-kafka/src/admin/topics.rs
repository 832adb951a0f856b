//! Which topics and partitions there are.

use std::collections::{BTreeMap, BTreeSet};

use lowmark_core::{Cause, ClientError as Error, TopicId, TopicPartition};

use super::client::Admin;
use crate::ffi::TopicDescription;
use crate::ffi::error::unanswered;

/// Some topics, as a broker has described them.
#[derive(Default)]
pub struct Topics(BTreeMap<String, Result<TopicDescription, Error>>);

impl Admin {
    /// The name of every topic that the user may see.
    pub fn topic_names(&self) -> Result<Vec<String>, Error> {
        Ok(self.client.metadata(true, self.client.timeout())?.topics)
    }

    /// Describes topics.
    pub fn topics<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Topics, Error> {
        let names = Vec::from_iter(BTreeSet::from_iter(names));
        if names.is_empty() {
            return Ok(Topics::default());
        }
        self.client.describe_topics(self.live_broker()?, &names).map(Topics)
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

    /// Checks that the partition has a leader, and returns its topic's id. Leave a partition
    /// without one out of [`Admin::offsets`], because librdkafka waits for every leader before it
    /// asks any (`rd_kafka_topic_partition_list_query_leaders_async_worker` in
    /// rdkafka_partition.c).
    pub fn require_leader(&self, partition: &TopicPartition) -> Result<Option<TopicId>, Error> {
        let (id, has_leader) = self.find(partition)?;
        has_leader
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

    /// A topic's id, if the topic exists and the broker gives one.
    pub(crate) fn id(&self, name: &str) -> Option<TopicId> {
        self.topic(name).ok()?.id
    }

    pub(super) fn leader(&self, partition: &TopicPartition) -> Option<i32> {
        *self.topic(partition.topic()).ok()?.partitions.get(&partition.partition())?
    }

    fn topic(&self, name: &str) -> Result<&TopicDescription, Error> {
        self.0.get(name).ok_or_else(unanswered)?.as_ref().map_err(|error| match error.cause {
            Cause::Missing => Error::new(Cause::Missing, format!("topic {name:?} does not exist")),
            _ => error.clone().context(format!("topic {name:?}")),
        })
    }
}
