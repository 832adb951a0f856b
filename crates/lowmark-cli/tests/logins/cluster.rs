//! One broker with a listener for each login, which all the tests share.

use std::fs;
use std::sync::LazyLock;

use lowmark_testkit::{Admin, Kafka, KafkaOptions, Kdc, certificate, free_port};
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use tempfile::TempDir;

use crate::issuer;
use crate::stores::Stores;

pub(crate) const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/logins");

pub(crate) static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);

pub(crate) struct Cluster {
    pub(crate) admin: Admin,
    /// Its listeners' ports. This one asks for a client's certificate.
    pub(crate) mutual: u16,
    /// Kafka's own validator checks a token's signature, issuer, audience and end.
    pub(crate) oidc: u16,
    /// It takes any token, and records it.
    pub(crate) recording: u16,
    /// A login lasts for two seconds.
    pub(crate) kerberos: u16,
    /// The certificate of the broker and the token endpoint, and a file with its key too.
    pub(crate) server_cert: String,
    pub(crate) server_pem: String,
    pub(crate) signing_key: PKey<Private>,
    pub(crate) stores: Stores,
    pub(crate) kdc: Kdc,
    recorded: String,
    _kafka: Kafka,
    _folder: TempDir,
}

impl Cluster {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [keys, recorded] =
            ["keys.json", "logins"].map(|it| format!("{}/{it}", folder.path().display()));
        let [server_cert, _, server_pem] = certificate(folder.path(), "broker");
        let stores = Stores::make(folder.path(), &server_cert);
        let signing_key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
        fs::write(&keys, issuer::key_set(&signing_key)).unwrap();
        let kdc = Kdc::start().unwrap();
        let keytab = kdc.add("broker/127.0.0.1", 3600).unwrap();
        let [mutual, oidc, recording, kerberos] = [(); 4].map(|()| free_port().unwrap());
        let (oauth, authority) =
            ("org.apache.kafka.common.security.oauthbearer", &stores.authority);
        let properties = format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={server_pem}
            ssl.truststore.type=PEM\nssl.truststore.location={authority}
            listener.name.mutual.ssl.client.auth=required
            sasl.enabled.mechanisms=OAUTHBEARER
            connections.max.reauth.ms=3600000
            sasl.oauthbearer.jwks.endpoint.url=file:{keys}
            sasl.oauthbearer.expected.audience=kafka
            sasl.oauthbearer.expected.issuer=tests
            sasl.oauthbearer.clock.skew.seconds=0
            listener.name.oidc.oauthbearer.sasl.jaas.config={oauth}.OAuthBearerLoginModule required;
            listener.name.oidc.oauthbearer.sasl.server.callback.handler.class={oauth}.OAuthBearerValidatorCallbackHandler
            listener.name.recording.oauthbearer.sasl.jaas.config={oauth}.OAuthBearerLoginModule required;
            listener.name.recording.oauthbearer.sasl.server.callback.handler.class=RecordingValidator
            sasl.kerberos.service.name=broker
            listener.name.kerberos.sasl.enabled.mechanisms=GSSAPI
            listener.name.kerberos.connections.max.reauth.ms=2000
            listener.name.kerberos.gssapi.sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule \
              required useKeyTab=true storeKey=true isInitiator=false keyTab=\"{keytab}\" \
              principal=\"broker/127.0.0.1@LOWMARK.TEST\";"
        );
        let kafka = Kafka::start(KafkaOptions {
            listeners: vec![
                ("MUTUAL", "SSL", mutual),
                ("OIDC", "SASL_SSL", oidc),
                ("RECORDING", "SASL_SSL", recording),
                ("KERBEROS", "SASL_PLAINTEXT", kerberos),
            ],
            properties,
            java_options: vec![
                format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=file:{keys}"),
                format!("-Djava.security.krb5.conf={}", kdc.config()),
                format!("-Drecorded.logins={recorded}"),
            ],
            plugins: vec![format!("{HERE}/RecordingValidator.java").into()],
            ..KafkaOptions::default()
        })
        .unwrap();
        Self {
            admin: Admin::new(&kafka.address()),
            mutual,
            oidc,
            recording,
            kerberos,
            server_cert,
            server_pem,
            signing_key,
            stores,
            kdc,
            recorded,
            _kafka: kafka,
            _folder: folder,
        }
    }

    /// Each `token` or `extension` that the recording listener has got.
    pub(crate) fn recorded(&self, kind: &str) -> Vec<String> {
        let lines = fs::read_to_string(&self.recorded).unwrap();
        lines.lines().filter_map(|line| Some(line.strip_prefix(kind)?.trim().to_owned())).collect()
    }
}
