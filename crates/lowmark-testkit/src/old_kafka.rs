//! A release of Apache Kafka from before KRaft, with its ZooKeeper, on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port};
use crate::kafka::resolve_class_path;

const PROPERTIES: &str = "
broker.id=1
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
zookeeper.session.timeout.ms=60000
";

/// A running broker. Dropping it stops it and removes its files, and so does this process's death.
pub struct OldKafka {
    port: u16,
    _servers: [Daemon; 2],
    folder: TempDir,
}

impl OldKafka {
    /// Starts a release such as `2.7.0`, and waits until it serves.
    pub fn start(version: &str) -> Result<Self> {
        let class_path = resolve_class_path("old-pom.xml", Some(version))?;
        let folder = tempfile::Builder::new().prefix("lowmark-kafka-").tempdir()?;
        let start = |main_class, folder: &Path, properties: String, ready| {
            fs::create_dir_all(folder)?;
            fs::write(folder.join("server.properties"), properties)?;
            let mut command = Command::new("java");
            command.args(["-Xmx512m", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1"]);
            // These releases unmap an index through the JDK's internals.
            command.arg("--add-opens=java.base/sun.nio.ch=ALL-UNNAMED");
            command.args(["-cp", &class_path, main_class, "server.properties"]);
            let (name, signal) = (main_class, Signal::KILL);
            Daemon::start(Launch { name, command, folder, ready, signal, user: None })
        };
        let (port, zookeeper_port) = (free_port()?, free_port()?);
        let zookeeper = start(
            "org.apache.zookeeper.server.ZooKeeperServerMain",
            &folder.path().join("zookeeper"),
            format!(
                "dataDir=./data\nclientPortAddress=127.0.0.1\nclientPort={zookeeper_port}\n\
                 admin.enableServer=false\nforceSync=no\n"
            ),
            "binding to port",
        )?;
        let broker = start(
            "kafka.Kafka",
            folder.path(),
            format!(
                "{PROPERTIES}listeners=PLAINTEXT://127.0.0.1:{port}\nlog.dirs=data\n\
                 zookeeper.connect=127.0.0.1:{zookeeper_port}\n"
            ),
            "[KafkaServer id=1] started",
        )?;
        Ok(Self { port, _servers: [broker, zookeeper], folder })
    }

    /// Its `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The folder with a folder for each partition.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }
}
