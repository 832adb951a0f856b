//! Runs ruststream-rdkafka once, with tracked commits and a worker for each hash of the key.

#[allow(dead_code, reason = "it serves every Rust contender")]
#[path = "../../../src/meter.rs"]
mod meter;

use std::num::NonZeroUsize;

use anyhow::{Context as _, Result};
use futures::future::OptionFuture;
use ruststream_rdkafka::prelude::*;
use tokio::sync::Semaphore;

use crate::meter::{FETCH_TUNING, Meter};

#[derive(Deserialized)]
struct Payload<'a>(&'a [u8]);

/// The meter, and the slots if the handler waits.
struct MeteredHandler(&'static Meter, Option<Semaphore>);

impl Handle<Payload<'_>> for MeteredHandler {
    async fn handle(
        &self,
        value: &Payload<'_>,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let _slot = OptionFuture::from(self.1.as_ref().map(Semaphore::acquire)).await;
        self.0.handle(Some(value.0)).await;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let meter = Meter::new(serde_json::from_str(
        &std::env::args().nth(1).context("no run configuration")?,
    )?);
    let config = &meter.config;
    let topic = KafkaTopic::new(&config.topic).group(&config.group).commit(Commit::Tracked);
    let topic =
        FETCH_TUNING.into_iter().fold(topic, |topic, (name, value)| topic.config(name, value));
    let source = subscriber(
        topic.lane_key(LaneKey::RecordKey),
        MeteredHandler(meter, config.slots.map(Semaphore::new)),
    );
    // A handler that never waits is quickest on one worker. If it waits, ruststream stops reading
    // once a third record comes for one worker, so it needs far more workers than slots to fill the
    // slots.
    let workers = NonZeroUsize::try_from(config.slots.map_or(1, |_| 100_000))?;
    let app = RustStream::new(AppInfo::new("peer", "0")).with_broker(
        KafkaBroker::new([&config.brokers]),
        |broker| {
            broker.include(source.workers_by_key(workers).build());
        },
    );
    app.run_until(meter.done.notified()).await?;
    let mut sample = meter.sample()?;
    if workers.get() > 1 {
        // Most of that memory would be this adapter's 100,000 workers.
        sample.peak_mebibytes = None;
    }
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}
