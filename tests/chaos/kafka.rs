//! Groups that commit to a three-broker cluster, whose brokers and network fail.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use lowmark_testkit::{Admin, Broker, Cluster, Entry, JavaClient, Scenario, Security};

use crate::group::{self, GroupConfig};
use crate::plan::{GROUPS, WORKERS, begin, security, variant};
use crate::round::{Event, Round};
use crate::{brokers, lag};

/// The least that a round must have of each, per minute.
const RATES: [(Event, f64); 7] = [
    (Event::CoordinatorKilled, 0.6),
    (Event::LeaderKilled, 0.6),
    (Event::LeaderMoved, 4.0),
    (Event::LinkCut, 1.0),
    (Event::LinkDelayed, 1.0),
    (Event::ReportedCommitChecked, 30.0),
    (Event::ReportedLogEndChecked, 30.0),
];

/// The least that the groups of each kind must handle in a round.
const FEWEST_RECORDS: usize = 300;

#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos`"]
fn nothing_is_lost_committed_early_or_out_of_order() {
    let (seed, length, rounds, _exclusive) = begin(120);
    let (mut random, mut totals) = (Rng::with_seed(seed.0), BTreeMap::new());
    let mut cluster = Cluster::start(WORKERS).unwrap();
    let links = std::mem::take(&mut cluster.links);
    let routes = Security::ALL
        .map(|kind| Vec::from_iter(links.iter().map(|link| Cluster::route(link, kind))));
    let properties = Security::ALL.map(|kind| cluster.client_properties(kind));
    let (address, first) = (&cluster.brokers(), random.usize(..6));
    let lag_client = &lag::connect(address);
    let (admin, mut java) = (&Admin::new(address), JavaClient::start(address).unwrap());
    for number in 0..rounds {
        let round = Round::start(length / rounds as u32, &RATES);
        thread::scope(|scope| {
            let round = &round;
            for group in 0..GROUPS {
                let (variant, random) = (variant(first + number, group), random.fork());
                let security = security(first + number, group);
                let (routes, properties) =
                    (&routes[security as usize], &properties[security as usize]);
                let config = GroupConfig {
                    variant,
                    routes,
                    properties,
                    database: None,
                    traffic: &[],
                    has_kip_890: true,
                };
                let run = move || {
                    Scenario::run(Broker::Kafka(address.clone()), |s| {
                        run_group(s, config, lag_client, random, round);
                        round.count(Event::RecordHandledOver(security), handled_records(s));
                    });
                };
                let thread = thread::Builder::new().name(format!("{variant:?}, {security:?}"));
                thread.spawn_scoped(scope, run).unwrap();
            }
            let (links, link_random) = (&links, random.fork());
            scope.spawn(move || brokers::disrupt_links(links, link_random, round));
            let (java, move_random) = (&mut java, random.fork());
            scope.spawn(move || brokers::move_leaders(admin, java, move_random, round));
            let faults = [Event::CoordinatorKilled, Event::LeaderKilled];
            brokers::kill_brokers(&mut cluster, &faults, random.fork(), round);
        });
        // These are counted when a group ends, so a round cannot be extended for them.
        for event in Security::ALL.map(Event::RecordHandledOver) {
            assert!(round.counted(event) >= FEWEST_RECORDS, "{event:?}: {}", round.counted(event));
        }
        assert!(round.counted(Event::CommitWithLanesChecked) > 0, "no lane was parked");
        round.finish(number + 1, &mut totals);
    }
}

fn handled_records(s: &Scenario) -> usize {
    s.ledger.entries().iter().filter(|e| matches!(e, Entry::Ended { finished: true, .. })).count()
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
