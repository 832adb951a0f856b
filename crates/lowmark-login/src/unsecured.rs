//! Unsigned tokens (RFC 7515, appendix A.5), which Kafka's validator for development takes.

use crate::properties::{LoginError, Properties, refuse};
use crate::token::is_extension_name;

const CONFIG: &str = "sasl.oauthbearer.config";

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Unsecured {
    principal_claim: String,
    principal: String,
    scope_claim: String,
    scope: Option<String>,
    life_seconds: u32,
    extensions: Vec<(String, String)>,
}

impl Unsecured {
    /// Reads librdkafka's `name=value` pairs, which have spaces between them.
    pub(crate) fn read(properties: &Properties<'_>) -> Result<Self, LoginError> {
        let config = properties.get(CONFIG).unwrap_or_default();
        // So the values need no escapes in JSON.
        if config.contains(|c: char| c == '"' || c == '\\' || c.is_control()) {
            return refuse(CONFIG, "must have no quote, backslash or control character");
        }
        let mut this = Self {
            principal_claim: "sub".into(),
            principal: String::new(),
            scope_claim: "scope".into(),
            scope: None,
            life_seconds: 3600,
            extensions: properties.extensions()?,
        };
        for pair in config.split_whitespace() {
            let (name, value) = pair.split_once('=').unwrap_or_default();
            match (name, name.strip_prefix("extension_")) {
                ("principalClaimName", _) => this.principal_claim = value.into(),
                ("principal", _) => this.principal = value.into(),
                ("scopeClaimName", _) => this.scope_claim = value.into(),
                ("scope", _) => this.scope = Some(value.into()),
                ("lifeSeconds", _) => this.life_seconds = value.parse().unwrap_or(0),
                (_, Some(name)) if is_extension_name(name) => {
                    this.extensions.push((name.into(), value.into()));
                }
                _ => {
                    let reason = "may have only principal, principalClaimName, scope, \
                                  scopeClaimName, lifeSeconds and extension_NAME";
                    return refuse(CONFIG, reason);
                }
            }
        }
        if this.principal.is_empty() {
            return refuse(CONFIG, "must have principal=NAME");
        }
        if this.life_seconds == 0 {
            return refuse(CONFIG, "must have a whole number above 0 as lifeSeconds");
        }
        Ok(this)
    }

    #[cfg(feature = "tls")]
    pub(crate) fn make(&self) -> crate::Token {
        use std::time::{Duration, SystemTime, UNIX_EPOCH};

        use base64::Engine;
        use base64::engine::general_purpose::URL_SAFE_NO_PAD;

        let Self { principal_claim, principal, scope_claim, .. } = self;
        let (now, life) = (SystemTime::now(), Duration::from_secs(self.life_seconds.into()));
        let [issued, expires] = [now, now + life]
            .map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64());
        let scope = self.scope.as_ref().map(|list| list.replace(',', r#"",""#));
        let scope = scope.map(|list| format!(r#","{scope_claim}":["{list}"]"#)).unwrap_or_default();
        let claims = format!(
            r#"{{"{principal_claim}":"{principal}","iat":{issued:.3},"exp":{expires:.3}{scope}}}"#
        );
        let [header, claims] = [r#"{"alg":"none"}"#, &claims].map(|it| URL_SAFE_NO_PAD.encode(it));
        crate::Token {
            value: format!("{header}.{claims}."),
            principal: principal.clone(),
            expires: now + life,
            extensions: self.extensions.clone(),
        }
    }
}
