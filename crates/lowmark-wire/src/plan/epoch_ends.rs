//! What a leader's word on epochs means for a Fetch reply before version 12.
//!
//! Such a Fetch checks no position, so OffsetForLeaderEpoch goes before it (KIP-320). Both name the
//! leader's epoch, so no election lies between them. Their replies are joined into the one that version
//! 12 would give, and a cursor need not know the difference.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{self, *};
use lowmark_core::{Position, TopicPartition};

use super::messages::{FetchReply, FetchRequest, PartitionReply};

/// For each partition, the last epoch in the log up to the one that was asked for, and where it ends.
/// It is `None` if the leader knows no such epoch.
#[derive(Debug, Default)]
pub struct EpochEnds(pub BTreeMap<TopicPartition, Result<Option<Position>, ResponseError>>);

impl EpochEnds {
    /// Takes the records out of the reply for each position that has not passed its check.
    pub fn apply(&self, request: &FetchRequest, reply: &mut FetchReply) {
        let checked = request.partitions.iter().filter(|asked| asked.needs_check);
        let positions = BTreeMap::from_iter(checked.map(|it| (&it.partition, it.position)));
        for part in &mut reply.partitions {
            let Some(position) = positions.get(&part.partition) else { continue };
            let failed = |error| PartitionReply::failed(part.partition.clone(), error);
            *part = match self.0.get(&part.partition).copied().unwrap_or(Err(UnknownServerError)) {
                // A truncation can be why the offset is out of range. Any other error stands.
                _ if part.error.is_some_and(|error| error != OffsetOutOfRange) => continue,
                // Before Kafka 2.3 only brokers may ask, and no client can check a position.
                Err(ClusterAuthorizationFailed) => continue,
                Err(error) => failed(error),
                Ok(None) => failed(OffsetOutOfRange),
                Ok(Some(end)) if end.epoch < position.epoch || end.offset < position.offset => {
                    PartitionReply {
                        error: None,
                        diverges_at: Some(end),
                        ..failed(OffsetOutOfRange)
                    }
                }
                Ok(Some(_)) => continue,
            };
        }
    }
}
