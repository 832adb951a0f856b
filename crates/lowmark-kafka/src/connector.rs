//! Makes a consumer's clients, and keeps each client supplied with OAUTHBEARER tokens.

use std::sync::Arc;

use lowmark_core::ClientError as Error;
use lowmark_login::TokenHandle;

use crate::config::Properties;
use crate::ffi::{Client, Consumer};

/// The clients of one consumer.
#[derive(Default)]
pub struct Connector(Option<TokenHandle>);

impl Connector {
    /// A client whose properties name no source of tokens gets these.
    pub fn new(tokens: TokenHandle) -> Self {
        Self(Some(tokens))
    }

    pub(crate) fn consumer(&self, properties: &Properties) -> Result<Consumer, Error> {
        Consumer::new(properties.iter()).inspect(|consumer| self.supply(consumer.client()))
    }

    /// Gives a new client the present token, and each later one.
    pub(crate) fn supply(&self, client: &Arc<Client>) {
        let Some(tokens) = client.tokens().or(self.0.as_ref()) else { return };
        let client = Arc::downgrade(client);
        tokens.listen(move |token| {
            let Some(client) = client.upgrade() else { return false };
            if let Ok(Err(error)) = token.map(|token| client.set_token(token)) {
                tracing::warn!(target: "lowmark", %error, "a client waits for the next token");
            }
            true
        });
    }
}
