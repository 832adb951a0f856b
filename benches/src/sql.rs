//! The same inserts, with the SQL store and without it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lowmark::{Batching, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{AccountsDb, Engine, Sql};
use serde::{Deserialize, Serialize};
use sqlx::pool::PoolOptions;
use sqlx::{Pool, QueryBuilder};
use tokio::runtime::Runtime;

use crate::child::ChildSpec;
use crate::contender::Contender;
use crate::lowmark_runs;
use crate::meter::{Meter, Sample};

const BATCH: usize = 100;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Database {
    Sqlite,
    Postgres,
    MySql,
}

impl Database {
    /// Starts its server on first use. SQLite has none.
    pub(crate) fn server_url(self) -> Option<String> {
        match self {
            Self::Sqlite => None,
            Self::Postgres => Some(Engine::Postgres.shared_url()),
            Self::MySql => Some(Engine::MySql.shared_url()),
        }
    }
}

trait InsertTarget: Sql {
    const BINARY_TYPE: &str;
    const SLOTS: u32;

    /// Inserts a row for each record, with one prepared statement.
    fn insert(
        connection: &mut Self::Connection,
        records: &[Record],
    ) -> impl Future<Output = sqlx::Result<()>> + Send;
}

macro_rules! insert_target {
    ($database:ty, $bytes:literal, $slots:literal) => {
        impl InsertTarget for $database {
            const BINARY_TYPE: &str = $bytes;
            const SLOTS: u32 = $slots;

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

insert_target!(sqlx::Postgres, "BYTEA", 16);
insert_target!(sqlx::MySql, "VARBINARY(1000)", 16);
// SQLite has one writer at a time, and makes the others sleep.
insert_target!(sqlx::Sqlite, "BLOB", 1);

pub(crate) fn run(spec: &ChildSpec, meter: &'static Meter, runtime: &Runtime) -> Result<Sample> {
    let server = || spec.server.as_deref().context("the run has no database server");
    match spec.setup.database.context("the run has no database")? {
        Database::Sqlite => run_on(AccountsDb::in_file(), spec, meter, runtime),
        Database::Postgres => {
            run_on(AccountsDb::<sqlx::Postgres>::on(server()?), spec, meter, runtime)
        }
        Database::MySql => run_on(AccountsDb::<sqlx::MySql>::on(server()?), spec, meter, runtime),
    }
}

fn run_on<DB: InsertTarget>(
    db: AccountsDb<DB>,
    spec: &ChildSpec,
    meter: &'static Meter,
    runtime: &Runtime,
) -> Result<Sample> {
    db.query(format!(
        "CREATE TABLE results (part INT, place BIGINT, payload {}, PRIMARY KEY (part, place))",
        DB::BINARY_TYPE
    ));
    let whole_run = runtime.block_on(async {
        let pool = PoolOptions::<DB>::new().max_connections(DB::SLOTS + 1).connect(&db.url).await?;
        SqlStore::new(pool.clone()).migrate().await?;
        let began = Instant::now();
        let consumed = consume(spec, meter, pool.clone()).await.map(|()| began.elapsed());
        pool.close().await;
        consumed
    })?;
    let rows = db.value("SELECT count(*) FROM results");
    ensure!(rows as u64 == meter.config.records, "the table has {rows} rows");
    Ok(Sample { whole_run: Some(whole_run), ..meter.sample()? })
}

async fn consume<DB: InsertTarget>(
    spec: &ChildSpec,
    meter: &'static Meter,
    pool: Pool<DB>,
) -> Result<()> {
    let ChildSpec { contender, ref setup, .. } = *spec;
    let consumer =
        lowmark_runs::builder_with(&setup.rules, meter).concurrency(DB::SLOTS as usize).build()?;
    let batching = setup.is_batched.then(|| Batching::new(BATCH, Duration::from_millis(5)));
    if contender == Contender::LowmarkSql {
        let store = SqlStore::new(pool);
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
