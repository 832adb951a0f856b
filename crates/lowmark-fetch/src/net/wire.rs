//! Converts between the planner's messages and those of Kafka's protocol.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{self as kafka, ResponseHeader, TopicName};
use kafka_protocol::protocol::{Decodable, HeaderVersion, StrBytes};
use lowmark_core::{Position, TopicId, TopicPartition};
use uuid::Uuid;

use super::shape::{self, Field};
use crate::decode::{AbortedTransaction, Fetched};
use crate::plan::{
    FetchReply, FetchRequest, Leader, Metadata, PartitionReply, PartitionRequest, TopicMetadata,
};
use crate::{Address, Config};

/// A broker's throttle is obeyed up to this long, so that a damaged field cannot stop the fetches.
const LONGEST_THROTTLE: Duration = Duration::from_secs(60);

pub(super) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

/// Decodes a reply, with its header, if it has the given layout.
pub(super) fn decode<R: Decodable + HeaderVersion>(
    mut reply: Bytes,
    version: i16,
    layout: &[Field],
) -> Result<R, String> {
    if !reply.get(4..).is_some_and(|rest| shape::is_whole(rest, layout)) {
        return Err("the reply is damaged: its lengths do not add up".to_owned());
    }
    let header = ResponseHeader::decode(&mut reply, R::header_version(version));
    let body = header.and_then(|_| R::decode(&mut reply, version));
    body.map_err(|error| format!("the reply is damaged: {error}"))
}

pub(super) fn metadata_request(topics: &[String]) -> kafka::MetadataRequest {
    let topic = |name: &String| MetadataRequestTopic::default().with_name(Some(text(name).into()));
    kafka::MetadataRequest::default()
        .with_topics(Some(topics.iter().map(topic).collect()))
        .with_allow_auto_topic_creation(false)
}

pub(super) fn metadata(reply: kafka::MetadataResponse) -> Metadata {
    let brokers = reply.brokers.iter().filter_map(|broker| {
        Some((broker.node_id.0, Address::new(&broker.host, broker.port.try_into().ok()?)))
    });
    let topics = reply.topics.iter().filter_map(|topic| {
        let led = topic.partitions.iter().filter(|partition| partition.leader_id.0 >= 0);
        let leaders = led.map(|it| {
            (it.partition_index, Leader { broker: it.leader_id.0, epoch: it.leader_epoch })
        });
        Some(TopicMetadata {
            name: topic.name.as_ref()?.to_string(),
            id: (!topic.topic_id.is_nil()).then(|| TopicId(topic.topic_id.as_u128())),
            error: topic.error_code.err(),
            leaders: leaders.collect(),
        })
    });
    Metadata { error: reply.error_code.err(), brokers: brokers.collect(), topics: topics.collect() }
}

pub(super) fn fetch_request(request: &FetchRequest, config: &Config) -> kafka::FetchRequest {
    let int = |number: usize| i32::try_from(number).unwrap_or(i32::MAX);
    let same_topic = |a: &PartitionRequest, b: &PartitionRequest| {
        a.topic_id == b.topic_id && a.partition.topic() == b.partition.topic()
    };
    let name = |asked: &PartitionRequest| TopicName(text(asked.partition.topic()));
    let id = |asked: &PartitionRequest| Uuid::from_u128(asked.topic_id.map_or(0, |id| id.0));
    let partition = |asked: &PartitionRequest| {
        FetchPartition::default()
            .with_partition(asked.partition.partition())
            .with_current_leader_epoch(asked.leader_epoch)
            .with_fetch_offset(asked.position.offset)
            .with_last_fetched_epoch(asked.position.epoch)
            .with_partition_max_bytes(int(asked.max_bytes))
    };
    // A topic may come several times, which keeps the order of the partitions (KIP-74).
    let topics = request.partitions.chunk_by(same_topic).map(|run| {
        let topic = FetchTopic::default().with_topic(name(&run[0])).with_topic_id(id(&run[0]));
        topic.with_partitions(run.iter().map(partition).collect())
    });
    let forgotten = request.forgotten.chunk_by(same_topic).map(|run| {
        let topic = ForgottenTopic::default().with_topic(name(&run[0])).with_topic_id(id(&run[0]));
        topic.with_partitions(run.iter().map(|asked| asked.partition.partition()).collect())
    });
    kafka::FetchRequest::default()
        .with_max_wait_ms(int(request.max_wait.as_millis() as usize))
        .with_min_bytes(int(request.min_bytes))
        .with_max_bytes(int(request.max_bytes))
        .with_isolation_level(config.read_committed.into())
        .with_session_id(request.session_id)
        .with_session_epoch(request.session_epoch)
        .with_topics(topics.collect())
        .with_forgotten_topics_data(forgotten.collect())
        .with_rack_id(text(if request.gives_rack { &config.rack } else { "" }))
}

/// Decodes a Fetch reply of version 12 or 13, with its header. `names` has the topics of version
/// 13, which names them only by id.
pub fn decode_fetch_reply(
    reply: Bytes,
    version: i16,
    names: &HashMap<u128, String>,
    read_committed: bool,
) -> Result<FetchReply, String> {
    let size = reply.len();
    let reply: kafka::FetchResponse = decode(reply, version, shape::fetch(version))?;
    let mut partitions = Vec::new();
    for topic in reply.responses {
        let name = match names.get(&topic.topic_id.as_u128()) {
            _ if version < 13 => topic.topic.as_str(),
            Some(name) => name,
            None => continue,
        };
        let first = TopicPartition::new(name, 0);
        let convert = |data: PartitionData| {
            partition_reply(first.sibling(data.partition_index), data, size, read_committed)
        };
        partitions.extend(topic.partitions.into_iter().map(convert));
    }
    let throttle = Duration::from_millis(reply.throttle_time_ms.max(0) as u64);
    Ok(FetchReply {
        error: reply.error_code.err(),
        throttle: throttle.min(LONGEST_THROTTLE),
        session_id: reply.session_id,
        partitions,
    })
}

fn partition_reply(
    partition: TopicPartition,
    data: PartitionData,
    reply_size: usize,
    read_committed: bool,
) -> PartitionReply {
    let diverging = data.diverging_epoch;
    let aborted = data.aborted_transactions.into_iter().flatten().filter(|_| read_committed);
    let aborted = aborted.map(|transaction| AbortedTransaction {
        first_offset: transaction.first_offset,
        producer_id: transaction.producer_id.0,
    });
    let records = data.records.unwrap_or_default();
    PartitionReply {
        partition,
        error: data.error_code.err(),
        end: if read_committed { data.last_stable_offset } else { data.high_watermark },
        diverges_at: (diverging.end_offset >= 0)
            .then_some(Position { offset: diverging.end_offset, epoch: diverging.epoch }),
        preferred_replica: Some(data.preferred_read_replica.0).filter(|&broker| broker >= 0),
        aborted: aborted.collect(),
        // A slice keeps the whole reply in memory, so a small part of it is copied out.
        records: match records.len() >= reply_size - reply_size / 8 {
            true => Fetched { bytes: records, memory: reply_size },
            false => records.to_vec().into(),
        },
    }
}
