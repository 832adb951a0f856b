//! Makes a consumer's clients, and keeps them supplied with its OAUTHBEARER token.

use std::ffi::CString;
use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::{Client, Consumer, ErrorText, Role, c_string};
use crate::{Cause, Error, Properties};

/// An OAUTHBEARER token.
#[derive(Clone)]
pub struct Token {
    /// The secret.
    pub value: String,
    /// Whom it identifies.
    pub principal: String,
    /// When it stops being valid.
    pub expires: SystemTime,
    /// SASL extensions, as names and values.
    pub extensions: Vec<(String, String)>,
}

/// The clients of one consumer.
#[derive(Default)]
pub struct Connector(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    token: Option<Token>,
    all: Vec<Weak<Client>>,
}

impl Connector {
    /// Gives a token to every client, present and future.
    pub fn set_token(&self, token: Token) -> Result<(), Error> {
        // The client's own refusal would quote the secret.
        let is_legal = |byte: u8| byte.is_ascii_graphic() || b" \t\r\n".contains(&byte);
        let values = token.extensions.iter().map(|(_, value)| value).chain([&token.value]);
        if !values.flat_map(|value| value.bytes()).all(is_legal) {
            let why = "the token or an extension has a character that is not printable ASCII";
            return Err(Error::new(Cause::Refused, why));
        }
        let live: Vec<_> = {
            let mut clients = self.0.lock();
            clients.token = Some(token.clone());
            clients.all.iter().filter_map(Weak::upgrade).collect()
        };
        live.iter().try_for_each(|client| give(client, &token))
    }

    pub(crate) fn consumer(&self, properties: &Properties) -> Result<Consumer, Error> {
        Consumer::new(properties.iter()).inspect(|consumer| self.register(consumer.client()))
    }

    pub(crate) fn connect(
        &self,
        role: Role,
        properties: &Properties,
    ) -> Result<Arc<Client>, Error> {
        Client::new(role, properties.iter()).map(Arc::new).inspect(|client| self.register(client))
    }

    /// Gives a new client the present token, and remembers it for the later ones.
    fn register(&self, client: &Arc<Client>) {
        let mut clients = self.0.lock();
        clients.all.retain(|client| client.strong_count() > 0);
        clients.all.push(Arc::downgrade(client));
        if let Some(Err(error)) = clients.token.as_ref().map(|token| give(client, token)) {
            tracing::warn!(%error, "a client waits for the next token");
        }
    }
}

fn give(client: &Client, token: &Token) -> Result<(), Error> {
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
            client.ptr(),
            value.as_ptr(),
            // The client multiplies it by 1,000.
            expires.min(i64::MAX as u128 / 1000) as i64,
            principal.as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            error.as_mut_ptr(),
            ErrorText::LENGTH,
        )
    };
    match code {
        // The second means that this client logs in otherwise.
        Code::RD_KAFKA_RESP_ERR_NO_ERROR | Code::RD_KAFKA_RESP_ERR__STATE => Ok(()),
        _ => Err(error.into_error(Cause::Refused)),
    }
}
