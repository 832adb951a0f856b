//! Apache Kafka with a listener for each kind of login.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Kafka, KafkaOptions, free_port};

const PASSWORD: &str = "right-horse-battery";

/// The broker, its ports, and the PEM files of its certificate and of a client's.
#[allow(missing_docs, reason = "the names say it")]
pub struct SecureKafka {
    pub kafka: Kafka,
    pub tls: u16,
    pub mutual: u16,
    /// Over TLS: PLAIN, SCRAM and unsigned OAUTHBEARER tokens.
    pub sasl: u16,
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
        let [tls, mutual, sasl] = [(); 3].map(|()| free_port().unwrap());
        let module = "org.apache.kafka.common.security";
        let kafka = Kafka::start(KafkaOptions {
        listeners: vec![("TLS", "SSL", tls), ("MUTUAL", "SSL", mutual), ("SASL", "SASL_SSL", sasl)],
        properties: format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={broker_store}\n\
             ssl.truststore.type=PEM\nssl.truststore.location={client_cert}\n\
             listener.name.mutual.ssl.client.auth=required\n\
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER\n\
             listener.name.sasl.plain.sasl.jaas.config={module}.plain.PlainLoginModule required user_ann=\"{PASSWORD}\";\n\
             listener.name.sasl.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;\n\
             listener.name.sasl.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;\n\
             listener.name.sasl.oauthbearer.sasl.jaas.config={module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";"
        ),
        format_arguments: [256, 512].map(|bits| format!("--add-scram=SCRAM-SHA-{bits}=[name=ann,password={PASSWORD}]")).into(),
        ..KafkaOptions::default()
    })
    .unwrap();

        Self {
            kafka,
            tls,
            mutual,
            sasl,
            broker_cert,
            client_cert,
            client_key,
            client_store,
            folder,
        }
    }
}

/// Makes a self-signed certificate for 127.0.0.1. Returns its file, its key's, and one with both.
fn certificate(folder: &Path, name: &str) -> [String; 3] {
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
