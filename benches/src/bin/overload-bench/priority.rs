//! How long a quiet topic's records wait beside a backlog.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use lowmark::{Consumer, Record};
use lowmark_bench::short;
use lowmark_testkit::{Admin, Input, until};
use tokio::runtime::Runtime;

use crate::TOPIC;
use crate::downstream::serve;

const SLOTS: usize = 32;
/// The urgent records come in bursts of so many, one burst a second.
const BURST: usize = 100;
const BURSTS: usize = 10;

pub(crate) fn run(brokers: &str, runtime: &Runtime) -> Result<()> {
    println!(
        "| An urgent topic's priority | The first of a burst waits, ms | The median record | The last |\n|---|--:|--:|--:|"
    );
    for weight in [None, Some(10)] {
        let (admin, urgent) = (Admin::new(brokers), format!("urgent-{}", fastrand::u32(..)));
        admin.create_topic(&urgent, 1, &[])?;
        let builder =
            Consumer::builder(brokers, &urgent).topic(TOPIC).topic(&urgent).concurrency(SLOTS);
        let consumer =
            weight.into_iter().fold(builder, |it, weight| it.priority(&urgent, weight)).build()?;
        let (control, waits) = (consumer.control(), Arc::new(Mutex::new(Vec::new())));
        let noted = waits.clone();
        let run = runtime.spawn(consumer.run(async move |record: Record| {
            if let Some(written) = record.timestamp().filter(|_| record.topic() != TOPIC) {
                let wait = SystemTime::now().duration_since(written).unwrap_or_default();
                noted.lock().expect("it is not poisoned").push(wait.as_secs_f64() * 1000.0);
            }
            serve().await;
            Ok(())
        }));
        until(|| control.status().busy_slots == SLOTS);
        // An idempotent producer would first wait half a second for its id, with the records' timestamps set.
        let producer =
            admin.producer(&urgent, &[("enable.idempotence", "false"), ("linger.ms", "0")])?;
        for _ in 0..BURSTS {
            producer.write(&urgent, vec![Input::to(0); BURST])?;
            std::thread::sleep(Duration::from_secs(1));
        }
        until(|| waits.lock().expect("it is not poisoned").len() == BURST * BURSTS);
        control.shutdown();
        runtime.block_on(run)??;
        let waits = waits.lock().expect("it is not poisoned");
        let median_at = |place: usize| {
            let spread = lowmark_bench::Spread::of(waits.chunks(BURST).map(|burst| burst[place]));
            short(spread.expect("there are bursts").median)
        };
        let name = weight.map_or("None".to_owned(), |weight| weight.to_string());
        println!("| {name} | {} |", [0, BURST / 2, BURST - 1].map(median_at).join(" | "));
    }
    Ok(())
}
