//! The settings of a SASL login.

use super::properties::{Properties, PropertyError};

#[derive(Clone)]
pub(crate) enum Sasl {
    Plain { username: String, password: String },
    Scram { mechanism: &'static str, username: String, password: String },
    OAuthBearer,
}

impl Sasl {
    pub(super) fn take(
        set: &mut Properties<'_>,
        is_used: bool,
    ) -> Result<Option<Self>, PropertyError> {
        let mechanism = set.text("sasl.mechanism");
        let username = set.text("sasl.username").unwrap_or_default();
        let password = set.text("sasl.password").unwrap_or_default();
        let methods = [("default", false), ("oidc", true)];
        let is_oidc = set.choice("sasl.oauthbearer.method", false, &methods)?;
        let is_unsecured = set.flag("enable.sasl.oauthbearer.unsecure.jwt", false)?;
        let (property, reason) = match mechanism.as_deref().unwrap_or("GSSAPI") {
            _ if !is_used => return Ok(None),
            "PLAIN" => return Ok(Some(Self::Plain { username, password })),
            "SCRAM-SHA-256" => {
                return Ok(Some(Self::Scram { mechanism: "SCRAM-SHA-256", username, password }));
            }
            "SCRAM-SHA-512" => {
                return Ok(Some(Self::Scram { mechanism: "SCRAM-SHA-512", username, password }));
            }
            "OAUTHBEARER" if is_oidc => {
                ("sasl.oauthbearer.method", "asks for OIDC, which only librdkafka has")
            }
            "OAUTHBEARER" if is_unsecured => (
                "enable.sasl.oauthbearer.unsecure.jwt",
                "asks for unsecured tokens, which only librdkafka makes",
            ),
            "OAUTHBEARER" => return Ok(Some(Self::OAuthBearer)),
            "GSSAPI" => ("sasl.mechanism", "is GSSAPI (Kerberos), which only librdkafka has"),
            _ => ("sasl.mechanism", "names a mechanism that lowmark's fetcher does not have"),
        };
        Err(PropertyError::new(property, reason))
    }
}
