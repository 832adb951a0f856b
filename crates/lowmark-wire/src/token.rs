//! The OAUTHBEARER token, which another thread supplies and renews.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};

/// An OAUTHBEARER token.
#[derive(Clone)]
pub struct Token {
    /// The secret.
    pub value: String,
    /// SASL extensions (KIP-342), as names and values.
    pub extensions: Vec<(String, String)>,
    /// When it stops being valid.
    pub expires: SystemTime,
}

/// Holds the latest token. Clones share it.
#[derive(Clone, Default)]
pub struct TokenHandle(Arc<(Mutex<Option<Token>>, Condvar)>);

impl TokenHandle {
    /// Sets the token for every later login and re-authentication.
    pub fn set(&self, token: Token) {
        *self.0.0.lock() = Some(token);
        self.0.1.notify_all();
    }

    /// Waits for a token that has not expired.
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Token> {
        let is_valid = |token: &Token| token.expires > SystemTime::now();
        let mut latest = self.0.0.lock();
        self.0.1.wait_while_for(
            &mut latest,
            |token| !token.as_ref().is_some_and(is_valid),
            timeout,
        );
        latest.clone().filter(is_valid)
    }
}
