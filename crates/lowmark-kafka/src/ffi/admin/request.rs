//! Sends admin requests and receives their results.

use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::client::Client;
use crate::ffi::consumer::Consumer;
use crate::ffi::error::unanswered;
use crate::ffi::queue::Queue;
use crate::ffi::raw::{ErrorText, array, millis};

/// An instance that takes admin requests from any thread.
///
/// It is known to have a `group.id`. When a broker refuses an OffsetFetch, librdkafka uses the
/// instance's own group without a check for null (`rd_kafka_handle_OffsetFetch` in
/// rdkafka_request.c), even if the request was about another group.
pub(crate) struct AdminClient {
    client: Arc<Client>,
    timeout: Duration,
}

impl AdminClient {
    /// Makes an instance whose requests may each take `timeout`, and returns the queue of its
    /// errors with it. It fails if the properties have no `group.id`.
    pub(crate) fn new<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
        timeout: Duration,
    ) -> Result<(Self, Queue), Error> {
        let client = Queue::new_group_instance(properties)?.client().clone();
        let errors = Queue::main(&client);
        Ok((Self { client, timeout }, errors))
    }

    /// Uses the connections of `consumer`.
    pub(crate) fn sharing(consumer: &Consumer, timeout: Duration) -> Self {
        Self { client: consumer.client().clone(), timeout }
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        &self.client
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn ptr(&self) -> *mut sys::rd_kafka_t {
        self.client.ptr()
    }

    /// A new queue for the results of `operation`, which `read` copies.
    ///
    /// # Safety
    ///
    /// `read` is sound for a live and successful result event of `operation`.
    pub(super) unsafe fn replies<T>(
        &self,
        operation: Operation,
        read: ReadResult<T>,
    ) -> Replies<T> {
        let (queue, timeout) = (Queue::new(&self.client), self.timeout);
        Replies { queue, operation, read, timeout, outstanding: 0 }
    }
}

type ReadResult<T> = unsafe fn(*mut sys::rd_kafka_event_t) -> Result<T, Error>;

/// The results of some requests of one kind, in the order they arrive. Each item waits for one.
///
/// The queue is private, and code outside this module cannot send to it. So a result is only ever
/// read as the kind that was asked for.
pub(crate) struct Replies<T> {
    queue: Queue,
    operation: Operation,
    read: ReadResult<T>,
    timeout: Duration,
    outstanding: usize,
}

impl<T> Replies<T> {
    /// Calls `send` with live options and the queue. The request goes to `broker`, or else to the
    /// one that librdkafka chooses.
    ///
    /// # Safety
    ///
    /// `send` sends one request to the queue, of the operation that this was made for.
    pub(super) unsafe fn send(
        &mut self,
        broker: Option<i32>,
        send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
    ) -> Result<(), Error> {
        let mut error = ErrorText::new();
        // SAFETY: the options are ours and live until after the request has copied them, and the
        // buffer has the stated length. A setter fails only for a value out of range, and then
        // leaves the default.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(self.queue.client().ptr(), self.operation);
            let (timeout, text, length) =
                (millis(self.timeout), error.as_mut_ptr(), ErrorText::LENGTH);
            sys::rd_kafka_AdminOptions_set_request_timeout(options, timeout, text, length);
            let is_valid = broker.is_none_or(|id| {
                sys::rd_kafka_AdminOptions_set_broker(options, id, text, length)
                    == Code::RD_KAFKA_RESP_ERR_NO_ERROR
            });
            if is_valid {
                send(options, self.queue.ptr());
                self.outstanding += 1;
            }
            sys::rd_kafka_AdminOptions_destroy(options);
            if is_valid { Ok(()) } else { Err(error.into_error(Cause::Transient)) }
        }
    }

    /// Waits for the next result.
    pub(super) fn receive(&mut self) -> Result<T, Error> {
        let event = self.queue.poll(self.timeout * 2).ok_or_else(unanswered)?;
        event.check()?;
        // SAFETY: the event is live and has no error, and only results of the operation reach the
        // queue.
        unsafe { (self.read)(event.ptr()) }
    }
}

impl<T> Iterator for Replies<T> {
    type Item = Result<T, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.outstanding = self.outstanding.checked_sub(1)?;
        Some(self.receive())
    }
}

/// Borrows the array of results that `list` gives together with its length.
///
/// # Safety
///
/// `list` returns null or an array of the length that it sets, which stays unchanged for `'a`.
pub(super) unsafe fn results<'a, T>(
    list: impl FnOnce(&mut usize) -> *mut *const T,
) -> &'a [*const T] {
    let mut count = 0;
    let first = list(&mut count);
    // SAFETY: the caller's promise.
    unsafe { array(first, count) }.unwrap_or_default()
}
