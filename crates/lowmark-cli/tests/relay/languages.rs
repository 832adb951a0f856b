//! The example services in Python and Node, and HTTPS.

use std::process::Command;

use lowmark_testkit::{Broker, Input, Scenario, certificate, free_port, until};

use crate::helpers::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/relay");

fn run_example(program: &str, file: &str) {
    Scenario::run(Broker::shared_kafka(), |s| {
        let orders = (1..=300).map(|count| format!(r#"{{"count": {count}, "cents": 2}}"#));
        let all = orders.chain(["oops", "{}"].map(String::from));
        write(s, all.map(|order| Input::to(0).payload(order)));
        let port = free_port().unwrap().to_string();
        let _service =
            Process::start(s, Command::new(program).args([file, &port]).current_dir(EXAMPLES));
        let flags =
            format!("--output-topic {0}.out --dead-letter {0}.dead --exactly-once", s.topic);
        relay_all(s, &format!("http://127.0.0.1:{port}"), &flags);

        let total = |text: &String| {
            serde_json::from_str::<serde_json::Value>(text).unwrap()["total"].as_u64().unwrap()
        };
        until(|| values(s, "out").len() >= 300 && values(s, "dead") == ["oops", "{}"]);
        assert_eq!(values(s, "out").iter().map(total).sum::<u64>(), 300 * 301);
    });
}

#[test]
#[ignore = "needs Apache Kafka and Python: run `just test-real`"]
fn python() {
    run_example("python3", "service.py");
}

#[test]
#[ignore = "needs Apache Kafka and Node: run `just test-real`"]
fn node() {
    run_example("node", "service.mjs");
}

#[test]
#[ignore = "needs Node and openssl: run `just test-real`"]
fn https_trusts_the_systems_certificates_and_no_others() {
    const SERVER: &str = "const pem = require('fs').readFileSync(process.argv[1]);
        require('https').createServer({ key: pem, cert: pem }, (_, it) => it.end()).listen(process.argv[2], '127.0.0.1')";
    Scenario::run(Broker::embedded(), |s| {
        write(s, [Input::to(0)]);
        let [certificate, _, both] = certificate(s.ledger.path().parent().unwrap(), "service");
        let port = free_port().unwrap().to_string();
        let _service = Process::start(s, Command::new("node").args(["-e", SERVER, &both, &port]));
        let mut command = relay(s, &format!("https://127.0.0.1:{port}"), "--until at-start");
        let distrusting = Process::start(s, &mut command);
        until(|| distrusting.log().contains("certificate verify failed"));
        distrusting.signal(rustix::process::Signal::TERM);
        assert!(distrusting.ends_with(1).contains("shut down before its end"));
        assert!(s.committed(0) <= Some(0));

        Process::start(s, command.env("SSL_CERT_FILE", certificate)).ends_with(0);
        assert_eq!(s.committed(0), Some(1));
    });
}
