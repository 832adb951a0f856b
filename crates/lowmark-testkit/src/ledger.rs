//! The history of a scenario, in a file that several processes append to and that outlives them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowmark::Order;
use serde::{Deserialize, Serialize};

/// A partition: a hash of its topic's name, and its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Log(pub u32, pub i32);

impl Log {
    /// Names a partition.
    pub fn new(topic: &str, partition: i32) -> Self {
        Self(crc32fast::hash(topic.as_bytes()), partition)
    }
}

/// A record's lane within its partition; none if it is a lane of its own.
pub(crate) fn lane(order: Order, key: Option<&[u8]>) -> Option<u64> {
    match order {
        Order::Key => key.map(|key| lowmark_core::hash_key(tenant(key).unwrap_or(key))),
        Order::Partition => Some(0),
        _ => None,
    }
}

/// The part before the slash of a key such as `tenant-7/rest`. Such keys are for members that order
/// [by tenant](crate::Member::by_tenant).
pub(crate) fn tenant(key: &[u8]) -> Option<&[u8]> {
    key.split(|&byte| byte == b'/').next().filter(|_| key.starts_with(b"tenant-"))
}

/// Something of which a member may use only so much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    /// The peak resident memory of its process, as the operating system counts it. Only a member
    /// that has a process to itself records this.
    ResidentBytes,
    /// The part of the budget that lowmark itself reports as used, in `Status::memory`.
    SelfReportedBytes,
    /// The time from a request to shut down until `run` returned.
    ShutdownMilliseconds,
}

/// Something that happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Entry {
    /// A record that consumers must run was written. The entry may come after the record's start.
    Written { log: Log, offset: i64, lane: Option<u64> },
    /// These offsets need not run: the test committed past them, or deleted them.
    Exempt { log: Log, offsets: Range<i64> },
    /// From now on, a record of this log finishes the earlier ones of its lane.
    LatestOnly { log: Log },
    /// The log is truncated at an offset, which also ends every ownership of it.
    Truncated { log: Log, from: i64 },
    /// A member's ownership begins.
    Assigned { member: u32, log: Log },
    /// A member's ownership ends: after a drain, or with the partition lost.
    Revoked { member: u32, log: Log, lost: bool },
    /// A member's process was killed.
    Killed { member: u32 },
    /// A handler was given a record. The records of a batch share their `call`.
    Started { member: u32, log: Log, offset: i64, call: u64 },
    /// That handler returned, or was dropped.
    Ended { member: u32, log: Log, offset: i64, call: u64, finished: bool },
    /// The policy skips a record, or sends it to the dead-letter topic.
    GivenUp { member: u32, log: Log, offset: i64 },
    /// A member has run for another [`TICK`](crate::TICK), in which its status gave no reason to hold
    /// this partition's records back. `unfinished` is from its watermark to the log's end.
    Tick { member: u32, log: Log, unfinished: Range<i64>, has_free_slot: bool, is_parking: bool },
    /// The scenario's settings make a record wait for up to this many more ticks.
    MayWait { ticks: u64 },
    /// The broker was seen to have this commit. `lanes` has the lanes that are unfinished within
    /// `finished`, each with its first unfinished offset.
    Committed { log: Log, offset: i64, finished: Vec<Range<i64>>, lanes: Vec<(u64, i64)> },
    /// A member's commit succeeded.
    CommitAcknowledged { member: u32 },
    /// A member's commit failed.
    CommitFailed { member: u32 },
    /// How much of something a member used, and how much it was allowed.
    Used { member: u32, what: Resource, used: u64, allowed: u64 },
}

/// A file with a line of JSON for each entry. Its order is the order in which things happened.
#[derive(Clone, Debug)]
pub struct Ledger {
    path: PathBuf,
    file: Arc<File>,
}

impl Ledger {
    /// Opens a ledger, and creates the file if it is missing.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(path)?;
        Ok(Self { path: path.into(), file: file.into() })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Appends entries with one write.
    pub fn add(&self, entries: impl IntoIterator<Item = Entry>) {
        // SIGKILL can cut a write short, so each entry starts with a newline.
        let mut lines = Vec::with_capacity(128);
        for entry in entries {
            lines.push(b'\n');
            serde_json::to_writer(&mut lines, &entry).expect("an entry is plain data");
        }
        (&*self.file).write_all(&lines).expect("the ledger is writable");
    }

    /// Every entry, leaving out one that is cut short.
    pub fn entries(&self) -> Vec<Entry> {
        let text = fs::read_to_string(&self.path).expect("the ledger is readable");
        let parse = |line| match serde_json::from_str(line) {
            Err(error) if error.is_eof() => None,
            entry => Some(entry.expect("the ledger holds entries")),
        };
        text.lines().filter_map(parse).collect()
    }
}
