//! Writes dead letters, byte for byte, and reports each acknowledgement.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lowmark_core::RawRecord;
use rdkafka::bindings::{self as sys, rd_kafka_vtype_t as Field};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::codes::RawCode;
use crate::ffi::error::{check, check_owned};
use crate::ffi::{Client, Queue, Role, c_string, raw_parts};
use crate::{Cause, Connector, Error, ProducerConfig};

type Report = Box<dyn FnOnce(Result<(), Error>) + Send>;

/// A producer for one topic. Dropping it fails the writes that are not acknowledged yet.
pub struct Producer {
    topic: CString,
    stop: Arc<AtomicBool>,
    reporter: Option<JoinHandle<()>>,
    queue: Arc<Queue>,
    client: Arc<Client>,
}

impl Producer {
    /// Starts connecting.
    pub fn new(connector: &Connector, config: &ProducerConfig, topic: &str) -> Result<Self, Error> {
        let topic = c_string(topic, "the topic")?;
        let client = connector.connect(Role::Producer, &config.0)?;
        let (queue, stop) = (Arc::new(Queue::main(&client)), Arc::<AtomicBool>::default());
        let reporter = {
            let (queue, stop) = (queue.clone(), stop.clone());
            thread::Builder::new()
                .name("lowmark-letters".to_owned())
                .spawn(move || report(&queue, &stop))
                .map_err(|error| Error::new(Cause::Fatal, error.to_string()))?
        };
        Ok(Self { topic, stop, reporter: Some(reporter), queue, client })
    }

    /// Writes a record's key, payload and headers, followed by `extra` headers. `done` is called
    /// once, perhaps on another thread.
    pub fn send(
        &self,
        record: RawRecord<'_>,
        extra: &[(&str, String)],
        done: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) {
        let extra = extra.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        let done = Box::into_raw(Box::new(Box::new(done) as Report));
        let memory = |field| {
            let (ptr, size) = raw_parts(field);
            sys::rd_kafka_vu_s__bindgen_ty_1 {
                mem: sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr, size },
            }
        };
        // SAFETY: the client copies the key, the payload and each header. If the call succeeds it
        // owns the header list, and hands `done` to the reporter; otherwise both are still ours.
        unsafe {
            let headers = sys::rd_kafka_headers_new(8);
            for (name, value) in record.headers.chain(extra) {
                let (value, size) = raw_parts(value);
                sys::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value,
                    size as isize,
                );
            }
            use sys::rd_kafka_vu_s__bindgen_ty_1 as Value;
            let fields = [
                (Field::RD_KAFKA_VTYPE_TOPIC, Value { cstr: self.topic.as_ptr() }),
                (Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (Field::RD_KAFKA_VTYPE_KEY, memory(record.key)),
                (Field::RD_KAFKA_VTYPE_VALUE, memory(record.payload)),
                (Field::RD_KAFKA_VTYPE_HEADERS, Value { headers }),
                (Field::RD_KAFKA_VTYPE_OPAQUE, Value { ptr: done.cast() }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_t { vtype, u });
            let sent = check_owned(sys::rd_kafka_produceva(
                self.client.ptr(),
                fields.as_ptr(),
                fields.len(),
            ));
            if sent.is_err() {
                sys::rd_kafka_headers_destroy(headers);
                Box::from_raw(done)(sent);
            }
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        let everything = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT;
        // SAFETY: the instance is live. The call returns once every write has its report queued.
        unsafe { sys::rd_kafka_purge(self.client.ptr(), everything) };
        self.stop.store(true, Ordering::Release);
        self.queue.interrupt();
        if let Some(Err(panic)) = self.reporter.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

fn report(queue: &Queue, stop: &AtomicBool) {
    // A write that timed out does not say why; the client's last complaint does.
    let mut complaint: Option<Error> = None;
    loop {
        let stopping = stop.load(Ordering::Acquire);
        let Some(event) = queue.poll(Duration::from_secs(u64::from(!stopping))) else {
            if stopping {
                return;
            }
            continue;
        };
        if event.kind() != crate::ffi::EventKind::DeliveryReport {
            if event.code() != Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN {
                complaint = event.check().err().or(complaint);
            }
            continue;
        }
        // SAFETY: the event owns its messages, and each carries the box that `send` gave up.
        while let Some(message) = unsafe { sys::rd_kafka_event_message_next(event.ptr()).as_ref() }
        {
            // SAFETY: the message is live.
            let code = unsafe { RawCode::of(&raw const message.err) }.known();
            let result = check(code).map_err(|error| match &complaint {
                Some(why) if code == Code::RD_KAFKA_RESP_ERR__MSG_TIMED_OUT => {
                    why.clone().context(error)
                }
                _ => error,
            });
            complaint.take_if(|_| result.is_ok());
            // SAFETY: as above; a message is reported once.
            unsafe { Box::from_raw(message._private.cast::<Report>())(result) };
        }
    }
}
