//! OIDC, with Kafka's own validator.

use std::time::SystemTime;

use lowmark::{Builder, DeadLetter, End, Failure, Record};
use lowmark_testkit::{until, until_eq};
use tokio::runtime::Runtime;

use crate::client::Client;
use crate::cluster::CLUSTER;
use crate::issuer::{self, Issuer, SECRET};
use crate::stores::PASSWORD;

const MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";

fn bearer() -> String {
    format!(
        "security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\n{}",
        CLUSTER.stores.trust("trust.p12")
    )
}

/// The system's certificates serve for the token endpoint.
fn confluent(port: u16, issuer: &Issuer, secret: &str) -> Client {
    let file = format!(
        "\u{feff}# Confluent Cloud
{}sasl.oauthbearer.token.endpoint.url={}
sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler
sasl.jaas.config= \\
  {MODULE} \\
    clientId='billing' \\
    scope='api://kafka/.default read' \\
    clientSecret='{secret}' \\
    extension_logicalCluster='lkc-1' \\
    extension_identityPoolId='pool-a,pool-b';
client.dns.lookup=use_all_dns_ips
session.timeout.ms=45000
acks=all
",
        bearer(),
        issuer.url
    );
    let client = Client::new(port, "");
    let file = format!("{file}bootstrap.servers=127.0.0.1:{port}");
    client.file("client.properties", file.replace('\n', "\r\n"));
    client.with("SSL_CERT_FILE", &CLUSTER.server_cert)
}

#[test]
fn confluent_clouds_file() {
    let issuer = Issuer::start(3600);
    confluent(CLUSTER.oidc, &issuer, SECRET).uses_every_client();
    // All the clients of each of the three commands share a token.
    let form = "grant_type=client_credentials&scope=api%3A%2F%2Fkafka%2F.default+read";
    assert_eq!(issuer.state.lock().forms, [form; 3]);

    confluent(CLUSTER.recording, &issuer, SECRET).reads();
    let mut extensions = CLUSTER.recorded("extension");
    extensions.sort();
    let pools = extensions.iter().filter(|it| *it == "identityPoolId=pool-a,pool-b").count();
    assert!(
        pools >= 2 && extensions[pools..] == vec!["logicalCluster=lkc-1"; pools],
        "{extensions:?}"
    );
}

#[test]
fn the_demo_logs_in() {
    confluent(CLUSTER.oidc, &Issuer::start(3600), SECRET).expect(
        "demo --format json",
        0,
        "lowmark",
    );
}

#[test]
fn strimzis_file() {
    let issuer = Issuer::start(3600);
    let file = format!(
        r#"{}sasl.login.callback.handler.class=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler
sasl.jaas.config={MODULE} \
  oauth.token.endpoint.uri="{}" oauth.client.id="billing" oauth.client.secret="{SECRET}" \
  oauth.audience="kafka" oauth.ssl.truststore.location="{}" \
  oauth.ssl.truststore.password="{PASSWORD}" oauth.ssl.truststore.type="PKCS12" ;"#,
        bearer(),
        issuer.url,
        CLUSTER.stores.path("trust.p12"),
    );
    Client::new(CLUSTER.oidc, &file).reads();
    assert_eq!(issuer.state.lock().forms, ["grant_type=client_credentials&audience=kafka"]);
}

#[test]
fn librdkafkas_names_and_a_token_in_a_file() {
    let (bearer, url, ca) = (bearer(), Issuer::start(3600).url, &CLUSTER.server_cert);
    let file = format!(
        "{bearer}sasl.oauthbearer.method=OIDC\nsasl.oauthbearer.token.endpoint.url={url}\n\
         sasl.oauthbearer.client.id=billing\nsasl.oauthbearer.client.secret={SECRET}\nhttps.ca.location={ca}"
    );
    Client::new(CLUSTER.oidc, &file).reads();

    let client = Client::new(
        CLUSTER.oidc,
        &format!("{bearer}sasl.oauthbearer.token.endpoint.url=file:token"),
    );
    let (token, _) = issuer::token(3600);
    client.file("token", format!("\u{feff}{token}\r\n"));
    client.reads();
    client.file("token", format!("{}.AAAA", token.rsplit_once('.').unwrap().0));
    client.is_refused("invalid_token");
}

#[test]
fn a_login_that_cannot_work_says_why() {
    let (bearer, issuer) = (bearer(), Issuer::start(3600));
    confluent(CLUSTER.oidc, &issuer, "wrong-horse").is_refused("401 Unauthorized (invalid_client)");
    let url = format!("sasl.oauthbearer.token.endpoint.url={}", issuer.url);
    for (more, cause) in [
        (String::new(), "needs sasl.oauthbearer.token.endpoint.url"),
        (format!("{url}\nsasl.oauthbearer.method=default"), "method must be oidc"),
        (url.clone(), "sasl.oauthbearer.client.id is needed"),
        (
            format!("{url}\nsasl.oauthbearer.assertion.file=a"),
            "assertion.file asks for another login",
        ),
    ] {
        Client::new(CLUSTER.oidc, &format!("{bearer}{more}")).is_refused(cause);
    }
    let file = format!(
        "{bearer}{url}\nsasl.jaas.config={MODULE} clientId=billing clientSecret=\"{SECRET}\";"
    );
    Client::new(CLUSTER.oidc, &file).expect(
        "groups --list --timeout 3000",
        1,
        "certificate verify failed",
    );
}

