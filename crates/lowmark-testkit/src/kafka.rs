//! Apache Kafka, from its Maven artifacts: a KRaft node on loopback, in a temporary folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port, run};
use crate::segments::truncate_segments;

/// Small internal topics, and groups that form and expire quickly.
const PROPERTIES: &str = "
process.roles=broker,controller
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=500
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.consumer.min.session.timeout.ms=1000
group.consumer.session.timeout.ms=6000
group.consumer.min.heartbeat.interval.ms=100
group.consumer.heartbeat.interval.ms=300
broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=16777216
log.index.size.max.bytes=1048576
";

const NEEDS_JAVA: &str = "Apache Kafka needs Java 17 or later";

/// How a broker differs from the usual one.
#[derive(Clone, Debug, Default)]
pub struct KafkaOptions {
    /// The port of the plain listener, in place of a free one.
    pub port: Option<u16>,
    /// More listeners: name, security protocol and port.
    pub listeners: Vec<(&'static str, &'static str, u16)>,
    /// Listeners that are reached through a proxy: name, security protocol, own port and the
    /// proxy's port.
    pub proxied: Vec<(String, &'static str, u16, u16)>,
    /// More lines for `server.properties`.
    pub properties: String,
    /// More arguments for formatting the storage.
    pub format_arguments: Vec<String>,
    /// Whether the JVM compiles for speed, and not for a quick start.
    pub optimize: bool,
    /// More options for the JVM.
    pub java_options: Vec<String>,
    /// Java source files with classes that `properties` name.
    pub plugins: Vec<PathBuf>,
}

impl KafkaOptions {
    /// For a broker that allows everything until [`Kafka::deny`] is called.
    pub fn with_acls() -> Self {
        let properties = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
            allow.everyone.if.no.acl.found=true";
        Self { properties: properties.to_owned(), ..Self::default() }
    }

    /// Turns both parts of KIP-890 off: an epoch for each transaction, and the leaders' check of a write.
    #[must_use]
    pub fn without_kip_890(mut self) -> Self {
        self.properties += "\ntransaction.partition.verification.enable=false\n";
        self.format_arguments.extend(["--feature", "transaction.version=0"].map(String::from));
        self
    }
}

/// A running broker. Dropping it stops it and removes its files, and so does this process's death.
pub struct Kafka {
    port: u16,
    optimize: bool,
    java_options: Vec<String>,
    jvm: Option<Daemon>,
    folder: TempDir,
}

impl Kafka {
    /// Starts a broker that allows everything until [`deny`](Self::deny) is called.
    pub fn with_acls() -> Result<Self> {
        Self::start(KafkaOptions::with_acls())
    }

    /// Denies everyone an operation on a topic, such as `Read`. It allows them the others.
    pub fn deny(&self, topic: &str, operation: &str) -> Result<()> {
        let address = self.address();
        for (kind, operation) in [("--allow-principal", "All"), ("--deny-principal", operation)] {
            let acl = ["--add", kind, "User:*", "--operation", operation, "--topic", topic];
            tool(
                "org.apache.kafka.tools.AclCommand",
                &[&["--bootstrap-server", &address], &acl[..]].concat(),
            )?;
        }
        Ok(())
    }

    /// Removes a topic's ACLs, which allows everything again.
    pub fn allow(&self, topic: &str) -> Result<()> {
        let arguments =
            ["--bootstrap-server", &self.address(), "--remove", "--force", "--topic", topic];
        tool("org.apache.kafka.tools.AclCommand", &arguments).map(drop)
    }

    /// Starts a broker, and waits until it serves.
    pub fn start(options: KafkaOptions) -> Result<Self> {
        Self::start_node(options, &[free_port()?], 0)
    }

    /// Starts one of the nodes whose controllers have these ports. It serves once most are up.
    pub(crate) fn start_node(options: KafkaOptions, quorum: &[u16], index: usize) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lowmark-kafka-").tempdir()?;
        let port = options.port.map_or_else(free_port, Ok)?;
        let usual = [("PLAINTEXT", "PLAINTEXT", port), ("CONTROLLER", "PLAINTEXT", quorum[index])];
        let direct = usual.into_iter().chain(options.listeners);
        let proxied =
            options.proxied.iter().map(|(n, kind, own, proxy)| (&**n, *kind, *own, *proxy));
        let listeners: Vec<_> = direct.map(|(n, kind, p)| (n, kind, p, p)).chain(proxied).collect();
        let list = |entry: fn(&(&str, &str, u16, u16)) -> String| {
            Vec::from_iter(listeners.iter().map(entry)).join(",")
        };
        let bound = list(|(name, _, port, _)| format!("{name}://127.0.0.1:{port}"));
        let advertised = list(|(name, _, _, port)| format!("{name}://127.0.0.1:{port}"));
        let protocols = list(|(name, protocol, ..)| format!("{name}:{protocol}"));
        let voters = quorum.iter().zip(1..).map(|(port, id)| format!("{id}@127.0.0.1:{port}"));
        let (optimize, java_options) = (options.optimize, options.java_options);
        let mut kafka = Self { port, optimize, java_options, jvm: None, folder };
        if !options.plugins.is_empty() {
            let mut javac = Command::new("javac");
            javac.args(["-proc:none", "-cp", class_path()?, "-d"]).arg(kafka.plugins());
            run(javac.args(&options.plugins))?;
        }
        let properties = format!(
            "{PROPERTIES}node.id={}\nlisteners={bound}\nadvertised.listeners={advertised}\n\
             listener.security.protocol.map={protocols}\n\
             controller.quorum.voters={}\nlog.dirs={}\n{}\n",
            index + 1,
            Vec::from_iter(voters).join(","),
            kafka.data().display(),
            options.properties,
        );
        let file = kafka.folder.path().join("server.properties");
        fs::write(&file, properties)?;

