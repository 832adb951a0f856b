//! The replies that only a producer reads, whole and damaged, in each version.

use kafka_protocol::messages::add_partitions_to_txn_response::AddPartitionsToTxnTopicResult;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::txn_offset_commit_response::TxnOffsetCommitResponseTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use lowmark_wire::{PRODUCER_REQUESTS, decode_producer_reply};

fn encode<R: Encodable + HeaderVersion>(reply: R, version: i16) -> Vec<u8> {
    let mut bytes = Vec::new();
    ResponseHeader::default().encode(&mut bytes, R::header_version(version)).unwrap();
    reply.encode(&mut bytes, version).unwrap();
    bytes
}

fn two<T: Clone + Default>() -> Vec<T> {
    vec![T::default(); 2]
}

/// It has every array and tagged field of its version.
fn reply(api: ApiKey, version: i16) -> Vec<u8> {
    match api {
        ApiKey::Produce => {
            let (mut reply, mut partition) =
                (ProduceResponse::default(), PartitionProduceResponse::default());
            if version >= 8 {
                (partition.record_errors, partition.error_message) = (two(), Some("why".into()));
            }
            if version >= 10 {
                (partition.current_leader.leader_epoch, reply.node_endpoints) = (3, two());
            }
            let topic =
                TopicProduceResponse::default().with_partition_responses(vec![partition; 2]);
            encode(reply.with_responses(vec![topic; 2]), version)
        }
        ApiKey::AddPartitionsToTxn => {
            let topic = AddPartitionsToTxnTopicResult::default().with_results_by_partition(two());
            encode(
                AddPartitionsToTxnResponse::default()
                    .with_results_by_topic_v3_and_below(vec![topic; 2]),
                version,
            )
        }
        ApiKey::TxnOffsetCommit => {
            let topic = TxnOffsetCommitResponseTopic::default().with_partitions(two());
            encode(TxnOffsetCommitResponse::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::ApiVersions => {
            let reply =
                ApiVersionsResponse::default().with_api_keys(two()).with_supported_features(two());
            let reply = reply.with_finalized_features_epoch(1).with_finalized_features(two());
            encode(reply.with_zk_migration_ready(true), version)
        }
        ApiKey::InitProducerId => encode(InitProducerIdResponse::default(), version),
        ApiKey::AddOffsetsToTxn => encode(AddOffsetsToTxnResponse::default(), version),
        _ => encode(EndTxnResponse::default(), version),
    }
}

#[test]
fn a_whole_reply_is_read_and_a_damaged_one_takes_little_memory() {
    for (api, first, last) in PRODUCER_REQUESTS {
        for version in first..=last {
            let whole = reply(api, version);
            assert_eq!(decode_producer_reply(&whole, api, version), Ok(()), "{api:?} {version}");
            for at in 0..whole.len() {
                assert!(
                    decode_producer_reply(&whole[..at], api, version).is_err(),
                    "{api:?} {version} {at}"
                );
                let mut damaged = whole.clone();
                damaged.splice(at..=at, [0x7f, 0xff, 0xff, 0xff, 0x07]);
                let used = allocation_counter::measure(|| {
                    drop(decode_producer_reply(&damaged, api, version))
                });
                assert!(used.bytes_max < 1 << 20, "{api:?} {version} {at}: {used:?}");
            }
        }
    }
}
