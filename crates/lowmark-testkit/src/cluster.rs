//! Three Apache Kafka nodes that keep three copies of everything.

use std::thread;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::secure::{certificate, sasl_properties, scram_credentials, tls_properties};
use crate::{Admin, Kafka, KafkaOptions, Link, SecureKafka, free_port, until};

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
replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector
";

/// How a client connects through a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Security {
    /// Without encryption or a login.
    Plaintext,
    /// Over TLS, with a client certificate.
    MutualTls,
    /// Over TLS, with SCRAM.
    Sasl,
}

impl Security {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Plaintext, Self::MutualTls, Self::Sasl];

    fn protocol(self) -> &'static str {
        match self {
            Self::Plaintext => "PLAINTEXT",
            Self::MutualTls => "SSL",
            Self::Sasl => "SASL_SSL",
        }
    }
}

/// A cluster. Dropping it stops it and removes its files.
pub struct Cluster {
    /// The nodes; the first has the id 1 and is in the rack `rack-1`.
    pub nodes: Vec<Kafka>,
    /// Separate ways to reach all the nodes. Each has a proxy for each node and kind of security.
    pub links: Vec<Link>,
    certificates: TempDir,
}

impl Cluster {
    /// Starts it with this many links, and waits until it serves.
    pub fn start(links: usize) -> Result<Self> {
        Self::start_with(links, |options| options)
    }

    /// The same, with a change to each node's options.
    pub fn start_with(links: usize, change: fn(KafkaOptions) -> KafkaOptions) -> Result<Self> {
        let mut links = (0..links).map(|_| Link::new()).collect::<Result<Vec<_>>>()?;
        let quorum = &(0..NODES).map(|_| free_port()).collect::<Result<Vec<_>>>()?;
        let certificates = tempfile::tempdir()?;
        let [_, _, broker_store] = certificate(certificates.path(), "broker");
        let [client_cert, ..] = certificate(certificates.path(), "client");
        let tls = tls_properties(&broker_store, &client_cert);
        let mut options = Vec::new();
        for id in 1..=NODES {
            let mut properties = format!("{PROPERTIES}{tls}broker.rack=rack-{id}\n");
            let mut proxied = Vec::new();
            for (index, link) in links.iter_mut().enumerate() {
                for security in Security::ALL {
                    let (name, port) =
                        (format!("{security:?}{index}").to_uppercase(), free_port()?);
                    proxied.push((name, security.protocol(), port, link.add(port)?));
                }
                properties += &format!("listener.name.mutualtls{index}.ssl.client.auth=required\n");
                properties += &sasl_properties(&format!("sasl{index}"));
            }
            let format_arguments = scram_credentials();
            options.push(KafkaOptions {
                proxied,
                properties,
                format_arguments,
                ..KafkaOptions::default()
            });
        }
        let nodes = thread::scope(|scope| {
            let start =
                |(index, node)| scope.spawn(move || Kafka::start_node(change(node), quorum, index));
            let starting: Vec<_> = options.into_iter().enumerate().map(start).collect();
            starting.into_iter().map(|node| node.join().expect("no panic")).collect::<Result<_>>()
        })?;
        let cluster = Self { nodes, links, certificates };
        cluster.until_healthy();
        Ok(cluster)
    }

    /// The nodes' direct addresses, which bypass the links.
    pub fn brokers(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(Kafka::address)).join(",")
    }

    /// The port at which a link reaches each node with this security.
    pub fn ports(link: &Link, security: Security) -> Vec<u16> {
        link.ports().chunks(Security::ALL.len()).map(|node| node[security as usize]).collect()
    }

    /// The nodes' addresses through a link, with this security.
    pub fn route(link: &Link, security: Security) -> String {
        let address = |port| format!("127.0.0.1:{port}");
        Vec::from_iter(Self::ports(link, security).into_iter().map(address)).join(",")
    }

    /// The properties that a client needs for this security.
    pub fn client_properties(&self, security: Security) -> Vec<(String, String)> {
        let file = |name| self.certificates.path().join(name).display().to_string();
        let mut properties = match security {
            Security::Plaintext => return Vec::new(),
            Security::MutualTls => vec![
                ("ssl.certificate.location", file("client.crt")),
                ("ssl.key.location", file("client.key")),
            ],
            Security::Sasl => vec![
                ("sasl.mechanism", "SCRAM-SHA-512".to_owned()),
                ("sasl.username", "ann".to_owned()),
                ("sasl.password", SecureKafka::PASSWORD.to_owned()),
            ],
        };
        properties.push(("security.protocol", security.protocol().to_owned()));
        properties.push(("ssl.ca.location", file("broker.crt")));
        properties.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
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
