//! The user's own OAUTHBEARER tokens, and the report of a source that gives none.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lowmark_core::{Cause, ClientError};
use lowmark_kafka::Login;
use lowmark_login::{Token, TokenHandle, unused_token_properties};

use crate::Error;
use crate::hooks::Callback;
use crate::problems::Source;
use crate::settings::{Settings, require};
use crate::shared::Shared;

/// A token for SASL OAUTHBEARER; see [`oauth_token`](crate::Builder::oauth_token).
#[derive(Clone)]
#[must_use]
pub struct OAuthToken(Token);

impl OAuthToken {
    /// A token that identifies `principal` until it `expires`.
    pub fn new(
        token: impl Into<String>,
        principal: impl Into<String>,
        expires: SystemTime,
    ) -> Self {
        Self(Token {
            value: token.into(),
            principal: principal.into(),
            expires,
            extensions: Vec::new(),
        })
    }

    /// Adds a SASL extension.
    pub fn extension(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.extensions.push((name.into(), value.into()));
        self
    }
}

/// It leaves the secret out.
impl fmt::Debug for OAuthToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OAuthToken")
            .field("principal", &self.0.principal)
            .field("expires", &self.0.expires)
            .finish_non_exhaustive()
    }
}

/// The consumer's tokens: those that its properties ask for, or else a handle for [`refresh`].
pub(crate) fn choose_tokens(settings: &Settings, has_own: bool) -> Result<TokenHandle, Error> {
    let all = settings.properties.iter().chain([("bootstrap.servers", &*settings.brokers)]);
    let login = Login::new(all).map_err(Error::client)?;
    let is_bearer = login.properties.get("sasl.mechanism").map(str::trim) == Some("OAUTHBEARER");
    require(!has_own || is_bearer, "oauth_token needs the property sasl.mechanism=OAUTHBEARER")?;
    require(
        !has_own || login.tokens.is_none(),
        "oauth_token cannot be combined with properties that name a source of tokens",
    )?;
    require(
        has_own || !login.lacks_tokens(),
        "sasl.mechanism=OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url, or `oauth_token`",
    )?;
    for name in unused_token_properties(settings.properties.iter()).unwrap_or_default() {
        let why = if has_own {
            "`oauth_token` makes the token, with its extensions"
        } else {
            "this login does not use it"
        };
        tracing::warn!(target: "lowmark", "{name} has no effect: {why}");
    }
    Ok(login.tokens.unwrap_or_default())
}

/// Keeps `tokens` supplied from the user's function.
pub(crate) async fn refresh(
    source: Callback<(), OAuthToken>,
    timeout: Duration,
    tokens: TokenHandle,
) {
    loop {
        let result = match tokio::time::timeout(timeout, source(())).await {
            Ok(Ok(OAuthToken(token))) => Ok(token),
            Ok(Err(failure)) => Err(failure.to_string()),
            Err(_) => Err(format!("no answer within {timeout:?}")),
        };
        let wait = tokens.supply(result.map_err(|why| ClientError::new(Cause::Transient, why)));
        tokio::time::sleep(wait).await;
    }
}

/// Shows each failure to get a token as a problem. A refusal of the first one stops the consumer.
pub(crate) fn report_failures(tokens: &TokenHandle, shared: &Arc<Shared>) {
    let shared = Arc::downgrade(shared);
    tokens.listen(move |result| {
        let Some(shared) = shared.upgrade() else { return false };
        match result {
            Ok(_) => shared.problems.clear(Source::Token),
            Err(error) if error.cause == Cause::Refused => {
                shared.fail(Error::client(error.clone()))
            }
            Err(error) => shared.problems.set(Source::Token, error.to_string()),
        }
        true
    });
}
