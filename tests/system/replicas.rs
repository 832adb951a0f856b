//! Reading from a cluster of three brokers, whose partitions change leaders and have followers.

use lowmark_testkit::{
    Broker, Cluster, JavaClient, LinkState, Scenario, Security, Traffic, logged, until, until_eq,
};

use crate::helpers::*;

struct Setup {
    cluster: Cluster,
    java: JavaClient,
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn followers_leader_moves_and_an_unclean_election() {
    let cluster = Cluster::start(1).unwrap();
    let java = JavaClient::start(&cluster.brokers()).unwrap();
    let mut setup = Setup { cluster, java };
    for scenario in [
        records_come_from_the_replica_in_the_clients_rack,
        a_leader_that_moves_is_followed,
        a_commit_from_an_earlier_leader_is_checked_over_a_slow_network,
        an_unclean_election_runs_every_new_record,
    ] {
        Scenario::run(Broker::Kafka(setup.cluster.brokers()), |s| {
            let link = &setup.cluster.links[0];
            let traffic = s.route(link);
            s.route_to(Cluster::route(link, Security::Plaintext));
            scenario(s, &mut setup, &traffic);
        });
    }
}

impl Setup {
    fn create(&mut self, s: &Scenario, count: i32, replicas: &[i32], settings: &[(&str, &str)]) {
        self.java.create_topic(&s.topic, count, replicas, settings).unwrap();
        (0..count).for_each(|partition| until(|| s.admin.log_end(&s.topic, partition).is_ok()));
        s.watch(count);
    }

    /// The whole megabytes that each node has sent in replies to fetches.
    fn megabytes_by_node(&self, traffic: &Traffic) -> Vec<usize> {
        let fetches = traffic.fetches();
        let sent =
            |port| fetches.iter().filter(move |f| f.port == port).filter_map(|f| f.reply_bytes);
        let ports = Cluster::ports(&self.cluster.links[0], Security::Plaintext);
        ports.into_iter().map(|port| sent(port).sum::<usize>() / 1_000_000).collect()
    }
}

fn write_megabyte(s: &Scenario) {
    s.write(backlog(0..1, 100, |input, n| input.key(n % 10).payload([7; 10_000])));
}

/// The leader and the number of in-sync replicas of each partition.
fn leadership(s: &Scenario) -> Vec<(i32, usize)> {
    let Ok(metadata) = s.admin.metadata() else { return Vec::new() };
    let topic = metadata.topics().iter().filter(|topic| topic.name() == s.topic);
    topic.flat_map(|topic| topic.partitions()).map(|p| (p.leader(), p.isr().len())).collect()
}

fn records_come_from_the_replica_in_the_clients_rack(
    s: &Scenario,
    setup: &mut Setup,
    traffic: &Traffic,
) {
    setup.create(s, 1, &[1, 2, 3], &[]);
    write_megabyte(s);
    let member = s.member().with(|b| b.set("client.rack", "rack-3")).run(succeed);
    s.until_commit(0, 100);
    write_megabyte(s);
    s.until_commit(0, 200);
    assert_eq!(setup.megabytes_by_node(traffic), [0, 0, 2]);

    // Once the rack has no replica, the records come from the leader.
    setup.java.assign(&s.topic, 0, &[1, 2]).unwrap();
    let replica = setup.cluster.nodes[2].data().join(format!("{}-0", s.topic));
    until(|| !replica.exists());
    write_megabyte(s);
    s.until_commit(0, 300);
    member.stop();
    assert_eq!(setup.megabytes_by_node(traffic), [1, 0, 2]);
    assert_eq!(s.calls(0), all(0..300));
}

fn a_leader_that_moves_is_followed(s: &Scenario, setup: &mut Setup, traffic: &Traffic) {
    setup.create(s, 1, &[1, 2, 3], &[]);
    // Only the broker's answer to a fetch can tell the member of a move.
    let member = s.member().with(|b| b.set("topic.metadata.refresh.interval.ms", 3_600_000));
    let member = member.run(succeed);
    let mut expected = [0; 3];
    for (replicas, round) in [[1, 2, 3], [2, 3, 1], [3, 1, 2], [1, 2, 3], [3, 2, 1]].iter().zip(1..)
    {
        setup.java.assign(&s.topic, 0, replicas).unwrap();
        until_eq(|| leadership(s), [(replicas[0], 3)]);
        write_megabyte(s);
        s.until_commit(0, round * 100);
        expected[replicas[0] as usize - 1] += 1;
        assert_eq!(setup.megabytes_by_node(traffic), expected);
    }
    member.stop();
    assert_eq!(s.calls(0), all(0..500));
    assert_eq!(logged(&[&s.topic, "the log was cut"]), [""; 0]);
}

/// The check opens connections of its own. With this delay that takes longer than its first time limit.
/// A fetch that waited for new records would take longer than any limit.
fn a_commit_from_an_earlier_leader_is_checked_over_a_slow_network(
    s: &Scenario,
    setup: &mut Setup,
    _: &Traffic,
) {
    setup.create(s, 2, &[1, 2, 3], &[]);
    (0..2).for_each(|partition| s.fill(partition, 3));
    let earlier = s.bare_member().with(|b| b.partitions(&s.topic, [0, 1])).run(succeed);
    (0..2).for_each(|partition| s.until_commit(partition, 3));
    earlier.stop();
    (0..2).for_each(|partition| setup.java.assign(&s.topic, partition, &[2, 3, 1]).unwrap());
    until_eq(|| leadership(s), [(2, 3); 2]);
    (0..2).for_each(|partition| s.fill(partition, 3));

    let link = &setup.cluster.links[0];
    link.set(LinkState::Delayed(ms(650)));
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0, 1]));
    let member = member.with(|b| b.startup_timeout(ms(90_000)).set("fetch.wait.max.ms", 45_000));
    let member = member.run(succeed);
    until_eq(|| [0, 1].map(|partition| s.calls(partition)), [all(0..6), all(0..6)]);
    link.set(LinkState::Up);
    (0..2).for_each(|partition| s.until_commit(partition, 6));
    member.stop();
}

/// Node 2 misses offsets 6 to 9, and then becomes the leader. Before the member can reach it,
/// partition 0 grows past the member's position, so that only the leader epoch shows the loss.
/// Partition 1 stays short of that position.
fn an_unclean_election_runs_every_new_record(s: &Scenario, setup: &mut Setup, _: &Traffic) {
    let settings = [("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
    setup.create(s, 2, &[1, 2], &settings);
    let Cluster { nodes, links, .. } = &mut setup.cluster;
    (0..2).for_each(|partition| s.fill(partition, 6));
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [0, 1])).run(succeed);
    nodes[1].kill();
    until_eq(|| leadership(s), [(1, 1); 2]);
    (0..2).for_each(|partition| s.fill(partition, 4));
    (0..2).for_each(|partition| s.until_commit(partition, 10));

    links[0].set(LinkState::Cut);
    (0..2).for_each(|partition| s.expect_truncation(partition, 6));
    nodes[0].kill();
    nodes[1].restart().unwrap();
    until_eq(|| leadership(s), [(2, 1); 2]);
    s.fill(0, 9);
    s.fill(1, 3);
    links[0].set(LinkState::Up);
    s.until_commit(0, 15);
    s.until_commit(1, 9);
    member.stop();

    for (partition, end) in [(0, 15), (1, 9)] {
        let mut expected = all((0..10).chain(6..end));
        expected.sort();
        assert_eq!(s.calls(partition), expected);
    }
    assert_eq!(logged(&[&s.topic, "the log was cut"]).len(), 2);
}
