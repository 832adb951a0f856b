//! `lowmark dead-letters`: lists a dead-letter topic, and sends its records back.

mod letter;
mod replay;

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Subcommand};
use lowmark_kafka::ConsumerConfig;
use lowmark_kafka::admin::Admin;

use self::letter::{Filter, Letter};
use crate::options::{ConnectionArgs, OutputFormat};
use crate::records::print::{field, to_json};
use crate::records::{log_reader, readable};
use crate::text::{TableColumn, json_line, plain, table, timestamp};

const COLUMNS: [TableColumn; 6] =
    [("LETTER", 0), ("TIME", 0), ("ORIGIN", 0), ("KEY", 0), ("ATTEMPTS", 0), ("ERROR", 0)];

/// List dead letters, or send them back to their topics.
#[derive(Args)]
#[command(after_help = "\
Examples:
  lowmark dead-letters list --bootstrap-server localhost:9092 --topic orders.dead --since 2h
  lowmark dead-letters replay --bootstrap-server localhost:9092 --topic orders.dead --error 'timed out' --execute")]
pub(crate) struct DeadLettersArgs {
    #[command(subcommand)]
    command: DeadLettersCommand,
}

#[derive(Subcommand)]
enum DeadLettersCommand {
    /// Print the letters, by partition and offset.
    List(ListArgs),
    Replay(replay::ReplayArgs),
}

#[derive(Args)]
struct ListArgs {
    /// The dead-letter topic.
    #[arg(long)]
    topic: String,
    /// The most letters to print.
    #[arg(long, default_value_t = 1000)]
    limit: usize,
    /// A table, or a line of JSON for each whole letter.
    #[arg(long, value_enum, default_value = "table")]
    format: OutputFormat,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn run(options: DeadLettersArgs) -> Result<()> {
    match options.command {
        DeadLettersCommand::List(it) => {
            it.connection.clone().with_admin(move |admin, config| list(admin, config, &it)).await
        }
        DeadLettersCommand::Replay(options) => replay::run(options).await,
    }
}

fn list(admin: &Admin, config: &ConsumerConfig, options: &ListArgs) -> Result<()> {
    let partitions = admin.topics([&*options.topic])?.partitions(&options.topic)?;
    let (mut reader, mut rows, mut count) = (log_reader(config)?, Vec::new(), 0);
    'all: for (partition, offsets) in readable(admin, config, &partitions)? {
        for record in reader.seek(partition, offsets) {
            let letter = Letter(record?);
            if !options.filter.matches(&letter) {
                continue;
            }
            if count == options.limit {
                tell!("warning: only the first {count} letters are shown; raise --limit for more");
                break 'all;
            }
            count += 1;
            match options.format {
                OutputFormat::Json => {
                    io::stdout().write_all(json_line(&to_json(&letter.0)).as_bytes())?
                }
                OutputFormat::Table => rows.push(row(&letter)),
            }
        }
    }
    if options.format == OutputFormat::Table {
        io::stdout().write_all(table(&COLUMNS, rows, "  ").as_bytes())?;
    }
    Ok(())
}

fn row(letter: &Letter) -> Vec<String> {
    let record = letter.0.record();
    vec![
        format!("{}:{}", letter.0.partition().partition(), record.offset),
        timestamp(record.timestamp),
        plain(letter.origin().map(|(partition, offset)| format!("{partition} {offset}"))),
        field(record.key, 40),
        plain(letter.last("lowmark.attempts").map(|it| field(Some(it.as_bytes()), 10))),
        plain(letter.last("lowmark.error").map(|it| field(Some(it.as_bytes()), 1024))),
    ]
}
