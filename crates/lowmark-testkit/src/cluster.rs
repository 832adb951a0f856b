//! Three Apache Kafka nodes that keep three copies of everything.

use std::thread;

use anyhow::{Context, Result};

use crate::{Admin, Kafka, KafkaOptions, Link, free_port, until};

const NODES: usize = 3;

const PROPERTIES: &str = "
default.replication.factor=3
min.insync.replicas=2
offsets.topic.replication.factor=3
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
group.consumer.session.timeout.ms=3000
num.network.threads=1
num.io.threads=4
";

/// A cluster. Dropping it stops it and removes its files.
pub struct Cluster {
    /// The nodes; the first has the id 1.
    pub nodes: Vec<Kafka>,
    /// Separate ways to reach all the nodes.
    pub links: Vec<Link>,
}

impl Cluster {
    /// Starts it with this many links, and waits until it serves.
    pub fn start(links: usize) -> Result<Self> {
        let mut links = (0..links).map(|_| Link::new()).collect::<Result<Vec<_>>>()?;
        let quorum = &(0..NODES).map(|_| free_port()).collect::<Result<Vec<_>>>()?;
        let mut options = Vec::new();
        for _ in 0..NODES {
            let mut proxied = Vec::new();
            for (index, link) in links.iter_mut().enumerate() {
                let port = free_port()?;
                proxied.push((format!("LINK{index}"), port, link.add(port)?));
            }
            let properties = PROPERTIES.to_owned();
            options.push(KafkaOptions { proxied, properties, ..KafkaOptions::default() });
        }
        let nodes = thread::scope(|scope| {
            let start = |(index, node)| scope.spawn(move || Kafka::start_node(node, quorum, index));
            let starting: Vec<_> = options.into_iter().enumerate().map(start).collect();
            starting.into_iter().map(|node| node.join().expect("no panic")).collect::<Result<_>>()
        })?;
        let cluster = Self { nodes, links };
        cluster.until_healthy();
        Ok(cluster)
    }

    /// The nodes' direct addresses, which bypass the links.
    pub fn brokers(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(Kafka::address)).join(",")
    }

    /// The index of the leader of each partition of the topics whose names start like this.
    pub fn leaders(&self, prefix: &str) -> Result<Vec<usize>> {
        let metadata = Admin::new(&self.brokers()).metadata()?;
        let topics = metadata.topics().iter().filter(|topic| topic.name().starts_with(prefix));
        let leaders = topics.flat_map(|topic| topic.partitions()).map(|p| p.leader() - 1);
        leaders.map(|index| index.try_into().context("a partition has no leader")).collect()
    }

    /// Waits until every node is up and has all of every partition.
    pub fn until_healthy(&self) {
        let admin = Admin::new(&self.brokers());
        until(|| {
            admin.metadata().is_ok_and(|metadata| {
                let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
                metadata.brokers().len() == NODES && partitions.all(|p| p.isr().len() == NODES)
            })
        });
    }
}
