//! `SqlStore`, the public API of the crate.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lowmark::{Batching, Consumer, TopicPartition};
use sqlx::Pool;

use crate::handler::SingleRecordHandler;
use crate::leases::check_group;
use crate::pool::StorePool;
use crate::transaction::SqlTransactor;
use crate::{Error, SqlBatchHandler, SqlDatabase, SqlHandler, statements};

/// The range of timeouts that the database servers accept.
const IDLE_TIMEOUTS: (Duration, Duration) =
    (Duration::from_secs(1), Duration::from_secs(24 * 24 * 60 * 60));

/// Keeps consumers' offsets in the database that their handlers write to.
///
/// It borrows connections from the pool as it needs them. SQLite needs a file: a connection is
/// closed when a handler is cancelled, and a database in memory could go with it.
#[derive(Debug)]
pub struct SqlStore<DB: SqlDatabase>(StorePool<DB>);

impl<DB: SqlDatabase> SqlStore<DB> {
    /// The SQL of each schema version, from 1, for teams that run their own migrations. A release
    /// may add a script, and never changes one.
    pub const MIGRATIONS: &'static [&'static str] = DB::MIGRATIONS;

    /// A store in the pool's database. It uses no network.
    pub fn new(pool: Pool<DB>) -> Self {
        Self(StorePool::new(pool, Duration::from_secs(60)))
    }

    /// How long a handler's transaction may go without a statement before the server ends it, so
    /// that a frozen process does not keep its row locks. It also limits the wait for each of the
    /// store's own statements. The default is 60 s; it is kept between 1 s and 24 days.
    #[must_use]
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.0.idle_timeout = timeout.clamp(IDLE_TIMEOUTS.0, IDLE_TIMEOUTS.1);
        self
    }

    /// Creates or upgrades the tables. Many processes may call it at once. Once the tables are up to
    /// date, it needs no right to change the schema.
    ///
    /// The store also upgrades old tables when it opens them, but only this call creates them.
    ///
    /// # Errors
    ///
    /// The database's, [`Error::OldSchema`], [`Error::NewerSchema`], or [`Error::UnsupportedServer`].
    pub async fn migrate(&self) -> Result<(), Error> {
        self.0.check_server().await?;
        self.0.migrate_from(self.0.version().await?).await
    }

    /// The tables' version, or 0 if they are missing. The newest is the length of
    /// [`MIGRATIONS`](Self::MIGRATIONS).
    ///
    /// # Errors
    ///
    /// The database's, or [`Error::NewerSchema`].
    pub async fn schema_version(&self) -> Result<usize, Error> {
        self.0.version().await
    }

    /// Like [`Consumer::run`], with a transaction for each record.
    ///
    /// A partition starts from the database, or else from the group's commit in Kafka. The
    /// consumer's concurrency is capped at the pool's size less one, and on SQLite at 1. While the
    /// database is down, records wait, [`Status::problems`](lowmark::Status::problems) says why, and
    /// no attempt is counted.
    ///
    /// # Errors
    ///
    /// As for [`Consumer::run`]. Missing tables, old ones that the user may not alter, an unsupported
    /// server and a closed pool are [`ErrorKind::Store`](lowmark::ErrorKind::Store). A consumer with an
    /// `offset_store`, and a group's name of over 255 bytes, are
    /// [`ErrorKind::Config`](lowmark::ErrorKind::Config).
    pub fn run<H: SqlHandler<DB>>(
        &self,
        consumer: Consumer,
        handler: H,
    ) -> impl Future<Output = Result<(), lowmark::Error>> + Send + use<DB, H> {
        self.start(consumer, None, SingleRecordHandler(handler))
    }

    /// Like [`run`](Self::run) and [`Consumer::run_batch`], with a transaction for each batch.
    ///
    /// Every failure rolls the whole transaction back. After
    /// [`FailedRecords`](lowmark::FailedRecords), the batch runs again at once without those records
    /// and the later ones of their lanes.
    ///
    /// ```no_run
    /// # use lowmark::{Batching, Consumer, Record};
    /// # async fn example(store: lowmark_sql::SqlStore<sqlx::Postgres>, consumer: Consumer) -> Result<(), lowmark::Error> {
    /// let batching = Batching::new(100, std::time::Duration::from_millis(20));
    /// let insert = async |records: Vec<Record>, tx: &mut sqlx::PgConnection| {
    ///     let payloads: Vec<_> = records.iter().map(Record::payload).collect();
    ///     sqlx::query("INSERT INTO events SELECT unnest($1)").bind(payloads).execute(tx).await?;
    ///     Ok(())
    /// };
    /// store.run_batch(consumer, batching, insert).await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run) and [`Consumer::run_batch`].
    pub fn run_batch<H: SqlBatchHandler<DB>>(
        &self,
        consumer: Consumer,
        batching: Batching,
        handler: H,
    ) -> impl Future<Output = Result<(), lowmark::Error>> + Send + use<DB, H> {
        self.start(consumer, Some(batching), handler)
    }

    /// Where each of a group's partitions would start now.
    ///
    /// # Errors
    ///
    /// The database's, or one about its tables or the group's name; see [`Error`].
    pub async fn offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>, Error> {
        check_group(group)?;
        self.0.open_tables().await?;
        let progress = self.0.read_progress(statements::read::<DB>(group, None)).await?;
        Ok(progress.into_iter().map(|(name, (_, held))| (name, held.position.offset)).collect())
    }

    /// Makes a partition's records run again from `offset` on. It never skips a record: unfinished
    /// ones before `offset` stay unfinished. The group may be running, and then follows within
    /// seconds.
    ///
    /// # Errors
    ///
    /// As for [`offsets`](Self::offsets); [`Error::NegativeOffset`]; and [`Error::NotStored`] if the
    /// group has never had the partition. If the database did not answer, the rewind may have been
    /// made. It is never made after a consumer has next loaded the partition.
    pub async fn rewind(
        &self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
    ) -> Result<(), Error> {
        self.0.rewind(group, partition, offset).await
    }

    /// Marks one record as finished, so that it never runs. Returns `false`, and changes nothing, if the
    /// offset is below the partition's watermark. The group may be running, and then follows within seconds.
    ///
    /// The store does not see the log, so it knows that the record exists only if a later one has
    /// finished. For any other, use [`skip_in_log`](Self::skip_in_log).
    ///
    /// # Errors
    ///
    /// As for [`rewind`](Self::rewind), and [`Error::BeyondLog`] if the record is not known to exist.
    pub async fn skip(
        &self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
    ) -> Result<bool, Error> {
        self.0.skip(group, partition, offset, None).await
    }

    /// Like [`skip`](Self::skip), for any record before `log_end`, which is the partition's end offset
    /// as Kafka gives it.
    ///
    /// # Errors
    ///
    /// As for [`skip`](Self::skip).
    pub async fn skip_in_log(
        &self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
        log_end: i64,
    ) -> Result<bool, Error> {
        self.0.skip(group, partition, offset, Some(log_end)).await
    }

    /// The first offset that [`skip`](Self::skip) refuses. It is for the command's plan.
    #[doc(hidden)]
    pub async fn known_end(&self, group: &str, partition: &TopicPartition) -> Result<i64, Error> {
        Ok(self.0.find(group, partition).await?.known_end())
    }

    fn start<H: SqlBatchHandler<DB>>(
        &self,
        consumer: Consumer,
        batching: Option<Batching>,
        handler: H,
    ) -> impl Future<Output = Result<(), lowmark::Error>> + Send + use<DB, H> {
        // One connection is left for loads and saves.
        let spare = self.0.pool.options().get_max_connections().saturating_sub(1) as usize;
        let slots = if DB::HAS_ONE_WRITER { 1 } else { spare.max(1) };
        let transactor = SqlTransactor::new(self.0.clone(), handler);
        lowmark::__transactional::run(
            consumer,
            Arc::new(self.0.clone()),
            slots,
            batching,
            transactor,
        )
    }
}

impl<DB: SqlDatabase> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
