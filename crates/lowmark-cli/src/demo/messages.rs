//! The JSON messages between the demo's parent process and a child.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::access::ClusterAccess;
use super::strategy::Strategy;

/// What a child is to run. It is sent on standard input, because a password on the command line
/// would be visible to other users.
#[derive(Serialize, Deserialize)]
pub(super) struct ChildConfig {
    pub(super) strategy: Strategy,
    pub(super) access: ClusterAccess,
    /// The name of both the topic and the group.
    pub(super) name: String,
    /// The temporary folder of the strategy that has a database.
    pub(super) folder: Option<PathBuf>,
    /// Whether the dead key's orders fail.
    pub(super) fails: bool,
}

/// An event that a child reports to the parent, as one line of JSON.
#[derive(Serialize, Deserialize)]
pub(super) enum ChildEvent {
    /// The child has received its first record.
    Started,
    /// The child has handled the order with this id.
    Finished(usize),
    /// lowmark's watermark in each partition.
    Watermarks(Vec<i64>),
}

impl ChildEvent {
    /// Once this returns the event is in the pipe, so the parent reads it even if the child is
    /// killed.
    pub(super) fn write(&self) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        Ok(io::stdout().write_all(line.as_bytes())?)
    }
}
