//! Stores that Java's keytool has made.

use std::fs;
use std::path::Path;
use std::process::Command;

use lowmark_testkit::certificate;

use crate::client::Client;
use crate::cluster::CLUSTER;

pub(crate) const PASSWORD: &str = "store-horse";
const KEY_PASSWORD: &str = "key-horse";

/// The files are `trust` and `client`, each with the endings `jks` and `p12`, and `old.p12`.
pub(crate) struct Stores {
    folder: String,
    /// The root certificate, which has signed the issuer of the client's.
    pub(crate) authority: String,
}

impl Stores {
    pub(crate) fn make(folder: &Path, server_cert: &str) -> Self {
        let run = |program: &str, line: &str| {
            let output = Command::new(program).args(line.split(' ')).current_dir(folder).output();
            assert!(output.as_ref().unwrap().status.success(), "{line}: {output:?}");
        };
        let keytool = |line: &str| {
            run(
                "keytool",
                &format!("-J-XX:TieredStopAtLevel=1 {line} -noprompt -storepass {PASSWORD}"),
            );
        };
        let [authority, ..] = certificate(folder, "root");
        for (name, issuer) in [("issuer", "root"), ("client", "issuer")] {
            let new = "req -x509 -newkey rsa:2048 -nodes -days 2";
            let files =
                format!("-out {name}.crt -keyout {name}.key -CA {issuer}.crt -CAkey {issuer}.key");
            run("openssl", &format!("{new} -subj /CN={name} {files}"));
        }
        let files = "-in client.crt -inkey client.key -certfile issuer.crt -out source.p12";
        run("openssl", &format!("pkcs12 -export {files} -passout pass:{PASSWORD}"));
        // The broker's certificate is not the only one.
        keytool(&format!(
            "-importcert -alias a -file {authority} -keystore trust.jks -storetype JKS"
        ));
        keytool(&format!("-importcert -alias b -file {server_cert} -keystore trust.jks"));
        let own_password = format!("JKS -srcalias 1 -destkeypass {KEY_PASSWORD}");
        for (from, to, kind) in [
            ("trust.jks", "trust.p12", "PKCS12"),
            ("source.p12", "client.p12", "PKCS12"),
            ("source.p12", "client.jks", &own_password),
            ("source.p12", "old.p12", "PKCS12 -J-Dkeystore.pkcs12.legacy"),
        ] {
            let from = format!("-srckeystore {from} -srcstorepass {PASSWORD}");
            keytool(&format!("-importkeystore {from} -destkeystore {to} -deststoretype {kind}"));
        }
        Self { folder: folder.display().to_string(), authority }
    }

    pub(crate) fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// The lines with which a client trusts the broker.
    pub(crate) fn trust(&self, name: &str) -> String {
        format!("ssl.truststore.location={}\nssl.truststore.password={PASSWORD}\n", self.path(name))
    }
}

fn client(trust: &str, key: &str, more: &str) -> Client {
    let (trust, key) = (CLUSTER.stores.trust(trust), CLUSTER.stores.path(key));
    let stores = format!("{trust}ssl.keystore.location={key}\nssl.keystore.password={PASSWORD}");
    Client::new(CLUSTER.mutual, &format!("security.protocol=SSL\n{stores}\n{more}"))
}

#[test]
fn aivens_file_with_a_pkcs12_key_store_and_a_jks_trust_store() {
    let more = format!(
        "ssl.protocol=TLS\nssl.keystore.type=PKCS12\nssl.key.password={PASSWORD}\nssl.truststore.type=JKS"
    );
    client("trust.jks", "client.p12", &more).uses_every_client();
}

#[test]
fn strimzis_file_with_two_pkcs12_stores() {
    client("trust.p12", "client.p12", "ssl.truststore.type=PKCS12\nssl.keystore.type=PKCS12")
        .reads();
}

#[test]
fn a_stores_content_tells_its_type() {
    client("trust.p12", "client.jks", &format!("ssl.key.password={KEY_PASSWORD}")).reads();
    client("trust.jks", "old.p12", "ssl.truststore.password=").reads();
    let pem = fs::read_to_string(&CLUSTER.server_cert).unwrap().replace('\n', "\r\n");
    fs::write(CLUSTER.stores.path("saved.pem"), format!("\u{feff}{pem}")).unwrap();
    client("saved.pem", "client.p12", "").reads();
}

#[test]
fn the_systems_certificates_are_trusted_without_a_store() {
    let client = client("trust.jks", "client.p12", "ssl.truststore.location=");
    client.expect("groups --list", 1, "certificate verify failed");
    client.with("SSL_CERT_FILE", &CLUSTER.server_cert).reads();
}

#[test]
fn a_store_that_cannot_be_used_is_named_with_the_cause() {
    let whole = fs::read(CLUSTER.stores.path("trust.jks")).unwrap();
    fs::write(CLUSTER.stores.path("cut.jks"), &whole[..whole.len() / 2]).unwrap();
    fs::write(CLUSTER.stores.path("empty"), "").unwrap();
    for (trust, key, more, cause) in [
        (
            "trust.jks",
            "client.p12",
            "ssl.truststore.password=horse",
            "trust.jks\": its password is wrong",
        ),
        (
            "trust.p12",
            "client.p12",
            "ssl.truststore.password=",
            "trust.p12\": its password is wrong or missing",
        ),
        (
            "trust.jks",
            "client.p12",
            "ssl.keystore.password=horse",
            "client.p12\": its password is wrong",
        ),
        ("trust.jks", "client.p12", "ssl.keystore.password=horse\\u0000s", "has a NUL"),
        ("trust.jks", "client.jks", "", "set ssl.key.password"),
        ("trust.jks", "trust.jks", "", "no private key"),
        ("cut.jks", "client.p12", "", "cut.jks\": it is damaged"),
        ("empty", "client.p12", "", "not JKS, PKCS12 or PEM"),
        ("absent", "client.p12", "", "absent\": No such file"),
    ] {
        client(trust, key, more).is_refused(cause);
    }
}
