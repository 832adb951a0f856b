//! Offsets in logs.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark_core::{ClientError as Error, Position, TopicPartition};

use super::client::{Admin, Answers};
use crate::ffi::List;

/// librdkafka's time for a request grows with the square of its partitions
/// (`rd_kafka_ListOffsets_response_merge` in rdkafka_admin.c), so a large one is split.
const PARTITIONS_PER_REQUEST: usize = 200;

/// A place in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// Its oldest offset.
    Start,
    /// One past its newest.
    End,
    /// The first record from this time on, in milliseconds since the Unix epoch.
    Time(i64),
}

impl Point {
    /// The first record from this time on.
    pub fn at(time: SystemTime) -> Self {
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self::Time(millis.try_into().unwrap_or(i64::MAX))
    }
}

/// Where a [`Point`] is.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    /// The offset, which is negative if there is no such record.
    pub position: Position,
    /// The record's timestamp, for a time.
    pub timestamp: i64,
}

impl Admin {
    /// Finds a point in each partition, which must have a leader. With `stable`, the log ends at
    /// its first open transaction.
    pub fn offsets<'a>(
        &self,
        wanted: impl IntoIterator<Item = (&'a TopicPartition, Point)>,
        stable: bool,
    ) -> Result<Answers<Found>, Error> {
        let wanted = Vec::from_iter(wanted.into_iter().map(|(partition, point)| {
            let code = match point {
                Point::Start => -2,
                Point::End => -1,
                Point::Time(time) => time.max(0),
            };
            (partition, Position::at(code))
        }));
        let lists =
            wanted.chunks(PARTITIONS_PER_REQUEST).map(|part| List::of(part.iter().copied()));
        let mut answers = Answers::new();
        for reply in self.client.list_offsets(lists, stable)? {
            answers.extend(reply?.into_iter().map(|(partition, found)| {
                (partition, found.map(|(position, timestamp)| Found { position, timestamp }))
            }));
        }
        Ok(answers)
    }
}
