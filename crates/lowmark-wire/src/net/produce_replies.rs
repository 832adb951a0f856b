//! Converts the brokers' replies into the sender's reports.

use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{self as kafka, ApiKey};
use lowmark_core::{TopicPartition, varint};

use super::error::Error;
use super::shape;
use super::wire::{LONGEST_THROTTLE, decode};
use crate::produce::{Batch, BatchReply, Denied, Granted, ProduceReply, ProduceRequest};

pub(super) type Answered = Result<Result<Granted, Denied>, Error>;

/// The requests that only a producer sends, each with the first and the last of a run of its versions.
pub const PRODUCER_REQUESTS: [(ApiKey, i16, i16); 8] = [
    (ApiKey::Produce, 3, 12),
    (ApiKey::InitProducerId, 0, 4),
    (ApiKey::AddPartitionsToTxn, 0, 2),
    (ApiKey::AddOffsetsToTxn, 0, 2),
    (ApiKey::TxnOffsetCommit, 3, 5),
    (ApiKey::EndTxn, 0, 2),
    (ApiKey::EndTxn, 5, 5),
    (ApiKey::ApiVersions, 3, 4),
];

/// Checks and decodes a reply to one of a producer's requests, with its header, as a connection does.
pub fn decode_producer_reply(reply: &[u8], api: ApiKey, version: i16) -> Result<(), String> {
    let frame = shape::read(reply, reply.len(), api, version, &Vec::with_capacity);
    let decoded = frame.and_then(|frame| match (api, frame.fields) {
        (ApiKey::Produce, bytes) => produce_reply(&decode(bytes, version)?, &[]).map(drop),
        (ApiKey::InitProducerId, bytes) => {
            decode::<kafka::InitProducerIdResponse>(bytes, version).map(drop)
        }
        (ApiKey::AddPartitionsToTxn, bytes) => {
            decode::<kafka::AddPartitionsToTxnResponse>(bytes, version).map(drop)
        }
        (ApiKey::AddOffsetsToTxn, bytes) => {
            decode::<kafka::AddOffsetsToTxnResponse>(bytes, version).map(drop)
        }
        (ApiKey::TxnOffsetCommit, bytes) => {
            decode::<kafka::TxnOffsetCommitResponse>(bytes, version).map(drop)
        }
        (ApiKey::EndTxn, bytes) => decode::<kafka::EndTxnResponse>(bytes, version).map(drop),
        (_, bytes) => decode::<kafka::ApiVersionsResponse>(bytes, version).map(drop),
    });
    decoded.map_err(|error| error.to_string())
}

pub(super) fn produce_reply(
    reply: &kafka::ProduceResponse,
    sent: &[Batch],
) -> Result<ProduceReply, Error> {
    let mut answers = HashMap::default();
    for topic in &reply.responses {
        answers.extend(
            topic.partition_responses.iter().map(|it| ((topic.name.as_str(), it.index), it)),
        );
    }
    let batches = sent.iter().map(|batch| {
        let answer = answers.get(&(batch.partition.topic(), batch.partition.partition()))?;
        let invalid = answer.record_errors.iter().map(|it| it.batch_index as usize);
        Some(BatchReply { error: answer.error_code.err(), invalid: invalid.collect() })
    });
    let throttle = Duration::from_millis(reply.throttle_time_ms.max(0) as u64);
    Ok(ProduceReply {
        throttle: throttle.min(LONGEST_THROTTLE),
        batches: batches.collect::<Option<_>>().ok_or_else(lacks_partition)?,
    })
}

/// Before version 8, a compacted topic calls a batch corrupt if a record has no key (KIP-467).
pub(super) fn name_records_without_keys(reply: &mut ProduceReply, request: &ProduceRequest) {
    for (answer, batch) in reply.batches.iter_mut().zip(&request.batches) {
        let lacks_key = |&index: &usize| {
            varint::take_field(&mut batch.items[index].body(&request.outputs)) == Some(None)
        };
        if answer.error == Some(ResponseError::CorruptMessage) {
            answer.invalid = (0..batch.items.len()).filter(lacks_key).collect();
            if !answer.invalid.is_empty() {
                answer.error = Some(ResponseError::InvalidRecord);
            }
        }
    }
}

pub(super) fn answer(code: i16, granted: Granted) -> Result<Granted, Denied> {
    code.err().map_or(Ok(granted), |error| Err(Denied { error, partitions: Vec::new() }))
}

pub(super) fn answer_of_partitions<'a>(
    codes: HashMap<TopicPartition, i16>,
    asked: impl Iterator<Item = &'a TopicPartition>,
) -> Answered {
    let errors = asked.map(|partition| Some((partition, codes.get(partition)?.err())));
    let errors = errors.collect::<Option<Vec<_>>>().ok_or_else(lacks_partition)?;
    // The other partitions of a request that fails have this error.
    let is_consequence = |&error: &ResponseError| error == ResponseError::OperationNotAttempted;
    let Some(error) = errors.iter().filter_map(|&(_, error)| error).min_by_key(is_consequence)
    else {
        return Ok(Ok(Granted::Done));
    };
    let concerned = errors.into_iter().filter(|&(_, own)| own == Some(error));
    Ok(Err(Denied {
        error,
        partitions: concerned.map(|(partition, _)| partition.clone()).collect(),
    }))
}

fn lacks_partition() -> Error {
    Error::failed("the reply is damaged: it lacks a partition")
}
