//! Where a client's tokens come from.

use lowmark_core::ClientError as Error;

use crate::aws::Iam;
use crate::oidc::Oidc;
use crate::properties::{LoginError, MSK_IAM, Properties, TOKEN_PROPERTIES, refuse};
use crate::token::Token;
use crate::unsecured::Unsecured;

/// Two that are equal give the same tokens.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Source {
    Oidc(Oidc),
    Iam(Iam),
    Unsecured(Unsecured),
}

/// Those of the [`TOKEN_PROPERTIES`] among these that their login does not use.
pub fn unused_token_properties<'a>(
    properties: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Vec<&'a str>, LoginError> {
    let properties = Properties::new(properties);
    Source::read(&properties)?;
    Ok(properties
        .into_unread()
        .into_iter()
        .filter(|name| TOKEN_PROPERTIES.contains(name))
        .collect())
}

impl Source {
    pub(crate) fn read(properties: &Properties<'_>) -> Result<Option<Self>, LoginError> {
        let protocol = properties.get("security.protocol").unwrap_or_default();
        if !protocol.to_ascii_lowercase().starts_with("sasl") {
            return Ok(None);
        }
        match properties.get("sasl.mechanism") {
            Some(MSK_IAM) if cfg!(feature = "aws") => Ok(Some(Self::Iam(Iam::read(properties)?))),
            Some(MSK_IAM) => {
                refuse("sasl.mechanism", "is AWS_MSK_IAM, which needs the feature `aws`")
            }
            Some("OAUTHBEARER") => Self::read_bearer(properties),
            _ => Ok(None),
        }
    }

    fn read_bearer(properties: &Properties<'_>) -> Result<Option<Self>, LoginError> {
        const METHOD: &str = "sasl.oauthbearer.method";
        const UNSECURED: &str = "enable.sasl.oauthbearer.unsecure.jwt";
        let is_oidc = match properties.get(METHOD).map(str::to_ascii_lowercase).as_deref() {
            Some("oidc") => true,
            Some("default") if properties.get(Oidc::URL).is_some() => {
                return refuse(METHOD, "must be oidc, because a token endpoint is set");
            }
            Some("default") => false,
            Some(_) => return refuse(METHOD, "must be oidc or default"),
            // Java has no such property.
            None => properties.get(Oidc::URL).is_some(),
        };
        match (is_oidc, properties.flag(UNSECURED)?) {
            (true, true) => refuse(UNSECURED, "cannot be combined with OIDC"),
            (true, _) if cfg!(feature = "oidc") => Ok(Some(Self::Oidc(Oidc::read(properties)?))),
            (true, _) => refuse(Oidc::URL, "is for OIDC, which needs the feature `oidc`"),
            (_, true) if cfg!(feature = "tls") => {
                Ok(Some(Self::Unsecured(Unsecured::read(properties)?)))
            }
            (_, true) => refuse(UNSECURED, "needs the feature `tls`"),
            (false, false) => Ok(None),
        }
    }

    /// Gets one token. It blocks.
    pub(crate) fn fetch(&self) -> Result<Token, Error> {
        match self {
            #[cfg(feature = "oidc")]
            Self::Oidc(oidc) => oidc.fetch(),
            #[cfg(feature = "aws")]
            Self::Iam(iam) => iam.fetch(),
            #[cfg(feature = "tls")]
            Self::Unsecured(unsecured) => Ok(unsecured.make()),
            #[cfg(not(feature = "aws"))]
            _ => unreachable!("`read` refuses a source whose feature is off"),
        }
    }
}
