//! Error codes that come from a broker.
//!
//! librdkafka passes a broker's code through as it is, and the bindings' `rd_kafka_resp_err_t` is
//! an enum with gaps. Reading a newer broker's code as that enum would be undefined behaviour, so
//! the calls that return one are declared again with plain integers.

use std::ffi::{c_char, c_int, c_void};

use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct RawCode(c_int);

impl RawCode {
    /// # Safety
    ///
    /// `field` points to an initialised field of a live object.
    #[inline]
    pub(super) unsafe fn of(field: *const Code) -> Self {
        // SAFETY: the caller's promise; the enum is an `i32`.
        Self(unsafe { field.cast::<c_int>().read() })
    }

    #[inline]
    pub(super) fn known(self) -> Code {
        match self.0 {
            0 => Code::RD_KAFKA_RESP_ERR_NO_ERROR,
            code => Code::try_from(code).unwrap_or(Code::RD_KAFKA_RESP_ERR_UNKNOWN),
        }
    }
}

/// `rd_kafka_interceptor_f_on_response_received_t`.
type OnResponse = unsafe extern "C" fn(
    client: *mut sys::rd_kafka_t,
    socket: c_int,
    broker_name: *const c_char,
    broker_id: i32,
    api_key: i16,
    version: i16,
    correlation_id: i32,
    size: usize,
    round_trip: i64,
    error: RawCode,
    opaque: *mut c_void,
) -> Code;

// SAFETY: these are the bindings' signatures, but for the type that stands for the same `int`.
unsafe extern "C" {
    pub(super) fn rd_kafka_event_error(event: *mut sys::rd_kafka_event_t) -> RawCode;
    pub(super) fn rd_kafka_error_code(error: *const sys::rd_kafka_error_t) -> RawCode;
    pub(super) fn rd_kafka_ConfigResource_error(
        resource: *const sys::rd_kafka_ConfigResource_t,
    ) -> RawCode;
    pub(super) fn rd_kafka_fatal_error(
        client: *mut sys::rd_kafka_t,
        text: *mut c_char,
        size: usize,
    ) -> RawCode;
    pub(super) fn rd_kafka_committed(
        client: *mut sys::rd_kafka_t,
        partitions: *mut sys::rd_kafka_topic_partition_list_t,
        timeout_ms: c_int,
    ) -> RawCode;
    pub(super) fn rd_kafka_interceptor_add_on_response_received(
        client: *mut sys::rd_kafka_t,
        name: *const c_char,
        on_response: OnResponse,
        opaque: *mut c_void,
    ) -> Code;
    pub(super) fn rd_kafka_metadata(
        client: *mut sys::rd_kafka_t,
        all_topics: c_int,
        only_topic: *mut sys::rd_kafka_topic_t,
        answer: *mut *const sys::rd_kafka_metadata,
        timeout_ms: c_int,
    ) -> RawCode;
}
