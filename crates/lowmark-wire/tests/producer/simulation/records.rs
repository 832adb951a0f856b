//! The records whose outputs are written, and what the logs must hold in the end.

use std::collections::BTreeMap;

use fastrand::Rng;
use lowmark_core::{OutputRecord, Outputs, varint};

use super::cluster::{Cluster, offsets_partition};

pub(super) const TOPICS: [&str; 2] = ["left", "right"];
pub(super) const PARTITIONS: i32 = 3;
/// The topics' `max.message.bytes`.
pub(super) const BATCH_LIMIT: usize = 300;
const INVALID: &[u8] = b"invalid";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Open,
    Written,
    Refused,
}

pub(super) struct Record {
    pub(super) outputs: Outputs,
    /// Whether one of them can never be written.
    pub(super) is_bad: bool,
    pub(super) fate: Fate,
    /// How many writes have had it.
    pub(super) writes: usize,
}

impl Record {
    pub(super) fn new(number: usize, random: &mut Rng) -> Self {
        let mut is_bad = false;
        let outputs = Vec::from_iter((0..random.usize(..3)).map(|index| {
            let payload = match random.u8(..40) {
                0 => INVALID.to_vec(),
                1 => vec![0; BATCH_LIMIT],
                _ => vec![0; random.usize(..60)],
            };
            is_bad |= payload == INVALID || payload.len() == BATCH_LIMIT;
            OutputRecord {
                topic: (*random.choice(&TOPICS).unwrap()).into(),
                key: Some(format!("{number} {index}").into_bytes().into()),
                payload: Some(payload.into()),
                ..OutputRecord::default()
            }
        }));
        Self { outputs: Outputs::new(&outputs), is_bad, fate: Fate::Open, writes: 0 }
    }
}

pub(super) fn tag_of(mut body: &[u8]) -> (usize, usize) {
    let key = str::from_utf8(varint::take_field(&mut body).unwrap().unwrap()).unwrap();
    let (number, index) = key.split_once(' ').unwrap();
    (number.parse().unwrap(), index.parse().unwrap())
}

pub(super) fn is_invalid(mut body: &[u8]) -> bool {
    varint::take_field(&mut body);
    varint::take_field(&mut body) == Some(Some(INVALID))
}

/// Every write takes the first open records, so each partition must have them in order.
pub(super) fn audit(records: &[Record], cluster: &Cluster, has_transactions: bool) {
    let mut copies = BTreeMap::<_, usize>::new();
    for (name, partition) in &cluster.partitions {
        assert!(partition.pending.is_empty(), "{name} has a transaction that never ends");
        let mut last = None;
        for entry in partition.committed.iter().filter(|_| *name != offsets_partition()) {
            let count = copies.entry(entry.tag).or_default();
            *count += 1;
            if *count == 1 && !records[entry.tag.0].is_bad {
                assert!(
                    last.replace(entry.tag) < Some(entry.tag),
                    "{name}: {entry:?} is out of order"
                );
            }
        }
    }
    for (number, record) in records.iter().enumerate() {
        assert_eq!(record.fate, if record.is_bad { Fate::Refused } else { Fate::Written });
        let allowed = match (has_transactions, record.is_bad) {
            (true, true) => 0..=0,
            (true, false) => 1..=1,
            (false, true) => 0..=record.writes,
            // Within one write, the sequence numbers prevent a repeat.
            (false, false) => 1..=record.writes,
        };
        for index in 0..record.outputs.iter().count() {
            let count = copies.get(&(number, index)).copied().unwrap_or(0);
            assert!(
                allowed.contains(&count),
                "output {index} of record {number} is there {count} times"
            );
        }
    }
}
