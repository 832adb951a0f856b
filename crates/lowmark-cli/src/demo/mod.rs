//! `lowmark demo`: five ways to commit, each killed in the middle of its work and audited.

mod access;
mod audit;
mod child;
mod cluster;
mod consumers;
mod crash_test;
mod handler;
mod messages;
mod orders;
mod outage;
mod sql;
mod strategy;
mod view;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::child::run_child;
use self::cluster::DemoCluster;
use self::strategy::Strategy;
use crate::options::{self, OutputFormat};

/// Kill five kinds of consumer in mid-batch, and count what each loses.
///
/// Each strategy handles keyed orders that take 5 ms, or 500 ms for one in a hundred. It is killed
/// with SIGKILL halfway and restarted, and a ledger outside its process is then audited.
#[derive(Args)]
#[command(group = options::cluster_group(), after_help = "\
Examples:
  lowmark demo
  lowmark demo --dead-key
  lowmark demo --outage
  lowmark demo --bootstrap-server localhost:9092 --format json
  lowmark demo --bootstrap-server kafka:9093 -X security.protocol=ssl -X ssl.ca.location=ca.pem")]
pub(crate) struct DemoArgs {
    /// Use this cluster and not the embedded broker. The demo makes topics and groups of its own,
    /// and deletes them.
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// A client's properties file, with Java's names or librdkafka's, for the brokers and the login.
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Set a librdkafka property, such as those of TLS or SASL. Repeat it for more.
    #[arg(short = 'X', long, value_name = "NAME=VALUE", requires = "cluster")]
    property: Vec<String>,
    /// Let one customer's orders fail, three in ten of all. Each strategy is killed once the other
    /// customers' orders have finished or stand still, and is restarted with the failure mended.
    #[arg(long)]
    dead_key: bool,
    /// Kill no consumer, but let a service that is too small for the slots go down for four seconds. It compares
    /// lowmark with and without its throttle.
    #[arg(long, conflicts_with = "dead_key")]
    outage: bool,
    /// How to print the results.
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
}

pub(crate) async fn run(options: DemoArgs) -> Result<ExitCode> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let cluster = match (options.bootstrap_server.as_deref(), options.command_config.as_deref()) {
        (None, None) => DemoCluster::new(None, Vec::new())?,
        (brokers, file) => {
            let login = options::log_in(brokers, file, &options.property)?;
            let properties = login.properties().map(|(name, value)| (name.into(), value.into()));
            DemoCluster::new(Some(login.brokers().to_owned()), properties.collect())?
        }
    };
    let outcome = tokio::select! {
        biased;
        _ = interrupt.recv() => Err(SignalKind::interrupt()),
        _ = terminate.recv() => Err(SignalKind::terminate()),
        _ = hangup.recv() => Err(SignalKind::hangup()),
        text = compare(&cluster, &options) => Ok(text),
    };
    if let Err(error) = cluster.clean_up().await {
        tell!("warning: {error:#}");
    }
    match outcome {
        Err(signal) => return Ok(ExitCode::from(128 + signal.as_raw_value() as u8)),
        Ok(text) => writeln!(io::stdout(), "{}", text?)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the results, as they are to be printed.
async fn compare(cluster: &DemoCluster, options: &DemoArgs) -> Result<String> {
    let is_table = options.format == OutputFormat::Table;
    if options.outage {
        let rows = outage::compare(cluster, is_table).await?;
        return Ok(if is_table {
            outage::table(&rows)
        } else {
            serde_json::to_string_pretty(&rows)?
        });
    }
    cluster.create_topics(&Strategy::ALL).await?;
    let mut rows = Vec::new();
    for strategy in Strategy::ALL {
        rows.push(crash_test::run(cluster, strategy, options.dead_key, is_table).await?);
    }
    Ok(if is_table { view::table(&rows) } else { serde_json::to_string_pretty(&rows)? })
}
