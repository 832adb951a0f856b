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
mod sql;
mod strategy;
mod view;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use self::audit::AuditResult;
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
        rows = compare(&cluster, options.dead_key, options.format == OutputFormat::Table) => Ok(rows),
    };
    if let Err(error) = cluster.clean_up().await {
        tell!("warning: {error:#}");
    }
    let text = match (outcome, options.format) {
        (Err(signal), _) => return Ok(ExitCode::from(128 + signal.as_raw_value() as u8)),
        (Ok(rows), OutputFormat::Table) => view::table(&rows?),
        (Ok(rows), OutputFormat::Json) => serde_json::to_string_pretty(&rows?)?,
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

async fn compare(
    cluster: &DemoCluster,
    dead_key: bool,
    shows_progress: bool,
) -> Result<Vec<AuditResult>> {
    cluster.create_topics().await?;
    let mut rows = Vec::new();
    for strategy in Strategy::ALL {
        rows.push(crash_test::run(cluster, strategy, dead_key, shows_progress).await?);
    }
    Ok(rows)
}
