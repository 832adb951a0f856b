//! Any group's commits.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use lowmark_core::{Position, StoredCommit, TopicPartition};
use rdkafka::bindings as sys;

use super::{Admin, Operation, results, unanswered};
use crate::Error;
use crate::ffi::error::{check, check_borrowed};
use crate::ffi::{Element, Event, List, Queue, c_string, elements};

type Commits = BTreeMap<TopicPartition, StoredCommit>;

impl Admin {
    /// The commits of each group, given with its coordinator if that is known. The client takes one
    /// group in a request, so all requests are sent before the first answer is read.
    pub fn commits(&self, groups: &[(&str, Option<i32>)]) -> Vec<Result<Commits, Error>> {
        let brokers = LazyCell::new(|| self.brokers());
        let send = |&(group, coordinator): &(&str, Option<i32>)| {
            let (name, queue) = (c_string(group, "a group's name")?, Queue::new(&self.client));
            let brokers = coordinator.map_or_else(|| brokers.clone(), |id| Ok(vec![id]))?;
            let operation = Operation::RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS;
            self.send_to_each(operation, &brokers, |options| {
                // SAFETY: null asks for every partition. The call copies the request, which is then
                // ours to destroy.
                unsafe {
                    let (client, queue) = (self.client.ptr(), queue.ptr());
                    let mut request =
                        sys::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), std::ptr::null());
                    sys::rd_kafka_ListConsumerGroupOffsets(client, &mut request, 1, options, queue);
                    sys::rd_kafka_ListConsumerGroupOffsets_destroy(request);
                }
            });
            Ok((queue, brokers.len()))
        };
        let read = |event: &Event<'_>| {
            // SAFETY: the event is this request's result, and owns the group's.
            let partitions = unsafe {
                let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event.ptr());
                partitions(results(|count| {
                    sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, count)
                }))?
            };
            let commit = |element: &Element| {
                let (position, metadata) = (element.position(), element.metadata().to_vec());
                (position.offset >= 0)
                    .then(|| (element.partition(), StoredCommit { position, metadata }))
            };
            Ok(partitions.iter().filter_map(commit).collect())
        };
        let receive = |sent: Result<(Queue, usize), Error>| {
            let (queue, requests) = sent?;
            self.coordinators_answer(&queue, requests, read)
        };
        Vec::from_iter(groups.iter().map(send)).into_iter().map(receive).collect()
    }

    /// Sets the commits of a group, which the broker refuses if that has members.
    pub fn set_commits(
        &self,
        group: &str,
        offsets: &BTreeMap<TopicPartition, i64>,
    ) -> Result<(), Error> {
        let name = c_string(group, "a group's name")?;
        let list =
            List::of(offsets.iter().map(|(partition, &offset)| (partition, Position::at(offset))));
        let (queue, brokers) = (Queue::new(&self.client), self.brokers()?);
        let operation = Operation::RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS;
        self.send_to_each(operation, &brokers, |options| {
            // SAFETY: the request copies the name and the list, and the call copies the request,
            // which is then ours to destroy.
            unsafe {
                let (client, queue) = (self.client.ptr(), queue.ptr());
                let mut request =
                    sys::rd_kafka_AlterConsumerGroupOffsets_new(name.as_ptr(), list.ptr());
                sys::rd_kafka_AlterConsumerGroupOffsets(client, &mut request, 1, options, queue);
                sys::rd_kafka_AlterConsumerGroupOffsets_destroy(request);
            }
        });
        // SAFETY: the event is this request's result, and owns the group's.
        self.coordinators_answer(&queue, brokers.len(), |event| unsafe {
            let result = sys::rd_kafka_event_AlterConsumerGroupOffsets_result(event.ptr());
            partitions(results(|count| {
                sys::rd_kafka_AlterConsumerGroupOffsets_result_groups(result, count)
            }))
            .map(drop)
        })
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
