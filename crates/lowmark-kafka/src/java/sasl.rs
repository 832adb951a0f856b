//! Translates Java's SASL settings.

use regex::{Captures, Regex};

use super::settings::{JavaSettings, take};

const ALTERNATIVES: &str = "use PLAIN, SCRAM or a client certificate";

/// Turns a JAAS entry into a user and a password. It refuses other mechanisms than PLAIN and SCRAM.
pub fn translate(settings: &mut JavaSettings) -> Result<(), String> {
    let jaas = take(settings, "sasl.jaas.config");
    let protocol = settings.get("security.protocol").map(|name| name.to_ascii_uppercase());
    if protocol.is_some_and(|name| !name.starts_with("SASL")) {
        settings.retain(|name, _| !name.starts_with("sasl."));
        return Ok(());
    }
    let mechanism = take(settings, "sasl.mechanism").or(take(settings, "sasl.mechanisms"));
    match mechanism.map(|name| name.to_ascii_uppercase()) {
        Some(name) if name == "PLAIN" || name.starts_with("SCRAM-") => {
            settings.insert("sasl.mechanism".to_owned(), name);
        }
        Some(name) => {
            return Err(format!("sasl.mechanism {name:?} is not supported: {ALTERNATIVES}"));
        }
        None if settings.contains_key("security.protocol") => {
            return Err(format!(
                "without sasl.mechanism the login is Kerberos, which is not supported: \
                 {ALTERNATIVES}"
            ));
        }
        None => {}
    }
    if settings.contains_key("sasl.client.callback.handler.class") {
        return Err(format!("sasl.client.callback.handler.class names Java code: {ALTERNATIVES}"));
    }
    let Some(jaas) = jaas else { return Ok(()) };
    let options = options(&jaas);
    for name in ["username", "password"] {
        let value = options.get(name).ok_or_else(|| {
            format!("sasl.jaas.config has no {name}=\"…\": if it has several lines, end each but the last with a backslash")
        })?;
        settings.insert(format!("sasl.{name}"), value.clone());
    }
    if options.get("tokenauth").is_some_and(|value| value == "true") {
        return Err(format!("delegation tokens are not supported: {ALTERNATIVES}"));
    }
    Ok(())
}

/// The options of a JAAS entry: `name=word`, `name="text"` or `name='text'`, outside comments.
fn options(jaas: &str) -> JavaSettings {
    let option = r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;"']+))"#;
    let token = format!(r"(?s:/\*.*?\*/)|//.*|{option}");
    let [token, escape] =
        [&token, r"\\(.)"].map(|pattern| Regex::new(pattern).expect("it is valid"));
    let option = |found: Captures<'_>| {
        let mut parts = found.iter().skip(1).flatten().map(|part| part.as_str());
        Some((parts.next()?.to_owned(), escape.replace_all(parts.next()?, "$1").into_owned()))
    };
    token.captures_iter(jaas).filter_map(option).collect()
}
