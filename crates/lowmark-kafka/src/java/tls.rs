//! Translates Java's TLS settings, key stores and trust stores.

use regex::Regex;

use super::settings::{JavaSettings, take};

/// Renames the stores and their PEM text.
pub fn translate(settings: &mut JavaSettings) -> Result<(), String> {
    let protocol = settings.get("security.protocol").map(|name| name.to_ascii_uppercase());
    if protocol.is_some_and(|name| !name.ends_with("SSL")) {
        for (name, _) in settings.extract_if(.., |name, _| name.starts_with("ssl.")) {
            tracing::warn!(target: "lowmark", "{name:?} has no effect: security.protocol has no TLS");
        }
    }
    if let Some(algorithm) = settings.get_mut("ssl.endpoint.identification.algorithm") {
        *algorithm =
            if algorithm.is_empty() { "none".to_owned() } else { algorithm.to_ascii_lowercase() };
    }
    // librdkafka has a property of the same name, but passes it to OpenSSL's
    // `SSL_CTX_set_cipher_list` (`rdkafka_ssl.c`), which does not know Java's names for the suites.
    if settings.get("ssl.cipher.suites").is_some_and(|names| names.starts_with("TLS_")) {
        return Err("ssl.cipher.suites has Java's names: remove it, or give OpenSSL's".to_owned());
    }
    for (java, librdkafka) in [
        ("ssl.truststore.certificates", "ssl.ca.pem"),
        ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
        ("ssl.keystore.key", "ssl.key.pem"),
    ] {
        if let Some(text) = take(settings, java) {
            let pem = rewrap(&text).ok_or_else(|| {
                format!(
                    "{java} is not whole PEM: end each of its lines but the last with a backslash"
                )
            })?;
            settings.insert(librdkafka.to_owned(), pem);
        }
    }

    // A store's content tells its format. PEM files get librdkafka's names, because it reads them
    // as they are.
    for (store, names) in [
        ("ssl.truststore", &["ssl.ca.location"][..]),
        ("ssl.keystore", &["ssl.certificate.location", "ssl.key.location"]),
    ] {
        let kind = take(settings, &format!("{store}.type")).map(|it| it.to_ascii_uppercase());
        match kind.as_deref() {
            Some("PEM") => {
                if let Some(path) = take(settings, &format!("{store}.location")) {
                    settings.extend(names.iter().map(|&name| (name.to_owned(), path.clone())));
                }
            }
            Some("JKS" | "PKCS12") | None => {}
            Some(_) => return Err(format!("{store}.type must be JKS, PKCS12 or PEM")),
        }
    }
    Ok(())
}

/// A properties file joins continued lines into one, but OpenSSL needs PEM's line breaks. This puts
/// them back.
pub(super) fn rewrap(text: &str) -> Option<String> {
    let block =
        Regex::new(r"(-----BEGIN [^-]+-----)([^-]+)(-----END [^-]+-----)").expect("it is valid");
    let blocks = block.captures_iter(text).map(|found| {
        let [begin, body, end] = found.extract().1;
        let body = Vec::from_iter(body.chars().filter(|c| !c.is_whitespace()));
        let lines = body.chunks(64).map(|line| String::from_iter(line) + "\n");
        format!("{begin}\n{}{end}\n", String::from_iter(lines))
    });
    Some(String::from_iter(blocks)).filter(|pem| !pem.is_empty())
}
