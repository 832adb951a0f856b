use super::*;

const SCRAM: &str = r#"# From the platform team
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
    translate(text.as_ref(), "")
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
fn each_vendors_login_becomes_properties() {
    let oauth = "sasl.mechanism=OAUTHBEARER\nsasl.login.callback.handler.class=";
    for (text, expected) in [
        (
            format!(
                "{oauth}org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler\n\
                 sasl.jaas.config=M required clientId='a' extension_identityPoolId='p1,p2';"
            ),
            &[
                "sasl.mechanism=OAUTHBEARER",
                "sasl.oauthbearer.client.credentials.client.id=a",
                r"sasl.oauthbearer.extensions=identityPoolId=p1\,p2",
            ][..],
        ),
        (
            format!(
                "{oauth}io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler\n\
                 sasl.jaas.config=M required oauth.access.token.location=\"/run/token\";"
            ),
            &["sasl.mechanism=OAUTHBEARER", "sasl.oauthbearer.token.endpoint.url=file:/run/token"],
        ),
        (
            format!(
                "{oauth}software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler\n\
                 sasl.jaas.config=M required awsProfileName=\"ops\" awsDebugCreds=true;"
            ),
            &["sasl.aws.profile=ops", "sasl.mechanism=AWS_MSK_IAM"],
        ),
        (
            "sasl.kerberos.kinit.cmd=/opt/kinit\nsasl.jaas.config=a.Krb5LoginModule required \
             useKeyTab=true storeKey=true keyTab=\"/ann's keytab\" principal=\"PC$@A\";"
                .to_owned(),
            &[
                r"sasl.kerberos.kinit.cmd='/opt/kinit' -k -t '/ann'\''s keytab' 'PC$@A'",
                "sasl.kerberos.principal=PC$@A",
            ],
        ),
    ] {
        assert_eq!(translated(text), expected);
    }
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
    let sasl = "security.protocol=SASL_SSL\n";
    let jaas = |mechanism, options| {
        format!("{sasl}sasl.mechanism={mechanism}\nsasl.jaas.config=M required {options};")
    };
    for (text, advice) in [
        ("ssl.keystore.type=PKCS11".to_owned(), "JKS, PKCS12 or PEM"),
        (format!("{sasl}sasl.jaas.config=M required password=hunter2;"), "set sasl.mechanism"),
        (format!("{sasl}sasl.login.callback.handler.class=com.shop.Tokens"), "names Java code"),
        (
            format!("{sasl}sasl.oauthbearer.jwt.retriever.class=a.JwtBearerJwtRetriever"),
            "Java code",
        ),
        (jaas("OAUTHBEARER", "oauth.refresh.token=hunter2"), "option oauth.refresh.token"),
        (jaas("OAUTHBEARER", r#"clientSecret="hunter2=="#), "quote that is not closed"),
        (jaas("OAUTHBEARER", r#"clientSecret=\\"hunter2==\\""#), "a backslash before one"),
        (jaas("OAUTHBEARER", "oauth.ssl.endpoint.identification.algorithm=''"), "always checks"),
        (jaas("AWS_MSK_IAM", "awsProfile=hunter2"), "option awsProfile,"),
        (jaas("GSSAPI", "useKeyTab=true principal=ann"), "needs keyTab"),
        (jaas("GSSAPI", "principal=ann"), "useTicketCache=true"),
        (jaas("GSSAPI", "useTicketCache=true ticketCache=\"/no/cache\""), "KRB5CCNAME"),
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
        let message = translate(text.as_bytes(), "").unwrap_err();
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
    assert_eq!(super::translate(file.as_bytes(), ""), Ok(super::JavaSettings::new()));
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

#[test]
fn the_rack_and_canonical_names_are_kept() {
    let lines = ["client.dns.lookup=resolve_canonical_bootstrap_servers_only", "client.rack=a"];
    assert_eq!(translated(lines.join("\n")), lines);
    assert_eq!(translated("client.dns.lookup=default"), [""; 0]);
}

/// MSK's guide to SCRAM has the login in such a file.
#[test]
fn a_login_that_the_file_lacks_is_in_the_jaas_file_of_kafka_opts() {
    let jaas = tempfile::NamedTempFile::new().unwrap();
    let options = format!("-Xmx1g -Djava.security.auth.login.config={}", jaas.path().display());
    let password = |file: &str| {
        Ok::<_, String>(translate(file.as_bytes(), &options)?["sasl.password"].clone())
    };
    let file = "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n";
    assert!(password(file).unwrap_err().contains("has no KafkaClient"));
    let text = "KafkaServer { M required username=a password=b; };\r\n\
        KafkaClient {\r\n M required\r\n username=\"ann\"\r\n password=\"p}\";\r\n};";
    std::fs::write(&jaas, text).unwrap();
    assert_eq!(password(file).unwrap(), "p}");
    assert_eq!(password(&format!("{file}sasl.username=ann\nsasl.password=own")).unwrap(), "own");
}
