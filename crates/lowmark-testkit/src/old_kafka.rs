//! A release of Apache Kafka from before KRaft, with its ZooKeeper, on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port};
use crate::kafka::resolve_class_path;
use crate::segments::truncate_segments;
use crate::{Admin, until};

const BROKER: &str = "kafka.Kafka";
/// The last line of a start that every release words in the same way.
const BROKER_SERVES: &str = "Kafka commitId";

const PROPERTIES: &str = "
log.dirs=data
sasl.enabled.mechanisms=PLAIN
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=16777216
log.index.size.max.bytes=1048576
zookeeper.connection.timeout.ms=60000
";

/// Before release 1.0, a broker logs through log4j alone.
const LOG4J: &str = "
log4j.rootLogger=INFO, out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
";

const JAAS: &str = r#"KafkaServer {
    org.apache.kafka.common.security.plain.PlainLoginModule required user_ann="secret";
};"#;

/// A running cluster. Dropping it stops it and removes its files, and so does this process's death.
pub struct OldKafka {
    brokers: Vec<Node>,
    _zookeeper: Daemon,
    class_path: String,
    _folder: TempDir,
}

struct Node {
    port: u16,
    sasl_port: u16,
    folder: PathBuf,
    jvm: Option<Daemon>,
}

impl OldKafka {
    /// Starts one broker of a release such as `2.7.0`, and waits until it serves.
    pub fn start(version: &str) -> Result<Self> {
        Self::start_cluster(version, 1)
    }

    /// The same with so many brokers, whose ids start at 1. The first is the controller.
    pub fn start_cluster(version: &str, brokers: usize) -> Result<Self> {
        let class_path = resolve_class_path("old-pom.xml", Some(version))?;
        let root = tempfile::Builder::new().prefix("lowmark-kafka-").tempdir()?;
        let (folder, zookeeper_port) = (root.path().join("zookeeper"), free_port()?);
        let properties = format!(
            "dataDir=./data\nclientPortAddress=127.0.0.1\nclientPort={zookeeper_port}\n\
             admin.enableServer=false\nforceSync=no\n"
        );
        configure(&folder, &properties)?;
        let main_class = "org.apache.zookeeper.server.ZooKeeperServerMain";
        let zookeeper = launch(&class_path, main_class, &folder, "binding to port")?;
        let mut nodes = Vec::new();
        for id in 1..=brokers {
            let (port, sasl_port) = (free_port()?, free_port()?);
            let folder = root.path().join(format!("broker-{id}"));
            // A broker that is killed is missed when its session ends.
            let session = if id == 1 { 60_000 } else { 6_000 };
            let properties = format!(
                "{PROPERTIES}broker.id={id}\nzookeeper.connect=127.0.0.1:{zookeeper_port}\n\
                 zookeeper.session.timeout.ms={session}\n\
                 listeners=PLAINTEXT://127.0.0.1:{port},SASL_PLAINTEXT://127.0.0.1:{sasl_port}\n"
            );
            configure(&folder, &properties)?;
            let jvm = Some(launch(&class_path, BROKER, &folder, BROKER_SERVES)?);
            nodes.push(Node { port, sasl_port, folder, jvm });
        }
        // A client that gets a broker's first metadata, which has no controller, may keep that for minutes.
        for node in &nodes {
            let admin = Admin::new(&format!("127.0.0.1:{}", node.port));
            until(|| admin.metadata().is_ok_and(|it| it.brokers().len() == brokers));
        }
        Ok(Self { brokers: nodes, _zookeeper: zookeeper, class_path, _folder: root })
    }

    /// The first broker's `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.brokers[0].port)
    }

    /// The same for a login with SASL PLAIN, as `ann` with the password `secret`.
    pub fn sasl_address(&self) -> String {
        format!("127.0.0.1:{}", self.brokers[0].sasl_port)
    }

    /// The first broker's folder with a folder for each partition.
    pub fn data(&self) -> PathBuf {
        self.brokers[0].folder.join("data")
    }

    /// Kills the last broker, truncates each partition's log there at an offset, and starts it again
    /// once `is_missed`. The controller, if it is another broker, has then begun a new leader epoch.
    pub fn truncate_logs(
        &mut self,
        topic: &str,
        partitions: &[(i32, i64)],
        is_missed: impl FnMut() -> bool,
    ) -> Result<()> {
        let node = self.brokers.last_mut().context("it has no broker")?;
        node.jvm = None;
        truncate_segments(&node.folder.join("data"), topic, partitions)?;
        until(is_missed);
        node.jvm = Some(launch(&self.class_path, BROKER, &node.folder, BROKER_SERVES)?);
        Ok(())
    }
}

fn configure(folder: &Path, properties: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("log4j.properties"), LOG4J)?;
    fs::write(folder.join("jaas.conf"), JAAS)?;
    Ok(fs::write(folder.join("server.properties"), properties)?)
}

fn launch(class_path: &str, main_class: &str, folder: &Path, ready: &str) -> Result<Daemon> {
    let mut command = Command::new("java");
    command.args(["-Xmx512m", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1"]);
    // These releases unmap an index through the JDK's internals.
    command.arg("--add-opens=java.base/sun.nio.ch=ALL-UNNAMED");
    command.arg("-Dlog4j.configuration=file:log4j.properties");
    command.args(["-Djava.security.auth.login.config=jaas.conf", "-Dzookeeper.sasl.client=false"]);
    command.args(["-cp", class_path, main_class, "server.properties"]);
    let (name, signal) = (main_class, Signal::KILL);
    Daemon::start(Launch { name, command, folder, ready, signal, user: None })
}
