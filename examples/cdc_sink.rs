//! Keeps a SQLite table equal to the change log in the topic `customers`. A record's key is the row's id,
//! its value is `{"name": "Ann"}`, and a tombstone deletes the row.
//!
//! `KAFKA_BOOTSTRAP_SERVERS=localhost:9092 KAFKA_GROUP_ID=cdc cargo run --bin cdc-sink`
//!
//! With `KAFKA_LOWMARK_UNTIL=at-start` it is a backfill: it exits once it has copied what is there now.

use std::path::Path;
use std::time::Duration;

use lowmark::{Batching, Builder, Failure, Record};
use lowmark_sql::SqlStore;
use serde::Deserialize;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection, SqliteJournalMode, SqlitePool};

#[derive(Deserialize)]
struct Customer {
    name: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let builder = Builder::from_env("KAFKA")?.shutdown_on(tokio::signal::ctrl_c());
    run(builder, open(Path::new("customers.db")).await?).await
}

async fn open(file: &Path) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = SqlitePool::connect_with(options.journal_mode(SqliteJournalMode::Wal)).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS customers (id TEXT PRIMARY KEY, name TEXT)")
        .execute(&pool)
        .await?;
    Ok(pool)
}

async fn run(builder: Builder, pool: SqlitePool) -> anyhow::Result<()> {
    let store = SqlStore::new(pool);
    store.migrate().await?;
    // Only a row's last state matters, so changes that a newer one has replaced need not be written.
    let consumer = builder.topic("customers").latest_only().build()?;
    Ok(store.run_batch(consumer, Batching::new(500, Duration::from_millis(20)), apply).await?)
}

async fn apply(records: Vec<Record>, tx: &mut SqliteConnection) -> Result<(), Failure> {
    for record in records {
        let key = record.key().ok_or_else(|| Failure::permanent("a change has no key"))?;
        let id = str::from_utf8(key).map_err(Failure::permanent)?;
        let statement = match record.json()? {
            Some(Customer { name }) => {
                sqlx::query("REPLACE INTO customers VALUES (?, ?)").bind(id).bind(name)
            }
            None => sqlx::query("DELETE FROM customers WHERE id = ?").bind(id),
        };
        statement.execute(&mut *tx).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_backfill_ends_with_each_rows_last_state() -> anyhow::Result<()> {
    let broker = lowmark::testing::Broker::start()?;
    broker.create_topic("customers", 2)?;
    let change = |id: u32| lowmark::Message::to("customers").key(id.to_string());
    broker.produce((0..300).map(|n| change(n % 3).payload(format!(r#"{{"name": "v{n}"}}"#))))?;
    broker.produce([change(1)])?;

    let folder = tempfile::tempdir()?;
    let pool = open(&folder.path().join("test.db")).await?;
    run(broker.builder("test").until(lowmark::End::AtStart), pool.clone()).await?;
    let names: Vec<String> =
        sqlx::query_scalar("SELECT name FROM customers ORDER BY id").fetch_all(&pool).await?;
    assert_eq!(names, ["v297", "v299"]);
    Ok(())
}
