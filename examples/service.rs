//! Adds up each customer's orders from the topic `orders`, and serves the totals, metrics, probes and
//! the admin routes over HTTP. An order looks like `{"customer": "ann", "cents": 250}`.
//!
//! `BROKERS=localhost:9092 LISTEN=127.0.0.1:8080 LOWMARK_ADMIN_TOKEN=… cargo run --bin service`

use std::collections::BTreeMap;
use std::env;
use std::sync::Mutex;
use std::time::Duration;

use axum::routing::get;
use lowmark::{Consumer, Failure, Record};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

#[derive(Deserialize)]
struct CustomerOrder {
    customer: String,
    cents: u64,
}

/// This map stands in for a database. A crash repeats some records, so real writes must be idempotent.
static TOTALS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

async fn add(record: Record) -> Result<(), Failure> {
    let order: CustomerOrder = record.json()?;
    let mut totals = TOTALS.lock().expect("nothing panics under this lock");
    let total = totals.entry(order.customer).or_default();
    *total = total.saturating_add(order.cents);
    // With the feature `opentelemetry`, this span is in the producer's trace.
    let trace_id = tracing::Span::current().context().span().span_context().trace_id();
    tracing::info!(%trace_id, "added an order");
    Ok(())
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

    let totals =
        async || axum::Json(TOTALS.lock().expect("nothing panics under this lock").clone());
    let router = lowmark_admin::router(consumer.control(), env::var("LOWMARK_ADMIN_TOKEN").ok())
        .route("/totals", get(totals))
        .route("/metrics", get(async move || prometheus.render()));
    let listener = TcpListener::bind(env::var("LISTEN").unwrap_or("127.0.0.1:8080".into())).await?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(consumer.run(add).await?)
}

/// The recorder keeps every timing until a scrape or an upkeep, so this bounds its memory.
async fn run_upkeep(prometheus: PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        prometheus.run_upkeep();
    }
}
