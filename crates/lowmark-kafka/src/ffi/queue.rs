//! Queues, and the events that come from them.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::client::{Client, Role};
use super::codes;
use super::error::with_code;
use super::list::{Element, elements};
use super::raw::{millis, text};

type Callback = Box<dyn Fn() + Send + Sync>;

pub(crate) struct Queue {
    pointer: *mut sys::rd_kafka_queue_t,
    callback: Option<Arc<Callback>>,
    client: Arc<Client>,
}

// SAFETY: librdkafka locks a queue in every call.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// A private queue, for the reply to a request.
    pub(super) fn new(client: &Arc<Client>) -> Self {
        // SAFETY: the instance is live, and the new queue is ours.
        unsafe { Self::own(client, sys::rd_kafka_queue_new(client.ptr())) }
            .expect("it is never null")
    }

    /// The instance's errors, and a producer's delivery reports.
    pub(super) fn main(client: &Arc<Client>) -> Self {
        // SAFETY: the instance is live, and the reference to its queue is ours.
        unsafe { Self::own(client, sys::rd_kafka_queue_get_main(client.ptr())) }
            .expect("it is never null")
    }

    /// Makes a consumer instance and returns its group's queue. Fails if it has no `group.id`.
    pub(super) fn new_group_instance<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        let client = Arc::new(Client::new(Role::Consumer, properties)?);
        // SAFETY: the instance is live. The reference is ours, or null if there is no group.
        unsafe { Self::own(&client, sys::rd_kafka_queue_get_consumer(client.ptr())) }
            .ok_or_else(|| Error::new(Cause::Config, "group.id is not set"))
    }

    /// # Safety
    ///
    /// `pointer` is null, or a reference to one of `client`'s queues that the caller owns.
    pub(super) unsafe fn own(
        client: &Arc<Client>,
        pointer: *mut sys::rd_kafka_queue_t,
    ) -> Option<Self> {
        (!pointer.is_null()).then(|| Self { pointer, callback: None, client: client.clone() })
    }

    pub(super) fn client(&self) -> &Arc<Client> {
        &self.client
    }

    pub(super) fn ptr(&self) -> *mut sys::rd_kafka_queue_t {
        self.pointer
    }

    /// Calls `callback` whenever the queue stops being empty. It runs on one of librdkafka's
    /// threads, under the queue's lock, so it must neither block nor call librdkafka.
    pub(super) fn on_readable(&mut self, callback: impl Fn() + Send + Sync + 'static) {
        unsafe extern "C" fn call(_: *mut sys::rd_kafka_t, callback: *mut c_void) {
            // SAFETY: the pointer is the one given below, which is unregistered before it is freed.
            unsafe { (*callback.cast::<Callback>())() }
        }
        let callback: Arc<Callback> = Arc::new(Box::new(callback));
        let opaque = Arc::as_ptr(&callback).cast_mut().cast();
        // SAFETY: the queue is live, and `self` keeps the callback alive.
        unsafe { sys::rd_kafka_queue_cb_event_enable(self.pointer, Some(call), opaque) };
        self.callback = Some(callback);
    }

    pub(crate) fn poll(&self, timeout: Duration) -> Option<Event<'_>> {
        // SAFETY: the queue is live.
        let pointer = unsafe { sys::rd_kafka_queue_poll(self.pointer, millis(timeout)) };
        (!pointer.is_null()).then(|| Event { pointer, client: &self.client })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is live until here. Unregistering takes the lock under which the
        // callback runs, so no call is in progress when the callback is freed.
        unsafe {
            if self.callback.is_some() {
                sys::rd_kafka_queue_cb_event_enable(self.pointer, None, std::ptr::null_mut());
            }
            sys::rd_kafka_queue_destroy(self.pointer);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    Rebalance,
    Commit,
    Record,
    DeliveryReport,
    Error,
    Other,
}

pub(crate) struct Event<'q> {
    pointer: *mut sys::rd_kafka_event_t,
    client: &'q Client,
}

impl Event<'_> {
    pub(super) fn ptr(&self) -> *mut sys::rd_kafka_event_t {
        self.pointer
    }

    pub(crate) fn kind(&self) -> EventKind {
        // SAFETY: the event is live.
        match unsafe { sys::rd_kafka_event_type(self.pointer) } {
            sys::RD_KAFKA_EVENT_REBALANCE => EventKind::Rebalance,
            sys::RD_KAFKA_EVENT_OFFSET_COMMIT => EventKind::Commit,
            sys::RD_KAFKA_EVENT_FETCH => EventKind::Record,
            sys::RD_KAFKA_EVENT_DR => EventKind::DeliveryReport,
            sys::RD_KAFKA_EVENT_ERROR => EventKind::Error,
            _ => EventKind::Other,
        }
    }

    pub(crate) fn code(&self) -> Code {
        // SAFETY: the event is live.
        unsafe { codes::rd_kafka_event_error(self.pointer) }.known()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        // SAFETY: the event is live, and its text is never null. Only an error event has the
        // field that says whether it is fatal.
        let (fatal, message) = unsafe {
            let message = sys::rd_kafka_event_error_string(self.pointer);
            let is_error = self.kind() == EventKind::Error;
            (is_error && sys::rd_kafka_event_error_is_fatal(self.pointer) != 0, text(message))
        };
        match self.code() {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
            code if fatal || code == Code::RD_KAFKA_RESP_ERR__FATAL => {
                Err(self.client.fatal_error().unwrap_or_else(|| with_code(code, message)))
            }
            code => Err(with_code(code, message)),
        }
    }

    /// The event's error, unless it is `ALL_BROKERS_DOWN`. That one follows each broker's own
    /// error, which says more.
    pub(crate) fn error_to_report(&self) -> Option<Error> {
        self.check().err().filter(|_| self.code() != Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
    }

    /// The partitions of a rebalance or a commit.
    pub(crate) fn partitions(&self) -> &[Element] {
        // SAFETY: the list, if there is one, belongs to the event.
        unsafe { elements(sys::rd_kafka_event_topic_partition_list(self.pointer)) }
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and nothing borrows from it any more.
        unsafe { sys::rd_kafka_event_destroy(self.pointer) }
    }
}
