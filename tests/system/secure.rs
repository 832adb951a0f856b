//! TLS and SASL, against one Apache Kafka with a listener for each.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lowmark::{Builder, Consumer, DeadLetter, Error, ErrorKind, Failure, OAuthToken, Record};
use lowmark_testkit::{Broker, Scenario, SecureKafka, logged, until, until_eq};

use crate::helpers::*;

const PASSWORD: &str = SecureKafka::PASSWORD;

/// An unsigned token, which the broker's built-in validator takes.
fn token(life: Duration) -> OAuthToken {
    let expires = SystemTime::now() + life;
    let claims = format!(
        r#"{{"sub":"ann","exp":{}}}"#,
        expires.duration_since(UNIX_EPOCH).unwrap().as_secs()
    );
    let [header, claims] = [r#"{"alg":"none"}"#, &claims].map(|part| URL_SAFE_NO_PAD.encode(part));
    OAuthToken::new(format!("{header}.{claims}."), "ann", expires).extension("zone", "test")
}

/// Reads the topic's one record, and sends it to the dead-letter topic with the same credentials.
fn consume(
    s: &Scenario,
    port: u16,
    settings: impl FnOnce(Builder) -> Builder,
) -> Result<(), Error> {
    let builder =
        Consumer::builder(format!("127.0.0.1:{port}"), format!("{}{}", s.group, s.next_member()));
    let builder = builder.topic(&s.topic).dead_letter("letters").commit_interval(ms(50));
    let consumer = settings(builder.startup_timeout(ms(20_000))).build()?;
    let control = consumer.control();
    let run = s.runtime().spawn(consumer.run(async |_: Record| Err(Failure::permanent("bad"))));
    until(|| {
        run.is_finished() || control.status().partitions.iter().any(|p| p.committed == Some(1))
    });
    control.shutdown();
    s.runtime().block_on(run).unwrap()
}

#[track_caller]
fn expect(result: Result<(), Error>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn each_kind_of_login_works_and_each_refusal_is_named() {
    let mut secure = SecureKafka::start();
    let broker = Broker::Kafka(secure.kafka.address());
    logins_and_refusals(&secure);
    for scenario in [
        unsigned_tokens_are_made,
        what_librdkafka_tolerates_is_tolerated,
        a_session_is_renewed_on_its_connection,
        a_handshake_that_is_dropped_is_tried_again,
    ] {
        Scenario::run(Broker::Kafka(secure.kafka.address()), |s| scenario(s, &secure));
    }
    Scenario::run(broker, |s| a_renewed_certificate_is_used_to_reconnect(s, &mut secure));
}

fn logins_and_refusals(secure: &SecureKafka) {
    let SecureKafka { kafka, tls, mutual, sasl, broker_cert, client_cert, client_key, .. } = secure;
    let (tls, mutual, sasl) = (*tls, *mutual, *sasl);

    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        s.create(1);
        s.create_topic("letters", 1, &[]);
        s.fill(0, 1);
        s.exempt(0, 0..1);
        let encrypted =
            |b: Builder| b.set("security.protocol", "ssl").set("ssl.ca.location", broker_cert);
        let login = |b, mechanism: &str| {
            encrypted(b).set("security.protocol", "sasl_ssl").set("sasl.mechanism", mechanism)
        };

        consume(s, tls, encrypted).unwrap();
        let wrong_ca = |b| encrypted(b).set("ssl.ca.location", client_cert);
        expect(consume(s, tls, wrong_ca), ErrorKind::Refused, "certificate verify failed");
        expect(
            consume(s, tls, |b| b.startup_timeout(ms(3000))),
            ErrorKind::Unreachable,
            "security.protocol",
        );

        let identified = |b| {
            encrypted(b)
                .set("ssl.certificate.location", client_cert)
                .set("ssl.key.location", client_key)
        };
        consume(s, mutual, identified).unwrap();
        let error = consume(s, mutual, |b| encrypted(b).startup_timeout(ms(5000))).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Refused | ErrorKind::Unreachable), "{error:?}");

        for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
            let with = |password| {
                move |b| {
                    login(b, mechanism).set("sasl.username", "ann").set("sasl.password", password)
                }
            };
            consume(s, sasl, with(PASSWORD)).unwrap();
            expect(
                consume(s, sasl, with("wrong-horse-battery")),
                ErrorKind::Refused,
                "Authentication failed",
            );
        }

        // The first call fails, the second token is short-lived, and the hook waits for the third.
        let (calls, inner) = SharedList::new();
        let source = async move || {
            inner.push(());
            match inner.all().len() {
                1 => Err("the issuer is busy".into()),
                2 => Ok(token(ms(5000))),
                _ => Ok(token(HOUR)),
            }
        };
        let slowly = |b: Builder| {
            b.on_assign({
                let calls = calls.clone();
                async move |_| {
                    tokio::task::block_in_place(|| until(|| calls.all().len() == 3));
                    Ok(())
                }
            })
        };
        consume(s, sasl, |b| slowly(login(b, "OAUTHBEARER")).oauth_token(source)).unwrap();
        let broken = |b| {
            login(b, "OAUTHBEARER")
                .oauth_token(async || Err("no issuer".into()))
                .startup_timeout(ms(1000))
        };
        expect(consume(s, sasl, broken), ErrorKind::Unreachable, "no OAUTHBEARER token: no issuer");

        let with_bom = async || {
            Ok(OAuthToken::new(format!("\u{feff}{PASSWORD}"), "ann", SystemTime::now() + HOUR))
        };
        let garbled = |b| login(b, "OAUTHBEARER").oauth_token(with_bom).startup_timeout(ms(1000));
        expect(consume(s, sasl, garbled), ErrorKind::Unreachable, "not printable ASCII");

        assert_eq!(s.admin.read("letters", 0).unwrap().len(), 6);
        assert_eq!(logged(&["horse-battery"]), [""; 0]);
    });
}

