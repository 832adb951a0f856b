//! A producer instance whose every message carries a number, which its delivery report gives back.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{ClientError as Error, OutputRecord, RawHeaders};
use rdkafka::bindings::{
    self as sys, rd_kafka_vtype_t as Field, rd_kafka_vu_s__bindgen_ty_1 as Value,
    rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 as Memory,
};
use rdkafka::types::RDKafkaRespErr as Code;

use super::client::{Client, Role};
use super::codes::{RawCode, rd_kafka_metadata};
use super::error::{CodedError, check_coded};
use super::queue::{EventKind, Queue};
use super::raw::{millis, raw_parts};

pub(crate) enum ProducerEvent {
    /// The number and the result of each message of one batch.
    Reports(Vec<(usize, Code)>),
    /// Any other event, with its error if it has one to report.
    Other(Option<Error>),
}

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

    /// Asks the brokers about the topics that it has been given, and waits for the answer.
    pub(crate) fn refresh_metadata(&self, timeout: Duration) -> Result<(), Code> {
        let (mut answer, no_topic) = (std::ptr::null(), std::ptr::null_mut());
        // SAFETY: the instance is live, and the answer is ours if the call succeeds.
        unsafe {
            let client = self.client().ptr();
            match rd_kafka_metadata(client, 0, no_topic, &mut answer, millis(timeout)).known() {
                Code::RD_KAFKA_RESP_ERR_NO_ERROR => sys::rd_kafka_metadata_destroy(answer),
                code => return Err(code),
            }
        }
        Ok(())
    }

    /// Queues a record for `topic`. Unless that fails, [`poll`](Self::poll) gives its result.
    pub(crate) fn produce(
        &self,
        topic: &CStr,
        record: &OutputRecord,
        number: usize,
    ) -> Result<(), CodedError> {
        let memory = |field: &Option<Box<[u8]>>| {
            let (ptr, size) = raw_parts(field.as_deref());
            Value { mem: Memory { ptr, size } }
        };
        // SAFETY: librdkafka copies the key, the payload and each header, and only hands the opaque
        // pointer back. If the call succeeds it owns the header list. Otherwise that is still ours.
        unsafe {
            let has_headers = !record.headers.is_empty();
            let headers =
                if has_headers { sys::rd_kafka_headers_new(8) } else { std::ptr::null_mut() };
            for (name, value) in RawHeaders(&record.headers) {
                let ((value, size), length) = (raw_parts(value), name.len() as isize);
                sys::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    length,
                    value,
                    size as isize,
                );
            }
            // Partition -1 is left to the partitioner, and timestamp 0 to the clock.
            let fields = [
                (Field::RD_KAFKA_VTYPE_TOPIC, Value { cstr: topic.as_ptr() }),
                (Field::RD_KAFKA_VTYPE_PARTITION, Value { i32_: record.partition.unwrap_or(-1) }),
                (Field::RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.timestamp.unwrap_or(0) }),
                (Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (Field::RD_KAFKA_VTYPE_KEY, memory(&record.key)),
                (Field::RD_KAFKA_VTYPE_VALUE, memory(&record.payload)),
                (
                    Field::RD_KAFKA_VTYPE_OPAQUE,
                    Value { ptr: std::ptr::without_provenance_mut(number) },
                ),
                (Field::RD_KAFKA_VTYPE_HEADERS, Value { headers }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            let (client, count) = (self.client().ptr(), fields.len() - usize::from(!has_headers));
            let sent = check_coded(sys::rd_kafka_produceva(client, fields.as_ptr(), count));
            if sent.is_err() && has_headers {
                sys::rd_kafka_headers_destroy(headers);
            }
            sent
        }
    }

    pub(crate) fn poll(&self, timeout: Duration) -> Option<ProducerEvent> {
        let event = self.queue.poll(timeout)?;
        if event.kind() != EventKind::DeliveryReport {
            return Some(ProducerEvent::Other(event.error_to_report()));
        }
        // SAFETY: the event owns its messages, and gives each once.
        let next = || unsafe {
            let message = sys::rd_kafka_event_message_next(event.ptr());
            (!message.is_null()).then(|| {
                ((*message)._private.addr(), RawCode::of(&raw const (*message).err).known())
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
