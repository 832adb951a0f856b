//! OIDC's client credentials (KIP-768): the settings.

#[cfg(feature = "oidc")]
mod answer;
#[cfg(feature = "oidc")]
mod request;

use crate::properties::{LoginError, Properties, refuse};

const OTHER_GRANT: &str = "asks for another login than a client id with a secret: get the token \
    with `oauth_token`, or have it written to a file and give a file: URL";

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Oidc {
    endpoint: Endpoint,
    subject_claim: String,
    extensions: Vec<(String, String)>,
}

#[derive(Clone, PartialEq, Eq)]
enum Endpoint {
    Service(Box<Service>),
    /// Something else keeps a token in this file, as Kubernetes does for a service account.
    File(String),
}

#[derive(Clone, PartialEq, Eq)]
struct Service {
    url: String,
    client_id: String,
    client_secret: String,
    /// RFC 6749 asks for that, but not every service decodes them. Java's default is not to.
    encodes_credentials: bool,
    scope: Option<String>,
    audience: Option<String>,
    ca_location: Option<String>,
    ca_password: Option<String>,
    ca_pem: Option<String>,
}

impl Oidc {
    pub(crate) const URL: &str = "sasl.oauthbearer.token.endpoint.url";

    pub(crate) fn read(properties: &Properties<'_>) -> Result<Self, LoginError> {
        for (name, harmless) in [
            ("sasl.oauthbearer.grant.type", "client_credentials"),
            ("sasl.oauthbearer.metadata.authentication.type", "none"),
            ("sasl.oauthbearer.assertion.claim.iss", ""),
            ("sasl.oauthbearer.assertion.file", ""),
            ("sasl.oauthbearer.assertion.private.key.file", ""),
            ("sasl.oauthbearer.assertion.private.key.pem", ""),
        ] {
            if properties.get(name).is_some_and(|value| !value.eq_ignore_ascii_case(harmless)) {
                return refuse(name, OTHER_GRANT);
            }
        }
        let need = |name| properties.text(name).map_or(refuse(name, "is needed for OIDC"), Ok);
        let url = need(Self::URL)?;
        let (scheme, rest) = url.split_once(':').unwrap_or_default();
        let endpoint = match &*scheme.to_ascii_lowercase() {
            "file" => Endpoint::File(rest.strip_prefix("//").unwrap_or(rest).to_owned()),
            "http" | "https" => Endpoint::Service(Box::new(Service {
                client_id: need("sasl.oauthbearer.client.id")?,
                client_secret: need("sasl.oauthbearer.client.secret")?,
                encodes_credentials: properties.flag("sasl.oauthbearer.header.urlencode")?,
                scope: properties.text("sasl.oauthbearer.scope"),
                audience: properties.text("sasl.oauthbearer.audience"),
                ca_location: properties.text("https.ca.location").filter(|it| it != "probe"),
                ca_password: properties.text("https.ca.password"),
                ca_pem: properties.text("https.ca.pem"),
                url,
            })),
            _ => return refuse(Self::URL, "must start with https://, http:// or file:"),
        };
        let subject_claim = properties.get("sasl.oauthbearer.sub.claim.name").unwrap_or("sub");
        Ok(Self {
            endpoint,
            subject_claim: subject_claim.into(),
            extensions: properties.extensions()?,
        })
    }
}
