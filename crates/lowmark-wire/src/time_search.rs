//! Finds a partition's last record from before a time.
//!
//! Timestamps need not rise, and the broker finds only the first record from a time on. So the records
//! behind that one are read.

use std::ops::Range;

use lowmark_core::{Cause, ClientError, TopicPartition};

use crate::TokenHandle;
use crate::config::FetchConfig;
use crate::log_reader::LogReader;

/// The search ends at so many later records in a row.
const LATER_IN_A_ROW: usize = 1000;

/// For each range, the offset after its last record from before a time in milliseconds, or else the
/// range's start. The records of open and aborted transactions count.
pub fn find_ends_before(
    config: &FetchConfig,
    token: TokenHandle,
    ranges: &[(&TopicPartition, Range<i64>)],
    time: i64,
) -> Result<Vec<i64>, ClientError> {
    let mut reader = LogReader::new(&config.uncommitted(), token);
    let search = |(partition, offsets): &(&TopicPartition, Range<i64>)| {
        let (mut end, mut later_in_a_row) = (offsets.start, 0);
        for record in reader.seek((*partition).clone(), offsets.clone()) {
            let record = match record {
                // A batch that cannot be decoded ends the search, or no partition would ever start.
                Err(error) if error.cause == Cause::Fatal => break,
                record => record?,
            };
            if record.record().timestamp >= time {
                later_in_a_row += 1;
            } else {
                (later_in_a_row, end) = (0, record.offset() + 1);
            }
            if later_in_a_row == LATER_IN_A_ROW {
                break;
            }
        }
        Ok(end)
    };
    ranges.iter().map(search).collect()
}