        let file = file.to_str().context("the temporary folder's name is not UTF-8")?;
        let mut format = vec!["format", "-t", "bG93bWFyay10ZXN0a2l0MQ", "-c", file];
        format.extend(options.format_arguments.iter().map(String::as_str));
        // The tool loads the classes that the properties name.
        let classes = format!("{}:{}", class_path()?, kafka.plugins().display());
        run(java_command(&classes, "kafka.tools.StorageTool").args(format)).context(NEEDS_JAVA)?;
        kafka.restart()?;
        Ok(kafka)
    }

    /// The plain listener's `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The folder with a folder for each partition.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn plugins(&self) -> PathBuf {
        self.folder.path().join("plugins")
    }

    /// Stops it with SIGKILL, and keeps its files.
    pub fn kill(&mut self) {
        self.jvm = None;
    }

    /// Kills the broker, truncates each partition's log at an offset, as an unclean leader
    /// election would, and starts the broker again. Each offset must begin a batch.
    pub fn truncate_logs(&mut self, topic: &str, partitions: &[(i32, i64)]) -> Result<()> {
        self.kill();
        truncate_segments(&self.data(), topic, partitions)?;
        self.restart()
    }

    /// Starts it again on the same files and ports, and waits until it serves.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let compiler =
            if self.optimize { "-XX:TieredStopAtLevel=4" } else { "-XX:TieredStopAtLevel=1" };
        let (mut command, folder) = (Command::new("java"), self.folder.path());
        command.args(["-Xmx1g", "-XX:-UsePerfData", compiler]).args(&self.java_options);
        let classes = format!("{}:{}", class_path()?, self.plugins().display());
        command.args(["-cp", &classes, "kafka.Kafka"]);
        command.arg(folder.join("server.properties"));
        let (name, ready, signal) = ("Kafka", "Kafka Server started", Signal::KILL);
        self.jvm =
            Some(Daemon::start(Launch { name, command, folder, ready, signal, user: None })?);
        Ok(())
    }
}

/// The brokers that a process's tests share: `LOWMARK_TEST_BROKERS`, or else one that is started
/// on first use and ends with the process.
pub fn shared_brokers() -> String {
    static KAFKA: OnceLock<Result<Kafka>> = OnceLock::new();
    env::var("LOWMARK_TEST_BROKERS").unwrap_or_else(|_| {
        match KAFKA.get_or_init(|| Kafka::start(KafkaOptions::default())) {
            Ok(kafka) => kafka.address(),
            Err(error) => panic!("{error:#}"),
        }
    })
}

/// Runs one of Kafka's own tools, and returns what it printed.
pub fn tool(main_class: &str, arguments: &[&str]) -> Result<String> {
    run(tool_command(main_class)?.args(arguments)).context(NEEDS_JAVA)
}

/// The command of one of Kafka's own tools.
pub fn tool_command(main_class: &str) -> Result<Command> {
    Ok(java_command(class_path()?, main_class))
}

fn java_command(classes: &str, main_class: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-cp", classes]);
    java.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=error", main_class]);
    java
}

fn class_path() -> Result<&'static str> {
    static CLASS_PATH: OnceLock<Result<String>> = OnceLock::new();
    let resolved = CLASS_PATH.get_or_init(|| resolve_class_path("pom.xml", None));
    resolved.as_deref().map_err(|error| anyhow::anyhow!("{error:#}"))
}

/// Has Maven fetch the jars, unless an earlier run with the same POM and version has.
pub(crate) fn resolve_class_path(pom: &str, version: Option<&str>) -> Result<String> {
    let home = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (pom, folder) = (home.join("kafka").join(pom), home.join("../../target"));
    let inputs = fs::read_to_string(&pom)? + version.unwrap_or_default();
    let cache = folder.join(format!("kafka-{:08x}.classpath", crc32fast::hash(inputs.as_bytes())));
    if let Ok(cached) = fs::read_to_string(&cache)
        && env::split_paths(&cached).all(|jar| jar.exists())
    {
        return Ok(cached);
    }
    fs::create_dir_all(&folder)?;
    let fresh = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
    let output = format!("-Dmdep.outputFile={}", fresh.display());
    let mut maven = Command::new("mvn");
    maven.args(["-B", "-q", "dependency:build-classpath", &output, "-f"]).arg(pom);
    maven.args(version.map(|version| format!("-Dkafka.version={version}")));
    run(&mut maven).context("Apache Kafka is fetched with Maven")?;
    fresh.persist(&cache)?;
    Ok(fs::read_to_string(cache)?)
}
