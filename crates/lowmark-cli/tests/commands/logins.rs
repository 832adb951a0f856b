//! `--command-config`, against a broker that wants TLS and logins.

use std::fs;
use std::process::Command;

use lowmark_testkit::{Admin, SecureKafka};

use crate::helpers::*;

const PASSWORD: &str = SecureKafka::PASSWORD;

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn each_kind_of_file_logs_in_and_each_refusal_is_named() {
    let secure = SecureKafka::start();
    let SecureKafka {
        tls, mutual, sasl, broker_cert, client_cert, client_key, client_store, ..
    } = &secure;
    let admin = Admin::new(&secure.kafka.address());
    admin.create_topic("t", 1, &[]).and_then(|()| admin.commit_all("g", "t", 1, 0)).unwrap();
    let [file, p12] = ["client.properties", "client.p12"]
        .map(|name| format!("{}/{name}", secure.folder.path().display()));
    let export = ["pkcs12", "-export", "-in", client_store, "-out", &p12, "-passout", "pass:p12"];
    assert!(Command::new("openssl").args(export).status().unwrap().success());
    let run = |line: &str, port: &u16, text: &str| {
        fs::write(&file, text).unwrap();
        lowmark(&format!("127.0.0.1:{port}"), &format!("{line} --command-config {file}"))
    };

    let inline = |path| fs::read_to_string(path).unwrap().trim().replace('\n', " \\\n  ");
    let trust = format!("ssl.truststore.type=PEM\nssl.truststore.location={broker_cert}\n");
    let ssl = format!("security.protocol=SSL\n{trust}");
    let jaas = |mechanism, module, password| {
        format!(
            "security.protocol=SASL_SSL\n{trust}sasl.mechanism={mechanism}\nsasl.jaas.config=\
             org.apache.kafka.common.security.{module}LoginModule required \\\n  username=\"ann\" password=\"{password}\";"
        )
    };
    for (port, text) in [
        (tls, ssl.clone()),
        (
            tls,
            format!(
                "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.certificates={}",
                inline(broker_cert)
            ),
        ),
        (mutual, format!("{ssl}ssl.keystore.type=PEM\nssl.keystore.location={client_store}")),
        (
            mutual,
            format!(
                "{ssl}ssl.keystore.type=PKCS12\nssl.keystore.location={p12}\nssl.keystore.password=p12\nssl.key.password=p12"
            ),
        ),
        (
            mutual,
            format!(
                "{ssl}ssl.keystore.type=PEM\nssl.keystore.key={}\nssl.keystore.certificate.chain={}",
                inline(client_key),
                inline(client_cert)
            ),
        ),
        (sasl, jaas("PLAIN", "plain.Plain", PASSWORD)),
        (sasl, jaas("SCRAM-SHA-512", "scram.Scram", PASSWORD).replace('\n', "\r\n")),
        (
            sasl,
            format!(
                "security.protocol=sasl_ssl\nssl.ca.location={broker_cert}\nsasl.mechanisms=SCRAM-SHA-256\n\
                 sasl.username=ann\nsasl.password={PASSWORD}"
            ),
        ),
    ] {
        assert_eq!(run("groups --list", port, &text).expect(0, "").out, "g\n");
    }

    let legacy = Command::new("openssl").args(export).arg("-legacy").status();
    assert!(legacy.unwrap().success());
    let text = format!("{ssl}ssl.keystore.location={p12}\nssl.keystore.password=p12");
    assert_eq!(run("groups --list", mutual, &text).expect(0, "").out, "g\n");

    // The timeout is an hour, so the refusal is what ends each wait.
    let wrong = jaas("SCRAM-SHA-256", "scram.Scram", "hunter2");
    for (line, port, text, error_text) in [
        ("lag", sasl, &*wrong, "Authentication failed"),
        ("exporter --listen 127.0.0.1:0", sasl, &wrong, "Authentication failed"),
        ("lag", tls, "security.protocol=SSL", "certificate verify failed"),
        ("lag", tls, "", "security.protocol"),
    ] {
        let output = run(&format!("{line} --timeout 3600000"), port, text).expect(1, error_text);
        assert!(!output.err.contains("hunter2"), "{output:?}");
    }
}
