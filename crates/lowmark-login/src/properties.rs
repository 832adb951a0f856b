//! The properties that describe where tokens come from.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use crate::token::is_extension_name;

/// The `sasl.mechanism` of MSK's IAM login. The clients carry it out as OAUTHBEARER.
pub const MSK_IAM: &str = "AWS_MSK_IAM";

/// The properties that this crate acts on. No client does anything with them by itself.
pub const TOKEN_PROPERTIES: &[&str] = &[
    "enable.sasl.oauthbearer.unsecure.jwt",
    "https.ca.location",
    "https.ca.password",
    "https.ca.pem",
    "sasl.aws.access.key.id",
    "sasl.aws.profile",
    "sasl.aws.region",
    "sasl.aws.role.arn",
    "sasl.aws.role.external.id",
    "sasl.aws.role.session.name",
    "sasl.aws.secret.access.key",
    "sasl.aws.session.token",
    "sasl.aws.sts.region",
    "sasl.oauthbearer.assertion.claim.iss",
    "sasl.oauthbearer.assertion.file",
    "sasl.oauthbearer.assertion.private.key.file",
    "sasl.oauthbearer.assertion.private.key.pem",
    "sasl.oauthbearer.audience",
    "sasl.oauthbearer.client.credentials.client.id",
    "sasl.oauthbearer.client.credentials.client.secret",
    "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.secret",
    "sasl.oauthbearer.config",
    "sasl.oauthbearer.extensions",
    "sasl.oauthbearer.grant.type",
    "sasl.oauthbearer.header.urlencode",
    "sasl.oauthbearer.metadata.authentication.type",
    "sasl.oauthbearer.method",
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.sub.claim.name",
    "sasl.oauthbearer.token.endpoint.url",
];

/// A property with which no login can work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{property} {reason}")]
pub struct LoginError {
    /// The property's name.
    pub property: &'static str,
    /// Why, as the rest of a sentence.
    pub reason: &'static str,
}

pub(crate) fn refuse<T>(property: &'static str, reason: &'static str) -> Result<T, LoginError> {
    Err(LoginError { property, reason })
}

/// A client's properties. A later one replaces an earlier one or its alias, and an empty one counts
/// as absent.
pub(crate) struct Properties<'a> {
    values: BTreeMap<&'a str, &'a str>,
    /// The names that nothing has asked for.
    unread: RefCell<BTreeSet<&'a str>>,
}

impl<'a> Properties<'a> {
    pub(crate) fn new(properties: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let usual = |name| match name {
            "metadata.broker.list" => "bootstrap.servers",
            "sasl.mechanisms" => "sasl.mechanism",
            "sasl.oauthbearer.client.credentials.client.id" => "sasl.oauthbearer.client.id",
            "sasl.oauthbearer.client.credentials.client.secret" => "sasl.oauthbearer.client.secret",
            name => name,
        };
        let mut values = BTreeMap::from_iter(
            properties.into_iter().map(|(name, value)| (usual(name), value.trim())),
        );
        values.retain(|_, value| !value.is_empty());
        Self { unread: RefCell::new(values.keys().copied().collect()), values }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a str> {
        self.unread.borrow_mut().remove(name);
        self.values.get(name).copied()
    }

    pub(crate) fn into_unread(self) -> BTreeSet<&'a str> {
        self.unread.into_inner()
    }

    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(String::from)
    }

    pub(crate) fn flag(&self, name: &'static str) -> Result<bool, LoginError> {
        match self.get(name).map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "t" | "1") => Ok(true),
            Some("false" | "f" | "0") | None => Ok(false),
            Some(_) => refuse(name, "must be true or false"),
        }
    }

    /// `sasl.oauthbearer.extensions` has `name=value` with commas between. As in librdkafka, a
    /// backslash makes the next character part of the value.
    pub(crate) fn extensions(&self) -> Result<Vec<(String, String)>, LoginError> {
        const NAME: &str = "sasl.oauthbearer.extensions";
        let mut text = self.get(NAME).unwrap_or_default().chars();
        let (mut pairs, mut pair) = (Vec::new(), String::new());
        while let Some(next) = text.next() {
            match next {
                ',' => pairs.push(std::mem::take(&mut pair)),
                '\\' => pair.extend(text.next()),
                _ => pair.push(next),
            }
        }
        pairs.push(pair);
        let split = |pair: &String| match pair.trim().split_once('=') {
            Some((name, value)) if is_extension_name(name) => Ok((name.into(), value.into())),
            _ => refuse(NAME, "must be name=value with commas between, and names of letters only"),
        };
        pairs.iter().filter(|pair| !pair.trim().is_empty()).map(split).collect()
    }
}

/// The value of `sasl.oauthbearer.extensions` for these names and values.
pub fn join_extensions<'a>(extensions: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace(',', r"\,");
    let pairs = extensions.into_iter().map(|(name, value)| format!("{name}={}", escape(value)));
    Vec::from_iter(pairs).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extension_may_have_commas_and_backslashes() {
        let extensions = [("pool", "pool-a,pool-b"), ("path", r"a\,=b\"), ("empty", "")];
        let text = join_extensions(extensions);
        let read = Properties::new([("sasl.oauthbearer.extensions", &*text)]).extensions().unwrap();
        assert_eq!(read, extensions.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
}
