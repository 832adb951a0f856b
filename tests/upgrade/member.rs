//! A member for the upgrade tests. It builds on the last release too.
//!
//! It adds a row to the table `applied` for each record. The key `dead` fails until the table `mended`
//! has a row. It shuts down when its standard input ends.

use std::time::Duration;

use anyhow::{Result, bail};
use lowmark::{Consumer, Failure, Record};
use lowmark_sql::SqlStore;
use sqlx::{PgConnection, PgPool};

#[tokio::main(worker_threads = 1)]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [brokers, group, topic, url, offsets, protocol, name] = &arguments[..] else {
        bail!(
            "expected the brokers, group, topic, database, `sql` or `kafka`, protocol, and a name"
        );
    };
    let builder = Consumer::builder(brokers, group)
        .topic(topic)
        .set("group.protocol", protocol)
        .concurrency(4)
        .memory_budget(1 << 20)
        .commit_interval(Duration::from_millis(200))
        .backoff(Duration::from_millis(10), Duration::from_millis(200));
    let consumer = match protocol.as_str() {
        "classic" => builder.set("session.timeout.ms", 6000).set("heartbeat.interval.ms", 200),
        _ => builder,
    }
    .build()?;
    let control = consumer.control();
    std::thread::spawn(move || {
        std::io::stdin().lines().for_each(drop);
        control.shutdown();
    });

    let (pool, name) = (PgPool::connect(url).await?, name.clone());
    if offsets == "sql" {
        let handler =
            async move |record: Record, tx: &mut PgConnection| apply(record, &name, tx).await;
        Ok(SqlStore::new(pool).run(consumer, handler).await?)
    } else {
        let handler =
            async move |record: Record| apply(record, &name, &mut *pool.acquire().await?).await;
        Ok(consumer.run(handler).await?)
    }
}

async fn apply(record: Record, member: &str, db: &mut PgConnection) -> Result<(), Failure> {
    let insert = sqlx::query(
        "INSERT INTO applied (partition_id, record_offset, record_key, member) SELECT $1, $2, $3, $4 \
         WHERE $3 <> 'dead' OR EXISTS (SELECT FROM mended)",
    );
    let insert = insert.bind(record.partition()).bind(record.offset()).bind(record.key());
    match insert.bind(member).execute(db).await?.rows_affected() {
        0 => Err(Failure::from("the key is dead")),
        _ => Ok(()),
    }
}
