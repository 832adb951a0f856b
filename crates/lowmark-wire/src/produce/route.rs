//! Sorts a write's outputs by their partitions, and finds those that cannot be sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError as Code;
use lowmark_core::{EncodedOutput, Outputs, TopicPartition};

use super::deliveries::{Deliveries, Refusal};
use super::destinations::Destinations;
use super::errors::explain;
use super::messages::Item;
use super::topics::is_topic_name;
use crate::config::ProduceConfig;

/// Each partition's outputs, in order. The partitions are sorted.
pub(super) type Routed = Vec<(TopicPartition, Vec<Item>)>;

/// What a write does with its outputs for one topic.
enum TopicRoute {
    /// Its metadata has not come.
    New,
    BadName,
    Waiting(Arc<str>),
    Open(OpenTopic),
}

struct OpenTopic {
    /// Its partition 0.
    first: TopicPartition,
    /// By partition.
    items: Vec<Vec<Item>>,
    /// Those for partitions that it does not have.
    beyond: BTreeMap<i32, Vec<Item>>,
    /// Where outputs go for which any partition will do, and how many more bytes of them (KIP-480).
    sticky: Option<(u32, usize)>,
}

pub(super) struct Router<'a> {
    pub(super) config: &'a ProduceConfig,
    pub(super) destinations: &'a mut Destinations,
    pub(super) deliveries: &'a mut Deliveries,
    pub(super) now: Instant,
    /// For outputs that have none.
    pub(super) timestamp: i64,
}

impl Router<'_> {
    /// Returns `None` if a topic's metadata has not come.
    pub(super) fn route(mut self, outputs: &[Outputs]) -> Option<Routed> {
        let (mut topics, mut indexes) = (Vec::<(&[u8], _)>::new(), BTreeMap::new());
        let mut index = 0;
        for (outputs, record) in outputs.iter().zip(0..) {
            for output in outputs.iter() {
                if topics.get(index).is_none_or(|(name, _)| *name != output.topic) {
                    index = *indexes.entry(output.topic).or_insert_with(|| {
                        topics.push((output.topic, self.begin_topic(output.topic)));
                        topics.len() - 1
                    });
                }
                self.add(&mut topics[index].1, record, output);
            }
        }
        if topics.iter().any(|(_, route)| matches!(route, TopicRoute::New)) {
            return None;
        }
        topics.sort_by_key(|&(name, _)| name);
        let mut routed = Routed::new();
        for (_, route) in topics {
            let TopicRoute::Open(topic) = route else { continue };
            let all = (0..).zip(topic.items).chain(topic.beyond).filter(|(_, it)| !it.is_empty());
            routed.extend(all.map(|(number, items)| (topic.first.sibling(number), items)));
        }
        for (partition, items) in &routed {
            if let Some(why) = self.destinations.obstacle(partition, self.now) {
                self.destinations.show(&why, self.now);
                items.iter().for_each(|item| self.deliveries.wait(item.record, &why));
            }
        }
        Some(routed)
    }

    fn begin_topic(&mut self, name: &[u8]) -> TopicRoute {
        let Some(name) = str::from_utf8(name).ok().filter(|name| is_topic_name(name)) else {
            return TopicRoute::BadName;
        };
        match self.destinations.topics.note_use(name, self.config, self.now).partitions() {
            None => TopicRoute::New,
            Some(Err(Code::InvalidTopicException)) => TopicRoute::BadName,
            Some(Err(code)) => {
                let why =
                    format!("the topic {name:?} takes no records at present: {}", explain(code));
                let why = why.into();
                self.destinations.mark_stale();
                self.destinations.show(&why, self.now);
                TopicRoute::Waiting(why)
            }
            Some(Ok(count)) => TopicRoute::Open(OpenTopic {
                first: TopicPartition::new(name, 0),
                items: vec![Vec::new(); count as usize],
                beyond: BTreeMap::new(),
                sticky: None,
            }),
        }
    }

    #[inline]
    fn add(&mut self, route: &mut TopicRoute, record: u32, output: EncodedOutput<'_>) {
        let bytes = output.body.len();
        let refusal = match (route, output.partition) {
            (TopicRoute::BadName, _) => Refusal::TopicName,
            (_, Some(number @ ..0)) => Refusal::Partition(number),
            _ if bytes > self.config.largest_record => Refusal::OverOwnLimit { bytes },
            (TopicRoute::New, _) => return,
            (TopicRoute::Waiting(why), _) => return self.deliveries.wait(record, why),
            (TopicRoute::Open(topic), partition) => {
                let timestamp = output.timestamp.unwrap_or(self.timestamp);
                let item = Item { record, size: bytes as u32, start: output.start, timestamp };
                let number = partition.unwrap_or_else(|| self.choose(topic, &output) as i32);
                return match topic.items.get_mut(number as usize) {
                    Some(items) => items.push(item),
                    None => topic.beyond.entry(number).or_default().push(item),
                };
            }
        };
        self.deliveries.refuse(record, &String::from_utf8_lossy(output.topic), refusal);
    }

    #[inline]
    fn choose(&mut self, topic: &mut OpenTopic, output: &EncodedOutput<'_>) -> u32 {
        if let Some(number) = self.config.partitioner.choose(output.key(), topic.items.len() as u32)
        {
            return number;
        }
        let (number, room) = match topic.sticky {
            Some(sticky @ (_, 1..)) => sticky,
            _ => (self.any_partition(topic), self.config.sticky_bytes),
        };
        topic.sticky = Some((number, room.saturating_sub(output.body.len())));
        number
    }

    /// One that takes records, if there is any.
    fn any_partition(&mut self, topic: &OpenTopic) -> u32 {
        let count = topic.items.len() as u32;
        let first = self.destinations.random().u32(..count);
        let takes_records = |&number: &u32| {
            self.destinations.obstacle(&topic.first.sibling(number as i32), self.now).is_none()
        };
        (first..count).chain(0..first).find(takes_records).unwrap_or(first)
    }
}
