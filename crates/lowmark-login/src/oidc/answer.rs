//! Reads what the endpoint has answered.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::token::Token;

/// The lifetime of a token that says nothing about its own.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(60);
const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Answer {
    value: String,
    lifetime: Option<Duration>,
}

impl Answer {
    pub(super) fn from_json(body: &[u8]) -> Result<Self, &'static str> {
        let answer = json(body).ok_or("its answer is not JSON")?;
        let value = answer["access_token"].as_str().ok_or("its answer has no access_token")?;
        Ok(Self { value: value.trim().to_owned(), lifetime: seconds(&answer["expires_in"]) })
    }

    pub(super) fn from_file(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes.strip_prefix(BOM).unwrap_or(bytes));
        Self { value: text.trim().to_owned(), lifetime: None }
    }

    /// A token need not be a JWT. If it is one, its signature is for the broker to check.
    pub(super) fn into_token(
        self,
        asked: SystemTime,
        subject_claim: &str,
        extensions: Vec<(String, String)>,
    ) -> Token {
        let claims = self.value.split('.').nth(1).map(|part| part.trim_end_matches('='));
        let claims = claims.and_then(|part| json(&URL_SAFE_NO_PAD.decode(part).ok()?));
        let claims = claims.unwrap_or_default();
        let claimed = seconds(&claims["exp"]).and_then(|since| UNIX_EPOCH.checked_add(since));
        let expires = match (self.lifetime.and_then(|it| asked.checked_add(it)), claimed) {
            (Some(stated), Some(claimed)) if claimed > asked => stated.min(claimed),
            // If a new token's `exp` has passed, this machine's clock is ahead.
            (Some(time), _) | (None, Some(time)) => time,
            (None, None) => asked + ASSUMED_LIFETIME,
        };
        let principal = claims[subject_claim].as_str().unwrap_or("unknown").to_owned();
        Token { value: self.value, principal, expires, extensions }
    }
}

/// One of RFC 6749's codes. The rest of a refusal is left out, because it may repeat the secret.
pub(super) fn error_code(body: &[u8]) -> Option<&'static str> {
    let answer = json(body)?;
    let codes = [
        "access_denied",
        "invalid_client",
        "invalid_grant",
        "invalid_request",
        "invalid_scope",
        "unauthorized_client",
        "unsupported_grant_type",
    ];
    codes.into_iter().find(|code| answer["error"] == *code)
}

fn json(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes.strip_prefix(BOM).unwrap_or(bytes)).ok()
}

/// Entra ID's first endpoint gives the number as text.
fn seconds(value: &Value) -> Option<Duration> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    Duration::try_from_secs_f64(number).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_ends_when_the_answer_or_its_claims_say() {
        let jwt = |exp| format!("e30.{}.x", URL_SAFE_NO_PAD.encode(format!(r#"{{"exp":{exp}}}"#)));
        for (token, expires_in, end) in [
            ("opaque".to_owned(), "300", 1300),
            ("opaque".to_owned(), r#""300""#, 1300),
            ("opaque".to_owned(), "1e300", 1060),
            (jwt(1200), "null", 1200),
            (jwt(1200), "300", 1200),
            (jwt(1400), "300", 1300),
            (jwt(900), "300", 1300),
        ] {
            let body =
                format!("\u{feff}{{\"access_token\":\"{token}\",\"expires_in\":{expires_in}}}");
            let (answer, asked) = (Answer::from_json(body.as_bytes()), Duration::from_secs(1000));
            let token = answer.unwrap().into_token(UNIX_EPOCH + asked, "sub", Vec::new());
            assert_eq!(token.expires, UNIX_EPOCH + Duration::from_secs(end), "{body}");
        }
    }
}
