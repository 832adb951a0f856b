//! How a test starts and controls the worker process.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use lowmark::Order;
use lowmark_testkit::{Entry, Ledger, Resource, Scenario, until};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

/// The exit code of a worker whose shutdown could not commit.
pub const EXIT_COMMIT_FAILED: u8 = 3;

/// The orders, which a [`Variant`] names by index.
pub const ORDERS: [Order; 3] = [Order::Key, Order::Partition, Order::Unordered];

/// The keys that fail in a variant with dead keys.
pub const DEAD_KEYS: [&str; 2] = ["1", "2"];

/// The `max.message.bytes` of the output topic in a variant with outputs.
pub const OUTPUT_LIMIT: usize = 20_000;

/// The file whose existence mends the dead keys of the workers that write to this ledger.
pub fn mended_file(ledger: &Path) -> PathBuf {
    ledger.with_file_name("mended")
}

/// A rebalance protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are Kafka's names")]
pub enum Protocol {
    Eager,
    #[default]
    Cooperative,
    Consumer,
}

/// How a group's workers are set up.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Variant {
    pub order: usize,
    pub protocol: Protocol,
    pub batches: bool,
    pub static_members: bool,
    /// Whether most records take no time.
    pub quick: bool,
    /// Whether the [`DEAD_KEYS`] fail until the file [`mended_file`] exists. The budget is then so
    /// small that their lanes are parked.
    pub dead_keys: bool,
    /// Whether its records have exactly-once outputs, and some of them dead letters.
    pub outputs: bool,
}

/// The settings of a worker whose memory or traffic is measured. Its handler never fails, and the
/// settings that are not named here keep lowmark's defaults.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Workload {
    /// The memory budget in bytes.
    pub memory_budget: usize,
    /// The size of the topic's largest record batch after decompression.
    pub largest_batch: usize,
    /// The number of slots.
    pub concurrency: usize,
    /// How long the handler takes for each record.
    pub handler_time: Duration,
    /// The handlers of the partitions below this number wait for [`Worker::release`].
    pub held_partitions: i32,
    /// If it is not 0, each record has an exactly-once output of this size.
    pub output_bytes: usize,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            memory_budget: 16 << 20,
            largest_batch: 1 << 20,
            concurrency: 256,
            handler_time: Duration::ZERO,
            held_partitions: 0,
            output_bytes: 0,
        }
    }
}

/// The worker's one argument.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct WorkerConfig {
    pub variant: Variant,
    pub brokers: String,
    pub group: String,
    pub topic: String,
    pub ledger: PathBuf,
    pub member: u32,
    pub instance: usize,
    /// More of the client's properties.
    pub properties: Vec<(String, String)>,
    /// The URL of the SQL store to run on, if any.
    pub database: Option<String>,
    /// What to run in place of the variant's settings and handler, if anything.
    pub workload: Option<Workload>,
}

impl WorkerConfig {
    /// For a new member of the scenario's group, with the default variant.
    pub fn new(s: &Scenario) -> Self {
        Self {
            variant: Variant::default(),
            brokers: s.member_brokers(),
            group: s.group.clone(),
            topic: s.topic.clone(),
            ledger: s.ledger.path().to_owned(),
            member: s.next_member(),
            instance: 0,
            properties: vec![("client.id".to_owned(), s.group.clone())],
            database: None,
            workload: None,
        }
    }

    /// Where the worker writes its log.
    pub fn log_file(&self) -> PathBuf {
        self.ledger.with_file_name(format!("member-{}.log", self.member))
    }
}

/// A line on the worker's standard input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Instruction {
    /// Send yourself SIGKILL at this point.
    KillAt(KillPoint),
    /// Let the handlers of the held partitions return.
    Release,
}

/// When a worker is to send itself SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KillPoint {
    /// In the middle of its next handler call.
    MidBatch,
    /// While a commit is on its way.
    InCommit,
    /// While it waits for a handler in a shutdown's drain.
    InDrain,
}

/// A running worker. It shuts down when its standard input ends, so it cannot outlive the test.
pub struct Worker {
    /// Its number in the ledger.
    pub member: u32,
    child: Child,
    ledger: Ledger,
}

impl Worker {
    /// Starts `program`, which is the worker's binary.
    pub fn start(program: &str, config: &WorkerConfig) -> Self {
        let mut command = Command::new(program);
        command.arg(serde_json::to_string(config).unwrap()).stdin(Stdio::piped());
        let ledger = Ledger::open(&config.ledger).unwrap();
        Self { member: config.member, child: command.spawn().unwrap(), ledger }
    }

    /// Tells it when to kill itself.
    pub fn kill_at(&mut self, point: KillPoint) {
        self.send(Instruction::KillAt(point));
    }

    /// Lets the handlers of its held partitions return.
    pub fn release(&mut self) {
        self.send(Instruction::Release);
    }

    fn send(&mut self, instruction: Instruction) {
        // The write fails if the worker has ended already.
        let line = serde_json::to_string(&instruction).unwrap();
        let _ = self.child.stdin.as_ref().map(|mut input| writeln!(input, "{line}"));
    }

    /// Shuts it down, which must succeed, and checks that it has recorded its resident memory.
    #[track_caller]
    pub fn stop(&mut self) {
        self.request_shutdown();
        until(|| self.status().is_some());
        assert!(self.status().unwrap().success());
        let is_reading = |entry: &Entry| matches!(*entry, Entry::Used { member, what: Resource::ResidentBytes, .. } if member == self.member);
        let peak = self.ledger.entries().into_iter().rfind(is_reading);
        println!("{:?}", peak.expect("the worker records its resident memory"));
    }

    /// Asks it to shut down.
    pub fn request_shutdown(&mut self) {
        self.child.stdin = None;
    }

    /// Sends it a signal, unless it is known to have ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        if !self.child.wait().unwrap().success() {
            self.ledger.add([Entry::Killed { member: self.member }]);
        }
    }
}

#[cfg(doctest)]
mod manual;
