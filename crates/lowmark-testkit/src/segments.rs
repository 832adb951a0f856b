//! Reads and cuts a broker's segment files, so that a test's log has the shape it needs.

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

/// Truncates each partition's log at an offset, which must begin a batch of its first segment.
pub(crate) fn truncate_segments(data: &Path, topic: &str, partitions: &[(i32, i64)]) -> Result<()> {
    for (partition, from) in partitions {
        let segment = data.join(format!("{topic}-{partition}/{:020}.log", 0));
        let bytes = fs::read(&segment)?;
        // A batch starts with its first offset and the length of its rest.
        let mut at = 0;
        while i64::from_be_bytes(bytes[at..at + 8].try_into()?) != *from {
            at += 12 + u32::from_be_bytes(bytes[at + 8..at + 12].try_into()?) as usize;
        }
        fs::write(segment, &bytes[..at])?;
    }
    Ok(())
}
