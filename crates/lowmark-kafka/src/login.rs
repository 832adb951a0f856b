//! Turns a login's properties into those that librdkafka can act on.
//!
//! librdkafka gets its tokens from lowmark, and a store's certificates and key as PEM.

use std::{env, fs};

use lowmark_core::{Cause, ClientError as Error};
use lowmark_login::{MSK_IAM, TOKEN_PROPERTIES, TokenHandle};

use crate::config::{BROKER_LISTS, Properties};

const STORE_PROPERTIES: [&str; 4] = [
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.truststore.location",
    "ssl.truststore.password",
];

/// What one librdkafka instance needs in order to log in.
pub struct Login {
    /// All of the instance's properties.
    pub properties: Properties,
    /// The tokens that the properties ask for, if they name a source.
    pub tokens: Option<TokenHandle>,
}

impl Login {
    /// Reads the stores. It uses no network.
    pub fn new<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        let usual = |name| if name == "sasl.mechanisms" { "sasl.mechanism" } else { name };
        let mut all = Properties::default();
        for (name, value) in properties {
            let is_list = BROKER_LISTS.contains(&name);
            all.set(usual(name), if is_list { without_listeners(value) } else { value.to_owned() });
        }
        let tokens = TokenHandle::for_properties(all.iter()).map_err(refuse)?;
        let protocol = all.get("security.protocol").unwrap_or_default().trim().to_ascii_lowercase();
        match all.get("sasl.mechanism").map(str::trim) {
            _ if !protocol.starts_with("sasl") => {}
            Some(MSK_IAM) => _ = all.set("sasl.mechanism", "OAUTHBEARER"),
            Some("GSSAPI") | None => prepare_kerberos(&mut all)?,
            Some(_) => {}
        }
        #[cfg(feature = "tls")]
        if protocol.ends_with("ssl") {
            read_stores(&mut all)?;
        }
        if cfg!(feature = "tls-vendored") {
            trust_system(&mut all, has_own_certificates());
        }
        TOKEN_PROPERTIES.iter().chain(&STORE_PROPERTIES).for_each(|name| all.remove(name));
        Ok(Self { properties: all, tokens })
    }

    /// Whether it needs tokens, and the properties name no source.
    pub fn lacks_tokens(&self) -> bool {
        let get = |name| self.properties.get(name).unwrap_or_default().trim();
        get("security.protocol").to_ascii_lowercase().starts_with("sasl")
            && get("sasl.mechanism") == "OAUTHBEARER"
            && self.tokens.is_none()
    }

    /// Whether lowmark acts on this property, and keeps it from librdkafka.
    pub(crate) fn takes(name: &str) -> bool {
        TOKEN_PROPERTIES.contains(&name) || STORE_PROPERTIES.contains(&name)
    }
}

/// librdkafka runs a shell command to fill the ticket cache, which both clients read.
fn prepare_kerberos(all: &mut Properties) -> Result<(), Error> {
    const COMMAND: &str = "sasl.kerberos.kinit.cmd";
    if !cfg!(feature = "kerberos") {
        return Err(refuse(
            "sasl.mechanism is GSSAPI or not set, and Kerberos needs the feature `kerberos`",
        ));
    }
    // Its own command also runs without a keytab, and lets the shell expand the `$` that a
    // machine's name has in Active Directory (`sasl.kerberos.kinit.cmd` in rdkafka_conf.c).
    if let (None, Some(keytab)) = (all.get(COMMAND), all.get("sasl.kerberos.keytab")) {
        let principal = all.get("sasl.kerberos.principal").unwrap_or("kafkaclient");
        all.set(COMMAND, kinit_with_keytab("kinit", keytab.trim(), principal.trim()));
    }
    // An instance without brokers only checks the properties, and must not ask the KDC.
    if all.get(COMMAND).is_none() || BROKER_LISTS.iter().all(|name| all.get(name).is_none()) {
        all.set("sasl.kerberos.min.time.before.relogin", 0);
    }
    Ok(())
}

pub(crate) fn kinit_with_keytab(program: &str, keytab: &str, principal: &str) -> String {
    let [program, keytab, principal] = [program, keytab, principal].map(quote);
    format!("{program} -k -t {keytab} {principal}")
}

/// One word of a shell command.
pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(feature = "tls")]
fn read_stores(all: &mut Properties) -> Result<(), Error> {
    use lowmark_login::stores;

    let given = all.clone();
    let get = |name| given.get(name).map(str::trim_ascii_start).filter(|it| !it.is_empty());
    if let Some(path) = get("ssl.truststore.location") {
        let trusted = stores::read_trust_store(path, get("ssl.truststore.password"));
        let pem = trusted.and_then(|it| stores::to_pem(&it));
        let pem = pem.map_err(|why| refuse(format!("ssl.truststore.location {why}")))?;
        all.set("ssl.ca.pem", pem + get("ssl.ca.pem").unwrap_or_default());
    }
    if let Some(path) = get("ssl.keystore.location") {
        let own =
            stores::read_key_store(path, get("ssl.keystore.password"), get("ssl.key.password"));
        let pem = own.and_then(|it| Ok((stores::to_pem(&it.chain)?, it.key_to_pem()?)));
        let (chain, key) = pem.map_err(|why| refuse(format!("ssl.keystore.location {why}")))?;
        all.set("ssl.certificate.pem", chain).set("ssl.key.pem", key);
        // The key store takes their place, as it does in librdkafka.
        all.remove("ssl.certificate.location");
        all.remove("ssl.key.location");
    }
    Ok(())
}

/// An OpenSSL that was built from source looks for certificates only in `/usr/local/ssl`. librdkafka
/// probes the system's places by itself only if its own build has linked that OpenSSL
/// (`WITH_STATIC_LIB_libcrypto` in rdkafka_ssl.c). The probe replaces OpenSSL's own places.
fn trust_system(all: &mut Properties, has_own_certificates: bool) {
    let has_store = ["ssl.ca.location", "ssl.ca.pem"].iter().any(|name| all.get(name).is_some());
    if !has_store && !has_own_certificates {
        all.set("ssl.ca.location", "probe");
    }
}

/// Whether OpenSSL has been given certificates, by its variables or in its own directory.
fn has_own_certificates() -> bool {
    ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| env::var_os(name).is_some())
        || fs::exists("/usr/local/ssl/cert.pem").unwrap_or(false)
        || fs::read_dir("/usr/local/ssl/certs").is_ok_and(|mut files| files.next().is_some())
}

/// Java's client drops the listener's name from `NAME://host:port`. librdkafka takes it for a
/// protocol, and ignores the broker if it is another (`rd_kafka_broker_name_parse` in rdkafka_broker.c).
fn without_listeners(brokers: &str) -> String {
    let addresses = brokers.split([',', ' ']).map(|it| it.split_once("://").map_or(it, |it| it.1));
    Vec::from_iter(addresses).join(",")
}

fn refuse(why: impl ToString) -> Error {
    Error::new(Cause::Config, why.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_certificates_are_probed_unless_others_are_given() {
        let location = |name, has_own_certificates| {
            let mut all = Properties::default();
            trust_system(all.set(name, "…"), has_own_certificates);
            all.get("ssl.ca.location").map(str::to_owned)
        };
        assert_eq!(location("client.id", false).unwrap(), "probe");
        assert_eq!(location("client.id", true), None);
        assert_eq!(location("ssl.ca.pem", false), None);
    }
}
