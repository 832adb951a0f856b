//! How a test starts and controls the worker process.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use lowmark::Order;
use lowmark_testkit::{Entry, Ledger, Scenario};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

/// The exit code of a worker whose shutdown could not commit.
pub const EXIT_COMMIT_FAILED: u8 = 3;

/// The orders, which a [`Variant`] names by index.
pub const ORDERS: [Order; 3] = [Order::Key, Order::Partition, Order::Unordered];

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
    /// The URL of the SQL store to run on, if any.
    pub database: Option<String>,
}

/// When a worker is to send itself SIGKILL. It is a line on its standard input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Starts `program` as a member of the scenario's group.
    pub fn start(
        program: &str,
        s: &Scenario,
        brokers: &str,
        variant: Variant,
        instance: usize,
        database: Option<&str>,
    ) -> Self {
        let (member, ledger) = (s.next_member(), s.ledger.path().to_owned());
        let (brokers, group, topic) = (brokers.to_owned(), s.group.clone(), s.topic.clone());
        let database = database.map(str::to_owned);
        let config =
            WorkerConfig { variant, brokers, group, topic, ledger, member, instance, database };
        let mut command = Command::new(program);
        command.arg(serde_json::to_string(&config).unwrap()).stdin(Stdio::piped());
        Self { member, child: command.spawn().unwrap(), ledger: s.ledger.clone() }
    }

    /// Tells it when to kill itself.
    pub fn kill_at(&mut self, kill_point: KillPoint) {
        // It may have ended already.
        let line = serde_json::to_string(&kill_point).unwrap();
        let _ = self.child.stdin.as_ref().map(|mut input| writeln!(input, "{line}"));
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

/// The manual's snippets compile.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/stores.md")]
struct Manual;
