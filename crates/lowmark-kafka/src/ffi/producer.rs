//! A producer instance whose every message carries a callback.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{ClientError as Error, RawRecord};
use rdkafka::bindings::{
    self as sys, rd_kafka_vtype_t as Field, rd_kafka_vu_s__bindgen_ty_1 as Value,
    rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 as Memory,
};
use rdkafka::types::RDKafkaRespErr as Code;

use super::client::{Client, Role};
use super::codes::RawCode;
use super::error::check_owned;
use super::queue::{EventKind, Queue};
use super::raw::raw_parts;

type Callback = Box<dyn FnOnce(Result<(), Error>) + Send>;

pub(crate) enum ProducerEvent {
    /// The result of each of some writes, with the callback that waits for it.
    Reports(Vec<(Code, Callback)>),
    /// Any other event, with its error if it has one to report.
    Other(Option<Error>),
}

/// It makes its own instance, and nothing else can produce through that. So each delivery report
/// is for a message of [`produce`](Self::produce), and carries a callback.
pub(crate) struct Producer {
    queue: Queue,
}

impl Producer {
    pub(crate) fn new<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        Ok(Self { queue: Queue::main(&Arc::new(Client::new(Role::Producer, properties)?)) })
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        self.queue.client()
    }

    /// Queues a record's key, payload and headers, followed by `extra` headers. If that fails, it
    /// calls `done`. Otherwise [`poll`](Self::poll) returns `done` with the result.
    pub(crate) fn produce<'a>(
        &self,
        topic: &CStr,
        record: RawRecord<'a>,
        extra: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
        done: Callback,
    ) {
        let done = Box::into_raw(Box::new(done));
        let memory = |field| {
            let (ptr, size) = raw_parts(field);
            Value { mem: Memory { ptr, size } }
        };
        // SAFETY: librdkafka copies the key, the payload and each header. If the call succeeds it
        // owns the header list, and gives `done` back in a report. Otherwise both are still ours.
        unsafe {
            let headers = sys::rd_kafka_headers_new(8);
            for (name, value) in record.headers.chain(extra) {
                let ((value, size), length) = (raw_parts(value), name.len() as isize);
                sys::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    length,
                    value,
                    size as isize,
                );
            }
            let fields = [
                (Field::RD_KAFKA_VTYPE_TOPIC, Value { cstr: topic.as_ptr() }),
                (Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (Field::RD_KAFKA_VTYPE_KEY, memory(record.key)),
                (Field::RD_KAFKA_VTYPE_VALUE, memory(record.payload)),
                (Field::RD_KAFKA_VTYPE_HEADERS, Value { headers }),
                (Field::RD_KAFKA_VTYPE_OPAQUE, Value { ptr: done.cast() }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            let client = self.client().ptr();
            let sent = check_owned(sys::rd_kafka_produceva(client, fields.as_ptr(), fields.len()));
            if sent.is_err() {
                sys::rd_kafka_headers_destroy(headers);
                Box::from_raw(done)(sent);
            }
        }
    }

    pub(crate) fn poll(&self, timeout: Duration) -> Option<ProducerEvent> {
        let event = self.queue.poll(timeout)?;
        if event.kind() != EventKind::DeliveryReport {
            return Some(ProducerEvent::Other(event.error_to_report()));
        }
        // SAFETY: the event owns its messages and gives each once. Each carries the box that
        // `produce` gave up.
        let next = || unsafe {
            let message = sys::rd_kafka_event_message_next(event.ptr());
            (!message.is_null()).then(|| {
                let code = RawCode::of(&raw const (*message).err).known();
                (code, *Box::from_raw((*message)._private.cast::<Callback>()))
            })
        };
        Some(ProducerEvent::Reports(std::iter::from_fn(next).collect()))
    }

    /// Ends a blocking [`poll`](Self::poll) on another thread.
    pub(crate) fn interrupt(&self) {
        // SAFETY: the queue is live.
        unsafe { sys::rd_kafka_queue_yield(self.queue.ptr()) }
    }

    /// Fails every write that is not acknowledged, and returns once each has its report queued.
    pub(crate) fn purge(&self) {
        let everything = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT;
        // SAFETY: the instance is live.
        unsafe { sys::rd_kafka_purge(self.client().ptr(), everything) };
    }
}
