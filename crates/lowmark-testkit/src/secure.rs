//! Apache Kafka with a listener for each kind of login.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Kafka, KafkaOptions, Link, free_port};

const PASSWORD: &str = "right-horse-battery";

/// The broker, its ports, and the PEM files of its certificate and of a client's.
#[allow(missing_docs, reason = "the names say it")]
pub struct SecureKafka {
    pub kafka: Kafka,
    pub tls: u16,
    pub mutual: u16,
    /// Over TLS: PLAIN, SCRAM and unsigned OAUTHBEARER tokens.
    pub sasl: u16,
    /// The way to a listener with the same mechanisms and no TLS, whose logins last for a second.
    pub short_sessions: Link,
    pub broker_cert: String,
    pub client_cert: String,
    pub client_key: String,
    pub client_store: String,
    pub folder: TempDir,
}

impl SecureKafka {
    /// That of the user `ann`.
    pub const PASSWORD: &str = PASSWORD;

    /// Starts it, and waits until it serves.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [broker_cert, _, broker_store] = certificate(folder.path(), "broker");
        let [client_cert, client_key, client_store] = certificate(folder.path(), "client");
        let [tls, mutual, sasl, short] = [(); 4].map(|()| free_port().unwrap());
        let mut short_sessions = Link::new().unwrap();
        let proxy = short_sessions.add(short).unwrap();
        let properties = [
            tls_properties(&broker_store, &client_cert),
            sasl_properties("sasl"),
            sasl_properties("short"),
            "listener.name.mutual.ssl.client.auth=required\n".to_owned(),
            "listener.name.sasl.ssl.client.auth=requested\n".to_owned(),
            "listener.name.short.connections.max.reauth.ms=1000\n".to_owned(),
        ];
        let listeners =
            vec![("TLS", "SSL", tls), ("MUTUAL", "SSL", mutual), ("SASL", "SASL_SSL", sasl)];
        let kafka = Kafka::start(KafkaOptions {
            listeners,
            proxied: vec![("SHORT".to_owned(), "SASL_PLAINTEXT", short, proxy)],
            properties: properties.concat(),
            format_arguments: scram_credentials(),
            ..KafkaOptions::default()
        })
        .unwrap();

        Self {
            kafka,
            tls,
            mutual,
            sasl,
            short_sessions,
            broker_cert,
            client_cert,
            client_key,
            client_store,
            folder,
        }
    }

    /// Makes a certificate that the broker does not trust. Returns its file, and its key's.
    pub fn untrusted_certificate(&self) -> [String; 2] {
        let [cert, key, _] = certificate(self.folder.path(), "untrusted");
        [cert, key]
    }

    /// Replaces the client's certificate and key in their files, and restarts the broker, which
    /// then trusts only the new certificate.
    pub fn renew_client_certificate(&mut self) {
        self.kafka.kill();
        certificate(self.folder.path(), "client");
        self.kafka.restart().unwrap();
    }
}

/// The broker's properties for its own key and certificate, and the client certificate it trusts.
pub(crate) fn tls_properties(broker_store: &str, client_cert: &str) -> String {
    format!(
        "ssl.keystore.type=PEM\nssl.keystore.location={broker_store}\n\
         ssl.truststore.type=PEM\nssl.truststore.location={client_cert}\n"
    )
}

/// The broker's properties for a listener that takes every mechanism.
pub(crate) fn sasl_properties(listener: &str) -> String {
    let module = |mechanism: &str, module: &str| {
        format!(
            "listener.name.{listener}.{mechanism}.sasl.jaas.config=\
             org.apache.kafka.common.security.{module};\n"
        )
    };
    let oauth = "oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=broker";
    [
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER\n".to_owned(),
        module("plain", &format!("plain.PlainLoginModule required user_ann=\"{PASSWORD}\"")),
        module("scram-sha-256", "scram.ScramLoginModule required"),
        module("scram-sha-512", "scram.ScramLoginModule required"),
        module("oauthbearer", oauth),
    ]
    .concat()
}

/// The arguments that format a broker's storage with the SCRAM credentials of `ann`.
pub(crate) fn scram_credentials() -> Vec<String> {
    let add = |bits| format!("--add-scram=SCRAM-SHA-{bits}=[name=ann,password={PASSWORD}]");
    [256, 512].map(add).into()
}

/// Makes a self-signed certificate for 127.0.0.1. Returns its file, its key's, and one with both.
pub fn certificate(folder: &Path, name: &str) -> [String; 3] {
    let [cert, key, both] =
        ["crt", "key", "pem"].map(|end| format!("{}/{name}.{end}", folder.display()));
    let made = Command::new("openssl")
        .args([
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "2",
            "-subj",
            &format!("/CN={name}"),
        ])
        .args(["-addext", "subjectAltName=IP:127.0.0.1", "-out", &cert, "-keyout", &key])
        .output()
        .expect("these tests need the openssl command");
    assert!(made.status.success(), "{made:?}");
    fs::write(&both, [fs::read(&key).unwrap(), fs::read(&cert).unwrap()].concat()).unwrap();
    [cert, key, both]
}
