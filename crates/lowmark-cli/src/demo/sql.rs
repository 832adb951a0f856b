//! The strategy `lowmark-sql`, whose ledger is a table in the same transaction as its offsets.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use lowmark::{Batching, Consumer, FailedRecords, Failure, Record};
use lowmark_sql::SqlStore;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, Connection, QueryBuilder, SqliteConnection, SqlitePool};

use super::handler::{accept, handle};
use super::strategy::CONCURRENCY;

/// SQLite has one transaction at a time, so the orders that run at once must share one.
const BATCH: usize = 3_000;

fn file(folder: &Path) -> SqliteConnectOptions {
    let options = SqliteConnectOptions::new().filename(folder.join("orders.db"));
    options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal)
}

pub(super) async fn run(consumer: Consumer, folder: &Path) -> Result<()> {
    let pool = SqlitePool::connect_with(file(folder)).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS ledger (id INTEGER)").execute(&pool).await?;
    let store = SqlStore::new(pool);
    store.migrate().await?;
    Ok(store.run_batch(consumer, Batching::new(BATCH, Duration::from_millis(100)), write).await?)
}

/// Handles the orders concurrently, each customer's in order.
async fn write(records: Vec<Record>, tx: &mut SqliteConnection) -> Result<(), Failure> {
    let mut failed = FailedRecords::new();
    for record in &records {
        accept(record.payload()).err().into_iter().for_each(|error| failed.push(record, error));
    }
    failed.into_result()?;
    let mut lanes: HashMap<_, Vec<_>> = HashMap::new();
    for record in records {
        lanes.entry(record.key().map(Vec::from)).or_default().push(record);
    }
    let lanes = futures::stream::iter(lanes.into_values()).map(handle_lane);
    let ids: Vec<i64> = lanes.buffer_unordered(CONCURRENCY).try_concat().await?;
    let mut insert = QueryBuilder::new("INSERT INTO ledger ");
    insert.push_values(ids, |mut row, id| _ = row.push_bind(id));
    insert.build().execute(tx).await?;
    Ok(())
}

async fn handle_lane(lane: Vec<Record>) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    for record in lane {
        ids.push(handle(record.payload()).await? as i64);
    }
    Ok(ids)
}

/// Returns the ids of the orders whose transactions were committed, in the order of their rows.
pub(super) async fn ledger(folder: &Path) -> Result<Vec<usize>> {
    let mut connection = file(folder).connect().await?;
    let query = sqlx::query_scalar("SELECT id FROM ledger ORDER BY rowid");
    let ids: Vec<i64> = query.fetch_all(&mut connection).await?;
    connection.close().await?;
    Ok(ids.into_iter().map(|id| id as usize).collect())
}
