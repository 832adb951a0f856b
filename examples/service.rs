//! Adds up each customer's orders from the topic `orders`, and serves the totals, a readiness
//! probe and metrics over HTTP. An order looks like `{"customer": "ann", "cents": 250}`.
//!
//! `BROKERS=localhost:9092 LISTEN=127.0.0.1:8080 cargo run --bin service`

use std::collections::{BTreeMap, HashMap};
use std::env;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use lowmark::{Consumer, Control, Failure, Record};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

#[derive(Deserialize)]
struct CustomerOrder {
    customer: String,
    cents: u64,
}

struct App {
    /// This map stands in for a database. A crash repeats some records, so real writes must be
    /// idempotent.
    totals: Mutex<BTreeMap<String, u64>>,
    control: Control,
    prometheus: PrometheusHandle,
}

impl App {
    async fn add(&self, record: &Record) -> Result<(), Failure> {
        // serde's message can quote the payload, and a failure's text goes to the log.
        let order: CustomerOrder = serde_json::from_slice(record.payload().unwrap_or_default())
            .map_err(|error| Failure::permanent(format!("bad order, column {}", error.column())))?;
        let mut totals = self.totals.lock().expect("nothing panics under this lock");
        let total = totals.entry(order.customer).or_default();
        *total = total.saturating_add(order.cents);
        let trace_id = Span::current().context().span().span_context().trace_id();
        tracing::info!(%trace_id, "added an order");
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // Give the provider an exporter to send the spans somewhere.
    let tracer = SdkTracerProvider::builder().build().tracer("service");
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(tracing_subscriber::fmt::layer().with_ansi(false))
        .with(tracing_opentelemetry::layer().with_tracer(tracer))
        .init();
    // The timeout removes the series of revoked partitions.
    let prometheus = PrometheusBuilder::new()
        .idle_timeout(MetricKindMask::GAUGE, Some(Duration::from_secs(10)))
        .install_recorder()?;
    tokio::spawn(run_upkeep(prometheus.clone()));

    let mut sigterm = signal(SignalKind::terminate())?;
    let brokers = env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "totals")
        .topic("orders")
        .concurrency(1_000)
        .skip_failed()
        .shutdown_on(async move { sigterm.recv().await })
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;
    let app = Arc::new(App { totals: Mutex::default(), control: consumer.control(), prometheus });

    let router = Router::new()
        .route("/totals", get(totals))
        .route("/ready", get(ready))
        .route("/metrics", get(async |app: State<Arc<App>>| app.prometheus.render()))
        .with_state(app.clone());
    let listener =
        tokio::net::TcpListener::bind(env::var("LISTEN").unwrap_or("127.0.0.1:8080".into()))
            .await?;
    let server = axum::serve(listener, router).with_graceful_shutdown(app.control.stopped());
    let server = tokio::spawn(server.into_future());

    consumer
        .run(async move |record: Record| app.add(&record).instrument(continue_trace(&record)).await)
        .await?;
    Ok(server.await??)
}

/// Returns a span in the producer's trace. lowmark's own span has already begun and cannot get
/// another parent, so it is linked to the producer's.
fn continue_trace(record: &Record) -> Span {
    let header =
        |name: &str| Some((name.into(), str::from_utf8(record.header(name)?).ok()?.into()));
    let headers: HashMap<String, String> =
        ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let producer = TraceContextPropagator::new().extract(&headers);
    Span::current().add_link(producer.span().span_context().clone());
    let span = tracing::info_span!("add order");
    // `set_parent` fails only if tracing is off.
    let _ = span.set_parent(producer);
    span
}

async fn totals(app: State<Arc<App>>) -> axum::Json<BTreeMap<String, u64>> {
    axum::Json(app.totals.lock().expect("nothing panics under this lock").clone())
}

async fn ready(app: State<Arc<App>>) -> (StatusCode, String) {
    let status = app.control.status();
    let code = if status.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, format!("{:?} {:?}\n", status.state, status.problems))
}

/// The recorder keeps every timing until a scrape or an upkeep, so this bounds its memory.
async fn run_upkeep(prometheus: PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        prometheus.run_upkeep();
    }
}
