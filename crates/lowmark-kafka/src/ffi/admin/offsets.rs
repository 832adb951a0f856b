//! ListOffsets.

use lowmark_core::{ClientError as Error, Position, TopicPartition};
use rdkafka::bindings::{
    self as sys, rd_kafka_IsolationLevel_t as Isolation, rd_kafka_admin_op_t as Operation,
};

use super::request::{AdminClient, Replies, results};
use crate::ffi::error::{check, unanswered};
use crate::ffi::list::{Element, List};

/// Each partition's position, and the timestamp of the record there.
type Offsets = Vec<(TopicPartition, Result<(Position, i64), Error>)>;

impl AdminClient {
    /// Sends a request for each list, whose offsets are the protocol's timestamps. librdkafka
    /// splits each by leader.
    pub(crate) fn list_offsets(
        &self,
        lists: impl Iterator<Item = List>,
        read_committed: bool,
    ) -> Result<Replies<Offsets>, Error> {
        // SAFETY: the reader and the requests are this operation's, and the call copies the list
        // and the options. The setter returns no error for a value of its enum.
        unsafe {
            let mut replies = self.replies(Operation::RD_KAFKA_ADMIN_OP_LISTOFFSETS, read);
            for list in lists {
                replies.send(None, |options, queue| {
                    if read_committed {
                        let level = Isolation::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED;
                        sys::rd_kafka_AdminOptions_set_isolation_level(options, level);
                    }
                    sys::rd_kafka_ListOffsets(self.ptr(), list.ptr(), options, queue);
                })?;
            }
            Ok(replies)
        }
    }
}

/// # Safety
///
/// `event` is a live result of ListOffsets.
unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<Offsets, Error> {
    // SAFETY: the caller's promise. The event owns all that is borrowed here, and `Element` is
    // transparent.
    unsafe {
        let result = sys::rd_kafka_event_ListOffsets_result(event);
        let infos = results(|count| sys::rd_kafka_ListOffsets_result_infos(result, count));
        let answers = infos.iter().map(|&info| {
            let element =
                &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info).cast::<Element>();
            let (position, timestamp) =
                (element.position(), sys::rd_kafka_ListOffsetsResultInfo_timestamp(info));
            // A partition whose leader has not answered keeps an invalid offset and has no error
            // (`rd_kafka_ListOffsets_leaders_queried_cb` in rdkafka_admin.c).
            let is_answered = position.offset != i64::from(sys::RD_KAFKA_OFFSET_INVALID);
            let found = is_answered.then_some((position, timestamp)).ok_or_else(unanswered);
            (element.partition(), check(element.code()).and(found))
        });
        Ok(answers.collect())
    }
}
