//! Makes a consumer's clients, and keeps them supplied with its OAUTHBEARER token.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use lowmark_core::{Cause, ClientError as Error};
use parking_lot::Mutex;

use crate::config::Properties;
use crate::ffi::{Client, Consumer};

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
        // librdkafka's error for such a character would quote the secret
        // (`check_oauthbearer_extension_value` in rdkafka_sasl_oauthbearer.c).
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
        live.iter().try_for_each(|client| set_token(client, &token))
    }

    pub(crate) fn consumer(&self, properties: &Properties) -> Result<Consumer, Error> {
        Consumer::new(properties.iter()).inspect(|consumer| self.register(consumer.client()))
    }

    /// Gives a new client the present token, and remembers it for the later ones.
    fn register(&self, client: &Arc<Client>) {
        let mut clients = self.0.lock();
        clients.all.retain(|client| client.strong_count() > 0);
        clients.all.push(Arc::downgrade(client));
        if let Some(Err(error)) = clients.token.as_ref().map(|token| set_token(client, token)) {
            tracing::warn!(target: "lowmark", %error, "a client waits for the next token");
        }
    }
}

fn set_token(client: &Client, token: &Token) -> Result<(), Error> {
    client.set_token(&token.value, &token.principal, token.expires, &token.extensions)
}
