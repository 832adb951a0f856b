//! What the throttle costs where the downstream has room for every call, and what it saves where all calls fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use lowmark::{Failure, Record};
use lowmark_bench::{Spread, short};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;

use crate::downstream::{refuse, serve};
use crate::group::Group;

const RUN: Duration = Duration::from_secs(20);

/// What becomes of a call.
enum Fate {
    Served,
    TakesSeconds,
    FailsAtOnce,
    FailsLate,
}

/// It gets the record's key.
type Case = (&'static str, fn(u64) -> Fate);

const CASES: [Case; 5] = [
    ("One call in 100 takes 2 s", |_| {
        if fastrand::u8(..100) == 0 { Fate::TakesSeconds } else { Fate::Served }
    }),
    ("A dead key", |key| if key == 7 { Fate::FailsAtOnce } else { Fate::Served }),
    ("A dead tenant with a third of the keys", |key| {
        if key % 3 == 0 { Fate::FailsAtOnce } else { Fate::Served }
    }),
    ("One call in 20 fails", |_| {
        if fastrand::u8(..20) == 0 { Fate::FailsAtOnce } else { Fate::Served }
    }),
    ("One call in 5 fails, and takes as long", |_| {
        if fastrand::u8(..5) == 0 { Fate::FailsLate } else { Fate::Served }
    }),
];

/// The two runs of a case go side by side.
pub(crate) async fn compare_rates(brokers: &str) -> Result<()> {
    let rounds = std::env::var("ROUNDS").map_or(Ok(5), |it| it.parse())?;
    println!("| The calls | Records/s | ÷ a fixed limit |\n|---|--:|--:|");
    for (name, fate) in CASES {
        let mut rates = Vec::new();
        for _ in 0..rounds {
            rates.push(tokio::try_join!(rate(brokers, fate, true), rate(brokers, fate, false))?);
        }
        let own = Spread::of(rates.iter().map(|&(own, _)| own)).expect("there is a round");
        let ratio =
            Spread::of(rates.iter().map(|(own, fixed)| own / fixed)).expect("there is a round");
        println!("| {name} | {own} | {:.3} ({:.3}–{:.3}) |", ratio.median, ratio.low, ratio.high);
    }
    Ok(())
}

async fn rate(brokers: &str, fate: fn(u64) -> Fate, throttles: bool) -> Result<f64> {
    let succeeded = Arc::new(AtomicU64::new(0));
    let inner = succeeded.clone();
    let handler = move |record: Record| {
        let succeeded = inner.clone();
        async move {
            match fate(str::from_utf8(record.key().unwrap_or_default())?.parse()?) {
                Fate::Served => _ = serve().await,
                Fate::TakesSeconds => sleep(Duration::from_secs(2)).await,
                Fate::FailsAtOnce => return refuse("no".into()).await,
                Fate::FailsLate => return Err(format!("no, after {:?}", serve().await).into()),
            }
            succeeded.fetch_add(1, Relaxed);
            Ok(())
        }
    };
    let group = Group::start(brokers, 1, |it| it.throttle_on_failure(throttles), handler).await?;
    group.resume();
    sleep(RUN).await;
    let rate = succeeded.load(Relaxed) as f64 / RUN.as_secs_f64();
    group.stop().await.map(|()| rate)
}

/// Every record fails without a wait.
pub(crate) async fn compare_cpu(brokers: &str) -> Result<()> {
    let cpu =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).map(|it| it.as_secs_f64());
    println!(
        "| Every record fails at once | CPU in the first 20 s, % of a core | In the next 20 s |\n|---|--:|--:|"
    );
    for (name, throttles) in [("lowmark", true), ("A fixed limit", false)] {
        let fail = async |_: Record| Err::<(), Failure>("no".into());
        let group = Group::start(brokers, 1, |it| it.throttle_on_failure(throttles), fail).await?;
        group.resume();
        let mut cells = Vec::new();
        for _ in 0..2 {
            let before = cpu()?;
            sleep(RUN).await;
            cells.push(short(100.0 * (cpu()? - before) / RUN.as_secs_f64()));
        }
        println!("| {name} | {} |", cells.join(" | "));
        group.stop().await?;
    }
    Ok(())
}
