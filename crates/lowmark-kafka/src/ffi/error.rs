//! librdkafka's errors, sorted by what a consumer should do about them.

use lowmark_core::{Cause, ClientError as Error};
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::codes;
use super::raw::text;

/// librdkafka reports a connection that breaks during a login as a refusal, and only its text tells
/// the two apart (`rd_kafka_broker_handle_SaslHandshake` in rdkafka_broker.c, and
/// `rd_kafka_transport_ssl_handshake` in rdkafka_ssl.c).
const BROKEN_LOGINS: [&str; 4] = [
    "handshake failed: Local: Broker transport failure",
    "handshake failed: Local: Timed out",
    "SSL transport error",
    "unexpected eof while reading",
];

pub(crate) fn with_code(code: Code, message: impl Into<String>) -> Error {
    let message = message.into();
    let cause = match code {
        Code::RD_KAFKA_RESP_ERR__AUTHENTICATION | Code::RD_KAFKA_RESP_ERR__SSL
            if BROKEN_LOGINS.iter().any(|text| message.contains(text)) =>
        {
            Cause::Transient
        }
        Code::RD_KAFKA_RESP_ERR__AUTHENTICATION
        | Code::RD_KAFKA_RESP_ERR__SSL
        | Code::RD_KAFKA_RESP_ERR_SASL_AUTHENTICATION_FAILED
        | Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
        | Code::RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        | Code::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED => Cause::Refused,
        Code::RD_KAFKA_RESP_ERR__INVALID_ARG
        | Code::RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION
        | Code::RD_KAFKA_RESP_ERR_INVALID_GROUP_ID
        | Code::RD_KAFKA_RESP_ERR_INVALID_TRANSACTION_TIMEOUT
        | Code::RD_KAFKA_RESP_ERR_INVALID_SESSION_TIMEOUT
        | Code::RD_KAFKA_RESP_ERR_INCONSISTENT_GROUP_PROTOCOL => Cause::Config,
        Code::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART
        | Code::RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND
        | Code::RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC
        | Code::RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION => Cause::Missing,
        Code::RD_KAFKA_RESP_ERR__FATAL => Cause::Fatal,
        _ => Cause::Transient,
    };
    // librdkafka passes on a broker's empty text, sometimes after a prefix of its own
    // (`rd_kafka_event_error_string` in rdkafka_event.c describes the code only if there is no
    // text).
    let lacks_reason = message.is_empty() || message.ends_with(": ");
    let mut message = if lacks_reason { message + &describe(code) } else { message };
    if code == Code::RD_KAFKA_RESP_ERR_INCONSISTENT_GROUP_PROTOCOL {
        message += "; set a partition.assignment.strategy that the group's other members have";
    }
    Error::new(cause, message)
}

pub(crate) fn unanswered() -> Error {
    Error::new(Cause::Transient, "the broker did not answer")
}

pub(crate) fn describe(code: Code) -> String {
    // SAFETY: the text is static or thread-local, and is copied at once.
    unsafe { text(sys::rd_kafka_err2str(code)) }
}

pub(crate) fn check(code: Code) -> Result<(), Error> {
    match code {
        Code::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        _ => Err(with_code(code, describe(code))),
    }
}

/// Turns an error object into a result, and frees it.
///
/// # Safety
///
/// `error` is null, or an error object that the caller owns.
pub(super) unsafe fn check_owned(error: *mut sys::rd_kafka_error_t) -> Result<(), Error> {
    // SAFETY: the object is live until it is destroyed here, after its text was copied. Destroying
    // null does nothing.
    unsafe {
        let result = check_borrowed(error);
        sys::rd_kafka_error_destroy(error);
        result
    }
}

/// Turns an error object into a result.
///
/// # Safety
///
/// `error` is null, or a live error object.
pub(super) unsafe fn check_borrowed(error: *const sys::rd_kafka_error_t) -> Result<(), Error> {
    // SAFETY: the caller's promise. Null has the code of no error.
    match unsafe { codes::rd_kafka_error_code(error) }.known() {
        Code::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        // SAFETY: the object is live, and its text is never null.
        code => Err(with_code(code, unsafe { text(sys::rd_kafka_error_string(error)) })),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_breaks_during_a_login_is_no_refusal() {
        let cause = |why| {
            let text = format!("SASL PLAIN mechanism handshake failed: {}: …", describe(why));
            with_code(Code::RD_KAFKA_RESP_ERR__AUTHENTICATION, text).cause
        };
        assert_eq!(cause(Code::RD_KAFKA_RESP_ERR__TRANSPORT), Cause::Transient);
        assert_eq!(cause(Code::RD_KAFKA_RESP_ERR__TIMED_OUT), Cause::Transient);
        assert_eq!(cause(Code::RD_KAFKA_RESP_ERR_UNSUPPORTED_SASL_MECHANISM), Cause::Refused);
    }
}
