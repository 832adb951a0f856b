//! Translates Java's TLS settings, key stores and trust stores.

use std::fs::File;
use std::io::Read;

use regex::Regex;

use super::settings::{JavaSettings, take};

/// The magic number at the start of a JKS file.
const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];

/// Renames the stores and their PEM text. It refuses a store that OpenSSL cannot read.
pub fn translate(settings: &mut JavaSettings) -> Result<(), String> {
    let protocol = settings.get("security.protocol").map(|name| name.to_ascii_uppercase());
    if protocol.is_some_and(|name| !name.ends_with("SSL")) {
        settings.retain(|name, _| !name.starts_with("ssl."));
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

    settings.remove("ssl.truststore.password");
    let is_pem =
        take(settings, "ssl.truststore.type").is_some_and(|kind| kind.eq_ignore_ascii_case("PEM"));
    match take(settings, "ssl.truststore.location") {
        Some(path) if is_pem => _ = settings.insert("ssl.ca.location".to_owned(), path),
        Some(path) => {
            return Err(format!(
                "a JKS or PKCS12 trust store cannot be used. Export it with `keytool -list -rfc \
                 -keystore {path:?} > ca.pem`, and set ssl.truststore.type=PEM and \
                 ssl.truststore.location=ca.pem"
            ));
        }
        None => {}
    }

    let is_pem =
        take(settings, "ssl.keystore.type").is_some_and(|kind| kind.eq_ignore_ascii_case("PEM"));
    match take(settings, "ssl.keystore.location") {
        Some(path) if is_pem => {
            settings.extend(
                ["ssl.certificate.location", "ssl.key.location"]
                    .map(|name| (name.to_owned(), path.clone())),
            );
        }
        // Java also reads a PKCS12 file whose type is given as JKS, so only the file's content
        // tells which it is.
        Some(path) if is_jks(&path) => {
            return Err(format!(
                "a JKS key store cannot be used. Convert it with `keytool -importkeystore \
                 -srckeystore {path:?} -destkeystore client.p12 -deststoretype PKCS12`, and set \
                 ssl.keystore.type=PKCS12 and ssl.keystore.location=client.p12"
            ));
        }
        Some(path) => _ = settings.insert("ssl.keystore.location".to_owned(), path),
        None => {}
    }
    Ok(())
}

fn is_jks(path: &str) -> bool {
    let mut start = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == JKS_MAGIC
}

/// A properties file joins continued lines into one, but OpenSSL needs PEM's line breaks. This puts
/// them back.
fn rewrap(text: &str) -> Option<String> {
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
