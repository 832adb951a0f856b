//! Reading from old releases of Apache Kafka, and from a second implementation of its protocol.

use lowmark_testkit::{Broker, Input, JavaClient, Kfake, OldKafka, Scenario, logged, until};
use rdkafka::types::RDKafkaApiKey::{Fetch, Metadata};

use crate::helpers::*;

#[test]
#[ignore = "needs Go: run `just test-real`"]
fn kfake_is_read_in_its_newest_versions() {
    let kfake = Kfake::start(3, &[]).unwrap();
    Scenario::run(Broker::Kafka(kfake.address()), a_backlog_and_new_records_run_once);
}

/// Redpanda stops at Fetch version 11, which names topics and checks no epochs. Its metadata may have
/// topic ids, or not.
#[test]
#[ignore = "needs Go: run `just test-real`"]
fn kfake_is_read_in_older_versions() {
    for (fetch, metadata) in [(11, 12), (11, 8), (9, 7), (7, 6), (5, 5), (4, 4)] {
        println!("Fetch {fetch}, Metadata {metadata}");
        let kfake = Kfake::start(3, &[(Fetch, fetch), (Metadata, metadata)]).unwrap();
        Scenario::run(Broker::Kafka(kfake.address()), a_backlog_and_new_records_run_once);
    }
}

fn a_backlog_and_new_records_run_once(s: &Scenario) {
    s.create(3);
    let write = |codec, transaction| {
        let inputs = (0..30).map(|n| Input::to(n % 3).key(n).payload([7; 100]));
        s.write_to(&s.topic, inputs, &[("compression.type", codec)], transaction);
    };
    write("gzip", None);
    write("none", Some(false));
    write("lz4", Some(true));
    let member = s.member().run(succeed);
    // Each transaction's marker takes an offset.
    (0..3).for_each(|partition| s.until_commit(partition, 32));
    write("snappy", None);
    (0..3).for_each(|partition| s.until_commit(partition, 42));
    member.stop();
    for partition in 0..3 {
        assert_eq!(s.calls(partition), all((0..10).chain(21..31).chain(32..42)));
    }
}

/// Kafka 0.11.0 has Fetch version 5, no fetch sessions, no leader epochs for clients, and no
/// request for a login's messages.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn the_oldest_release_is_read() {
    let kafka = OldKafka::start("0.11.0.3").unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), a_backlog_and_new_records_run_once);
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        s.create(1);
        s.fill(0, 5);
        s.route_to(kafka.sasl_address());
        let member = s.member().with(|b| {
            let b = b.set("security.protocol", "sasl_plaintext").set("sasl.mechanism", "PLAIN");
            b.set("sasl.username", "ann").set("sasl.password", "secret")
        });
        let member = member.run(succeed);
        s.until_commit(0, 5);
        member.stop();
    });
}

/// Kafka 2.1 has Fetch version 10. Each log grows past its old end, so only the epoch shows the loss.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_truncation_is_found_where_a_fetch_checks_no_epoch() {
    let mut kafka = OldKafka::start_cluster("2.1.0", 2).unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        JavaClient::start(&s.brokers).unwrap().create_topic(&s.topic, 3, &[2], &[]).unwrap();
        let await_leaders =
            || (0..3).for_each(|it| until(|| s.admin.log_end(&s.topic, it).is_ok()));
        await_leaders();
        s.watch(3);
        (0..3).for_each(|partition| [6, 4].into_iter().for_each(|count| s.fill(partition, count)));
        // 0 is cut under its commit, 1 under a running consumer, and 2 is not cut.
        let fixed =
            |numbers: &[i32]| s.bare_member().with(|b| b.partitions(&s.topic, numbers.to_vec()));
        let (stopped, running) = (fixed(&[0]).run(succeed), fixed(&[1, 2]).run(succeed));
        (0..3).for_each(|partition| s.until_commit(partition, 10));
        stopped.stop();

        (0..2).for_each(|partition| s.expect_truncation(partition, 6));
        let is_missed = || s.admin.metadata().is_ok_and(|it| it.brokers().len() == 1);
        kafka.truncate_logs(&s.topic, &[(0, 6), (1, 6)], is_missed).unwrap();
        await_leaders();
        (0..3).for_each(|partition| s.fill(partition, 9));
        let restarted = fixed(&[0]).run(succeed);
        [(0, 15), (1, 15), (2, 19)].into_iter().for_each(|(it, end)| s.until_commit(it, end));
        restarted.stop();
        running.stop();

        let mut repeated = all((0..10).chain(6..15));
        repeated.sort();
        assert_eq!([0, 1, 2].map(|it| s.calls(it)), [repeated.clone(), repeated, all(0..19)]);
        assert_eq!(logged(&[&s.topic, "the log was cut"]).len(), 2);
    });
}
