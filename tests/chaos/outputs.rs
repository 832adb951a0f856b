//! Groups with exactly-once outputs on a three-broker cluster. Their workers are also killed and
//! frozen at each step of a transaction, and their requests arrive in later ones.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use lowmark_testkit::{Admin, Broker, Cluster, JavaClient, KafkaOptions, Scenario, Security};
use lowmark_tests::{ORDERS, OUTPUT_LIMIT, Variant};

use crate::group::{self, GroupConfig, transaction_faults};
use crate::plan::{GROUPS, WORKERS, begin, variant};
use crate::round::{Event, Round};
use crate::{brokers, lag};

const BROKER_FAULTS: [Event; 3] =
    [Event::TransactionCoordinatorKilled, Event::CoordinatorKilled, Event::LeaderKilled];

/// The least that a round must have of each, per minute.
fn rates(has_kip_890: bool) -> Vec<(Event, f64)> {
    let faults =
        transaction_faults(has_kip_890).into_iter().chain([Event::LinkCut]).map(|it| (it, 0.5));
    faults.chain(BROKER_FAULTS.map(|it| (it, 0.3))).collect()
}

/// The cluster has KIP-890 if the seed is even.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos-outputs`"]
fn every_output_is_there_once_and_in_order() {
    let (seed, length, rounds, _exclusive) = begin(45);
    let (mut random, mut totals) = (Rng::with_seed(seed.0), BTreeMap::new());
    let has_kip_890 = seed.0 % 2 == 0;
    let change = if has_kip_890 { |options| options } else { KafkaOptions::without_kip_890 };
    let mut cluster = Cluster::start_with(WORKERS, change).unwrap();
    let links = &std::mem::take(&mut cluster.links);
    let routes =
        &Vec::from_iter(links.iter().map(|link| Cluster::route(link, Security::Plaintext)));
    let (address, first) = (&cluster.brokers(), random.usize(..6));
    let lag_client = &lag::connect(address);
    let (admin, mut java) = (&Admin::new(address), JavaClient::start(address).unwrap());
    for number in 0..rounds {
        let round = Round::start(length / rounds as u32, &rates(has_kip_890));
        thread::scope(|scope| {
            let round = &round;
            for group in 0..GROUPS {
                let variant = Variant { outputs: true, ..variant(first + number, group) };
                let random = random.fork();
                let run = move |s: &Scenario| {
                    let traffic = &Vec::from_iter(links.iter().map(|link| link.watch(&s.group)));
                    let properties = &[("client.id".to_owned(), s.group.clone())];
                    let config = GroupConfig {
                        variant,
                        routes,
                        properties,
                        database: None,
                        traffic,
                        has_kip_890,
                    };
                    s.create_outputs(&[("max.message.bytes", &OUTPUT_LIMIT.to_string())]);
                    let partitions = group::run(s, config, random, round);
                    lag::check_caught_up(lag_client, s, partitions);
                    let audit = s.audit_outputs(partitions, ORDERS[variant.order]);
                    audit.assert_exactly_once();
                    round.count(Event::RecordChecked, audit.records);
                    round.count(Event::OutputChecked, audit.outputs);
                    round.count(Event::DeadLetterChecked, audit.letters.len());
                };
                let thread = thread::Builder::new().name(format!("{variant:?}"));
                let broker = Broker::Kafka(address.clone());
                thread.spawn_scoped(scope, || Scenario::run(broker, run)).unwrap();
            }
            let (link_random, move_random, java) = (random.fork(), random.fork(), &mut java);
            scope.spawn(move || brokers::disrupt_links(links, link_random, round));
            scope.spawn(move || brokers::move_leaders(admin, java, move_random, round));
            brokers::kill_brokers(&mut cluster, &BROKER_FAULTS, random.fork(), round);
        });
        assert!(round.counted(Event::DeadLetterChecked) > 0, "no record had a dead letter");
        round.finish(number + 1, &mut totals);
    }
}
