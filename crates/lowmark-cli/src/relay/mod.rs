//! `lowmark relay`: posts each record to an HTTP service. It uses only lowmark's public API.

mod headers;
mod options;
mod service;

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::routing::get;
use lowmark::{Control, Message, Outbox, Record};
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{EnvFilter, LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

pub(crate) use self::options::RelayArgs;
use self::service::Service;
use crate::options::admin_token;

/// The series of a revoked partition go after this long.
const IDLE_SERIES: Duration = Duration::from_secs(10);
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub(crate) async fn run(options: RelayArgs) -> Result<()> {
    ensure!(
        !options.exactly_once || options.output_topic.is_some(),
        "--exactly-once needs --output-topic"
    );
    start_logging();
    // Each slot needs a connection, and the usual soft limit is 1,024 files. Without this it stays.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let consumer = options
        .builder()?
        .on_failure(service::decide)
        .shutdown_on(async move { terminate.recv().await })
        .shutdown_on(async move { interrupt.recv().await })
        .build()?;
    let service = Arc::new(Service::new(&options)?);
    if let Some(address) = options.listen {
        serve(address, consumer.control(), admin_token(options.admin_token_file.as_deref())?)
            .await?;
    }
    let output = options.output()?;
    let Some(topic) = options.output_topic.map(Arc::<str>::from) else {
        return Ok(consumer
            .run(async move |record: Record| service.post(&record).await.map(drop))
            .await?);
    };
    let handler = async move |record: Record, out: &mut Outbox| {
        let body = service.post(&record).await?;
        if !body.is_empty() {
            out.send(Message::to(&topic).key(record.key()).payload(body));
        }
        Ok(())
    };
    Ok(consumer.run_with_output(output, handler).await?)
}

/// The HTTP client's own lines can have the URL, so only lowmark's and librdkafka's are kept. A span for
/// each record would only cost time.
fn start_logging() {
    let levels =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let own = filter_fn(|it| {
        it.is_event() && ["lowmark", "librdkafka"].iter().any(|name| it.target().starts_with(name))
    });
    let colour = io::stderr().is_terminal() && crate::text::wants_colour();
    let lines = tracing_subscriber::fmt::layer().with_ansi(colour).with_writer(io::stderr);
    tracing_subscriber::registry().with(lines).with(own).with(levels).init();
}

async fn serve(address: SocketAddr, control: Control, token: Option<String>) -> Result<()> {
    let listener =
        TcpListener::bind(address).await.context(format!("cannot listen on {address}"))?;
    tracing::info!(target: "lowmark", "serving http://{}/metrics", listener.local_addr()?);
    let prometheus = PrometheusBuilder::new()
        .idle_timeout(MetricKindMask::GAUGE, Some(IDLE_SERIES))
        .install_recorder()?;
    let page = prometheus.clone();
    let routes =
        lowmark_admin::router(control, token).route("/metrics", get(async move || page.render()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    // The recorder keeps every timing until a scrape or an upkeep.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            prometheus.run_upkeep();
        }
    });
    Ok(())
}
