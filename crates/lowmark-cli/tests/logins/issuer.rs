//! A token endpoint for OAuth's client credentials, over HTTPS.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use parking_lot::Mutex;
use serde_json::json;

use crate::cluster::CLUSTER;
use crate::http::{Request, serve};

/// That of the client `billing`. Form encoding would change it.
pub(crate) const SECRET: &str = "horse+battery/=";

pub(crate) struct Issuer {
    pub(crate) url: String,
    pub(crate) state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) is_down: bool,
    /// The form of each request that got a token.
    pub(crate) forms: Vec<String>,
    pub(crate) last_end: Option<SystemTime>,
}

impl Issuer {
    pub(crate) fn start(token_seconds: u64) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let url = serve(Some(&CLUSTER.server_pem), move |request| {
            shared.lock().answer(request, token_seconds)
        });
        Self { url: url + "/token", state }
    }
}

impl State {
    fn answer(&mut self, request: Request, token_seconds: u64) -> (u16, String) {
        let expected = format!("Basic {}", STANDARD.encode(format!("billing:{SECRET}")));
        let given = &request.headers["authorization"];
        assert!(request.line.starts_with("POST /token "));
        assert_eq!(request.headers["content-type"], "application/x-www-form-urlencoded");
        if self.is_down {
            return (503, "<html>".to_owned());
        }
        if *given != expected {
            let given = STANDARD.decode(given.trim_start_matches("Basic ")).unwrap();
            let given = String::from_utf8(given).unwrap();
            return (
                401,
                json!({"error": "invalid_client", "error_description": given}).to_string(),
            );
        }
        let (token, end) = token(token_seconds);
        self.forms.push(request.body);
        self.last_end = Some(end);
        (200, json!({"access_token": token, "expires_in": token_seconds}).to_string())
    }
}

/// A JWT that the broker takes, and its end.
pub(crate) fn token(seconds: u64) -> (String, SystemTime) {
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let end = now + 1 + seconds;
    let header = json!({"alg": "RS256", "kid": "only"});
    let claims = json!({"iss": "tests", "aud": "kafka", "sub": "billing", "iat": now, "exp": end});
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mut signer = Signer::new(MessageDigest::sha256(), &CLUSTER.signing_key).unwrap();
    let signature = URL_SAFE_NO_PAD.encode(signer.sign_oneshot_to_vec(signed.as_bytes()).unwrap());
    (format!("{signed}.{signature}"), UNIX_EPOCH + Duration::from_secs(end))
}

/// The public key, as a JWKS.
pub(crate) fn key_set(key: &PKey<Private>) -> String {
    let key = key.rsa().unwrap();
    let [n, e] = [key.n(), key.e()].map(|number| URL_SAFE_NO_PAD.encode(number.to_vec()));
    json!({"keys": [{"kty": "RSA", "kid": "only", "use": "sig", "n": n, "e": e}]}).to_string()
}
