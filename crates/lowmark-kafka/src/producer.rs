//! Writes dead letters, byte for byte, and reports each acknowledgement.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error, OutputRecord};
use parking_lot::Mutex;
use rdkafka::types::RDKafkaRespErr as Code;
use slab::Slab as Arena;

use crate::certificates::Certificates;
use crate::config::ProducerConfig;
use crate::connector::Connector;
use crate::ffi::error::check;
use crate::ffi::{self, ProducerEvent, Role, c_string};

type Callback = Box<dyn FnOnce(Result<(), Error>) + Send>;

/// Those of the writes that wait for their reports. It is `None` once the thread that delivers the
/// reports has panicked.
type Callbacks = Mutex<Option<Arena<Callback>>>;

/// A producer that reports each write by itself. Dropping it fails those that are not acknowledged yet.
pub struct Producer {
    callbacks: Arc<Callbacks>,
    certificates: Certificates,
    stop: Arc<AtomicBool>,
    report_thread: Option<JoinHandle<()>>,
    producer: Arc<ffi::Producer>,
}

impl Producer {
    /// Starts connecting.
    pub fn new(connector: &Connector, config: &ProducerConfig) -> Result<Self, Error> {
        let callbacks = Arc::new(Callbacks::new(Some(Arena::new())));
        let certificates = Certificates::read(&config.0, Role::Producer);
        let (producer, stop) =
            (Arc::new(connector.producer(&config.0)?), Arc::<AtomicBool>::default());
        let report_thread = {
            let (producer, callbacks, stop) = (producer.clone(), callbacks.clone(), stop.clone());
            thread::Builder::new()
                .name("lowmark-letters".to_owned())
                .spawn(move || {
                    let deliver =
                        AssertUnwindSafe(|| deliver_reports(&producer, &callbacks, &stop));
                    if catch_unwind(deliver).is_err() {
                        let waiting = callbacks.lock().take();
                        waiting.into_iter().flatten().for_each(|(_, done)| done(Err(panicked())));
                    }
                })
                .map_err(|error| Error::new(Cause::Fatal, error.to_string()))?
        };
        Ok(Self { callbacks, certificates, stop, report_thread: Some(report_thread), producer })
    }

    /// Whether its certificate files have changed since it was made, so that a new one has others.
    pub fn has_old_certificates(&self) -> bool {
        self.certificates.are_renewed()
    }

    /// Writes a record. `done` is called once, perhaps on another thread.
    pub fn send(
        &self,
        record: &OutputRecord,
        done: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) {
        let mut callbacks = self.callbacks.lock();
        let Some(waiting) = &mut *callbacks else {
            drop(callbacks);
            return done(Err(panicked()));
        };
        let number = waiting.insert(Box::new(done));
        drop(callbacks);
        let sent = c_string(&record.topic, "the topic")
            .and_then(|topic| self.producer.produce(&topic, record, number).map_err(|it| it.error));
        if sent.is_err() {
            report(&self.callbacks, number, sent);
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.producer.purge();
        self.stop.store(true, Ordering::Release);
        self.producer.interrupt();
        // The thread reports a panic through the callbacks.
        let _ = self.report_thread.take().map(JoinHandle::join);
    }
}

fn report(callbacks: &Callbacks, number: usize, result: Result<(), Error>) {
    let done = callbacks.lock().as_mut().map(|waiting| waiting.remove(number));
    if let Some(done) = done {
        done(result);
    }
}

fn panicked() -> Error {
    Error::new(Cause::Fatal, "the producer's thread has panicked")
}

/// Says what to do about an error that no repeat of the write can pass.
fn with_cure(code: Code, error: Error) -> Error {
    let cure = match code {
        Code::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE => "raise that topic's max.message.bytes",
        Code::RD_KAFKA_RESP_ERR_INVALID_RECORD => {
            "a compacted topic takes no record without a key, so set its cleanup.policy to delete"
        }
        _ => return error,
    };
    Error { message: format!("{error}; {cure}"), ..error }
}

/// Calls each write's callback with its result, until `stop` is set and no report is left.
fn deliver_reports(producer: &ffi::Producer, callbacks: &Callbacks, stop: &AtomicBool) {
    // The report of a write that timed out does not say why (`rd_kafka_broker_toppar_msgq_scan` in
    // rdkafka_broker.c). The last error since a successful write is added to it as the likely
    // cause.
    let mut last_error: Option<Error> = None;
    loop {
        let is_stopping = stop.load(Ordering::Acquire);
        match producer.poll(Duration::from_secs(u64::from(!is_stopping))) {
            None if is_stopping => return,
            None => {}
            Some(ProducerEvent::Other(error)) => last_error = error.or(last_error),
            Some(ProducerEvent::Reports(reports)) => {
                for (number, code) in reports {
                    let result = check(code).map_err(|error| match &last_error {
                        Some(why) if code == Code::RD_KAFKA_RESP_ERR__MSG_TIMED_OUT => {
                            why.clone().context(error)
                        }
                        _ => with_cure(code, error),
                    });
                    last_error.take_if(|_| result.is_ok());
                    report(callbacks, number, result);
                }
            }
        }
    }
}
