use super::*;

const SCRAM: &str = r#"# From the platform team
bootstrap.servers=elsewhere:9092
key.deserializer=org.apache.kafka.common.serialization.StringDeserializer
security.protocol=SASL_SSL
sasl.mechanism=SCRAM-SHA-512
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
    username="ann" \
    password="pä ss=\\"w;rd username=x";
ssl.truststore.type=PEM
ssl.truststore.location=/etc/ca.pem
ssl.enabled.protocols=TLSv1.2,TLSv1.3
ssl.endpoint.identification.algorithm=
"#;

fn translated(text: impl AsRef<[u8]>) -> Vec<String> {
    translate(text.as_ref())
        .unwrap()
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect()
}

#[test]
fn javas_names_become_librdkafkas() {
    let expected = [
        "sasl.mechanism=SCRAM-SHA-512",
        "sasl.password=pä ss=\"w;rd username=x",
        "sasl.username=ann",
        "security.protocol=SASL_SSL",
        "ssl.ca.location=/etc/ca.pem",
        "ssl.endpoint.identification.algorithm=none",
    ];
    assert_eq!(translated(SCRAM), expected);
}

#[test]
fn a_file_as_people_save_it_reads_the_same() {
    let utf16 = format!("\u{feff}{SCRAM}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        SCRAM.replace('\n', "\r\n").into_bytes(),
        format!(
            "\u{feff}{}",
            SCRAM.split_once("security").map(|(_, rest)| format!("security{rest}")).unwrap()
        )
        .into(),
        SCRAM.replace("\nssl.", " \t\n\n  ssl.").replace("protocol=", "protocol : ").into(),
        SCRAM.trim_end().into(),
        utf16,
    ] {
        assert_eq!(translated(saved), translated(SCRAM));
    }
}

#[test]
fn librdkafkas_names_pass() {
    let lines = [
        "sasl.mechanism=PLAIN",
        "sasl.password=x",
        "sasl.username=ann",
        "security.protocol=sasl_ssl",
        "ssl.ca.location=ca",
    ];
    assert_eq!(
        translated(lines.join("\n").replace("mechanism", "mechanisms") + "\ngroup.id=g"),
        lines
    );
}

#[test]
fn pem_on_continued_lines_gets_its_lines_back() {
    let text = format!(
        "ssl.keystore.key=-----BEGIN PRIVATE KEY----- \\\n {} \\\n  BB== \\\n-----END PRIVATE KEY-----",
        "A".repeat(64)
    );
    let pem = format!(
        "ssl.key.pem=-----BEGIN PRIVATE KEY-----\n{}\nBB==\n-----END PRIVATE KEY-----\n",
        "A".repeat(64)
    );
    assert_eq!(translated(text), [pem]);
}

#[test]
fn settings_that_the_protocol_does_not_use_do_no_harm() {
    let text = "security.protocol=PLAINTEXT\nsasl.mechanism=GSSAPI\nssl.truststore.location=a.jks";
    assert_eq!(translated(text), ["security.protocol=PLAINTEXT"]);
}

#[test]
fn what_cannot_be_used_says_what_to_do_and_no_secret() {
    let jks = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&jks, [0xfe, 0xed, 0xfe, 0xed, 0]).unwrap();
    let sasl = "security.protocol=SASL_SSL\n";
    for (text, advice) in [
        (
            "ssl.truststore.location=a.jks\nssl.truststore.password=hunter2".to_owned(),
            "keytool -list -rfc",
        ),
        (format!("ssl.keystore.location={}", jks.path().display()), "keytool -importkeystore"),
        (format!("{sasl}sasl.mechanism=AWS_MSK_IAM"), "use PLAIN, SCRAM"),
        (sasl.to_owned(), "Kerberos"),
        (
            format!(
                "{sasl}sasl.mechanism=PLAIN\nsasl.jaas.config=M required username=\"a\"\npassword=\"hunter2\";"
            ),
            "has no password",
        ),
        ("ssl.keystore.key=-----BEGIN PRIVATE KEY-----\nhunter2\n".to_owned(), "not whole PEM"),
        ("a=b\nsasl.password=\\users-hunter2".to_owned(), "line 2"),
        ("config.providers=env".to_owned(), "write the values"),
    ] {
        let message = translate(text.as_bytes()).unwrap_err();
        assert!(message.contains(advice) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_file_without_an_end_is_refused() {
    let message = read(Path::new("/dev/zero"), &mut Properties::default()).unwrap_err();
    assert!(message.contains("over 1 MiB"), "{message}");
}

#[test]
fn tuning_that_only_java_accepts_is_left_out() {
    let file = "reconnect.backoff.ms=5000\nconnections.max.idle.ms=-1\nsocket.connection.setup.timeout.ms=500";
    assert_eq!(super::translate(file.as_bytes()), Ok(super::JavaSettings::new()));
}

#[test]
fn a_brokers_settings_are_ignored() {
    let more = "ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN\nbroker.id=1\n\
        security.inter.broker.protocol=SSL\nsocket.request.max.bytes=1";
    assert_eq!(translated(format!("{SCRAM}{more}")), translated(SCRAM));
}

#[test]
fn a_jaas_comment_is_a_comment() {
    let jaas = r#"sasl.jaas.config=M required /* username=old */ username=ann password="a/*b*/c//" \
        /* password="old" */; // password="older""#;
    assert_eq!(translated(jaas), ["sasl.password=a/*b*/c//", "sasl.username=ann"]);
}
