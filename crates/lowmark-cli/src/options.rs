//! The options that several commands have.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, ValueEnum};
use jiff::{Span, SpanRelativeTo};
use lowmark_kafka::admin::Admin;
use lowmark_kafka::{ConsumerConfig, Properties};
use lowmark_lag::{Cluster, ClusterBuilder, Monitor, MonitorBuilder, Thresholds, TopicPartition};
use regex::Regex;
use reqwest::Url;

use crate::text::printable;

const LARGEST_FILE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum OutputFormat {
    Table,
    Json,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Connection", group = cluster_group().required(true))]
pub(crate) struct ConnectionArgs {
    /// The cluster. Put commas between several brokers.
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// A client's properties file, with Java's names or librdkafka's, for the brokers and the login.
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Set a librdkafka property, over the file's. Repeat it for more.
    #[arg(short = 'X', long, value_name = "NAME=VALUE")]
    property: Vec<String>,
    /// How long each request may take, in milliseconds.
    #[arg(long, value_name = "MS", default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..=3_600_000))]
    timeout: u64,
}

impl ConnectionArgs {
    pub(crate) fn cluster(&self) -> Result<Cluster> {
        Ok(self.builder()?.timeout(Duration::from_millis(self.timeout)).build()?)
    }

    /// The properties of a client that reads records. It needs a group's name, and never joins it.
    pub(crate) fn reader_config(&self) -> Result<ConsumerConfig> {
        let (builder, mut properties, mut group) =
            (self.builder()?, Properties::default(), "lowmark-lag");
        for (name, value) in builder.properties() {
            match name {
                "group.id" => group = value,
                _ => _ = properties.set(name, value),
            }
        }
        Ok(ConsumerConfig::new(builder.brokers(), group, &properties)?)
    }

    /// Runs work that blocks, once a broker has answered.
    pub(crate) async fn with_admin<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Admin, &ConsumerConfig) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let config = self.reader_config()?;
        self.cluster()?.ask(move |admin| Ok(work(admin, &config))).await?
    }

    fn builder(&self) -> Result<ClusterBuilder> {
        log_in(self.bootstrap_server.as_deref(), self.command_config.as_deref(), &self.property)
    }
}

/// The options of which either one names a cluster.
pub(crate) fn cluster_group() -> ArgGroup {
    ArgGroup::new("cluster").args(["bootstrap_server", "command_config"]).multiple(true)
}

/// A cluster's settings from `--bootstrap-server`, `--command-config` and `-X`.
pub(crate) fn log_in(
    brokers: Option<&str>,
    file: Option<&Path>,
    properties: &[String],
) -> Result<ClusterBuilder> {
    let mut builder = Cluster::builder(brokers.unwrap_or_default());
    if let Some(path) = file {
        builder = builder.properties_file(path)?;
    }
    ensure!(
        brokers.is_some() || !builder.brokers().is_empty(),
        "give --bootstrap-server, or a --command-config that has bootstrap.servers"
    );
    for text in properties {
        let (name, value) = property(text)?;
        builder = builder.set(name, value);
    }
    Ok(builder)
}

/// The options that name one record.
#[derive(Args)]
pub(crate) struct RecordArgs {
    /// The record's topic.
    #[arg(long)]
    topic: String,
    /// Its partition.
    #[arg(long, value_parser = clap::value_parser!(i32).range(0..))]
    partition: i32,
    /// Its offset.
    #[arg(long, value_parser = clap::value_parser!(i64).range(0..i64::MAX))]
    pub(crate) offset: i64,
}

impl RecordArgs {
    pub(crate) fn partition(&self) -> TopicPartition {
        TopicPartition::new(&self.topic, self.partition)
    }
}

/// Prints what a command is about to do, and returns whether it may.
pub(crate) fn confirm(plan: &str, execute: bool) -> Result<bool> {
    let note = if execute { "" } else { "Nothing was changed. Add --execute to do it.\n" };
    let lines = String::from_iter(plan.lines().map(|line| printable(line) + "\n"));
    write!(io::stdout(), "{lines}{note}")?;
    Ok(execute)
}

/// Reads a small text file, without a BOM. An error does not repeat its text, which may be a secret.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .context(format!("{path:?}"))?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "{path:?} is over 64 KiB");
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, "{path:?} is not text");
    Ok(text.into_owned())
}

/// The token of the admin routes: a file's text, or else the variable's.
pub(crate) fn admin_token(file: Option<&Path>) -> Result<Option<String>> {
    let token =
        file.map(read_text).transpose()?.or_else(|| std::env::var("LOWMARK_ADMIN_TOKEN").ok());
    Ok(token.map(|token| token.trim().to_owned()))
}

/// Reads an `http` or `https` URL. An error does not repeat it, because it may have a secret.
pub(crate) fn http_url(text: &str) -> Result<Url> {
    let url: Url = text.trim().parse().context("the URL is not valid")?;
    ensure!(
        ["http", "https"].contains(&url.scheme()),
        "the URL must start with http:// or https://"
    );
    Ok(url)
}

