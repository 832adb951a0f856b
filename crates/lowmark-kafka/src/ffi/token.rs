//! Gives an instance its OAUTHBEARER token.

use std::ffi::CString;
use std::time::UNIX_EPOCH;

use lowmark_core::{Cause, ClientError as Error};
use lowmark_login::Token;
use rdkafka::ClientContext;
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::client::Client;
use super::raw::{ErrorText, c_string};

impl Client {
    pub(crate) fn set_token(&self, token: &Token) -> Result<(), Error> {
        // SAFETY: the instance is live.
        unsafe { set_token(self.ptr(), token) }
    }
}

/// Gives a token to one of rdkafka's own clients. Its safe API asks for one only when it is polled,
/// and an admin client never is.
pub fn set_rdkafka_token(
    client: &rdkafka::client::Client<impl ClientContext>,
    token: &Token,
) -> Result<(), Error> {
    // SAFETY: the instance is live while it is borrowed.
    unsafe { set_token(client.native_ptr(), token) }
}

/// # Safety
///
/// `client` is a live instance.
unsafe fn set_token(client: *mut sys::rd_kafka_t, token: &Token) -> Result<(), Error> {
    let value = c_string(&token.value, "the token")?;
    let principal = c_string(&token.principal, "the token's principal")?;
    let extensions = token.extensions.iter().flat_map(|(name, value)| [name, value]);
    let extensions: Vec<CString> =
        extensions.map(|text| c_string(text, "a token's extension")).collect::<Result<_, _>>()?;
    let mut pointers: Vec<_> = extensions.iter().map(|text| text.as_ptr()).collect();
    let expires = token.expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
    let mut error = ErrorText::new();
    // SAFETY: the instance is live, the strings outlive the call, and the lengths are theirs.
    let code = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client,
            value.as_ptr(),
            // `rd_kafka_oauthbearer_set_token0` in rdkafka_sasl_oauthbearer.c multiplies this by
            // 1,000 without a check for overflow.
            expires.min(i64::MAX as u128 / 1000) as i64,
            principal.as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            error.as_mut_ptr(),
            ErrorText::LENGTH,
        )
    };
    match code {
        // `STATE` means that this instance does not use OAUTHBEARER.
        Code::RD_KAFKA_RESP_ERR_NO_ERROR | Code::RD_KAFKA_RESP_ERR__STATE => Ok(()),
        _ => Err(error.into_error(Cause::Refused)),
    }
}
