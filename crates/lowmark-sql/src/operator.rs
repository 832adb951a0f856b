//! An operator's rewinds and skips.
//!
//! Each is made under the lease that was read just before, and ends it. So one that reaches the
//! server after its caller has given up cannot change what a later owner has done.

use lowmark::__transactional::{Lease, StoredProgress};
use lowmark::TopicPartition;

use crate::Error;
use crate::dialect::Dialect;
use crate::leases::check_group;
use crate::pool::StorePool;
use crate::statements;

/// How often a change is tried, if a load ends the lease between the read and the write.
const TRIES: usize = 10;

/// A partition's row, as an operator finds it.
pub(crate) struct Found {
    lease: Lease,
    progress: StoredProgress,
}

impl Found {
    /// The offset after the last finished record. The log has reached at least so far.
    pub(crate) fn known_end(&self) -> i64 {
        let watermark = self.progress.position.offset;
        self.progress.restored().spans.last().map_or(watermark, |last| last.end.max(watermark))
    }
}

impl<DB: Dialect> StorePool<DB> {
    pub(crate) async fn find(
        &self,
        group: &str,
        partition: &TopicPartition,
    ) -> Result<Found, Error> {
        check_group(group)?;
        self.open_tables().await?;
        let read = statements::read::<DB>(group, Some(&[partition]));
        let not_stored =
            || Error::NotStored { group: group.to_owned(), partition: partition.clone() };
        let (lease, progress) =
            self.read_progress(read).await?.remove(partition).ok_or_else(not_stored)?;
        Ok(Found { lease, progress })
    }

    pub(crate) async fn rewind(
        &self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
    ) -> Result<(), Error> {
        if offset < 0 {
            return Err(Error::NegativeOffset(offset));
        }
        let plan = |found: &Found| Ok(Some(statements::rewind::<DB>(group, &found.lease, offset)));
        self.change(group, partition, plan).await.map(drop)
    }

    /// Without the log's end, only the store's own knowledge of it counts.
    pub(crate) async fn skip(
        &self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
        log_end: Option<i64>,
    ) -> Result<bool, Error> {
        let plan = |found: &Found| {
            if offset < found.progress.position.offset {
                return Ok(None);
            }
            let end = log_end.unwrap_or_else(|| found.known_end());
            if offset >= end {
                return Err(Error::BeyondLog { partition: partition.clone(), offset, end });
            }
            Ok(Some(statements::skip::<DB>(group, &found.lease, offset)))
        };
        self.change(group, partition, plan).await
    }

    /// Sends the message that `plan` makes for the partition's row. Returns `false` if it makes none.
    async fn change(
        &self,
        group: &str,
        partition: &TopicPartition,
        plan: impl Fn(&Found) -> Result<Option<String>, Error>,
    ) -> Result<bool, Error> {
        self.check_server().await?;
        for _ in 0..TRIES {
            let found = self.find(group, partition).await?;
            let Some(sql) = plan(&found)? else { return Ok(false) };
            let rows = match self.write_and_read(sql).await {
                Ok(rows) => rows,
                Err(error) => {
                    // The message may still be on its way. If this fails too, the next load fences it.
                    let _ = self.write(statements::end_lease::<DB>(group, &found.lease)).await;
                    return Err(error);
                }
            };
            let changed_rows = rows.last().map(|row| DB::integer(row, 0)).transpose()?.flatten();
            if changed_rows == Some(1) {
                return Ok(true);
            }
        }
        Err(Error::Contested(partition.clone()))
    }
}
