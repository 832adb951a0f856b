//! Translates Java's SASL settings.

use lowmark_login::MSK_IAM;
use regex::Regex;

use super::jaas::Jaas;
use super::settings::{JavaSettings, take};
use super::{kerberos, tokens};

/// The properties that only a Java client's login has.
pub const JAVA_LOGIN_PROPERTIES: [&str; 4] = [
    "sasl.jaas.config",
    "sasl.client.callback.handler.class",
    "sasl.login.callback.handler.class",
    "sasl.oauthbearer.jwt.retriever.class",
];

/// Turns the JAAS entry, and the classes that lowmark can stand in for, into properties. Any other
/// `sasl.login.callback.handler.class` is left, because `oauth_token` can take its place.
pub fn translate(settings: &mut JavaSettings) -> Result<(), String> {
    let entry = take(settings, "sasl.jaas.config");
    let protocol = settings.get("security.protocol").map(|name| name.to_ascii_uppercase());
    if protocol.as_ref().is_some_and(|name| !name.starts_with("SASL")) {
        settings.retain(|name, _| !name.starts_with("sasl."));
        return Ok(());
    }
    let mechanism = take(settings, "sasl.mechanism").or(take(settings, "sasl.mechanisms"));
    let mut mechanism = mechanism.map(|name| name.to_ascii_uppercase());
    if tokens::take_classes(settings)? == tokens::Handler::Iam {
        mechanism = Some(MSK_IAM.to_owned());
    }
    settings.extend(mechanism.clone().map(|name| ("sasl.mechanism".to_owned(), name)));
    let Some(entry) = entry else { return Ok(()) };
    let jaas = Jaas::parse(&entry)?;
    match mechanism.as_deref() {
        Some("OAUTHBEARER") => tokens::translate_oauth(jaas, settings),
        Some(MSK_IAM) => tokens::translate_iam(jaas, settings),
        Some("GSSAPI") => kerberos::translate(jaas, settings),
        None if entry.contains("Krb5LoginModule") => kerberos::translate(jaas, settings),
        None if protocol.is_some() => Err("without sasl.mechanism the login is Kerberos, and \
                                           sasl.jaas.config is for another: set sasl.mechanism"
            .to_owned()),
        _ => translate_password(jaas, settings),
    }
}

/// The client's entry in a JAAS file.
pub fn client_entry(file: &str) -> Option<&str> {
    let section = Regex::new(r#"(?m)^\s*KafkaClient\s*\{((?:"(?:[^"\\]|\\.)*"|[^"}])*)\}"#)
        .expect("it is valid");
    Some(section.captures(file.trim_start_matches('\u{feff}'))?.get(1)?.as_str())
}

/// Other options are left out, because a broker's entry, which lists its users, often serves its
/// tools too.
fn translate_password(mut jaas: Jaas, settings: &mut JavaSettings) -> Result<(), String> {
    for name in ["username", "password"] {
        settings.insert(format!("sasl.{name}"), jaas.need(name)?);
    }
    if jaas.flag("tokenauth") {
        return Err("delegation tokens are not supported: use another login".to_owned());
    }
    Ok(())
}
