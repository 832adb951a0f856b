//! The topics that are filled on the broker. Workloads that read the same [`TopicSpec`] share one.

use std::time::Duration;

use anyhow::Result;
use lowmark_core::hash_key;
use lowmark_testkit::Admin;
use rdkafka::consumer::Consumer;

use crate::topic::TopicSpec;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct FilledTopic {
    pub(crate) name: String,
    /// Each partition's end.
    pub(crate) ends: Vec<i64>,
    topic_spec: TopicSpec,
}

/// Deletes its topics when it is dropped, unless they are kept.
pub(crate) struct FilledTopics {
    admin: Admin,
    /// Whether topics are named after their specs, and left for later invocations.
    are_kept: bool,
    topics: Vec<FilledTopic>,
}

impl FilledTopics {
    pub(crate) fn new(admin: Admin, are_kept: bool) -> Self {
        Self { admin, are_kept, topics: Vec::new() }
    }

    pub(crate) fn get(&mut self, topic_spec: TopicSpec) -> Option<&mut FilledTopic> {
        self.topics.iter_mut().find(|topic| topic.topic_spec == topic_spec)
    }

    /// Fills a topic, unless there is one already. Returns whether it did.
    pub(crate) fn fill(&mut self, topic_spec: TopicSpec) -> Result<bool> {
        if self.get(topic_spec).is_some() {
            return Ok(false);
        }
        let id = match self.are_kept {
            true => hash_key(format!("{topic_spec:?}").as_bytes()),
            false => fastrand::u64(..),
        };
        let name = format!("lowmark-bench-{id:016x}");
        if self.are_kept && self.admin.topics()?.contains(&name) {
            if let Some(ends) = self.ends_if_whole(&name, topic_spec)? {
                self.topics.push(FilledTopic { name, ends, topic_spec });
                return Ok(false);
            }
            self.admin.delete_topic(&name)?;
        }
        eprintln!("writing {} records to {name}", topic_spec.records);
        let ends = topic_spec.create(&self.admin, &name)?;
        self.topics.push(FilledTopic { name, ends, topic_spec });
        Ok(true)
    }

    /// Returns `None` if the topic's filling was interrupted, or retention has cut it.
    fn ends_if_whole(&self, name: &str, topic_spec: TopicSpec) -> Result<Option<Vec<i64>>> {
        let consumer = self.admin.consumer(name)?;
        let mut ends = Vec::new();
        for partition in 0..topic_spec.partitions as i32 {
            let (start, end) = consumer.fetch_watermarks(name, partition, LOOKUP_TIMEOUT)?;
            if start > 0 {
                return Ok(None);
            }
            ends.push(end);
        }
        Ok((ends.iter().sum::<i64>() as u64 == topic_spec.records).then_some(ends))
    }

    /// Deletes the topics that are no longer needed, so that the others stay in the page cache.
    pub(crate) fn retain(&mut self, is_needed: impl Fn(TopicSpec) -> bool) {
        if self.are_kept {
            return;
        }
        for topic in self.topics.extract_if(.., |topic| !is_needed(topic.topic_spec)) {
            if let Err(error) = self.admin.delete_topic(&topic.name) {
                eprintln!("{} was not deleted: {error}", topic.name);
            }
        }
    }
}

impl Drop for FilledTopics {
    fn drop(&mut self) {
        self.retain(|_| false);
    }
}
