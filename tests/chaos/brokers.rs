//! Faults of the cluster and the network. The sleeps are the schedule.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use lowmark_testkit::{Admin, Cluster, JavaClient, Link, LinkState, until};

use crate::plan::GROUPS;
use crate::round::{Event, Round};

/// A request to create a topic is not repeated, so the cluster is left alone until all are done.
fn await_topics(round: &Round) {
    until(|| round.counted(Event::TopicsCreated) == GROUPS);
}

/// Kills one broker at a time, a coordinator or a leader, and brings it back.
pub(crate) fn kill_brokers(
    cluster: &mut Cluster,
    faults: &[Event],
    mut random: Rng,
    round: &Round,
) {
    await_topics(round);
    while round.is_running() {
        let fault = round.choose(faults, &mut random);
        let topics = match fault {
            Event::CoordinatorKilled => "__consumer_offsets",
            Event::TransactionCoordinatorKilled => "__transaction_state",
            _ => "lowmark",
        };
        let leaders = cluster.leaders(topics).unwrap();
        if let Some(index) = random.usize(..).checked_rem(leaders.len()) {
            let node = &mut cluster.nodes[leaders[index]];
            node.kill();
            sleep(Duration::from_millis(random.u64(..3000)));
            node.restart().unwrap();
            cluster.until_healthy();
            round.count(fault, 1);
        }
        sleep(Duration::from_millis(random.u64(1000..5000)));
    }
}

/// Gives one partition after another a new leader, while its old leader stays up.
pub(crate) fn move_leaders(admin: &Admin, java: &mut JavaClient, mut random: Rng, round: &Round) {
    await_topics(round);
    while round.is_running() {
        // A move can fail while a broker is down. It then does not count.
        round.count(Event::LeaderMoved, move_leader(admin, java, &mut random).is_ok().into());
        sleep(Duration::from_millis(random.u64(..2000)));
    }
}

fn move_leader(admin: &Admin, java: &mut JavaClient, random: &mut Rng) -> Result<()> {
    let metadata = admin.metadata()?;
    let mut topics = Vec::from_iter(metadata.topics());
    // A topic's name starts with the time of its creation, so this round's topics come last.
    topics.retain(|topic| topic.name().starts_with("lowmark"));
    topics.sort_by_key(|topic| topic.name());
    let topic =
        *random.choice(&topics[topics.len().saturating_sub(GROUPS)..]).context("no topic")?;
    let partition = random.choice(topic.partitions()).context("no partition")?;
    let mut replicas = partition.replicas().to_vec();
    ensure!(partition.isr().len() == replicas.len(), "a replica is out of sync");
    let leader = replicas.iter().position(|&id| id == partition.leader()).context("no leader")?;
    let next = (leader + random.usize(1..replicas.len())) % replicas.len();
    replicas.rotate_left(next);
    java.assign(topic.name(), partition.id(), &replicas)
}

/// Cuts or slows one link at a time, sometimes for longer than a session.
pub(crate) fn disrupt_links(links: &[Link], mut random: Rng, round: &Round) {
    while round.is_running() {
        sleep(Duration::from_millis(random.u64(2000..10_000)));
        let link = &links[random.usize(..links.len())];
        let delayed = LinkState::Delayed(Duration::from_millis(random.u64(20..400)));
        let fault = round.choose(&[Event::LinkCut, Event::LinkDelayed], &mut random);
        link.set(if fault == Event::LinkCut { LinkState::Cut } else { delayed });
        sleep(Duration::from_millis(random.u64(50..5000)));
        link.set(LinkState::Up);
        round.count(fault, 1);
    }
}
