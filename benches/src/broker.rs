//! The broker that the benchmarks run on, and the ways to reach it.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lowmark_testkit::{Kafka, KafkaOptions, free_port};
use tempfile::TempDir;

use crate::proxy::CountingProxy;

/// The listener that a contender connects to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listener {
    Plaintext,
    Tls,
    /// Plaintext, through the [`CountingProxy`].
    Counted,
}

/// A contender's `bootstrap.servers`, and its other librdkafka properties.
pub(crate) type ConnectionSettings = (String, Vec<(String, String)>);

pub(crate) struct BenchBroker {
    /// The address of the plaintext listener.
    pub(crate) address: String,
    /// `None` for the cluster in `LOWMARK_TEST_BROKERS`, which has only that listener.
    local: Option<LocalBroker>,
}

struct LocalBroker {
    _kafka: Kafka,
    tls_port: u16,
    certificates: TempDir,
    proxy: CountingProxy,
}

impl BenchBroker {
    /// Uses the cluster in `LOWMARK_TEST_BROKERS`, or else starts Apache Kafka.
    ///
    /// The testkit's `SecureKafka` runs without the JVM's optimizing compiler, so its TLS would
    /// limit every contender. This broker therefore has a TLS listener of its own.
    pub(crate) fn start() -> Result<Self> {
        if let Ok(address) = env::var("LOWMARK_TEST_BROKERS") {
            return Ok(Self { address, local: None });
        }
        let (tls_port, counted_port) = (free_port()?, free_port()?);
        let (certificates, proxy) = (self_signed()?, CountingProxy::start(counted_port)?);
        let kafka = Kafka::start(KafkaOptions {
            optimize: true,
            listeners: vec![("TLS", "SSL", tls_port)],
            proxied: vec![("COUNTED".to_owned(), "PLAINTEXT", counted_port, proxy.port)],
            properties: format!(
                "ssl.keystore.type=PEM\nssl.keystore.location={}",
                certificates.path().join("keystore.pem").display()
            ),
            ..KafkaOptions::default()
        })?;
        let address = kafka.address();
        let local = LocalBroker { _kafka: kafka, tls_port, certificates, proxy };
        Ok(Self { address, local: Some(local) })
    }

    /// Returns `None` if the broker has no TLS listener. Without a proxy, `Counted` is plaintext.
    pub(crate) fn settings(&self, listener: Listener) -> Option<ConnectionSettings> {
        match (listener, &self.local) {
            (Listener::Tls, None) => None,
            (Listener::Tls, Some(local)) => {
                let certificate = local.certificates.path().join("certificate.pem");
                let properties = vec![
                    ("security.protocol".to_owned(), "ssl".to_owned()),
                    ("ssl.ca.location".to_owned(), certificate.display().to_string()),
                ];
                Some((format!("127.0.0.1:{}", local.tls_port), properties))
            }
            (Listener::Counted, Some(local)) => {
                Some((format!("127.0.0.1:{}", local.proxy.port), Vec::new()))
            }
            (Listener::Plaintext | Listener::Counted, _) => {
                Some((self.address.clone(), Vec::new()))
            }
        }
    }

    pub(crate) fn proxy(&self) -> Option<&CountingProxy> {
        self.local.as_ref().map(|local| &local.proxy)
    }
}

/// Returns a folder with `certificate.pem` for 127.0.0.1, and `keystore.pem`, which adds its key.
fn self_signed() -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let output = Command::new("openssl")
        .args("req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=broker".split(' '))
        .args("-addext subjectAltName=IP:127.0.0.1 -out certificate.pem -keyout key.pem".split(' '))
        .current_dir(&folder)
        .output()
        .context("the broker's TLS listener needs the openssl command")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read = |name| fs::read(folder.path().join(name));
    let keystore = [read("key.pem")?, read("certificate.pem")?].concat();
    fs::write(folder.path().join("keystore.pem"), keystore)?;
    Ok(folder)
}
