//! `lowmark exporter`: polls the cluster in the background, and serves the latest report to
//! Prometheus.

mod compatible;
mod compressed;
mod listener;
mod own;
mod page;
mod series;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, VARY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use clap::Args;
use lowmark_lag::{ErrorKind, Monitor, Report};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::compressed::CompressedPage;
use self::listener::TimeoutListener;
use self::page::MetricsPage;
use crate::lag::problems::problems;
use crate::options::{MonitorArgs, period};
use crate::text::printable;

/// The metrics are stale once they are older than this many intervals plus this margin, even if no
/// poll has failed.
const STALE_AFTER: (u32, Duration) = (3, Duration::from_secs(30));
/// A scraper that reads nothing for this long is disconnected.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serve lag metrics to Prometheus at /metrics, and the exporter's health at /health.
#[derive(Args)]
#[command(after_help = "\
Examples:
  lowmark exporter --bootstrap-server localhost:9092
  lowmark exporter --bootstrap-server kafka:9093 --command-config client.properties \\
      --listen 0.0.0.0:9308 --group-exclude 'console-consumer-.*' --kafka-lag-exporter prod")]
pub(crate) struct ExporterArgs {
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
    monitoring: MonitorArgs,
}

/// The result of the latest poll, from which scrapes are answered.
#[derive(Clone, Default)]
struct LatestPoll {
    /// The metrics of the last poll that succeeded, and when that was.
    metrics: Arc<CompressedPage>,
    succeeded: Option<(Instant, SystemTime)>,
    took: Duration,
    problems: usize,
    /// Why the last poll failed.
    failure: Option<String>,
    failures: u64,
}

struct ScrapeState {
    latest: watch::Receiver<LatestPoll>,
    stale_after: Duration,
}

pub(crate) async fn run(options: ExporterArgs) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let monitor = options.monitoring.monitor()?.all_logs().build();
    let listener = TcpListener::bind(options.listen)
        .await
        .context(format!("cannot listen on {}", options.listen))?;
    tell!("serving http://{}/metrics", listener.local_addr()?);
    let (publish, latest) = watch::channel(LatestPoll::default());
    let server =
        ScrapeState { latest, stale_after: options.interval * STALE_AFTER.0 + STALE_AFTER.1 };
    let routes = Router::new().route("/metrics", get(metrics)).route("/health", get(health));
    let listener = TimeoutListener { listener, write_timeout: WRITE_TIMEOUT };
    tokio::select! {
        ended = axum::serve(listener, routes.with_state(Arc::new(server))).into_future() => Ok(ended?),
        ended = poll_forever(&monitor, &options, publish) => ended,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Polls for ever, through any outage, even one at the start. It returns only if the cluster
/// refuses the login or a permission before any poll has succeeded.
async fn poll_forever(
    monitor: &Monitor,
    options: &ExporterArgs,
    publish: watch::Sender<LatestPoll>,
) -> Result<()> {
    let (mut latest, mut logged_state) = (LatestPoll::default(), None);
    loop {
        let began = Instant::now();
        let warning = match monitor.poll().await {
            Ok(report) => {
                let problems = problems(&report);
                let text = render(&report, options.kafka_lag_exporter.as_deref());
                latest.metrics = Arc::new(CompressedPage::new(&text));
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
        // A line is logged only when a problem begins, changes its kind, or ends.
        let state = warning.as_ref().map(|_| latest.failure.is_some());
        if std::mem::replace(&mut logged_state, state) != state {
            tell!(
                "{}",
                warning.map_or("all is known again".to_owned(), |text| format!(
                    "warning: {}",
                    printable(&text)
                ))
            );
        }
        tokio::time::sleep_until((began + options.interval).into()).await;
    }
}

fn render(report: &Report, cluster_name: Option<&str>) -> String {
    let mut page = MetricsPage::default();
    compatible::kafka_exporter(&mut page, report);
    if let Some(cluster_name) = cluster_name {
        compatible::kafka_lag_exporter(&mut page, report, cluster_name);
    }
    own::write(&mut page, report);
    page.into_text()
}

impl ScrapeState {
    fn staleness(&self, latest: &LatestPoll) -> Option<String> {
        let age = latest.succeeded.map(|(at, _)| at.elapsed());
        latest.failure.clone().or(match age {
            None => Some("the first look has not ended".to_owned()),
            Some(age) => (age > self.stale_after)
                .then(|| format!("the last look was {} s ago", age.as_secs())),
        })
    }
}

async fn metrics(State(server): State<Arc<ScrapeState>>, request: HeaderMap) -> Response {
    let (latest, mut page) = (server.latest.borrow().clone(), MetricsPage::default());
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
    let headers =
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8"), (VARY, "accept-encoding")];
    let last_lines = page.into_text();
    if accepts_gzip(&request) {
        (headers, [(CONTENT_ENCODING, "gzip")], latest.metrics.compressed(&last_lines))
            .into_response()
    } else {
        (headers, latest.metrics.plain(&last_lines)).into_response()
    }
}

/// A weight of 0 refuses a coding (RFC 9110, section 12.4.2).
fn accepts_gzip(request: &HeaderMap) -> bool {
    let lists = request.get_all(ACCEPT_ENCODING).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|coding| {
        let (name, weight) = coding.split_once(';').unwrap_or((coding, "q=1"));
        name.trim().eq_ignore_ascii_case("gzip")
            && weight.contains(|digit| ('1'..='9').contains(&digit))
    })
}

async fn health(State(server): State<Arc<ScrapeState>>) -> (StatusCode, String) {
    match server.staleness(&server.latest.borrow()) {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    }
}
