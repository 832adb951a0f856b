//! A downstream serves some calls at once, then half as many, is down for a minute, and comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use lowmark::{Builder, Decision};
use lowmark_bench::Spread;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::downstream::{Downstream, Kind, Totals};
use crate::group::Group;

const PHASE: Duration = Duration::from_secs(30);
/// The first calls of all slots start at once, before anything is known.
const START: Duration = Duration::from_secs(5);
const OUTAGE: Duration = Duration::from_secs(60);
/// It has recovered once this part of its capacity is used over half a second.
const RECOVERED: f64 = 0.8;
const LONGEST_RECOVERY: Duration = Duration::from_secs(40);

/// With the throttle, the runs of a round mostly wait, and so go side by side. Without it, one takes all of the CPU.
pub(crate) fn run(brokers: &str, runtime: &Runtime, throttles: bool) -> Result<()> {
    let _entered = runtime.enter();
    let rounds =
        std::env::var("ROUNDS").map_or(Ok(if throttles { 5 } else { 1 }), |it| it.parse())?;
    let all = Kind::ALL.into_iter().flat_map(|kind| [(kind, 1), (kind, 4)]);
    let cases = if throttles { all.collect() } else { vec![(Kind::Refuses, 1)] };
    let mut figures = Vec::new();
    for round in 0..rounds {
        let start = |&(kind, members)| {
            Ok(measure(brokers, Downstream::start(kind)?, (kind, members), throttles))
        };
        let runs = cases.iter().map(start).collect::<Result<Vec<_>>>()?;
        figures.push(runtime.block_on(futures::future::try_join_all(runs))?);
        eprintln!("round {round}: {:.1?}", figures[round]);
    }
    println!(
        "| The downstream | Members | Capacity used, % | When halved, % | Calls refused, % | After the first 5 s, % | Calls/s in the outage | Recovery, s | Given up |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for (index, (kind, members)) in cases.into_iter().enumerate() {
        let cell = |at| {
            Spread::of(figures.iter().map(|round| round[index][at]))
                .map_or_else(String::new, |it| it.to_string())
        };
        println!(
            "| {} | {members} | {} |",
            kind.name(),
            [0, 1, 2, 3, 4, 5, 6].map(cell).join(" | ")
        );
    }
    Ok(())
}

/// Returns the table's figures.
async fn measure(
    brokers: &str,
    downstream: Arc<Downstream>,
    (kind, members): (Kind, usize),
    throttles: bool,
) -> Result<[f64; 7]> {
    let given_up = Arc::new(AtomicU64::new(0));
    let change = |builder: Builder| {
        let given_up = given_up.clone();
        let builder =
            builder.max_attempts(10).skip_failed().throttle_on_failure(throttles).on_failure(
                move |_, _, decision| {
                    given_up.fetch_add((decision != Decision::Retry).into(), Relaxed);
                    decision
                },
            );
        kind.handler_timeout().into_iter().fold(builder, Builder::handler_timeout)
    };
    let inner = downstream.clone();
    let group = Group::start(brokers, members, change, move |_| inner.clone().call()).await?;
    group.resume();
    let start = async {
        sleep(START).await;
        downstream.totals()
    };
    let (whole, (started, ())) =
        over(&downstream, async { tokio::join!(start, sleep(PHASE)) }).await;
    downstream.halve().await?;
    let (halved, _) = over(&downstream, sleep(PHASE)).await;
    let Totals { calls, served, .. } = downstream.totals();
    let refused = [1.0 - served / calls, 1.0 - (served - started.served) / (calls - started.calls)];

    let set_down = async |is_down| {
        let downstream = downstream.clone();
        spawn_blocking(move || downstream.set_down(is_down)).await?
    };
    let (outage, stopped) =
        over(&downstream, async { tokio::join!(set_down(true), sleep(OUTAGE)).0 }).await;
    stopped?;
    set_down(false).await?;
    let back = Instant::now();
    while back.elapsed() < LONGEST_RECOVERY
        && 2.0 * over(&downstream, sleep(Duration::from_millis(500))).await.0.used < RECOVERED
    {}
    let recovery = back.elapsed().as_secs_f64();
    sleep(Duration::from_secs(5)).await;
    group.stop().await?;
    Ok([
        100.0 * whole.used,
        200.0 * halved.used,
        100.0 * refused[0],
        100.0 * refused[1].max(0.0),
        outage.calls,
        recovery,
        given_up.load(Relaxed) as f64,
    ])
}

/// The downstream's figures for each second of a wait.
async fn over<T>(downstream: &Downstream, wait: impl Future<Output = T>) -> (Totals, T) {
    let (before, began) = (downstream.totals(), Instant::now());
    let result = wait.await;
    let (after, seconds) = (downstream.totals(), began.elapsed().as_secs_f64());
    let rate = |figure: fn(Totals) -> f64| (figure(after) - figure(before)) / seconds;
    (
        Totals {
            calls: rate(|it| it.calls),
            served: rate(|it| it.served),
            used: rate(|it| it.used),
        },
        result,
    )
}
