//! Follows a group client's requests to its coordinator, through librdkafka's interceptors. No other
//! call tells that the client waits in a rebalance, or that a heartbeat got no answer.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Instant;

use parking_lot::Mutex;
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::codes::{self, RawCode};

const NAME: &CStr = c"lowmark";

/// API keys of the Kafka protocol.
const OFFSET_COMMIT: i16 = 8;
const JOIN_GROUP: i16 = 11;
const SYNC_GROUP: i16 = 14;
const CONSUMER_GROUP_HEARTBEAT: i16 = 68;

/// librdkafka's broker threads write it, under its own lock.
#[derive(Clone, Copy, Default)]
pub(crate) struct GroupRequests {
    /// When the JoinGroup that has no answer yet was sent.
    pub(crate) join_sent: Option<Instant>,
    /// The same for a SyncGroup.
    pub(crate) sync_sent: Option<Instant>,
    /// Whether a commit was sent after that JoinGroup.
    pub(crate) is_commit_behind_join: bool,
    /// The heartbeats under `group.protocol=consumer` that got no answer.
    pub(crate) unanswered_heartbeats: u64,
}

/// Makes the instance that is built from `conf` keep `requests` up to date.
///
/// # Safety
///
/// `conf` is live, and `requests` stays where it is until that instance is destroyed.
pub(super) unsafe fn follow(conf: *mut sys::rd_kafka_conf_t, requests: &Mutex<GroupRequests>) {
    let requests = std::ptr::from_ref(requests).cast_mut().cast();
    // SAFETY: the caller's promise. The call fails only for a name that is taken.
    unsafe {
        sys::rd_kafka_conf_interceptor_add_on_new(conf, NAME.as_ptr(), Some(on_new), requests)
    };
}

unsafe extern "C" fn on_new(
    client: *mut sys::rd_kafka_t,
    _conf: *const sys::rd_kafka_conf_t,
    requests: *mut c_void,
    _error: *mut c_char,
    _error_size: usize,
) -> Code {
    // SAFETY: the instance is being made, which is when librdkafka allows these calls.
    unsafe {
        sys::rd_kafka_interceptor_add_on_request_sent(client, NAME.as_ptr(), Some(sent), requests);
        codes::rd_kafka_interceptor_add_on_response_received(client, NAME.as_ptr(), ended, requests)
    }
}

unsafe extern "C" fn sent(
    _client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker_name: *const c_char,
    _broker_id: i32,
    api_key: i16,
    _version: i16,
    _correlation_id: i32,
    _size: usize,
    requests: *mut c_void,
) -> Code {
    // SAFETY: it is the pointer that `follow` was given, and the instance is live.
    let mut requests = unsafe { &*requests.cast::<Mutex<GroupRequests>>() }.lock();
    match api_key {
        JOIN_GROUP => requests.join_sent = Some(Instant::now()),
        SYNC_GROUP => requests.sync_sent = Some(Instant::now()),
        OFFSET_COMMIT => requests.is_commit_behind_join = requests.join_sent.is_some(),
        _ => {}
    }
    Code::RD_KAFKA_RESP_ERR_NO_ERROR
}

/// librdkafka also calls it for a request that failed without an answer (`rd_kafka_buf_callback` in
/// rdkafka_buf.c).
unsafe extern "C" fn ended(
    _client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker_name: *const c_char,
    _broker_id: i32,
    api_key: i16,
    _version: i16,
    _correlation_id: i32,
    _size: usize,
    _round_trip: i64,
    error: RawCode,
    requests: *mut c_void,
) -> Code {
    // SAFETY: it is the pointer that `follow` was given, and the instance is live.
    let mut requests = unsafe { &*requests.cast::<Mutex<GroupRequests>>() }.lock();
    let is_answered = error.known() == Code::RD_KAFKA_RESP_ERR_NO_ERROR;
    match api_key {
        JOIN_GROUP => (requests.join_sent, requests.is_commit_behind_join) = (None, false),
        SYNC_GROUP => requests.sync_sent = None,
        CONSUMER_GROUP_HEARTBEAT if !is_answered => requests.unanswered_heartbeats += 1,
        _ => {}
    }
    Code::RD_KAFKA_RESP_ERR_NO_ERROR
}