fn with_client_certificate(builder: Builder, secure: &SecureKafka) -> Builder {
    builder
        .set("security.protocol", "ssl")
        .set("ssl.ca.location", &secure.broker_cert)
        .set("ssl.certificate.location", &secure.client_cert)
        .set("ssl.key.location", &secure.client_key)
}

fn with_password(builder: Builder, mechanism: &str) -> Builder {
    builder
        .set("sasl.mechanism", mechanism)
        .set("sasl.username", "ann")
        .set("sasl.password", PASSWORD)
}

fn unsigned_tokens_are_made(s: &Scenario, secure: &SecureKafka) {
    s.create(1);
    s.fill(0, 1);
    s.exempt(0, 0..1);
    let unsigned = |b: Builder| {
        b.set("security.protocol", "sasl_ssl")
            .set("ssl.ca.location", &secure.broker_cert)
            .set("sasl.mechanism", "OAUTHBEARER")
            .set("enable.sasl.oauthbearer.unsecure.jwt", true)
            .set("sasl.oauthbearer.config", "principal=ann scope=read,write extension_zone=test")
    };
    consume(s, secure.sasl, unsigned).unwrap();
}

/// librdkafka drops a value's leading space, and withholds a certificate of an unknown issuer.
fn what_librdkafka_tolerates_is_tolerated(s: &Scenario, secure: &SecureKafka) {
    s.create(1);
    s.fill(0, 1);
    s.exempt(0, 0..1);
    let [cert, key] = secure.untrusted_certificate();
    let login = |builder| {
        with_password(builder, "PLAIN")
            .set("security.protocol", "sasl_ssl")
            .set("sasl.username", " ann")
            .set("ssl.ca.location", format!(" {}", secure.broker_cert))
            .set("ssl.certificate.location", cert)
            .set("ssl.key.location", key)
    };
    consume(s, secure.sasl, login).unwrap();
}

