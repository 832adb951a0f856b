//! The same inserts, with the SQL store and without it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lowmark::{Batching, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{AccountsDb, Engine, Sql};
use sqlx::pool::PoolOptions;
use sqlx::{Pool, QueryBuilder};
use tokio::runtime::Runtime;

use crate::contender::{Contender, Turn};
use crate::meter::Meter;
use crate::ours;

const SLOTS: u32 = 16;
const BATCH: usize = 100;

trait Target: Sql {
    const BYTES: &str;

    /// One prepared statement, with a row for each record.
    fn insert(
        connection: &mut Self::Connection,
        records: &[Record],
    ) -> impl Future<Output = sqlx::Result<()>> + Send;
}

macro_rules! target {
    ($database:ty, $bytes:literal) => {
        impl Target for $database {
            const BYTES: &str = $bytes;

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

target!(sqlx::Postgres, "BYTEA");
target!(sqlx::MySql, "VARBINARY(100)");

pub(crate) fn run(turn: &Turn, meter: &'static Meter, runtime: &Runtime) -> Result<()> {
    match turn.workload.engine() {
        Some(Engine::Postgres) => run_on::<sqlx::Postgres>(turn, meter, runtime),
        _ => run_on::<sqlx::MySql>(turn, meter, runtime),
    }
}

fn run_on<DB: Target>(turn: &Turn, meter: &'static Meter, runtime: &Runtime) -> Result<()> {
    let db = AccountsDb::<DB>::on(turn.server.as_ref().context("the heat has no server")?);
    db.query(format!(
        "CREATE TABLE results (part INT, place BIGINT, payload {}, PRIMARY KEY (part, place))",
        DB::BYTES
    ));
    runtime.block_on(async {
        let pool = PoolOptions::<DB>::new().max_connections(SLOTS + 1).connect(&db.url).await?;
        let consumed = consume(turn, meter, pool.clone()).await;
        pool.close().await;
        consumed
    })?;
    let rows = db.value("SELECT count(*) FROM results");
    ensure!(rows as u64 == meter.heat.records, "the table has {rows} rows");
    Ok(())
}

async fn consume<DB: Target>(turn: &Turn, meter: &'static Meter, pool: Pool<DB>) -> Result<()> {
    let consumer = ours::builder(&meter.heat)
        .concurrency(SLOTS as usize)
        .shutdown_on(meter.done.notified())
        .build()?;
    let batching =
        turn.workload.is_batched().then(|| Batching::new(BATCH, Duration::from_millis(5)));
    if turn.contender == Contender::LowmarkSql {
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
    let bare = Bare {
        pool,
        meter,
        in_transaction: turn.contender == Contender::WithoutStoreInTransaction,
    };
    Ok(match batching {
        Some(batching) => {
            consumer
                .run_batch(batching, async move |records: Vec<Record>| bare.write(&records).await)
                .await
        }
        None => consumer.run(async move |record: Record| bare.write(&[record]).await).await,
    }?)
}

async fn write<DB: Target>(
    connection: &mut DB::Connection,
    records: &[Record],
    meter: &Meter,
) -> Result<(), Failure> {
    DB::insert(connection, records).await?;
    records.iter().for_each(|_| meter.count());
    Ok(())
}

struct Bare<DB: Target> {
    pool: Pool<DB>,
    meter: &'static Meter,
    in_transaction: bool,
}

impl<DB: Target> Clone for Bare<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), ..*self }
    }
}

impl<DB: Target> Bare<DB> {
    async fn write(&self, records: &[Record]) -> Result<(), Failure> {
        if !self.in_transaction {
            return write::<DB>(&mut *self.pool.acquire().await?, records, self.meter).await;
        }
        let mut transaction = self.pool.begin().await?;
        write::<DB>(&mut transaction, records, self.meter).await?;
        Ok(transaction.commit().await?)
    }
}