/// The broker ends each session with its token.
#[test]
fn tokens_are_renewed_and_an_outage_of_their_endpoint_is_waited_out() {
    let (issuer, runtime) = (Issuer::start(3), Runtime::new().unwrap());
    let (brokers, trust) =
        (format!("127.0.0.1:{}", CLUSTER.oidc), CLUSTER.stores.path("trust.jks"));
    let jaas = format!(
        "{MODULE} clientId=billing clientSecret=\"{SECRET}\" ssl.truststore.location=\"{trust}\";"
    );
    let login = [
        ("security.protocol", "SASL_SSL"),
        ("ssl.truststore.location", &trust),
        ("sasl.mechanism", "OAUTHBEARER"),
        ("sasl.oauthbearer.token.endpoint.url", &issuer.url),
        (
            "sasl.login.callback.handler.class",
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler",
        ),
        ("sasl.jaas.config", &jaas),
    ];
    let client =
        Client::new(CLUSTER.oidc, &login.map(|(name, value)| format!("{name}={value}")).join("\n"));
    let names = [("bootstrap.servers", &*brokers), ("group.id", &client.name)];
    let builder = Builder::from_properties(login.into_iter().chain(names)).unwrap();
    let consumer = builder.topic(&client.name).build().unwrap();
    let control = consumer.control();
    let has_problem = |text| control.status().problems.iter().any(|it| it.contains(text));
    let set_down = |is_down| issuer.state.lock().is_down = is_down;

    set_down(true);
    let run = runtime.spawn(consumer.run(async |_: Record| Ok(())));
    until(|| has_problem("the token endpoint: it answers 503"));
    set_down(false);
    until_eq(|| client.committed(), Some(1));
    let cluster = lowmark_lag::Cluster::builder("")
        .properties_file(client.home.path().join("client.properties"));
    let cluster = cluster.unwrap().build().unwrap();
    let lag = || {
        runtime
            .block_on(cluster.group(&client.name))
            .map(|it| it.totals().lag)
            .map_err(|it| it.to_string())
    };

    let issued = issuer.state.lock().forms.len();
    until(|| issuer.state.lock().forms.len() >= issued + 3);
    client.write();
    until_eq(lag, Ok(Some(0)));
    assert_eq!(client.committed(), Some(2));

    set_down(true);
    until(|| issuer.state.lock().last_end < Some(SystemTime::now()));
    client.write();
    until(|| {
        has_problem("it answers 503") && lag().is_err_and(|why| why.contains("it answers 503"))
    });
    assert_eq!(client.committed(), Some(2));
    set_down(false);
    until_eq(lag, Ok(Some(0)));
    assert_eq!(client.committed(), Some(3));
    until_eq(|| control.status().problems, [""; 0]);
    control.shutdown();
    runtime.block_on(run).unwrap().unwrap();
}

#[test]
fn dead_letters_may_have_another_login_than_their_consumer() {
    let (issuer, client, stores) = (Issuer::start(3600), Client::new(0, ""), &CLUSTER.stores);
    let topic = format!("{}.dead", client.name);
    CLUSTER.admin.create_topic(&topic, 1, &[]).unwrap();
    let letters = DeadLetter::topic(&topic)
        .set("bootstrap.servers", format!("127.0.0.1:{}", CLUSTER.oidc))
        .set("security.protocol", "sasl_ssl")
        .set("sasl.mechanism", "OAUTHBEARER")
        .set("sasl.oauthbearer.token.endpoint.url", &issuer.url)
        .set("sasl.oauthbearer.client.id", "billing")
        .set("sasl.oauthbearer.client.secret", SECRET)
        .set("https.ca.location", &CLUSTER.server_cert);
    let builder = Builder::from_properties([
        ("bootstrap.servers", &*format!("127.0.0.1:{}", CLUSTER.mutual)),
        ("group.id", &client.name),
        ("security.protocol", "SSL"),
        ("ssl.protocol", "TLS"),
        ("ssl.keystore.type", "PKCS12"),
        ("ssl.keystore.location", &stores.path("client.p12")),
        ("ssl.keystore.password", PASSWORD),
        ("ssl.truststore.type", "JKS"),
        ("ssl.truststore.location", &stores.path("trust.jks")),
        ("ssl.truststore.password", PASSWORD),
        ("client.dns.lookup", "use_all_dns_ips"),
        ("acks", "all"),
    ]);
    let builder = builder.unwrap().topic(&client.name).dead_letter(letters).until(End::AtStart);
    let run = builder.build().unwrap().run(async |_: Record| Err(Failure::permanent("bad")));
    Runtime::new().unwrap().block_on(run).unwrap();
    assert_eq!(CLUSTER.admin.read(&topic, 0).unwrap().len(), 1);
    assert_eq!(issuer.state.lock().forms.len(), 1);
}
