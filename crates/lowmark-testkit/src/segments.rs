//! Reads a broker's segment files, so that a test can check that its log has the shape it needs.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;

/// The header of a record batch in message format 2.
#[derive(Clone, Debug)]
pub struct StoredBatch {
    /// The offsets that it was written with.
    pub offsets: Range<i64>,
    /// How many records it has. Compaction leaves fewer records than offsets.
    pub records: i64,
    /// Its size in the log.
    pub bytes: usize,
    /// The number of its codec: 0 for none, and then gzip, snappy, lz4 and zstd.
    pub codec: u8,
    /// Whether it is a part or the marker of a transaction.
    pub is_transactional: bool,
}

/// The batches of a partition that nothing writes to, in the order of their offsets. `data` is the
/// broker's folder of partitions.
pub fn stored_batches(data: &Path, topic: &str, partition: i32) -> Result<Vec<StoredBatch>> {
    let mut batches = Vec::new();
    for file in fs::read_dir(data.join(format!("{topic}-{partition}")))? {
        let path = file?.path();
        if path.extension().is_none_or(|extension| extension != "log") {
            continue;
        }
        let segment = fs::read(path)?;
        let mut rest = &segment[..];
        while !rest.is_empty() {
            let number = |at: Range<usize>| rest[at].iter().fold(0, |n, &b| n << 8 | i64::from(b));
            let (first, bytes, attributes) = (number(0..8), 12 + number(8..12) as usize, rest[22]);
            batches.push(StoredBatch {
                offsets: first..first + number(23..27) + 1,
                records: number(57..61),
                bytes,
                codec: attributes & 0x07,
                is_transactional: attributes & 0x10 != 0,
            });
            rest = &rest[bytes..];
        }
    }
    batches.sort_by_key(|batch| batch.offsets.start);
    Ok(batches)
}
