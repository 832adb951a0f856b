//! `lowmark demo --outage`: a service that is too small for the slots goes down, and comes back.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanCount;
use lowmark::{Consumer, Decision, Failure, Record, Status, ThrottleReason};
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio::time::{interval, sleep};

use super::cluster::DemoCluster;
use super::orders::{self, PARTITIONS};

const SLOTS: usize = 400;
const ATTEMPTS: u32 = 5;
/// The calls that the service takes at once, and how long it needs to serve and to refuse one.
const CAPACITY: usize = 100;
const SERVICE_TIME: Duration = Duration::from_millis(50);
const REFUSAL_TIME: Duration = Duration::from_millis(25);
/// When it is down and when the run ends, in seconds from the first call.
const OUTAGE: Range<u64> = 3..7;
const SECONDS: u64 = 10;
const ORDERS: usize = 80_000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Strategy {
    /// lowmark with `throttle_on_failure(false)`.
    FixedLimit,
    Lowmark,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize)]
pub(super) struct OutageResult {
    strategy: Strategy,
    finished: u64,
    /// Of the calls while the service was up.
    refused_percent: f64,
    calls_in_outage: u64,
    given_up: u64,
}

struct Service {
    began: OnceLock<Instant>,
    workers: Semaphore,
    served: AtomicU64,
    refused: AtomicU64,
    calls_in_outage: AtomicU64,
}

impl Service {
    fn second(&self) -> Option<u64> {
        self.began.get().map(|began| began.elapsed().as_secs())
    }

    async fn call(&self) -> Result<(), Failure> {
        let is_down = OUTAGE.contains(&self.began.get_or_init(Instant::now).elapsed().as_secs());
        if !is_down && let Ok(_worker) = self.workers.try_acquire() {
            sleep(SERVICE_TIME).await;
            self.served.fetch_add(1, Relaxed);
            return Ok(());
        }
        if is_down { &self.calls_in_outage } else { &self.refused }.fetch_add(1, Relaxed);
        sleep(REFUSAL_TIME).await;
        Err("503 Service Unavailable".into())
    }

    /// The calls that it has served, and the others.
    fn totals(&self) -> [u64; 2] {
        [self.served.load(Relaxed), self.refused.load(Relaxed) + self.calls_in_outage.load(Relaxed)]
    }
}

pub(super) async fn compare(
    cluster: &DemoCluster,
    shows_progress: bool,
) -> Result<Vec<OutageResult>> {
    let strategies = [Strategy::FixedLimit, Strategy::Lowmark];
    cluster.create_topics(&strategies).await?;
    let mut rows = Vec::new();
    for strategy in strategies {
        cluster.write(strategy, &orders::generate(ORDERS, false)).await?;
        rows.push(run(cluster, strategy, shows_progress).await?);
    }
    Ok(rows)
}

async fn run(
    cluster: &DemoCluster,
    strategy: Strategy,
    shows_progress: bool,
) -> Result<OutageResult> {
    let (began, served, refused, calls_in_outage) = Default::default();
    let service = Arc::new(Service {
        began,
        workers: Semaphore::new(CAPACITY),
        served,
        refused,
        calls_in_outage,
    });
    let (name, given_up) = (cluster.name(strategy), Arc::new(AtomicU64::new(0)));
    let counted = given_up.clone();
    let builder = Consumer::builder(&cluster.access.brokers, &name)
        .partitions(&name, 0..PARTITIONS as i32)
        .concurrency(SLOTS)
        .throttle_on_failure(strategy == Strategy::Lowmark)
        .max_attempts(ATTEMPTS)
        .skip_failed()
        .on_failure(move |_, _, decision| {
            counted.fetch_add((decision == Decision::Skip).into(), Relaxed);
            decision
        });
    let properties = cluster.access.properties.iter();
    let consumer = properties.fold(builder, |b, (name, value)| b.set(name, value)).build()?;
    let (control, called) = (consumer.control(), service.clone());
    let watch = async {
        let (mut ticks, mut shown, mut before) = (interval(Duration::from_millis(10)), 0, [0; 2]);
        while shown < SECONDS {
            ticks.tick().await;
            if service.second().is_some_and(|second| second > shown) {
                let totals = service.totals();
                if shows_progress {
                    show_second(
                        strategy,
                        shown,
                        [0, 1].map(|at| totals[at] - before[at]),
                        &control.status(),
                    );
                }
                (shown, before) = (shown + 1, totals);
            }
        }
        control.shutdown();
        Ok(())
    };
    tokio::try_join!(consumer.run(async move |_: Record| called.call().await), watch)?;
    let [finished, refused] = [&service.served, &service.refused].map(|it| it.load(Relaxed));
    Ok(OutageResult {
        strategy,
        finished,
        refused_percent: 100.0 * refused as f64 / (finished + refused).max(1) as f64,
        calls_in_outage: service.calls_in_outage.load(Relaxed),
        given_up: given_up.load(Relaxed),
    })
}

fn show_second(strategy: Strategy, second: u64, calls: [u64; 2], status: &Status) {
    let service = if OUTAGE.contains(&second) { "down" } else { "up" };
    let limit = match status.throttle.map(|it| it.reason) {
        Some(ThrottleReason::Outage) => "only probes: an outage".to_owned(),
        Some(_) if status.limit == 0 => "only probes".to_owned(),
        _ => format!("{} slots", status.limit),
    };
    let (strategy, [served, failed]) =
        (strategy.to_string(), calls.map(|it| HumanCount(it).to_string()));
    tell!(
        "{strategy:<12}{:>2} s  {service:<5}{served:>6} served{failed:>8} failed   {limit}",
        second + 1
    );
}

pub(super) fn table(rows: &[OutageResult]) -> String {
    let line = |[strategy, finished, refused, calls, given_up]: [String; 5]| {
        format!("{strategy:<12}{finished:>9}{refused:>10}{calls:>22}{given_up:>23}")
    };
    let heading =
        ["strategy", "finished", "refused", "calls in the outage", "good orders given up"]
            .map(String::from);
    let rows = rows.iter().map(|row| {
        let [finished, calls, given_up] =
            [row.finished, row.calls_in_outage, row.given_up].map(|it| HumanCount(it).to_string());
        [
            row.strategy.to_string(),
            finished,
            format!("{:.0}%", row.refused_percent),
            calls,
            given_up,
        ]
    });
    Vec::from_iter([heading].into_iter().chain(rows).map(line)).join("\n")
}
