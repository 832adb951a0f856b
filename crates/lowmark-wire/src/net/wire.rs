//! Converts between the planner's messages and those of Kafka's protocol.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{self as kafka, ApiKey, ResponseHeader, TopicName};
use kafka_protocol::protocol::{Decodable, HeaderVersion, StrBytes};
use lowmark_core::{NO_EPOCH, Position, TopicId, TopicPartition};
use uuid::Uuid;

use super::error::Error;
use super::shape::{self, Frame};
use crate::config::{Address, FetchConfig};
use crate::decode::AbortedTransaction;
use crate::plan::{
    FetchReply, FetchRequest, Leader, Metadata, PartitionReply, PartitionRequest, TopicMetadata,
};

/// A broker's throttle is obeyed up to this long, so that a damaged field cannot stop the fetches.
pub(super) const LONGEST_THROTTLE: Duration = Duration::from_secs(60);

/// Version 4 is the first that can leave a missing topic uncreated. It came with Fetch version 4.
pub(super) const METADATA_VERSIONS: RangeInclusive<i16> = 4..=13;
/// From this version on, the leader checks a position's epoch in a Fetch (KIP-595).
pub(super) const FETCH_CHECKS_EPOCHS: i16 = 12;

pub(super) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

/// Decodes a [`Frame`]'s fields.
pub(super) fn decode<R: Decodable + HeaderVersion>(
    fields: Vec<u8>,
    version: i16,
) -> Result<R, Error> {
    let mut reply = Bytes::from(fields);
    let header = ResponseHeader::decode(&mut reply, R::header_version(version));
    let body = header.and_then(|_| R::decode(&mut reply, version));
    body.map_err(|error| Error::Failed(format!("the reply is damaged: {error}")))
}

pub(super) fn metadata_request(topics: &[String]) -> kafka::MetadataRequest {
    let topic = |name: &String| MetadataRequestTopic::default().with_name(Some(text(name).into()));
    kafka::MetadataRequest::default()
        .with_topics(Some(topics.iter().map(topic).collect()))
        .with_allow_auto_topic_creation(false)
}

/// Decodes a Metadata reply of version 4 to 13, with its header.
pub fn decode_metadata_reply(reply: &[u8], version: i16) -> Result<Metadata, String> {
    let frame = shape::read(reply, reply.len(), ApiKey::Metadata, version, &Vec::with_capacity);
    frame.and_then(|it| decode(it.fields, version)).map(metadata).map_err(|it| it.to_string())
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
            partition_count: topic.partitions.len() as u32,
            leaders: leaders.collect(),
        })
    });
    let cluster_id = reply.cluster_id.as_deref().unwrap_or_default().to_owned();
    Metadata {
        error: reply.error_code.err(),
        cluster_id,
        brokers: brokers.collect(),
        topics: topics.collect(),
    }
}

pub(super) fn fetch_request(
    request: &FetchRequest,
    config: &FetchConfig,
    version: i16,
) -> kafka::FetchRequest {
    let int = |number: usize| i32::try_from(number).unwrap_or(i32::MAX);
    let same_topic = |a: &PartitionRequest, b: &PartitionRequest| {
        a.topic_id == b.topic_id && a.partition.topic() == b.partition.topic()
    };
    let name = |asked: &PartitionRequest| TopicName(text(asked.partition.topic()));
    let id = |asked: &PartitionRequest| Uuid::from_u128(asked.topic_id.map_or(0, |id| id.0));
    let partition = |asked: &PartitionRequest| {
        let epoch = if version < FETCH_CHECKS_EPOCHS { NO_EPOCH } else { asked.position.epoch };
        FetchPartition::default()
            .with_partition(asked.partition.partition())
            .with_current_leader_epoch(asked.leader_epoch)
            .with_fetch_offset(asked.position.offset)
            .with_last_fetched_epoch(epoch)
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

/// Decodes a Fetch reply of version 4 to 13, with its header. `names` has the topics of version
/// 13, which names them only by id.
pub fn decode_fetch_reply(
    reply: &[u8],
    version: i16,
    names: &HashMap<u128, String>,
    read_committed: bool,
) -> Result<FetchReply, String> {
    let frame = shape::read(reply, reply.len(), ApiKey::Fetch, version, &Vec::with_capacity);
    let reply = frame.and_then(|frame| fetch_reply(frame, version, names, read_committed));
    reply.map_err(|error| error.to_string())
}

pub(super) fn fetch_reply(
    frame: Frame,
    version: i16,
    names: &HashMap<u128, String>,
    read_committed: bool,
) -> Result<FetchReply, Error> {
    let reply: kafka::FetchResponse = decode(frame.fields, version)?;
    let mut records = frame.records.into_iter();
    let mut partitions = Vec::new();
    for topic in reply.responses {
        let records = Vec::from_iter(records.by_ref().take(topic.partitions.len()));
        let name = match names.get(&topic.topic_id.as_u128()) {
            _ if version < 13 => topic.topic.as_str(),
            Some(name) => name,
            None => continue,
        };
        let first = TopicPartition::new(name, 0);
        for (data, records) in topic.partitions.into_iter().zip(records) {
            let partition = first.sibling(data.partition_index);
            partitions.push(partition_reply(partition, data, records, read_committed));
        }
    }
    // Before version 8 the broker has already held the reply back for that long (KIP-219).
    let throttle = if version < 8 { 0 } else { reply.throttle_time_ms.max(0) };
    let throttle = Duration::from_millis(throttle as u64);
    Ok(FetchReply {
        error: reply.error_code.err(),
        throttle: throttle.min(LONGEST_THROTTLE),
        session_id: reply.session_id,
        is_old: version < FETCH_CHECKS_EPOCHS,
        partitions,
    })
}

fn partition_reply(
    partition: TopicPartition,
    data: PartitionData,
    records: Vec<u8>,
    read_committed: bool,
) -> PartitionReply {
    let diverging = data.diverging_epoch;
    let aborted = data.aborted_transactions.into_iter().flatten().filter(|_| read_committed);
    let aborted = aborted.map(|transaction| AbortedTransaction {
        first_offset: transaction.first_offset,
        producer_id: transaction.producer_id.0,
    });
    PartitionReply {
        partition,
        error: data.error_code.err(),
        end: if read_committed { data.last_stable_offset } else { data.high_watermark },
        diverges_at: (diverging.end_offset >= 0)
            .then_some(Position { offset: diverging.end_offset, epoch: diverging.epoch }),
        preferred_replica: Some(data.preferred_read_replica.0).filter(|&broker| broker >= 0),
        aborted: aborted.collect(),
        records,
    }
}
