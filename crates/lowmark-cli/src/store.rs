//! `lowmark store`: an operator's view of a SQL store.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args, Subcommand};
use lowmark::TopicPartition;
use lowmark_kafka::admin::Point;
use lowmark_sql::{SqlDatabase, SqlStore};
use sqlx::pool::PoolOptions;
use sqlx::{ConnectOptions, Connection};

use crate::options::{ConnectionArgs, RecordArgs, confirm, point_in_time};
use crate::records::{readable, readable_from};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Create a SQL store's tables, show its offsets, rewind them, or skip a record.
#[derive(Args)]
#[command(after_help = "\
Examples:
  export DATABASE_URL=postgres://app@localhost/bank
  lowmark store migrate
  lowmark store offsets --group ledger
  lowmark store rewind --group ledger --topic transfers --partition 3 --to 1200
  lowmark store rewind --group ledger --topic transfers --all-partitions --to-time 2h \\
      --bootstrap-server localhost:9092 --execute
  lowmark store skip --group ledger --topic transfers --partition 3 --offset 1200 \\
      --bootstrap-server localhost:9092 --execute")]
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
    ///
    /// One partition and an offset are rewound at once. Any other rewind shows its plan, and needs --execute.
    Rewind(RewindArgs),
    /// Mark one record as finished. The group may be running.
    ///
    /// Unless a later record has finished, it needs --bootstrap-server to see that the record exists.
    Skip(SkipArgs),
}

#[derive(Args)]
#[command(mut_group("cluster", |it| it.required(false)))]
struct SkipArgs {
    /// The consumer group.
    #[arg(long)]
    group: String,
    #[command(flatten)]
    record: RecordArgs,
    /// Do it. Without this, only the plan is shown.
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    connection: Option<ConnectionArgs>,
}

#[derive(Args)]
#[command(
    group = ArgGroup::new("which").required(true),
    group = ArgGroup::new("target").required(true),
    mut_group("cluster", |it| it.required(false)),
)]
struct RewindArgs {
    /// The consumer group.
    #[arg(long)]
    group: String,
    /// The topic.
    #[arg(long)]
    topic: String,
    /// The partition.
    #[arg(long, group = "which")]
    partition: Option<i32>,
    /// Every partition of the topic that the store has.
    #[arg(long, group = "which")]
    all_partitions: bool,
    /// The first offset to run again. Unfinished records before it are not skipped.
    #[arg(long, value_name = "OFFSET", group = "target")]
    to: Option<i64>,
    /// The same by the records' timestamps: 2030-01-31T12:00:00Z, or 2h for two hours ago.
    #[arg(long, value_name = "TIME", group = "target", value_parser = point_in_time, requires = "cluster")]
    to_time: Option<i64>,
    /// Do it.
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    connection: Option<ConnectionArgs>,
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
        StoreCommand::Migrate => return Ok(store.migrate().await?),
        StoreCommand::Offsets { group } => group,
        StoreCommand::Rewind(options) if rewind(store, &options).await? => options.group,
        StoreCommand::Rewind(_) => return Ok(()),
        StoreCommand::Skip(options) => return skip(store, &options).await,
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

/// Returns whether it has made the rewind.
async fn rewind<DB: SqlDatabase>(store: &SqlStore<DB>, options: &RewindArgs) -> Result<bool> {
    let RewindArgs { group, topic, .. } = options;
    let stored = store.offsets(group).await?;
    let partitions = match options.partition {
        Some(number) => vec![TopicPartition::new(topic, number)],
        None => stored.keys().filter(|it| it.topic() == topic).cloned().collect(),
    };
    ensure!(!partitions.is_empty(), "the store has nothing for {topic:?} in the group {group:?}");
    let targets = match (options.to, options.to_time.zip(options.connection.as_ref())) {
        (Some(offset), _) => partitions.into_iter().map(|it| (it, offset)).collect(),
        (None, Some((time, connection))) => offsets_at(connection, partitions, time).await?,
        (None, None) => bail!("give --to, or --to-time with --bootstrap-server"),
    };
    if options.all_partitions || options.to.is_none() {
        let line = |(partition, to): (&TopicPartition, &i64)| {
            format!(
                "\n  {partition} from offset {to} on (its watermark is {})",
                crate::text::plain(stored.get(partition))
            )
        };
        let lines = String::from_iter(targets.iter().map(line));
        if !confirm(
            &format!("Run again, and apply again, for the group {group:?}:{lines}"),
            options.execute,
        )? {
            return Ok(false);
        }
    }
    for (partition, &to) in &targets {
        store.rewind(group, partition, to).await?;
    }
    let stored = store.offsets(group).await?;
    for (partition, &to) in &targets {
        if let Some(watermark) = stored.get(partition).filter(|&&at| at < to) {
            tell!(
                "warning: nothing was skipped, and {partition} stays at offset {watermark}: a rewind only \
                 runs finished records again. To pass a record, use `lowmark store skip`."
            );
        }
    }
    Ok(true)
}

/// Each partition's first offset from a time on, or else its end.
async fn offsets_at(
    connection: &ConnectionArgs,
    partitions: Vec<TopicPartition>,
    time: i64,
) -> Result<BTreeMap<TopicPartition, i64>> {
    connection
        .with_admin(move |admin, config| {
            let logs = readable(admin, config, &partitions)?;
            let found =
                admin.offsets(partitions.iter().map(|it| (it, Point::Time(time))), false)?;
            let offsets = found.into_iter().map(|(partition, found)| {
                let offset = Some(found?.position.offset)
                    .filter(|&it| it >= 0)
                    .unwrap_or(logs[&partition].end);
                Ok((partition, offset))
            });
            offsets.collect()
        })
        .await
}

async fn skip<DB: SqlDatabase>(store: &SqlStore<DB>, options: &SkipArgs) -> Result<()> {
    let SkipArgs { group, record, execute, connection } = options;
    let (partition, offset) = (record.partition(), record.offset);
    let watermark = store.offsets(group).await?.remove(&partition);
    let watermark = watermark
        .context(format!("the store has nothing for {partition} in the group {group:?}"))?;
    let finished = format!("offset {offset} is finished already");
    ensure!(offset >= watermark, "{finished}: the watermark is at {watermark}");
    let log_end = match connection {
        Some(connection) => {
            let partition = partition.clone();
            connection
                .with_admin(move |admin, config| readable_from(admin, config, &partition, offset))
                .await?
                .end
        }
        None => store.known_end(group, &partition).await?,
    };
    ensure!(
        offset < log_end,
        "the store cannot tell whether {partition} has offset {offset}, because no later record has \
         finished: add --bootstrap-server"
    );
    let place = match offset - watermark {
        0 => "It holds the watermark.".to_owned(),
        ahead => format!("It is {ahead} offsets past the watermark."),
    };
    if confirm(
        &format!("Mark {partition} offset {offset} as finished for the group {group:?}.\n{place}"),
        *execute,
    )? {
        ensure!(store.skip_in_log(group, &partition, offset, log_end).await?, finished);
    }
    Ok(())
}
