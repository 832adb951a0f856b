//! `lowmark store`: an operator's view of a SQL store.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use lowmark::TopicPartition;
use lowmark_sql::{SqlDatabase, SqlStore};
use sqlx::pool::PoolOptions;
use sqlx::{ConnectOptions, Connection};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Create a SQL store's tables, show its offsets, or rewind them.
#[derive(Args)]
#[command(after_help = "\
Examples:
  export DATABASE_URL=postgres://app@localhost/bank
  lowmark store migrate
  lowmark store offsets --group ledger
  lowmark store rewind --group ledger --topic transfers --partition 3 --to 1200")]
pub(crate) struct StoreArgs {
    /// A postgres://, mysql:// or sqlite:// URL. Give one with a password in the environment.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, global = true, value_name = "URL")]
    database_url: Option<String>,
    #[command(subcommand)]
    command: StoreCommand,
}

#[derive(Subcommand)]
enum StoreCommand {
    /// Create or upgrade the tables.
    Migrate,
    /// Print the topic, partition and next offset of each of a group's partitions.
    Offsets {
        /// The consumer group.
        #[arg(long)]
        group: String,
    },
    /// Have records run again, and print the offsets. The group may be running.
    Rewind {
        /// The consumer group.
        #[arg(long)]
        group: String,
        /// The topic.
        #[arg(long)]
        topic: String,
        /// The partition.
        #[arg(long)]
        partition: i32,
        /// The first offset to run again. Unfinished records before it are not skipped.
        #[arg(long, value_name = "OFFSET")]
        to: i64,
    },
}

pub(crate) async fn run(options: StoreArgs) -> Result<()> {
    let url = options.database_url.context("give --database-url, or set DATABASE_URL")?;
    // No message repeats the URL, which may have a password.
    match url.trim().split(':').next() {
        Some("postgres" | "postgresql") => {
            connect_and_run::<sqlx::Postgres>(&url, options.command).await
        }
        Some("mysql" | "mariadb") => connect_and_run::<sqlx::MySql>(&url, options.command).await,
        Some("sqlite") => connect_and_run::<sqlx::Sqlite>(&url, options.command).await,
        _ => bail!("the database's URL must start with postgres://, mysql:// or sqlite://"),
    }
}

async fn connect_and_run<DB: SqlDatabase>(url: &str, command: StoreCommand) -> Result<()> {
    let options: <DB::Connection as Connection>::Options =
        url.trim().parse().context("the database's URL is not valid")?;
    // sqlx's pool retries a refused connection, and then reports only a timeout (`connect` in
    // sqlx-core's `src/pool/inner.rs`). So one connection is made without the pool first, to get
    // the real error.
    let probe =
        async { anyhow::Ok(tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await??) };
    probe.await.context("cannot connect to the database")?.close().await?;
    let pool = PoolOptions::<DB>::new().max_connections(1).connect_lazy_with(options);
    let result = execute(&SqlStore::new(pool.clone()), command).await;
    pool.close().await;
    result
}

async fn execute<DB: SqlDatabase>(store: &SqlStore<DB>, command: StoreCommand) -> Result<()> {
    let group = match command {
        StoreCommand::Migrate => {
            store.migrate().await?;
            let version = store.schema_version().await?;
            if version < SqlStore::<DB>::MIGRATIONS.len() {
                tell!(
                    "warning: the tables stay at version {version}, because this user may not alter them"
                );
            }
            return Ok(());
        }
        StoreCommand::Offsets { group } => group,
        StoreCommand::Rewind { group, topic, partition, to } => {
            let partition = TopicPartition::new(topic, partition);
            store.rewind(&group, &partition, to).await?;
            if let Some(watermark) =
                store.offsets(&group).await?.get(&partition).filter(|&&at| at < to)
            {
                tell!(
                    "warning: nothing was skipped, and {partition} stays at offset {watermark}: a rewind only \
                     runs finished records again. To pass a record, fail it with `Failure::permanent` \
                     under `skip_failed` or `dead_letter`."
                );
            }
            group
        }
    };
    let offsets = store.offsets(&group).await?;
    if offsets.is_empty() {
        bail!("the store has nothing for the group {group:?}");
    }
    for (partition, offset) in offsets {
        let (topic, number) = (partition.topic().escape_debug(), partition.partition());
        writeln!(io::stdout(), "{topic}\t{number}\t{offset}")?;
    }
    Ok(())
}
