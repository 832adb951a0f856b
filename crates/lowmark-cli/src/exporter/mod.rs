//! `lowmark exporter`: looks in the background, and serves the last look to Prometheus.

mod compatible;
mod own;
mod page;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use clap::Args;
use lowmark_lag::{ErrorKind, Monitor, Report};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::page::Page;
use crate::lag::problems;
use crate::options::{Watching, period};
use crate::text::printable;

/// Data is stale once it is this many intervals and this margin old, even if no look has failed.
const STALE_AFTER: (u32, Duration) = (3, Duration::from_secs(30));

/// Serve lag metrics to Prometheus at /metrics, and the exporter's health at /health.
#[derive(Args)]
#[command(after_help = "\
Examples:
  lowmark exporter --bootstrap-server localhost:9092
  lowmark exporter --bootstrap-server kafka:9093 --command-config client.properties \\
      --listen 0.0.0.0:9308 --group-exclude 'console-consumer-.*' --kafka-lag-exporter prod")]
pub(crate) struct Options {
    /// Where to serve. Only this machine can reach the default.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9308")]
    listen: SocketAddr,
    /// The time between looks.
    #[arg(long, value_name = "TIME", value_parser = period, default_value = "10s")]
    interval: Duration,
    /// Also serve kafka-lag-exporter's metrics, with this as their cluster_name.
    #[arg(long, value_name = "CLUSTER_NAME", num_args = 0..=1, default_missing_value = "default")]
    kafka_lag_exporter: Option<String>,
    #[command(flatten)]
    watching: Watching,
}

/// What a scrape is answered from.
#[derive(Clone, Default)]
struct Latest {
    /// The metrics of the last look that succeeded, and when that was.
    metrics: Bytes,
    succeeded: Option<(Instant, SystemTime)>,
    took: Duration,
    problems: usize,
    /// Why the last look failed.
    failure: Option<String>,
    failures: u64,
}

struct Server {
    latest: watch::Receiver<Latest>,
    stale_after: Duration,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let monitor = options.watching.monitor()?.all_logs().build();
    let listener = TcpListener::bind(options.listen)
        .await
        .context(format!("cannot listen on {}", options.listen))?;
    eprintln!("serving http://{}/metrics", listener.local_addr()?);
    let (publish, latest) = watch::channel(Latest::default());
    let server = Server { latest, stale_after: options.interval * STALE_AFTER.0 + STALE_AFTER.1 };
    let routes = Router::new().route("/metrics", get(metrics)).route("/health", get(health));
    tokio::select! {
        ended = axum::serve(listener, routes.with_state(Arc::new(server))).into_future() => Ok(ended?),
        ended = keep_looking(&monitor, &options, publish) => ended,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// It ends only if the first look is refused. An outage is waited out, also at the start.
async fn keep_looking(
    monitor: &Monitor,
    options: &Options,
    publish: watch::Sender<Latest>,
) -> Result<()> {
    let (mut latest, mut said) = (Latest::default(), None);
    loop {
        let began = Instant::now();
        let trouble = match monitor.poll().await {
            Ok(report) => {
                let problems = problems(&report);
                latest.metrics = render(&report, options.kafka_lag_exporter.as_deref()).into();
                latest.succeeded = Some((Instant::now(), SystemTime::now()));
                (latest.took, latest.problems, latest.failure) =
                    (began.elapsed(), problems.len(), None);
                problems.into_iter().next()
            }
            Err(error) if error.kind() == ErrorKind::Refused && latest.succeeded.is_none() => {
                return Err(error.into());
            }
            Err(error) => {
                latest.failures += 1;
                Some(latest.failure.insert(printable(&error.to_string())).clone())
            }
        };
        publish.send_replace(latest.clone());
        // One line when trouble begins, changes its kind, or ends.
        let state = trouble.as_ref().map(|_| latest.failure.is_some());
        if std::mem::replace(&mut said, state) != state {
            eprintln!(
                "{}",
                trouble.map_or("all is known again".to_owned(), |text| format!(
                    "warning: {}",
                    printable(&text)
                ))
            );
        }
        tokio::time::sleep_until((began + options.interval).into()).await;
    }
}

fn render(report: &Report, cluster_name: Option<&str>) -> String {
    let mut page = Page::default();
    compatible::kafka_exporter(&mut page, report);
    if let Some(cluster_name) = cluster_name {
        compatible::kafka_lag_exporter(&mut page, report, cluster_name);
    }
    own::write(&mut page, report);
    page.into_text()
}

impl Server {
    fn staleness(&self, latest: &Latest) -> Option<String> {
        let age = latest.succeeded.map(|(at, _)| at.elapsed());
        latest.failure.clone().or(match age {
            None => Some("the first look has not ended".to_owned()),
            Some(age) => (age > self.stale_after)
                .then(|| format!("the last look was {} s ago", age.as_secs())),
        })
    }
}

async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let (latest, mut page) = (server.latest.borrow().clone(), Page::default());
    let mut gauge = |name, help, value: Option<f64>| {
        page.gauge(name, help, &[], value.map(|value| (Vec::new(), value)))
    };
    let since_epoch = latest.succeeded.and_then(|(_, at)| at.duration_since(UNIX_EPOCH).ok());
    let is_stale = server.staleness(&latest).is_some();
    gauge(
        "lowmark_exporter_stale",
        "1 if the other metrics are not current.",
        Some(is_stale.into()),
    );
    let at = since_epoch.map(|at| at.as_secs_f64());
    gauge("lowmark_exporter_last_look_timestamp_seconds", "When the other metrics were read.", at);
    gauge(
        "lowmark_exporter_look_duration_seconds",
        "How long that took.",
        at.map(|_| latest.took.as_secs_f64()),
    );
    gauge(
        "lowmark_exporter_problems",
        "What that could not look up.",
        at.map(|_| latest.problems as f64),
    );
    page.counter(
        "lowmark_exporter_failed_looks_total",
        "Looks that got no answer.",
        latest.failures as f64,
    );
    let parts = [latest.metrics, page.into_text().into()].map(Ok::<_, std::convert::Infallible>);
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        Body::from_stream(futures::stream::iter(parts)),
    )
}

async fn health(State(server): State<Arc<Server>>) -> (StatusCode, String) {
    match server.staleness(&server.latest.borrow()) {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    }
}
