//! An instance with a `group.id`, and the calls that need one.

use std::sync::Arc;
use std::time::Duration;

use lowmark_core::ClientError as Error;
use rdkafka::bindings as sys;

use super::client::Client;
use super::error::{check, check_owned};
use super::list::List;
use super::queue::{Event, Queue};
use super::raw::text_or_empty;

/// An instance that is known to have a `group.id`.
pub(crate) struct Consumer {
    /// Rebalances, commit results and errors.
    queue: Queue,
}

impl Consumer {
    /// Makes an instance, and fails if the properties have no `group.id`.
    pub(crate) fn new<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        let queue = Queue::new_group_instance(properties)?;
        // SAFETY: the instance is live and has a group.
        check(unsafe { sys::rd_kafka_poll_set_consumer(queue.client().ptr()) })?;
        Ok(Self { queue })
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        self.queue.client()
    }

    fn ptr(&self) -> *mut sys::rd_kafka_t {
        self.client().ptr()
    }

    /// Calls `callback` whenever an event arrives in the empty queue. See [`Queue::on_readable`].
    pub(crate) fn on_readable(&mut self, callback: impl Fn() + Send + Sync + 'static) {
        self.queue.on_readable(callback);
    }

    /// The next event, without waiting.
    pub(crate) fn poll(&self) -> Option<Event<'_>> {
        self.queue.poll(Duration::ZERO)
    }

    pub(crate) fn subscribe(&self, topics: &List) -> Result<(), Error> {
        // SAFETY: the instance and the list are live, and the call copies the list.
        check(unsafe { sys::rd_kafka_subscribe(self.ptr(), topics.ptr()) })
    }

    pub(crate) fn unsubscribe(&self) -> Result<(), Error> {
        // SAFETY: the instance is live.
        check(unsafe { sys::rd_kafka_unsubscribe(self.ptr()) })
    }

    /// Replaces the whole assignment, or with `None` gives it up.
    pub(crate) fn assign(&self, partitions: Option<&List>) -> Result<(), Error> {
        let list = partitions.map_or(std::ptr::null_mut(), List::ptr);
        // SAFETY: the instance is live. The list is null or live, and the call copies it.
        check(unsafe { sys::rd_kafka_assign(self.ptr(), list) })
    }

    pub(crate) fn incremental_assign(&self, partitions: &List) -> Result<(), Error> {
        // SAFETY: the instance and the list are live, the call copies the list, and the error is
        // ours.
        unsafe { check_owned(sys::rd_kafka_incremental_assign(self.ptr(), partitions.ptr())) }
    }

    pub(crate) fn incremental_unassign(&self, partitions: &List) -> Result<(), Error> {
        // SAFETY: the instance and the list are live, the call copies the list, and the error is
        // ours.
        unsafe { check_owned(sys::rd_kafka_incremental_unassign(self.ptr(), partitions.ptr())) }
    }

    /// Stops fetching. It skips a partition that librdkafka does not know, and so does not fetch.
    pub(crate) fn pause(&self, partitions: List) {
        // SAFETY: the instance is live, and nothing borrows the list, in which the call writes.
        unsafe { sys::rd_kafka_pause_partitions(self.ptr(), partitions.ptr()) };
    }

    /// Sends a commit. Unless this fails, its result comes from [`poll`](Self::poll).
    pub(crate) fn commit(&self, offsets: &List) -> Result<(), Error> {
        let (queue, no_opaque) = (self.queue.ptr(), std::ptr::null_mut());
        // SAFETY: the instance, the list and the queue are live, and the call copies the list.
        check(unsafe {
            sys::rd_kafka_commit_queue(self.ptr(), offsets.ptr(), queue, None, no_opaque)
        })
    }

    /// The member id and the generation or member epoch. There are none after a fatal error.
    pub(crate) fn membership(&self) -> Option<(String, i32)> {
        // SAFETY: the instance is live. The answer is null or ours, and owns the id.
        unsafe {
            let group = sys::rd_kafka_consumer_group_metadata(self.ptr());
            (!group.is_null()).then(|| {
                let id = text_or_empty(sys::rd_kafka_consumer_group_metadata_member_id(group));
                let generation = sys::rd_kafka_consumer_group_metadata_generation_id(group);
                sys::rd_kafka_consumer_group_metadata_destroy(group);
                (id, generation)
            })
        }
    }

    pub(crate) fn is_cooperative(&self) -> bool {
        // SAFETY: the instance is live. The name is static, or null while the instance terminates.
        unsafe { text_or_empty(sys::rd_kafka_rebalance_protocol(self.ptr())) == "COOPERATIVE" }
    }

    pub(crate) fn is_assignment_lost(&self) -> bool {
        // SAFETY: the instance is live.
        unsafe { sys::rd_kafka_assignment_lost(self.ptr()) != 0 }
    }

    /// Starts to leave the group. The last rebalance comes from [`poll`](Self::poll).
    pub(crate) fn begin_close(&self) -> Result<(), Error> {
        // SAFETY: the instance and the queue are live, and the error is ours.
        unsafe { check_owned(sys::rd_kafka_consumer_close_queue(self.ptr(), self.queue.ptr())) }
    }

    pub(crate) fn is_closed(&self) -> bool {
        // SAFETY: the instance is live.
        unsafe { sys::rd_kafka_consumer_closed(self.ptr()) != 0 }
    }
}
