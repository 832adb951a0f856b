//! A librdkafka instance.

mod requests;

use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::Arc;

use lowmark_core::{Cause, ClientError as Error};
use lowmark_login::TokenHandle;
use parking_lot::Mutex;
use rdkafka::bindings as sys;
use rdkafka::types::{RDKafkaConfRes, RDKafkaRespErr as Code, RDKafkaType};

use self::requests::GroupRequests;
use super::codes;
use super::raw::{ErrorText, c_string, text};
use crate::login::Login;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Consumer,
    /// It only hosts the embedded broker.
    Producer,
}

pub(crate) struct Client {
    pointer: NonNull<sys::rd_kafka_t>,
    /// The instance has its address.
    requests: Arc<Mutex<GroupRequests>>,
    tokens: Option<TokenHandle>,
}

// SAFETY: librdkafka's calls on an instance are thread-safe.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// Sets the properties in order, so that a later one replaces an earlier one or its alias.
    pub(crate) fn new<'a>(
        role: Role,
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        // SAFETY: it takes no arguments, and never returns null.
        let conf = Conf(unsafe { sys::rd_kafka_conf_new() });
        let Login { properties, tokens } = Login::new(properties)?;
        let properties = Vec::from_iter(properties.iter());
        for &(name, value) in properties.iter().chain(&metadata_age_limit(&properties)) {
            conf.set(name, value).map_err(|error| error.context(format!("property {name:?}")))?;
        }
        let (kind, events) = match role {
            Role::Consumer => (RDKafkaType::RD_KAFKA_CONSUMER, sys::RD_KAFKA_EVENT_REBALANCE),
            Role::Producer => (RDKafkaType::RD_KAFKA_PRODUCER, 0),
        };
        let (requests, mut error) = (Arc::default(), ErrorText::new());
        if role == Role::Consumer {
            // SAFETY: the configuration is live, and a field is dropped after `drop` has run.
            unsafe { requests::follow(conf.0, Arc::as_ref(&requests)) };
        }
        // SAFETY: the configuration is live, and the buffer has the stated length.
        let client = unsafe {
            sys::rd_kafka_conf_set_events(conf.0, events | sys::RD_KAFKA_EVENT_ERROR);
            sys::rd_kafka_conf_set_log_cb(conf.0, Some(log));
            sys::rd_kafka_new(kind, conf.0, error.as_mut_ptr(), ErrorText::LENGTH)
        };
        let pointer = NonNull::new(client).ok_or_else(|| error.into_error(Cause::Config))?;
        // The instance owns the configuration now.
        std::mem::forget(conf);
        Ok(Self { pointer, requests, tokens })
    }

    pub(crate) fn has_property(name: &str) -> bool {
        Self::check_property(name, "")
            .err()
            .is_none_or(|error| !error.message.starts_with("No such configuration"))
    }

    pub(crate) fn check_property(name: &str, value: &str) -> Result<(), Error> {
        if Login::takes(name) {
            return Ok(());
        }
        // SAFETY: it takes no arguments, and never returns null.
        Conf(unsafe { sys::rd_kafka_conf_new() }).set(name, value)
    }

    pub(super) fn ptr(&self) -> *mut sys::rd_kafka_t {
        self.pointer.as_ptr()
    }

    /// What a consumer has asked of its coordinator, as of now.
    pub(crate) fn group_requests(&self) -> GroupRequests {
        *self.requests.lock()
    }

    /// The tokens that its properties ask for, if they name a source.
    pub(crate) fn tokens(&self) -> Option<&TokenHandle> {
        self.tokens.as_ref()
    }

    /// Why the instance cannot go on, if it cannot.
    pub(crate) fn fatal_error(&self) -> Option<Error> {
        let mut error = ErrorText::new();
        // SAFETY: the instance is live, and the buffer has the stated length.
        let code = unsafe {
            codes::rd_kafka_fatal_error(self.ptr(), error.as_mut_ptr(), ErrorText::LENGTH)
        };
        Some(error.into_error(match code.known() {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => return None,
            Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID => Cause::Fenced,
            Code::RD_KAFKA_RESP_ERR_UNRELEASED_INSTANCE_ID => Cause::InstanceTaken,
            _ => Cause::Fatal,
        }))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: no queue, event or message is left. A `Queue` holds a reference to the instance,
        // and each event and message borrows from one or is owned with one. Without the flag the
        // call would wait, with no deadline, until the instance has left its group.
        unsafe {
            sys::rd_kafka_destroy_flags(self.ptr(), sys::RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE);
        }
    }
}

struct Conf(*mut sys::rd_kafka_conf_t);

impl Conf {
    fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        let (name, value) = (c_string(name, "the name")?, c_string(value, "the value")?);
        let mut error = ErrorText::new();
        // SAFETY: the strings outlive the call, and the buffer has the stated length.
        let result = unsafe {
            let error = error.as_mut_ptr();
            sys::rd_kafka_conf_set(self.0, name.as_ptr(), value.as_ptr(), error, ErrorText::LENGTH)
        };
        if result == RDKafkaConfRes::RD_KAFKA_CONF_OK {
            return Ok(());
        }
        // librdkafka repeats a value only for numbers and enumerations, which are not secrets.
        let mut error = error.into_error(Cause::Config);
        if error.message.contains("OpenSSL not available") {
            error.message += "; turn on lowmark's `tls` or `tls-vendored` feature";
        }
        Err(error)
    }
}

impl Drop for Conf {
    fn drop(&mut self) {
        // SAFETY: no instance took the configuration over.
        unsafe { sys::rd_kafka_conf_destroy(self.0) }
    }
}

unsafe extern "C" fn log(
    _: *const sys::rd_kafka_t,
    syslog_level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    // SAFETY: librdkafka passes two strings that last for the call.
    let (facility, line) = unsafe { (text(facility), text(line)) };
    // A panic in a subscriber must not unwind into C, where it would abort the process.
    let _ = std::panic::catch_unwind(|| match syslog_level {
        // `rd_kafka_broker_set_error` in rdkafka_broker.c logs FAIL up to twenty times a second
        // while no broker answers. lowmark learns of an outage from error events and its own
        // requests, and logs it less often. FATAL comes as an event too, and lowmark may recover.
        _ if facility == "FAIL" || facility == "FATAL" => {
            tracing::debug!(target: "librdkafka", facility, "{line}")
        }
        ..=3 => tracing::error!(target: "librdkafka", facility, "{line}"),
        4 => tracing::warn!(target: "librdkafka", facility, "{line}"),
        5 | 6 => tracing::info!(target: "librdkafka", facility, "{line}"),
        _ => tracing::debug!(target: "librdkafka", facility, "{line}"),
    });
}

/// librdkafka turns `metadata.max.age.ms` into microseconds in 32 bits (rdkafka_metadata_cache.c).
/// Past 35 minutes that overflows, its cache keeps nothing, and no lookup finds a leader. The age
/// is three refresh intervals unless it is set.
fn metadata_age_limit(properties: &[(&str, &str)]) -> Option<(&'static str, &'static str)> {
    const AGE: &str = "metadata.max.age.ms";
    let millis = |name: &str| {
        properties.iter().rfind(|(known, _)| *known == name)?.1.trim().parse::<i64>().ok()
    };
    let age =
        millis(AGE).or_else(|| millis("topic.metadata.refresh.interval.ms")?.checked_mul(3))?;
    (age > 2_100_000).then_some((AGE, "2100000"))
}
