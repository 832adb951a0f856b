//! Runs each example as its user would.

use std::fs;
use std::process::{Child, Command, Stdio};

use lowmark_testkit::{
    AccountsDb, Broker, Engine, Input, Kafka, KafkaOptions, Scenario, free_port, http_get, until,
    until_eq,
};
use rdkafka::Message;
use rustix::process::{Pid, Signal, kill_process};

/// An example's process. It is killed on drop, so that a failed test does not leave it running.
struct Example(Child);

impl Example {
    fn start(s: &Scenario, command: &mut Command) -> Self {
        Self(command.env("BROKERS", &s.brokers).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Stops the example with a signal, and returns what it printed.
    fn stop(mut self, signal: Signal) -> String {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        let printed = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success());
        printed
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

fn write(s: &Scenario, topic: &str, inputs: impl IntoIterator<Item = Input>) {
    s.create_topic(topic, 1, &[]);
    s.admin.write(topic, inputs, &[], None).unwrap();
}

fn until_commit(s: &Scenario, group: &str, topic: &str, offset: i64) {
    until_eq(|| s.admin.committed(group, topic, 1).ok(), Some(vec![Some(offset)]));
}

fn minimal(s: &Scenario) {
    write(s, "events", vec![Input::to(0).key("one"); 2]);
    let example = Example::start(s, &mut Command::new(env!("CARGO_BIN_EXE_minimal")));
    until_commit(s, "minimal", "events", 2);
    assert_eq!(example.stop(Signal::INT), "partition 0 offset 0\npartition 0 offset 1\n");
}

fn service(s: &Scenario) {
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let answers = |path, text| {
        until(|| {
            http_get(&address, path)
                .is_ok_and(|(code, body)| format!(" {code} {body}").contains(text))
        });
    };
    let mut command = Command::new(env!("CARGO_BIN_EXE_service"));
    let example = Example::start(s, command.env("LISTEN", &address));
    // The service is not ready, because its topic does not exist yet.
    answers("/ready", " 503 ");

    let trace = "0af7651916cd43dd8448eb211c80319c";
    let order = |cents| Input::to(0).payload(format!(r#"{{"customer":"ann","cents":{cents}}}"#));
    let parent = Some(format!("00-{trace}-b7ad6b7169203331-01").into());
    let traced = Input { headers: vec![("traceparent".into(), parent)], ..order("250") };
    write(s, "orders", [traced, order("\"a secret\""), order("50")]);
    answers("/ready", " 200 ");
    answers("/totals", r#"{"ann":300}"#);
    answers("/metrics", r#"lowmark_consumer_records_total{group="totals",outcome="skipped"} 1"#);
    answers("/metrics", r#"lowmark_consumer_lag_max{group="totals"} 0"#);

    let log = example.stop(Signal::TERM);
    assert_eq!(log.matches(&format!("trace_id={trace}")).count(), 1, "{log}");
    assert!(
        log.contains("is skipped: the value cannot be decoded at `cents`")
            && !log.contains("a secret"),
        "{log}"
    );
    until_commit(s, "totals", "orders", 3);
}

fn bulk_writer(s: &Scenario) {
    s.create_topic("readings.dead", 1, &[]);
    write(s, "readings", ["[1,\n2]", "oops", "3"].map(|value| Input::to(0).payload(value)));
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bulk-writer"));
    let example = Example::start(s, command.current_dir(&folder));
    until_commit(s, "bulk-writer", "readings", 3);
    example.stop(Signal::INT);
    assert_eq!(fs::read_to_string(folder.path().join("readings.jsonl")).unwrap(), "[1,2]\n3\n");
    assert_eq!(values(s, "readings.dead"), ["oops"]);
}

/// `file-store` reads the topic that `minimal` has read, from an offset file as a text editor saves
/// it.
fn minimal_and_file_store(s: &Scenario) {
    minimal(s);
    let folder = tempfile::tempdir().unwrap();
    let (file, mut command) =
        (folder.path().join("offsets.txt"), Command::new(env!("CARGO_BIN_EXE_file-store")));
    fs::write(&file, "\u{feff} events  0 1 \r\n\r\nother 3 7\r\n").unwrap();
    let example = Example::start(s, command.current_dir(&folder));
    until_commit(s, "file-store", "events", 2);
    assert_eq!(example.stop(Signal::INT), "partition 0 offset 1\n");
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.starts_with("events 0 2 2.") && text.ends_with("\nother 3 7 \n"), "{text}");
}

fn file_store_names_a_bad_line(s: &Scenario) {
    write(s, "events", [Input::to(0)]);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("offsets.txt"), "events 0 1\nevents one 1\n").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_file-store"));
    let output = command.current_dir(&folder).env("BROKERS", &s.brokers).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && stderr.contains("offsets.txt, line 2"), "{stderr}");
}

fn bank(s: &Scenario) {
    let db = AccountsDb::<sqlx::Postgres>::on(&Engine::Postgres.shared_url());
    s.create_topic("transfers.dead", 1, &[]);
    let transfer = |from, to, cents| format!(r#"{{"from":"{from}","to":"{to}","cents":{cents}}}"#);
    let pairs = (0..100).flat_map(|_| [transfer("ann", "bob", 5), transfer("bob", "ann", 2)]);
    let values = pairs.chain([transfer("ann", "bob", -1)]);
    write(s, "transfers", values.map(|value| Input::to(0).payload(value)));
    let mut command = Command::new(env!("CARGO_BIN_EXE_bank"));
    let example = Example::start(s, command.env("DATABASE_URL", &db.url));
    until_commit(s, "bank", "transfers", 201);
    example.stop(Signal::INT);
    assert_eq!(db.query("SELECT cents FROM accounts ORDER BY name"), [[-300], [300]]);
    assert_eq!(s.admin.read("transfers.dead", 0).unwrap().len(), 1);
}

fn enricher(s: &Scenario) {
    s.create_topic("purchases.enriched", 1, &[]);
    s.create_topic("purchases.dead", 1, &[]);
    write(
        s,
        "purchases",
        [r#"{"customer":"ann","cents":5}"#, "oops"].map(|it| Input::to(0).payload(it)),
    );
    let example =
        Example::start(s, &mut from_env(env!("CARGO_BIN_EXE_enricher"), &s.brokers, "enricher"));
    until_commit(s, "enricher", "purchases", 2);
    example.stop(Signal::INT);
    until_eq(
        || values(s, "purchases.enriched"),
        [r#"{"customer":"ann","cents":5,"country":"PT"}"#],
    );
    until_eq(|| values(s, "purchases.dead"), ["oops"]);
}

fn from_env(program: &str, brokers: &str, group: &str) -> Command {
    let mut command = Command::new(program);
    command.env("KAFKA_BOOTSTRAP_SERVERS", brokers).env("KAFKA_GROUP_ID", group);
    command
}

fn cdc_sink_takes_its_settings_from_the_environment(s: &Scenario) {
    write(s, "customers", [Input::to(0).key(1).payload(r#"{"name": "Ann"}"#)]);
    let folder = tempfile::tempdir().unwrap();
    let run = |variables: &[(&str, &str)]| {
        let mut command = from_env(env!("CARGO_BIN_EXE_cdc-sink"), &s.brokers, "cdc");
        let output = command.envs(variables.iter().copied()).current_dir(&folder).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    for variable in
        ["KAFKA_LOWMARK_CONCURENCY", "KAFKA_LOWMARK_CONCURRENCY", "KAFKA_SESSION_TIMEOUT_MS"]
    {
        let (succeeded, log) = run(&[(variable, "hunter2")]);
        assert!(
            !succeeded
                && log.contains(variable)
                && log.contains("expected")
                && !log.contains("hunter2"),
            "{log}"
        );
    }
    let (succeeded, log) = run(&[
        ("KAFKA_LOWMARK_UNTIL", "at-start\r"),
        ("KAFKA_MAX_POLL_RECORDS", "5"),
        ("KAFKA_PORT", "tcp://kafka:9092"),
        ("KAFKA_HEAP_OPTS", "-Xmx1g"),
        ("KAFKA_DEBUG", "1"),
        ("KAFKA_TOPIC", "x"),
        ("KAFKA_SASL_PASWORD", "hunter2"),
    ]);
    assert!(succeeded && !log.contains("hunter2"), "{log}");
    for name in ["MAX_POLL_RECORDS", "DEBUG", "TOPIC", "SASL_PASWORD"] {
        assert!(log.contains(&format!("KAFKA_{name} has no effect")), "{log}");
    }
    until_commit(s, "cdc", "customers", 1);
}

fn values(s: &Scenario, topic: &str) -> Vec<String> {
    let records = s.admin.read(topic, 0).unwrap();
    records.iter().map(|it| String::from_utf8_lossy(it.payload().unwrap()).into()).collect()
}

lowmark_testkit::on_embedded!(
    minimal_and_file_store,
    file_store_names_a_bad_line,
    service,
    bulk_writer,
    cdc_sink_takes_its_settings_from_the_environment,
);

/// The examples' topics have fixed names, so they get a broker of their own.
#[test]
#[ignore = "needs Apache Kafka and PostgreSQL: run `just test-real`"]
fn all_on_kafka() {
    let kafka = Kafka::start(KafkaOptions::default()).unwrap();
    for example in [
        minimal_and_file_store,
        service,
        bulk_writer,
        bank,
        enricher,
        cdc_sink_takes_its_settings_from_the_environment,
    ] {
        Scenario::run(Broker::Kafka(kafka.address()), example);
    }
}
