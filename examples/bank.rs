//! A bank's ledger on PostgreSQL. Each transfer in the topic `transfers` moves money exactly once,
//! though nothing here is idempotent. A transfer is `{"from": "ann", "to": "bob", "cents": 250}`.
//!
//! `BROKERS=localhost:9092 DATABASE_URL=postgres://localhost/bank cargo run --bin bank`

use anyhow::Context;
use lowmark::{Consumer, Failure, Record};
use lowmark_sql::SqlStore;
use serde::Deserialize;
use sqlx::PgConnection;
use sqlx::postgres::PgPoolOptions;

#[derive(Deserialize)]
struct Transfer {
    from: String,
    to: String,
    cents: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL")?;
    // 16 transfers run at once. The last connection is the store's own.
    let pool = PgPoolOptions::new().max_connections(17).connect(&url).await?;
    sqlx::query(
        "CREATE TABLE IF NOT EXISTS accounts (name TEXT PRIMARY KEY, cents BIGINT NOT NULL)",
    )
    .execute(&pool)
    .await?;
    let store = SqlStore::new(pool);
    store.migrate().await?;

    let brokers = std::env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "bank")
        .topic("transfers")
        .dead_letter("transfers.dead")
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;
    Ok(store.run(consumer, transfer).await?)
}

async fn transfer(record: Record, tx: &mut PgConnection) -> Result<(), Failure> {
    let Transfer { from, to, cents } = record.json()?;
    if from.contains('\0') || to.contains('\0') {
        return Err(Failure::permanent("an account's name has a NUL"));
    }
    // Transfers that take their locks in one order cannot deadlock.
    let mut postings = [(from, -i64::from(cents)), (to, i64::from(cents))];
    postings.sort();
    for (name, cents) in postings {
        sqlx::query(
            "INSERT INTO accounts VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET cents = accounts.cents + $2",
        )
        .bind(name)
        .bind(cents)
        .execute(&mut *tx)
        .await?;
    }
    Ok(())
}
