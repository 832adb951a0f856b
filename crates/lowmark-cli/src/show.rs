//! `lowmark show`: prints records.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use lowmark_core::{Attempt, TopicPartition};
use lowmark_kafka::ConsumerConfig;
use lowmark_kafka::admin::Admin;

use crate::options::{ConnectionArgs, OutputFormat};
use crate::records::print::{VALUE_BYTES, describe, to_json};
use crate::records::{from_commit, log_reader, readable, readable_from};
use crate::text::json_line;

/// Each keeps its record in memory until all have one.
const PARTITIONS_AT_ONCE: usize = 64;

/// Print records, or those that hold a group up. It never joins or changes a group.
#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true), after_help = "\
Examples:
  lowmark show --bootstrap-server localhost:9092 --topic orders --partition 3 --offset 1200
  lowmark show --bootstrap-server localhost:9092 --group billing --format json")]
pub(crate) struct ShowArgs {
    /// Print the record at this group's commit, in each partition that lags.
    #[arg(long, group = "which")]
    group: Option<String>,
    /// The topic. With --group: only this one.
    #[arg(long)]
    topic: Option<String>,
    /// The partition. With --group: only this one.
    #[arg(long, requires = "topic")]
    partition: Option<i32>,
    /// The first offset.
    #[arg(long, group = "which", requires = "partition")]
    offset: Option<i64>,
    /// How many records to print from that offset on.
    #[arg(long, default_value_t = 1, conflicts_with = "group", value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Text for a terminal, or a line of JSON for each whole record.
    #[arg(long, value_enum, default_value = "table")]
    format: OutputFormat,
    /// How much of each value to print as text.
    #[arg(long, value_name = "BYTES", default_value_t = VALUE_BYTES)]
    max_bytes: usize,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn run(options: ShowArgs) -> Result<()> {
    let work = move |admin: &Admin, config: &ConsumerConfig, options: ShowArgs| match &options.group
    {
        Some(group) => options.show_group(admin, config, group),
        None => options.show_offsets(admin, config),
    };
    options.connection.clone().with_admin(move |admin, config| work(admin, config, options)).await
}

impl ShowArgs {
    fn show_offsets(&self, admin: &Admin, config: &ConsumerConfig) -> Result<()> {
        let named = self.topic.as_ref().zip(self.partition).zip(self.offset);
        let ((topic, number), offset) = named.context("give --topic, --partition and --offset")?;
        let partition = TopicPartition::new(topic, number);
        let offsets = readable_from(admin, config, &partition, offset)?;
        let (mut reader, mut first) = (log_reader(config)?, None);
        for record in reader.seek(partition.clone(), offsets).take(self.count as usize) {
            let record = record?;
            first.get_or_insert(record.offset());
            self.print(&record)?;
        }
        let why = "it was compacted or aborted, or is a transaction's marker";
        if first.context(format!("{partition} has no record from offset {offset} on: {why}"))?
            != offset
        {
            tell!("warning: offset {offset} has no record, so the next one is shown: {why}");
        }
        Ok(())
    }

    fn show_group(&self, admin: &Admin, config: &ConsumerConfig, group: &str) -> Result<()> {
        let mut commits =
            admin.commits(&[(group, None)]).remove(0).context(format!("group {group:?}"))?;
        commits.retain(|it, _| {
            self.topic.as_ref().is_none_or(|topic| topic == it.topic())
                && self.partition.is_none_or(|n| n == it.partition())
        });
        ensure!(!commits.is_empty(), "the group {group:?} has no commits there");
        let topics = admin.topics(commits.keys().map(TopicPartition::topic))?;
        commits.retain(|it, _| {
            topics
                .require_leader(it)
                .inspect_err(|why| tell!("warning: {it} is left out: {why}"))
                .is_ok()
        });
        let logs = readable(admin, config, &Vec::from_iter(commits.keys().cloned()))?;
        let (mut reader, mut has_lag) = (log_reader(config)?, false);
        let ranges = Vec::from_iter(logs.iter().map(|(partition, log)| {
            (partition.clone(), from_commit(log, commits[partition].position.offset))
        }));
        for ranges in ranges.chunks(PARTITIONS_AT_ONCE) {
            for record in reader.first_records(ranges.iter().cloned())? {
                self.print(&record)?;
                has_lag = true;
            }
        }
        if !has_lag {
            tell!("No record holds the group up.");
        }
        Ok(())
    }

    fn print(&self, record: &Attempt) -> io::Result<()> {
        let text = match self.format {
            OutputFormat::Table => describe(record, self.max_bytes) + "\n",
            OutputFormat::Json => json_line(&to_json(record)),
        };
        io::stdout().write_all(text.as_bytes())
    }
}
