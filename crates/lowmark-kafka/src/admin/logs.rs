//! Offsets in logs. The client splits a request by leader.

use lowmark_core::{Position, TopicPartition};
use rdkafka::bindings::{self as sys, rd_kafka_IsolationLevel_t as Isolation};

use super::{Admin, Answers, Operation, results};
use crate::Error;
use crate::ffi::error::check;
use crate::ffi::{Element, List, Queue};

/// The client's time for a request grows with the square of its partitions.
const AT_ONCE: usize = 200;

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
        let (queue, mut answers) = (Queue::new(&self.client), Answers::new());
        for part in wanted.chunks(AT_ONCE) {
            let list = List::of(part.iter().copied());
            self.send(Operation::RD_KAFKA_ADMIN_OP_LISTOFFSETS, None, |options| {
                // SAFETY: all four are live, and the call copies the list and the options. The setter
                // returns no error for a value of its enum.
                unsafe {
                    if stable {
                        let level = Isolation::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED;
                        sys::rd_kafka_AdminOptions_set_isolation_level(options, level);
                    }
                    sys::rd_kafka_ListOffsets(self.client.ptr(), list.ptr(), options, queue.ptr());
                }
            });
        }
        for _ in wanted.chunks(AT_ONCE) {
            answers.extend(self.receive_offsets(&queue)?);
        }
        Ok(answers)
    }

    fn receive_offsets(&self, queue: &Queue) -> Result<Answers<Found>, Error> {
        let event = self.receive(queue)?;
        // SAFETY: the event is this request's result, and owns all that is borrowed here.
        // `Element` is transparent.
        unsafe {
            let result = sys::rd_kafka_event_ListOffsets_result(event.ptr());
            let infos = results(|count| sys::rd_kafka_ListOffsets_result_infos(result, count));
            let answers = infos.iter().map(|&info| {
                let element =
                    &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info).cast::<Element>();
                let timestamp = sys::rd_kafka_ListOffsetsResultInfo_timestamp(info);
                let found = Found { position: element.position(), timestamp };
                // The client leaves its own mark where a leader has not answered.
                let is_answered = found.position.offset != i64::from(sys::RD_KAFKA_OFFSET_INVALID);
                let answer = check(element.code())
                    .and(is_answered.then_some(found).ok_or_else(super::unanswered));
                (element.partition(), answer)
            });
            Ok(answers.collect())
        }
    }
}
