//! The runs that only `width` has. Each is a child process.

use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::body::Bytes;
use lowmark::{Builder, Failure, Record, Router};
use lowmark_testkit::output_topic;
use tokio::net::TcpSocket;

use super::lowmark_program;
use crate::meter::{Meter, read};

/// One record in this many fails.
pub(crate) const FAILS_EVERY: u64 = 100;
/// It is short, so that the run times the retries and not their waits.
const BACKOFF: Duration = Duration::from_millis(1);
/// The most partitions that [`latest`] can follow.
const MOST_PARTITIONS: usize = 64;

pub(super) fn is_failing(record: &Record) -> bool {
    (record.offset() as u64).is_multiple_of(FAILS_EVERY)
}

pub(crate) async fn routed(builder: Builder, meter: &'static Meter) -> Result<()> {
    let handler = async move |record: Record| {
        meter.read_and_yield(record.payload()).await;
        Ok(())
    };
    let router = Router::new().route(&meter.config.topic, handler).route("another", handler);
    Ok(builder.build()?.run(router).await?)
}

/// A superseded record never reaches the handler, so this counts how far each partition has come.
pub(crate) async fn latest(builder: Builder, meter: &'static Meter) -> Result<()> {
    #[repr(align(128))]
    struct Position(AtomicU64);
    static POSITIONS: [Position; MOST_PARTITIONS] =
        [const { Position(AtomicU64::new(0)) }; MOST_PARTITIONS];

    let handler = async move |record: Record| {
        read(record.payload().unwrap_or_default());
        tokio::task::yield_now().await;
        let next = record.offset() as u64 + 1;
        let before = POSITIONS[record.partition() as usize].0.fetch_max(next, Relaxed);
        meter.count(next.saturating_sub(before));
        Ok(())
    };
    Ok(builder.build()?.run(handler).await?)
}

/// The failing records succeed at their second attempt.
pub(crate) async fn retrying(builder: Builder, meter: &'static Meter) -> Result<()> {
    let handler = async move |record: Record| {
        if is_failing(&record) && record.attempt() == 1 {
            return Err(Failure::from("try again"));
        }
        meter.read_and_yield(record.payload()).await;
        Ok(())
    };
    Ok(builder.backoff(BACKOFF, BACKOFF).build()?.run(handler).await?)
}

pub(crate) async fn skipping(builder: Builder, meter: &'static Meter) -> Result<()> {
    giving_up(builder.skip_failed(), meter).await
}

pub(crate) async fn dead_lettering(builder: Builder, meter: &'static Meter) -> Result<()> {
    giving_up(builder.dead_letter(output_topic(&meter.config.group)), meter).await
}

async fn giving_up(builder: Builder, meter: &'static Meter) -> Result<()> {
    let handler = async move |record: Record| {
        meter.read_and_yield(record.payload()).await;
        if is_failing(&record) { Err(Failure::permanent("it is invalid")) } else { Ok(()) }
    };
    Ok(builder.build()?.run(handler).await?)
}

/// `lowmark relay`, until the log's end.
pub(crate) async fn relay(meter: &'static Meter) -> Result<()> {
    let config = &meter.config;
    let mut relay = Command::new(lowmark_program()?);
    relay.args(["relay", "--bootstrap-server", &config.brokers, "--until", "at-start"]);
    relay.args(["--group", &config.group, "--topic", &config.topic, "--url", &serve(meter)?]);
    let status =
        tokio::task::spawn_blocking(move || relay.stdout(Stdio::null()).status()).await??;
    ensure!(status.success(), "the relay failed ({status})");
    Ok(())
}

/// A handler that posts each value, as the relay does.
pub(crate) async fn posting(builder: Builder, meter: &'static Meter) -> Result<()> {
    let url: reqwest::Url = serve(meter)?.parse()?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    let handler = async move |record: Record| {
        let body = record.payload().unwrap_or_default().to_vec();
        client.post(url.clone()).body(body).send().await?.error_for_status()?.bytes().await?;
        Ok(())
    };
    Ok(builder.build()?.run(handler).await?)
}

/// Starts a service that counts each request as a record, and returns its URL.
fn serve(meter: &'static Meter) -> Result<String> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}/", socket.local_addr()?);
    let service = axum::Router::new().fallback(async move |_: Bytes| meter.count(1));
    tokio::spawn(axum::serve(socket.listen(4096)?, service).into_future());
    Ok(url)
}