/// The broker closes a connection that sends a request after its session has ended (KIP-368).
fn a_session_is_renewed_on_its_connection(s: &Scenario, secure: &SecureKafka) {
    s.create(3);
    s.route(&secure.short_sessions);
    let members =
        [("PLAIN", 0), ("SCRAM-SHA-256", 1), ("OAUTHBEARER", 2)].map(|(name, partition)| {
            let traffic = secure.short_sessions.watch(name);
            let member = s.bare_member().with(|b| {
                let b = b.partitions(&s.topic, [partition]).set("client.id", name);
                let b = b.set("security.protocol", "sasl_plaintext");
                match name {
                    "OAUTHBEARER" => {
                        b.set("sasl.mechanism", name).oauth_token(async || Ok(token(HOUR)))
                    }
                    _ => with_password(b, name),
                }
            });
            (member.run(succeed), traffic, partition)
        });
    for (member, traffic, partition) in members {
        let most_logins = || traffic.fetches().iter().map(|fetch| fetch.logins).max();
        until_eq(|| most_logins().min(Some(4)), Some(4));
        s.fill(partition, 5);
        s.until_commit(partition, 5);
        member.stop();
    }
}

/// The fetcher, the group client, the dead-letter producer and the lag client all connect again.
fn a_renewed_certificate_is_used_to_reconnect(s: &Scenario, secure: &mut SecureKafka) {
    s.disable_checker(lowmark_testkit::Guarantee::NoNeedlessReplay, "the old client cannot commit");
    s.create(1);
    s.fill(0, 5);
    let address = format!("127.0.0.1:{}", secure.mutual);
    s.route_to(address.clone());
    let lag = lowmark_lag::Cluster::builder(address)
        .set("security.protocol", "ssl")
        .set("ssl.ca.location", &secure.broker_cert)
        .set("ssl.certificate.location", &secure.client_cert)
        .set("ssl.key.location", &secure.client_key);
    let lag = lag.build().unwrap();
    let lag = || s.runtime().block_on(lag.group(&s.group)).ok()?.totals().lag;
    let letters = DeadLetter::topic("letters").set("message.timeout.ms", 2000);
    let member = s.member().with(|b| with_client_certificate(b.dead_letter(letters), secure));
    let member = member.run(async |_: Record| Err(Failure::permanent("bad")));
    until_eq(lag, Some(0));
    secure.renew_client_certificate();
    s.fill(0, 5);
    s.until_commit(0, 10);
    until_eq(lag, Some(0));
    member.stop();
}

/// Passes requests on to a listener, and closes its first connections at their SaslHandshake.
fn drop_first_handshakes(listener: TcpListener, broker: &str, drops: usize) -> io::Result<()> {
    const SASL_HANDSHAKE: [u8; 2] = 17_i16.to_be_bytes();
    for (number, client) in listener.incoming().enumerate() {
        let (mut client, mut broker) = (client?, TcpStream::connect(broker)?);
        let (mut replies, mut to_client) = (broker.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut replies, &mut to_client));
        thread::spawn(move || -> io::Result<()> {
            loop {
                let mut start = [0; 6];
                client.read_exact(&mut start)?;
                if number < drops && start[4..] == SASL_HANDSHAKE {
                    return client.shutdown(Shutdown::Both);
                }
                let rest = u32::from_be_bytes(*start.first_chunk().unwrap()) - 2;
                io::copy(&mut start.chain((&client).take(rest.into())), &mut broker)?;
            }
        });
    }
    Ok(())
}

fn a_handshake_that_is_dropped_is_tried_again(s: &Scenario, secure: &SecureKafka) {
    s.create(1);
    s.admin.write(&s.topic, [lowmark_testkit::Input::to(0)], &[], None).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, broker) = (listener.local_addr().unwrap().port(), secure.short_sessions.brokers());
    thread::spawn(move || drop_first_handshakes(listener, &broker, 4));
    let login = |b: Builder| with_password(b.set("security.protocol", "sasl_plaintext"), "PLAIN");
    consume(s, port, login).unwrap();
}
