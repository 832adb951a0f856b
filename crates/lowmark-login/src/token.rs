//! An OAUTHBEARER token, and what a broker can take as one.

use std::time::SystemTime;

/// An OAUTHBEARER token.
#[derive(Clone)]
pub struct Token {
    /// The secret.
    pub value: String,
    /// Whom it identifies. It is not sent.
    pub principal: String,
    /// When it stops being valid.
    pub expires: SystemTime,
    /// SASL extensions (KIP-342), as names and values.
    pub extensions: Vec<(String, String)>,
}

impl Token {
    pub(crate) fn is_valid(&self) -> bool {
        self.expires > SystemTime::now()
    }

    /// Checks it against RFC 7628. librdkafka does so too, but its error quotes the secret
    /// (`check_oauthbearer_extension_value` in rdkafka_sasl_oauthbearer.c).
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let is_legal = |byte: u8| byte.is_ascii_graphic() || b" \t\r\n".contains(&byte);
        let values = self.extensions.iter().map(|(_, value)| value).chain([&self.value]);
        if !values.flat_map(|value| value.bytes()).all(is_legal) {
            Err("the token or an extension has a character that is not printable ASCII")
        } else if self.value.is_empty() {
            Err("the token is empty")
        } else if !self.extensions.iter().all(|(name, _)| is_extension_name(name)) {
            Err("an extension's name must be of letters only, and not `auth`")
        } else if self.principal.contains('\0') {
            Err("the token's principal has a NUL")
        } else if !self.is_valid() {
            Err("the token has already expired; is this machine's clock right?")
        } else {
            Ok(())
        }
    }
}

pub(crate) fn is_extension_name(name: &str) -> bool {
    !name.is_empty() && name != "auth" && name.bytes().all(|byte| byte.is_ascii_alphabetic())
}
