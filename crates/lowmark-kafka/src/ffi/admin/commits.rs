//! OffsetFetch and OffsetCommit.

use std::collections::BTreeMap;

use lowmark_core::{ClientError as Error, StoredCommit, TopicPartition};
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};

use super::request::{AdminClient, Replies, results};
use crate::ffi::codes;
use crate::ffi::error::{check, check_borrowed, unanswered};
use crate::ffi::list::{Element, List, elements};
use crate::ffi::raw::{c_string, millis};

type Commits = BTreeMap<TopicPartition, StoredCommit>;

impl AdminClient {
    /// Fills the list with the commits of the instance's own group.
    pub(crate) fn fill_committed(&self, list: &mut List) -> Result<(), Error> {
        // SAFETY: the instance and the list are live, and nothing borrows the list's elements.
        check(
            unsafe { codes::rd_kafka_committed(self.ptr(), list.ptr(), millis(self.timeout())) }
                .known(),
        )
    }

    /// Asks each of the brokers for all commits of a group.
    pub(crate) fn list_commits(
        &self,
        brokers: &[i32],
        group: &str,
    ) -> Result<Replies<Commits>, Error> {
        let name = c_string(group, "a group's name")?;
        let operation = Operation::RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS;
        // SAFETY: the reader and the requests are this operation's. Null asks for every partition.
        // The call copies the request, which is then ours to destroy.
        unsafe {
            let mut replies = self.replies(operation, read_listed);
            for &broker in brokers {
                replies.send(Some(broker), |options, queue| {
                    let mut request =
                        sys::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), std::ptr::null());
                    sys::rd_kafka_ListConsumerGroupOffsets(
                        self.ptr(),
                        &mut request,
                        1,
                        options,
                        queue,
                    );
                    sys::rd_kafka_ListConsumerGroupOffsets_destroy(request);
                })?;
            }
            Ok(replies)
        }
    }

    /// Asks each of the brokers to set a group's commits.
    pub(crate) fn alter_commits(
        &self,
        brokers: &[i32],
        group: &str,
        offsets: &List,
    ) -> Result<Replies<()>, Error> {
        let name = c_string(group, "a group's name")?;
        let operation = Operation::RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS;
        // SAFETY: the reader and the requests are this operation's. A request copies the name and
        // the list, and the call copies the request, which is then ours to destroy.
        unsafe {
            let mut replies = self.replies(operation, read_altered);
            for &broker in brokers {
                replies.send(Some(broker), |options, queue| {
                    let mut request =
                        sys::rd_kafka_AlterConsumerGroupOffsets_new(name.as_ptr(), offsets.ptr());
                    sys::rd_kafka_AlterConsumerGroupOffsets(
                        self.ptr(),
                        &mut request,
                        1,
                        options,
                        queue,
                    );
                    sys::rd_kafka_AlterConsumerGroupOffsets_destroy(request);
                })?;
            }
            Ok(replies)
        }
    }
}

/// # Safety
///
/// `event` is a live result of ListConsumerGroupOffsets.
unsafe fn read_listed(event: *mut sys::rd_kafka_event_t) -> Result<Commits, Error> {
    // SAFETY: the caller's promise; the event owns the group's result.
    let partitions = unsafe {
        let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event);
        partitions(results(|count| {
            sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, count)
        }))?
    };
    Ok(partitions.iter().filter_map(|p| Some((p.partition(), p.commit()?))).collect())
}

/// # Safety
///
/// `event` is a live result of AlterConsumerGroupOffsets.
unsafe fn read_altered(event: *mut sys::rd_kafka_event_t) -> Result<(), Error> {
    // SAFETY: the caller's promise; the event owns the group's result.
    unsafe {
        let result = sys::rd_kafka_event_AlterConsumerGroupOffsets_result(event);
        partitions(results(|count| {
            sys::rd_kafka_AlterConsumerGroupOffsets_result_groups(result, count)
        }))
        .map(drop)
    }
}

/// The partitions of a request's one group, unless the group or one of them has an error.
///
/// # Safety
///
/// The groups are live results.
unsafe fn partitions(groups: &[*const sys::rd_kafka_group_result_t]) -> Result<&[Element], Error> {
    let &group = groups.first().ok_or_else(unanswered)?;
    // SAFETY: the result owns its error and its list.
    let partitions = unsafe {
        check_borrowed(sys::rd_kafka_group_result_error(group))?;
        elements(sys::rd_kafka_group_result_partitions(group))
    };
    partitions
        .iter()
        .try_for_each(|p| check(p.code()).map_err(|error| error.context(p.partition())))?;
    Ok(partitions)
}
