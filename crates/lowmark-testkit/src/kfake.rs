//! franz-go's kfake, which is a second implementation of Kafka's protocol, on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use rdkafka::types::RDKafkaApiKey;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port, run};

/// A running cluster, which keeps its records in memory. Dropping it stops it, and so does this
/// process's death. A scenario runs on it as `Broker::Kafka(kfake.address())`.
pub struct Kfake {
    ports: Vec<u16>,
    _server: Daemon,
    _folder: TempDir,
}

impl Kfake {
    /// Starts so many brokers, which speak the requests in `newest` only up to those versions.
    pub fn start(brokers: usize, newest: &[(RDKafkaApiKey, i16)]) -> Result<Self> {
        static PROGRAM: LazyLock<Result<PathBuf>> = LazyLock::new(build);
        let program = PROGRAM.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let ports = (0..brokers).map(|_| free_port()).collect::<Result<Vec<_>>>()?;
        let mut command = Command::new(program);
        command.arg(Vec::from_iter(ports.iter().map(u16::to_string)).join(","));
        command.args(newest.iter().map(|&(key, version)| format!("{}={version}", key as i16)));
        let folder = tempfile::Builder::new().prefix("lowmark-kfake-").tempdir()?;
        let server = Daemon::start(Launch {
            name: "kfake",
            command,
            folder: folder.path(),
            ready: "kfake serves",
            signal: Signal::KILL,
            user: None,
        })?;
        Ok(Self { ports, _server: server, _folder: folder })
    }

    /// The brokers' `host:port`, with commas between.
    pub fn address(&self) -> String {
        Vec::from_iter(self.ports.iter().map(|port| format!("127.0.0.1:{port}"))).join(",")
    }
}

/// Go leaves the program alone if it is up to date.
fn build() -> Result<PathBuf> {
    let home = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = home.join("../../target/kfake");
    let mut go = Command::new("go");
    go.args(["build", "-buildvcs=false", "-o"]).arg(&program).current_dir(home.join("kfake"));
    run(&mut go).context("kfake is built with Go")?;
    Ok(program)
}
