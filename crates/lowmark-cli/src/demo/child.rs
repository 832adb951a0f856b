//! The child's side: its orders come on standard input, and its ledger goes to standard output.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::ClientConfig;
use serde::{Deserialize, Serialize};

use super::orders::Order;
use super::strategies::Strategy;

/// How to reach the cluster.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Access {
    pub(super) brokers: String,
    pub(super) properties: Vec<(String, String)>,
}

impl Access {
    pub(super) fn config(&self) -> ClientConfig {
        let mut config: ClientConfig = self.properties.iter().cloned().collect();
        config.set("bootstrap.servers", &self.brokers);
        config
    }
}

/// What a child is to do. It is not on the command line, where a password would show.
#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    pub(super) strategy: Strategy,
    pub(super) access: Access,
    /// The name of both the topic and the group.
    pub(super) name: String,
    /// The temporary folder of the strategy that has a database.
    pub(super) folder: Option<PathBuf>,
}

/// A line that a child writes.
#[derive(Serialize, Deserialize)]
pub(super) enum Line {
    /// It has its first record.
    Began,
    /// It has handled the order with this id.
    Finished(usize),
    /// lowmark's watermark in each partition.
    Watermarks(Vec<i64>),
}

impl Line {
    /// Once this returns the line is in the pipe, where no kill can take it back.
    pub(super) fn write(&self) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        Ok(io::stdout().write_all(line.as_bytes())?)
    }
}

pub(crate) async fn run_child() -> Result<()> {
    let brief = io::stdin().lines().next().context("only `lowmark demo` runs this command")??;
    let brief: Brief = serde_json::from_str(&brief)?;
    let folder = brief.folder.clone();
    std::thread::spawn(|| {
        // The input ends when the parent does, however that comes about.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = folder.map(std::fs::remove_dir_all);
        std::process::exit(1);
    });
    brief.strategy.consume(&brief).await
}

/// The work, which is the same under every strategy. Returns the order's id.
pub(super) async fn handle(payload: Option<&[u8]>) -> Result<usize> {
    static BEGAN: Once = Once::new();
    // If the pipe is broken, the next line says so.
    BEGAN.call_once(|| _ = Line::Began.write());
    let order: Order = serde_json::from_slice(payload.unwrap_or_default())?;
    tokio::time::sleep(Duration::from_millis(order.millis)).await;
    Line::Finished(order.id).write().map(|()| order.id)
}
