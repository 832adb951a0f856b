//! Asks a leader where the epochs of positions end, if its Fetch cannot say that (KIP-320).

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{ApiKey, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use lowmark_core::{Position, TopicPartition};

use super::connection::Connection;
use super::error::Error;
use super::shape;
use super::wire::{decode, text};
use crate::plan::{EpochEnds, FetchRequest};

/// Version 2 came with Kafka 2.1, and is the first that a later election makes fail.
const VERSIONS: RangeInclusive<i16> = 2..=3;

/// The ends for the request's unchecked positions, unless it has none or the broker cannot tell.
pub(super) fn ask(
    connection: &mut Connection,
    request: &FetchRequest,
) -> Result<Option<EpochEnds>, Error> {
    // A broker takes each topic only once.
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for asked in request.partitions.iter().filter(|asked| asked.needs_check) {
        let partition = OffsetForLeaderPartition::default()
            .with_partition(asked.partition.partition())
            .with_current_leader_epoch(asked.leader_epoch)
            .with_leader_epoch(asked.position.epoch);
        topics.entry(asked.partition.topic()).or_default().push(partition);
    }
    if topics.is_empty() || connection.version::<OffsetForLeaderEpochRequest>(VERSIONS).is_err() {
        return Ok(None);
    }
    let topics = topics.into_iter().map(|(name, partitions)| {
        OffsetForLeaderTopic::default().with_topic(text(name).into()).with_partitions(partitions)
    });
    // -1 stands for a consumer.
    let request = OffsetForLeaderEpochRequest::default()
        .with_replica_id((-1).into())
        .with_topics(topics.collect());
    Ok(Some(ends(connection.call(&request, VERSIONS)?)))
}

/// Decodes an OffsetForLeaderEpoch reply of version 2 or 3, with its header.
pub fn decode_epoch_reply(reply: &[u8], version: i16) -> Result<EpochEnds, String> {
    let api = ApiKey::OffsetForLeaderEpoch;
    let frame = shape::read(reply, reply.len(), api, version, &Vec::with_capacity);
    frame.and_then(|it| decode(it.fields, version)).map(ends).map_err(|it| it.to_string())
}

fn ends(reply: OffsetForLeaderEpochResponse) -> EpochEnds {
    let mut ends = BTreeMap::new();
    for topic in reply.topics {
        let first = TopicPartition::new(topic.topic.as_str(), 0);
        for found in topic.partitions {
            let end = Position { offset: found.end_offset, epoch: found.leader_epoch };
            let end = Some(end).filter(|end| end.offset >= 0 && end.epoch >= 0);
            ends.insert(
                first.sibling(found.partition),
                found.error_code.err().map_or(Ok(end), Err),
            );
        }
    }
    EpochEnds(ends)
}
