//! Keeps the clients supplied with an OAUTHBEARER token.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lowmark_core::{Backoff, LONGEST_WAIT};
use lowmark_kafka::{Connector, Token};
use lowmark_wire::TokenHandle;

use crate::hooks::Callback;
use crate::problems::Source;
use crate::shared::Shared;

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(10) };
/// The part of a token's lifetime after which the next one is fetched.
const REFRESH_AT: f64 = 0.8;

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

pub(crate) async fn refresh(
    source: Callback<(), OAuthToken>,
    timeout: Duration,
    (connector, fetcher): (Arc<Connector>, TokenHandle),
    shared: Arc<Shared>,
) {
    let fetch = async || {
        let answer = tokio::time::timeout(timeout, source(())).await;
        let OAuthToken(token) = answer.map_err(|_| format!("no answer within {timeout:?}"))??;
        let lifetime = token.expires.duration_since(SystemTime::now()).unwrap_or_default();
        connector.set_token(token.clone())?;
        let Token { value, extensions, expires, .. } = token;
        fetcher.set(lowmark_wire::Token { value, extensions, expires });
        Ok::<_, crate::Failure>(lifetime.min(LONGEST_WAIT))
    };
    let mut failures = 0;
    loop {
        let wait = match fetch().await {
            Ok(lifetime) => {
                failures = 0;
                shared.problems.clear(Source::Token);
                lifetime.mul_f64(REFRESH_AT).max(RETRY.first)
            }
            Err(failure) => {
                failures += 1;
                shared.problems.set(Source::Token, format!("no OAUTHBEARER token: {failure}"));
                RETRY.delay(failures, fastrand::f64())
            }
        };
        tokio::time::sleep(wait).await;
    }
}
