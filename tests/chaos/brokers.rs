//! Faults of the cluster and the network. The sleeps are the schedule.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{Cluster, Link, LinkState};

use crate::counters::Counters;

/// Time for the round's topics to be made.
const TOPIC_CREATION_TIME: Duration = Duration::from_secs(8);

/// Kills one broker at a time, the coordinator or a leader, and brings it back.
pub(crate) fn kill_brokers(
    cluster: &mut Cluster,
    mut random: Rng,
    until: Instant,
    counters: &Counters,
) {
    sleep(TOPIC_CREATION_TIME);
    while Instant::now() < until {
        let targets = [
            ("broker kills: coordinator", "__consumer_offsets"),
            ("broker kills: leader", "lowmark"),
        ];
        let ((fault, topics), choice) = (targets[random.usize(..2)], random.usize(..));
        let leaders = cluster.leaders(topics).unwrap();
        if let Some(index) = choice.checked_rem(leaders.len()) {
            let node = &mut cluster.nodes[leaders[index]];
            node.kill();
            counters.add(fault, 1);
            sleep(Duration::from_millis(random.u64(..3000)));
            node.restart().unwrap();
            cluster.until_healthy();
        }
        sleep(Duration::from_millis(random.u64(1000..5000)));
    }
}

/// Cuts or slows one link at a time, sometimes for longer than a session.
pub(crate) fn disrupt_links(links: &[Link], mut random: Rng, until: Instant, counters: &Counters) {
    while Instant::now() < until {
        sleep(Duration::from_millis(random.u64(2000..10_000)));
        let link = &links[random.usize(..links.len())];
        let slow = LinkState::Delayed(Duration::from_millis(random.u64(20..400)));
        let faults = [("links cut", LinkState::Cut), ("links delayed", slow)];
        let (fault, link_random) = faults[random.usize(..2)];
        link.set(link_random);
        counters.add(fault, 1);
        sleep(Duration::from_millis(random.u64(50..5000)));
        link.set(LinkState::Up);
    }
}