#[derive(Args)]
#[command(next_help_heading = "What to watch")]
pub(crate) struct SelectionArgs {
    /// Only this group. Repeat it for more.
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,
    /// Only the groups whose whole name matches.
    #[arg(long, value_name = "REGEX", value_parser = whole_name_regex)]
    group_filter: Option<Regex>,
    /// Not the groups whose whole name matches.
    #[arg(long, value_name = "REGEX", value_parser = whole_name_regex)]
    group_exclude: Option<Regex>,
    /// Only the topics whose whole name matches.
    #[arg(long, value_name = "REGEX", value_parser = whole_name_regex)]
    topic_filter: Option<Regex>,
    /// Not the topics whose whole name matches.
    #[arg(long, value_name = "REGEX", value_parser = whole_name_regex)]
    topic_exclude: Option<Regex>,
}

#[derive(Args)]
#[command(next_help_heading = "Verdicts")]
pub(crate) struct VerdictArgs {
    /// How long a commit may stand still with something to read.
    #[arg(long, value_name = "TIME", value_parser = period, default_value = "1m")]
    stall_after: Duration,
    /// What rates and trends are taken over, and how long a rewind or a loss is remembered.
    #[arg(long, value_name = "TIME", value_parser = period, default_value = "5m")]
    window: Duration,
    /// How soon retention must be due for a warning.
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1h")]
    retention_warning: Duration,
    /// A lag or a loss up to this counts as none. Take 1 for clients that stop at a transaction's marker.
    #[arg(long, value_name = "OFFSETS", default_value_t = 0)]
    tolerated_lag: u64,
}

/// The options of the commands that watch groups.
#[derive(Args)]
pub(crate) struct MonitorArgs {
    #[command(flatten)]
    pub(crate) connection: ConnectionArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    verdicts: VerdictArgs,
}

impl MonitorArgs {
    pub(crate) fn brokers(&self) -> Result<String> {
        Ok(self.connection.builder()?.brokers().to_owned())
    }

    pub(crate) fn monitor(&self) -> Result<MonitorBuilder> {
        let Self { connection, selection, verdicts } = self;
        let mut thresholds = Thresholds::default();
        (thresholds.stall_after, thresholds.window) = (verdicts.stall_after, verdicts.window);
        thresholds.retention_warning = verdicts.retention_warning;
        thresholds.tolerated_lag = verdicts.tolerated_lag;
        let mut builder = Monitor::builder(connection.cluster()?).thresholds(thresholds);
        builder = selection.groups.iter().fold(builder, MonitorBuilder::group);
        if let Some(passes) = filter(&selection.group_filter, &selection.group_exclude) {
            builder = builder.group_filter(passes);
        }
        if let Some(passes) = filter(&selection.topic_filter, &selection.topic_exclude) {
            builder = builder.topic_filter(passes);
        }
        Ok(builder)
    }
}

fn filter(only: &Option<Regex>, not: &Option<Regex>) -> Option<impl Fn(&str) -> bool + use<>> {
    let (only, not) = (only.clone(), not.clone());
    (only.is_some() || not.is_some()).then_some(move |name: &str| {
        only.as_ref().is_none_or(|only| only.is_match(name))
            && !not.as_ref().is_some_and(|not| not.is_match(name))
    })
}

pub(crate) fn whole_name_regex(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?s:{pattern})$")))
}

/// Parses `NAME=VALUE`. An error does not repeat the text, because it may be a secret.
pub(crate) fn property(text: &str) -> Result<(String, String)> {
    let is_name =
        |name: &str| name.trim().chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    let parts = text.split_once('=').filter(|(name, _)| is_name(name));
    let (name, value) = parts.context("a property must be NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

/// Reads `90s`, `1h 30m` or ISO 8601's `PT90S`.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    let span: Span = text.trim().parse().context("expected a time such as 90s, 5m or PT1H")?;
    let duration =
        span.to_duration(SpanRelativeTo::days_are_24_hours()).context("give it in days or less")?;
    duration.try_into().ok().context("it must not be negative")
}

/// Reads a time in RFC 3339, or a duration before now, as milliseconds since the Unix epoch.
pub(crate) fn point_in_time(text: &str) -> Result<i64> {
    let ago = || jiff::Timestamp::now().checked_sub(duration(text).ok()?).ok();
    let time = text.trim().parse::<jiff::Timestamp>().ok().or_else(ago);
    Ok(time
        .context("expected a time such as 2030-01-31T12:00:00Z, or 2h for two hours ago")?
        .as_millisecond())
}

pub(crate) fn period(text: &str) -> Result<Duration> {
    let period = duration(text)?;
    ensure!(period >= Duration::from_millis(10), "it must be at least 10ms");
    Ok(period)
}
