//! The options that several commands have.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use jiff::{Span, SpanRelativeTo};
use lowmark_lag::{Cluster, Monitor, MonitorBuilder, Thresholds};
use regex::Regex;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum OutputFormat {
    Table,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionArgs {
    /// The cluster. Put commas between several brokers.
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: String,
    /// A client's properties file, with Java's names or librdkafka's, for TLS and SASL.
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
        let mut builder =
            Cluster::builder(&self.bootstrap_server).timeout(Duration::from_millis(self.timeout));
        if let Some(path) = &self.command_config {
            builder = builder.properties_file(path)?;
        }
        for text in &self.property {
            let (name, value) = property(text)?;
            builder = builder.set(name, value);
        }
        Ok(builder.build()?)
    }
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
    connection: ConnectionArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    verdicts: VerdictArgs,
}

impl MonitorArgs {
    pub(crate) fn brokers(&self) -> &str {
        &self.connection.bootstrap_server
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

fn whole_name_regex(pattern: &str) -> Result<Regex, regex::Error> {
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

pub(crate) fn period(text: &str) -> Result<Duration> {
    let period = duration(text)?;
    ensure!(period >= Duration::from_millis(10), "it must be at least 10ms");
    Ok(period)
}
