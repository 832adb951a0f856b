//! lowmark's runs on a topic in which a few keys have three records in ten. Only the other keys'
//! records are counted and timed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lowmark::{Failure, Record};
use rustix::process::{Signal, getpid, kill_process};

use crate::lowmark_runs::static_member;
use crate::meter::{Meter, Sample};
use crate::topic::BUSY_KEY;

const HOT_KEY_WAIT: Duration = Duration::from_millis(2);
/// How long the hot key runs on after the other keys have finished.
const HOT_KEY_ALONE: Duration = Duration::from_secs(4);

/// Runs until `end` gives the sample, with `busy` as the handler of the busy keys.
async fn run<F: Future<Output = Result<(), Failure>> + Send>(
    meter: &'static Meter,
    busy: impl Fn() -> F + Copy + Send + Sync + 'static,
    end: impl Future<Output = Result<Sample>>,
) -> Result<Sample> {
    let handler = async move |record: Record| {
        if record.key().is_some_and(|key| key.starts_with(BUSY_KEY.as_bytes())) {
            return busy().await;
        }
        meter.count(1);
        Ok(())
    };
    tokio::select! {
        ended = static_member(&meter.config)?.run(handler) => bail!("it ended by itself: {ended:?}"),
        sample = end => sample,
    }
}

async fn others_done(meter: &Meter) -> Result<Sample> {
    meter.done.notified().await;
    meter.sample()
}

/// The busy keys take no time.
pub(crate) async fn healthy(meter: &'static Meter) -> Result<Sample> {
    run(meter, async || Ok(()), others_done(meter)).await
}

/// The busy keys fail. Once the others have finished, the process prints its sample and is killed.
pub(crate) async fn dead(meter: &'static Meter) -> Result<Sample> {
    let kill = async {
        println!("{}", serde_json::to_string(&others_done(meter).await?)?);
        kill_process(getpid(), Signal::KILL)?;
        std::future::pending().await
    };
    run(meter, async || Err(Failure::from("the key is dead")), kill).await
}

/// The busy key waits. Its utilisation is taken from its first record on.
pub(crate) async fn hot(meter: &'static Meter) -> Result<Sample> {
    static WAITED_NANOS: AtomicU64 = AtomicU64::new(0);
    let wait = async || {
        let start = Instant::now();
        tokio::time::sleep(HOT_KEY_WAIT).await;
        WAITED_NANOS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        Ok(())
    };
    let end = async {
        while WAITED_NANOS.load(Relaxed) == 0 {
            tokio::time::sleep(HOT_KEY_WAIT).await;
        }
        let (start, before) = (Instant::now(), WAITED_NANOS.load(Relaxed));
        meter.done.notified().await;
        tokio::time::sleep(HOT_KEY_ALONE).await;
        let waited = (WAITED_NANOS.load(Relaxed) - before) as f64;
        Ok(Sample { busy_slots: waited / start.elapsed().as_nanos() as f64, ..meter.sample()? })
    };
    run(meter, wait, end).await
}
