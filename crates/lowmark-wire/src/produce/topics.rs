//! What is known of the topics that are written to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;

use super::codec::Codec;
use super::errors::explain;
use crate::config::ProduceConfig;
use crate::plan::TopicMetadata;

/// A topic without outputs for this long is no longer asked for, as in the Java client.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

/// A partition's outage, from the write that gave it up until it takes a batch.
pub(super) struct Outage {
    pub(super) why: Arc<str>,
    /// When a write may try it again, unless it has another leader than this one.
    pub(super) retry_at: Instant,
    pub(super) leader: Option<i32>,
    pub(super) tries: u32,
}

pub(super) struct Topic {
    /// `None` until the first reply.
    metadata: Option<Result<TopicMetadata, Code>>,
    used_at: Instant,
    /// The most bytes of a batch with several records. No error gives the topic's own limit.
    batch_bytes: usize,
    /// Whether one record of the last write was too large, which may be why its batches were.
    had_large_record: bool,
    codec: Codec,
    outages: BTreeMap<i32, Outage>,
}

impl Topic {
    /// The number of its partitions, which is not 0. It is `None` until the first reply.
    pub(super) fn partitions(&self) -> Option<Result<u32, Code>> {
        let metadata = self.metadata.as_ref()?;
        Some(metadata.as_ref().map(|it| it.partition_count).map_err(|&code| code))
    }

    pub(super) fn leader(&self, partition: i32) -> Result<i32, String> {
        match &self.metadata {
            None => Err("its metadata has not come".to_owned()),
            Some(Err(code)) => Err(explain(*code)),
            Some(Ok(metadata)) => match metadata.leaders.get(&partition) {
                Some(leader) => Ok(leader.broker),
                None if partition as u32 >= metadata.partition_count => {
                    Err(format!("the topic has no partition {partition}"))
                }
                None => Err("it has no leader".to_owned()),
            },
        }
    }

    pub(super) fn outage(&self, partition: i32) -> Option<&Outage> {
        self.outages.get(&partition)
    }

    pub(super) fn set_outage(&mut self, partition: i32, outage: Outage) {
        self.outages.insert(partition, outage);
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    pub(super) fn codec(&self) -> Codec {
        self.codec
    }

    pub(super) fn stop_compressing(&mut self) {
        self.codec = Codec::None;
    }

    /// Notes that a partition has taken a batch. The limit grows slowly, so that few batches meet it again.
    pub(super) fn accepted(&mut self, partition: i32, bytes: usize, config: &ProduceConfig) {
        self.outages.remove(&partition);
        self.batch_bytes = (self.batch_bytes + bytes.div_ceil(64)).min(config.batch_bytes);
    }

    /// Notes that a batch of several records was too large.
    pub(super) fn shrink_batches(&mut self, bytes: usize) {
        self.batch_bytes = self.batch_bytes.min(bytes / 2);
    }

    /// Notes that one record was too large. The rest of its write keeps the small batches, because it may have
    /// many more such records.
    pub(super) fn note_large_record(&mut self) {
        self.had_large_record = true;
    }

    fn update(&mut self, reply: Option<TopicMetadata>) {
        let mut new = match reply {
            None => Err(Code::UnknownTopicOrPartition),
            Some(TopicMetadata { error: Some(code), .. }) => Err(code),
            Some(TopicMetadata { partition_count: 0, .. }) => Err(Code::LeaderNotAvailable),
            Some(metadata) => Ok(metadata),
        };
        // A topic never loses partitions. A broker that is behind would send keys to other ones.
        if let (Ok(new), Some(Ok(old))) = (&mut new, &self.metadata)
            && new.id.is_some()
            && new.id == old.id
        {
            new.partition_count = new.partition_count.max(old.partition_count);
        }
        self.metadata = Some(new);
    }
}

#[derive(Default)]
pub(super) struct Topics {
    all: BTreeMap<String, Topic>,
    /// Those in the last request for metadata.
    asked: Vec<String>,
}

impl Topics {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether one has had no reply yet.
    pub(super) fn has_new(&self) -> bool {
        self.all.values().any(|topic| topic.metadata.is_none())
    }

    /// Notes that a write has outputs for a topic.
    pub(super) fn note_use(&mut self, name: &str, config: &ProduceConfig, now: Instant) -> &Topic {
        let topic = self.all.entry(name.to_owned()).or_insert_with(|| Topic {
            metadata: None,
            used_at: now,
            batch_bytes: config.batch_bytes,
            had_large_record: false,
            codec: config.codec,
            outages: BTreeMap::new(),
        });
        topic.used_at = now;
        if std::mem::take(&mut topic.had_large_record) {
            topic.batch_bytes = config.batch_bytes;
        }
        topic
    }

    /// No write may be under way.
    pub(super) fn forget_unused(&mut self, now: Instant) {
        self.all.retain(|_, topic| now < topic.used_at + FORGOTTEN_AFTER);
    }

    /// A topic of the present write.
    pub(super) fn get(&self, name: &str) -> &Topic {
        &self.all[name]
    }

    pub(super) fn get_mut(&mut self, name: &str) -> &mut Topic {
        self.all.get_mut(name).expect("the write has noted its topics")
    }

    /// The names for a request.
    pub(super) fn ask(&mut self) -> Vec<String> {
        self.asked = self.all.keys().cloned().collect();
        self.asked.clone()
    }

    pub(super) fn answered(&mut self, replies: Vec<TopicMetadata>) {
        let mut replies = BTreeMap::from_iter(replies.into_iter().map(|it| (it.name.clone(), it)));
        for name in self.asked.drain(..) {
            if let Some(topic) = self.all.get_mut(&name) {
                topic.update(replies.remove(&name));
            }
        }
    }
}

/// Kafka's rule for a topic's name.
pub(super) fn is_topic_name(name: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=249).contains(&name.len()) && name != "." && name != ".." && name.bytes().all(is_legal)
}
