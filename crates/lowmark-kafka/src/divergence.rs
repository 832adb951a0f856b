//! Finds out whether, and where, a log was cut below a position.
//!
//! librdkafka has no call for this. It checks a position's epoch on a seek, and unless it runs
//! with `auto.offset.reset=error` it then moves back to the cut. So a short-lived consumer seeks
//! to the position, and the first offset that it gets is the answer. Only a record or the log's
//! end counts, so a gap that spans a change of leader is not taken for a cut.

use std::thread;
use std::time::{Duration, Instant};

use lowmark_core::{Position, TopicPartition};
use rdkafka::bindings as sys;

use crate::admin::unanswered;
use crate::error::{check, check_owned};
use crate::ffi::{List, Queue, Role, millis};
use crate::lookup::TIMEOUT;
use crate::reader::Reader;
use crate::{Connector, ConsumerConfig, Error};

type Found<'a> = (&'a TopicPartition, Result<i64, Error>);

/// For each position, the first offset to read from it on, which is lower if the log was cut.
pub(crate) fn find_cuts<'a>(
    connector: &Connector,
    config: &ConsumerConfig,
    positions: &[(&'a TopicPartition, Position)],
) -> Result<Vec<Found<'a>>, Error> {
    if positions.is_empty() {
        return Ok(Vec::new());
    }
    let client = connector.connect(Role::Consumer, &config.0)?;
    let reader = |&(partition, _): &(&TopicPartition, Position)| {
        let thread = thread::current();
        Reader::new(
            partition.clone(),
            Queue::split(&client, partition).notify(move || thread.unpark()),
        )
    };
    let mut readers: Vec<_> = positions.iter().map(reader).collect();

    // The client skips the check for a partition that it is not fetching yet.
    let end = Position::at(sys::RD_KAFKA_OFFSET_END.into());
    let ends = List::of(positions.iter().map(|&(partition, _)| (partition, end)));
    // SAFETY: the instance and the list are live.
    check(unsafe { sys::rd_kafka_assign(client.ptr(), ends.ptr()) })?;
    let fetching = next_offsets(&mut readers);

    let sought = positions.iter().zip(&fetching).filter(|(_, end)| end.is_some());
    let seeks = List::of(sought.map(|(&position, _)| position));
    // SAFETY: the instance and the list are live, and the error is ours.
    unsafe {
        check_owned(sys::rd_kafka_seek_partitions(client.ptr(), seeks.ptr(), millis(TIMEOUT)))?
    };
    seeks.elements().iter().try_for_each(|seek| check(seek.code()))?;
    let firsts = fetching.into_iter().zip(next_offsets(&mut readers));
    let firsts = firsts.map(|(end, first)| end.and(first).ok_or_else(unanswered));
    Ok(positions.iter().map(|&(partition, _)| partition).zip(firsts).collect())
}

fn next_offsets(readers: &mut [Reader]) -> Vec<Option<i64>> {
    let deadline = Instant::now() + TIMEOUT;
    let wait = |reader: &mut Reader| loop {
        let (offset, left) =
            (reader.next_offset(), deadline.saturating_duration_since(Instant::now()));
        if offset.is_some() || left == Duration::ZERO {
            break offset;
        }
        thread::park_timeout(left);
    };
    readers.iter_mut().map(wait).collect()
}
