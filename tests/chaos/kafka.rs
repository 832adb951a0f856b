//! Groups that commit to a three-broker cluster, whose brokers and network fail.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use lowmark_testkit::{Broker, Cluster, Scenario};

use crate::group::{self, GroupConfig};
use crate::plan::{GROUPS, WORKERS, begin, variant};
use crate::round::{Event, Round};
use crate::{brokers, lag};

/// The least that a round must have of each, per minute.
const RATES: [(Event, f64); 6] = [
    (Event::CoordinatorKilled, 0.6),
    (Event::LeaderKilled, 0.6),
    (Event::LinkCut, 1.0),
    (Event::LinkDelayed, 1.0),
    (Event::ReportedCommitChecked, 30.0),
    (Event::ReportedLogEndChecked, 30.0),
];

#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos`"]
fn nothing_is_lost_committed_early_or_out_of_order() {
    let (seed, length, rounds, _exclusive) = begin(120);
    let (mut random, mut totals) = (Rng::with_seed(seed.0), BTreeMap::new());
    let mut cluster = Cluster::start(WORKERS).unwrap();
    let links = std::mem::take(&mut cluster.links);
    let routes = &Vec::from_iter(links.iter().map(|link| link.brokers()));
    let (address, first) = (&cluster.brokers(), random.usize(..6));
    let lag_client = &lag::connect(address);
    for number in 0..rounds {
        let round = Round::start(length / rounds as u32, &RATES);
        thread::scope(|scope| {
            let round = &round;
            for group in 0..GROUPS {
                let (variant, random) = (variant(first + number, group), random.fork());
                let config = GroupConfig { variant, routes, database: None };
                let run = move || {
                    Scenario::run(Broker::Kafka(address.clone()), |s| {
                        run_group(s, config, lag_client, random, round);
                    });
                };
                let thread = thread::Builder::new().name(format!("{variant:?}"));
                thread.spawn_scoped(scope, run).unwrap();
            }
            let (links, link_random) = (&links, random.fork());
            scope.spawn(move || brokers::disrupt_links(links, link_random, round));
            brokers::kill_brokers(&mut cluster, random.fork(), round);
        });
        round.finish(number + 1, &mut totals);
    }
}

fn run_group(
    s: &Scenario,
    config: GroupConfig<'_>,
    lag_client: &lowmark_lag::Cluster,
    random: Rng,
    round: &Round,
) {
    let (brokers, name, topic) = (&s.brokers, &s.group, &s.topic);
    let partitions = thread::scope(|scope| {
        scope.spawn(|| lag::watch(lag_client, brokers, name, topic, round));
        group::run(s, config, random, round)
    });
    lag::check_caught_up(lag_client, s, partitions);
    round.count(Event::RecordChecked, (0..partitions).map(|p| s.expect_log_contents(p)).sum());
}
