//! The settings of a SASL login.

use lowmark_login::{MSK_IAM, TOKEN_PROPERTIES, TokenHandle};

use super::properties::{Properties, PropertyError};

#[derive(Clone)]
pub(crate) enum Sasl {
    Plain {
        username: String,
        password: String,
    },
    Scram {
        mechanism: &'static str,
        username: String,
        password: String,
    },
    /// It has the tokens that the properties ask for, if they name a source.
    OAuthBearer(Option<TokenHandle>),
    #[cfg(feature = "kerberos")]
    Kerberos {
        service: String,
        principal: Option<String>,
    },
}

impl Sasl {
    pub(super) fn take(
        brokers: &str,
        set: &mut Properties<'_>,
        is_used: bool,
    ) -> Result<Option<Self>, PropertyError> {
        let mechanism = set.text("sasl.mechanism").unwrap_or_else(|| "GSSAPI".into());
        let username = set.text("sasl.username").unwrap_or_default();
        let password = set.text("sasl.password").unwrap_or_default();
        let for_tokens = TOKEN_PROPERTIES.iter().filter_map(|&name| Some((name, set.text(name)?)));
        let for_tokens = Vec::from_iter(for_tokens);
        #[cfg_attr(not(feature = "kerberos"), expect(unused_variables, reason = "for Kerberos"))]
        let [service, principal] =
            ["sasl.kerberos.service.name", "sasl.kerberos.principal"].map(|name| set.text(name));
        if !is_used {
            return Ok(None);
        }
        Ok(Some(match &*mechanism {
            "PLAIN" => Self::Plain { username, password },
            "SCRAM-SHA-256" => Self::Scram { mechanism: "SCRAM-SHA-256", username, password },
            "SCRAM-SHA-512" => Self::Scram { mechanism: "SCRAM-SHA-512", username, password },
            "OAUTHBEARER" | MSK_IAM => {
                let login = [
                    ("bootstrap.servers", brokers),
                    ("security.protocol", "sasl_ssl"),
                    ("sasl.mechanism", &mechanism),
                ];
                let all = for_tokens.iter().map(|(name, value)| (*name, &**value)).chain(login);
                let tokens = TokenHandle::for_properties(all);
                Self::OAuthBearer(tokens.map_err(|it| PropertyError::new(it.property, it.reason))?)
            }
            #[cfg(feature = "kerberos")]
            "GSSAPI" => Self::Kerberos { service: service.unwrap_or("kafka".into()), principal },
            #[cfg(not(feature = "kerberos"))]
            "GSSAPI" => {
                let reason = "is GSSAPI or not set, and Kerberos needs the feature `kerberos`";
                return Err(PropertyError::new("sasl.mechanism", reason));
            }
            _ => {
                let reason = "must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER, \
                              AWS_MSK_IAM or GSSAPI";
                return Err(PropertyError::new("sasl.mechanism", reason));
            }
        }))
    }
}
