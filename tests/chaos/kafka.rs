//! Groups that commit to a three-broker cluster, whose brokers and network fail.

use std::thread;
use std::time::Instant;

use fastrand::Rng;
use lowmark_testkit::{Broker, Cluster, Scenario};

use crate::counters::Counters;
use crate::group::{self, GroupConfig};
use crate::plan::{GROUPS, WORKERS, begin, variant};
use crate::{brokers, lag};

#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos`"]
fn nothing_is_lost_committed_early_or_out_of_order() {
    let (seed, length, rounds, _exclusive) = begin(120);
    let (mut random, counters) = (Rng::with_seed(seed.0), &Counters::default());
    let mut cluster = Cluster::start(WORKERS).unwrap();
    let links = std::mem::take(&mut cluster.links);
    let routes = &Vec::from_iter(links.iter().map(|link| link.brokers()));
    let (address, first) = (&cluster.brokers(), random.usize(..6));
    for round in 0..rounds {
        let faults_end = Instant::now() + length / rounds as u32;
        thread::scope(|scope| {
            for group in 0..GROUPS {
                let (variant, random) = (variant(first + round, group), random.fork());
                let run = move || {
                    Scenario::run(Broker::Kafka(address.clone()), |s| {
                        let config = GroupConfig { variant, routes, database: None };
                        let partitions = group::run(s, config, random, faults_end, counters);
                        counters.add(
                            "records",
                            (0..partitions).map(|p| s.expect_log_contents(p)).sum(),
                        );
                    });
                };
                let thread = thread::Builder::new().name(format!("{variant:?}"));
                thread.spawn_scoped(scope, run).unwrap();
            }
            let (links, link_random) = (&links, random.fork());
            scope.spawn(move || brokers::disrupt_links(links, link_random, faults_end, counters));
            scope.spawn(move || lag::watch(address, faults_end, counters));
            brokers::kill_brokers(&mut cluster, random.fork(), faults_end, counters);
        });
        println!("after round {}: {:?}", round + 1, counters.0.lock().unwrap());
    }
}
