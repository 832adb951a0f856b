//! The same inserts, with the SQL store and without it.

use std::time::Duration;

use anyhow::{Result, ensure};
use lowmark::{Batching, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{AccountsDb, Engine, Sql};
use sqlx::pool::PoolOptions;
use sqlx::{Pool, QueryBuilder};
use tokio::runtime::Runtime;

use crate::contender::Contender;
use crate::lowmark_runs;
use crate::meter::Meter;
use crate::workload::Workload;

const SLOTS: u32 = 16;
const BATCH: usize = 100;

trait InsertTarget: Sql {
    const BINARY_TYPE: &str;

    /// Inserts a row for each record, with one prepared statement.
    fn insert(
        connection: &mut Self::Connection,
        records: &[Record],
    ) -> impl Future<Output = sqlx::Result<()>> + Send;
}

macro_rules! insert_target {
    ($database:ty, $bytes:literal) => {
        impl InsertTarget for $database {
            const BINARY_TYPE: &str = $bytes;

            async fn insert(
                connection: &mut Self::Connection,
                records: &[Record],
            ) -> sqlx::Result<()> {
                let mut insert = QueryBuilder::new("INSERT INTO results ");
                insert.push_values(records, |mut row, record| {
                    row.push_bind(record.partition()).push_bind(record.offset());
                    row.push_bind(record.payload());
                });
                insert.build().execute(connection).await.map(drop)
            }
        }
    };
}

insert_target!(sqlx::Postgres, "BYTEA");
insert_target!(sqlx::MySql, "VARBINARY(100)");

pub(crate) fn run(
    contender: Contender,
    workload: Workload,
    server: &str,
    meter: &'static Meter,
    runtime: &Runtime,
) -> Result<()> {
    match workload.engine() {
        Some(Engine::Postgres) => {
            run_on::<sqlx::Postgres>(contender, workload, server, meter, runtime)
        }
        _ => run_on::<sqlx::MySql>(contender, workload, server, meter, runtime),
    }
}

fn run_on<DB: InsertTarget>(
    contender: Contender,
    workload: Workload,
    server: &str,
    meter: &'static Meter,
    runtime: &Runtime,
) -> Result<()> {
    let db = AccountsDb::<DB>::on(server);
    db.query(format!(
        "CREATE TABLE results (part INT, place BIGINT, payload {}, PRIMARY KEY (part, place))",
        DB::BINARY_TYPE
    ));
    runtime.block_on(async {
        let pool = PoolOptions::<DB>::new().max_connections(SLOTS + 1).connect(&db.url).await?;
        let consumed = consume(contender, workload, meter, pool.clone()).await;
        pool.close().await;
        consumed
    })?;
    let rows = db.value("SELECT count(*) FROM results");
    ensure!(rows as u64 == meter.config.records, "the table has {rows} rows");
    Ok(())
}

async fn consume<DB: InsertTarget>(
    contender: Contender,
    workload: Workload,
    meter: &'static Meter,
    pool: Pool<DB>,
) -> Result<()> {
    let consumer = lowmark_runs::builder(&meter.config)
        .concurrency(SLOTS as usize)
        .shutdown_on(meter.done.notified())
        .build()?;
    let batching = workload.is_batched().then(|| Batching::new(BATCH, Duration::from_millis(5)));
    if contender == Contender::LowmarkSql {
        let store = SqlStore::new(pool);
        store.migrate().await?;
        let many = async move |records: Vec<Record>, tx: &mut DB::Connection| {
            write::<DB>(tx, &records, meter).await
        };
        let one = async move |record: Record, tx: &mut DB::Connection| {
            write::<DB>(tx, &[record], meter).await
        };
        return Ok(match batching {
            Some(batching) => store.run_batch(consumer, batching, many).await,
            None => store.run(consumer, one).await,
        }?);
    }
    let writer = PlainWriter {
        pool,
        meter,
        in_transaction: contender == Contender::WithoutStoreInTransaction,
    };
    Ok(match batching {
        Some(batching) => {
            consumer
                .run_batch(batching, async move |records: Vec<Record>| writer.write(&records).await)
                .await
        }
        None => consumer.run(async move |record: Record| writer.write(&[record]).await).await,
    }?)
}

async fn write<DB: InsertTarget>(
    connection: &mut DB::Connection,
    records: &[Record],
    meter: &Meter,
) -> Result<(), Failure> {
    DB::insert(connection, records).await?;
    meter.count(records.len() as u64);
    Ok(())
}

/// Writes records without the store, for comparison.
struct PlainWriter<DB: InsertTarget> {
    pool: Pool<DB>,
    meter: &'static Meter,
    in_transaction: bool,
}

impl<DB: InsertTarget> Clone for PlainWriter<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), ..*self }
    }
}

impl<DB: InsertTarget> PlainWriter<DB> {
    async fn write(&self, records: &[Record]) -> Result<(), Failure> {
        if !self.in_transaction {
            return write::<DB>(&mut *self.pool.acquire().await?, records, self.meter).await;
        }
        let mut transaction = self.pool.begin().await?;
        write::<DB>(&mut transaction, records, self.meter).await?;
        Ok(transaction.commit().await?)
    }
}
