//! Finds out whether, and where, a log was truncated below a position, with librdkafka.
//!
//! librdkafka has no public call for OffsetForLeaderEpoch (KIP-320). It sends that request after a
//! seek, and unless `auto.offset.reset` is `error` it then moves back to the truncation point
//! (`rd_kafka_toppar_handle_OffsetForLeaderEpoch` in rdkafka_offset.c). So a short-lived consumer
//! seeks to the position, and the first offset that it gets is the answer. Only a record or the
//! log's end counts, so a gap that spans a change of leader is not taken for a truncation.

use std::thread;
use std::time::{Duration, Instant};

use lowmark_core::fetch::FirstOffsets;
use lowmark_core::{ClientError as Error, Position, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::config::ConsumerConfig;
use crate::connector::Connector;
use crate::ffi::error::unanswered;
use crate::ffi::{List, PartitionQueue};

/// For each position, the first offset to read from it on, which is lower if the log was truncated.
/// Each of the three steps may take `timeout`.
pub(crate) fn find_truncations(
    connector: &Connector,
    config: &ConsumerConfig,
    positions: &[(&TopicPartition, Position)],
    timeout: Duration,
) -> Result<FirstOffsets, Error> {
    let consumer = connector.consumer(&config.0)?;
    let partitions = || positions.iter().map(|&(partition, _)| partition);
    let mut queues = Vec::from_iter(partitions().map(|partition| {
        let (mut queue, thread) = (consumer.split_queue(partition), thread::current());
        queue.on_readable(move || thread.unpark());
        queue
    }));

    // librdkafka skips the check for a partition that it is not fetching yet
    // (`rd_kafka_offset_validate` in rdkafka_offset.c), so each first reads at its end.
    consumer.assign(Some(&List::at_end(partitions())))?;
    let ends = next_offsets(&mut queues, timeout);
    // librdkafka refuses a seek of no partitions, and that error would hide the timeout.
    if ends.iter().all(Option::is_none) {
        return Ok(partitions().map(|partition| (partition.clone(), Err(unanswered()))).collect());
    }

    let fetching = positions.iter().zip(&ends).filter(|(_, end)| end.is_some());
    consumer.seek(List::of(fetching.map(|(&position, _)| position)), timeout)?;
    let firsts = ends.into_iter().zip(next_offsets(&mut queues, timeout));
    Ok(partitions()
        .cloned()
        .zip(firsts.map(|(end, first)| end.and(first).ok_or_else(unanswered)))
        .collect())
}

/// Waits for the [`next_offset`] of each queue.
fn next_offsets(queues: &mut [PartitionQueue], timeout: Duration) -> Vec<Option<i64>> {
    let deadline = Instant::now() + timeout;
    let wait = |queue: &mut PartitionQueue| loop {
        let (offset, left) =
            (next_offset(queue), deadline.saturating_duration_since(Instant::now()));
        if offset.is_some() || left == Duration::ZERO {
            break offset;
        }
        thread::park_timeout(left);
    };
    queues.iter_mut().map(wait).collect()
}

/// The offset of the next queued record, or of the log's end if that comes first.
fn next_offset(queue: &mut PartitionQueue) -> Option<i64> {
    while !queue.take(1) {
        let (code, offset) = (queue.taken()[0].code(), queue.taken()[0].offset());
        queue.free_taken();
        if let Code::RD_KAFKA_RESP_ERR_NO_ERROR | Code::RD_KAFKA_RESP_ERR__PARTITION_EOF = code {
            return Some(offset);
        }
    }
    None
}
