//! A shutdown that must meet its deadline with two million records in memory. The test has its own binary because
//! Cargo runs one binary at a time: beside other tests it gets too little CPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lowmark::{Failure, Record};
use lowmark_testkit::{Input, Scenario, on_kafka, until, until_eq};

const SECOND: Duration = Duration::from_secs(1);

on_kafka!(two_million_records_that_back_off_delay_no_shutdown);

/// The `Bounded` checker holds the shutdown to its deadline. The calls are not recorded.
fn two_million_records_that_back_off_delay_no_shutdown(s: &Scenario) {
    s.create(1000);
    for first in (0..1000).step_by(100) {
        let inputs = (first..first + 100).flat_map(|partition| vec![Input::to(partition); 2000]);
        s.admin.write(&s.topic, inputs, &[], None).unwrap();
    }
    let failed = Arc::new(AtomicUsize::new(0));
    let inner = failed.clone();
    let member = s.member().memory_budget(512 << 20, 0).timeouts(SECOND, SECOND);
    let member =
        member.with(|b| b.commit_interval(SECOND).throttle_on_failure(false)).start(|consumer| {
            consumer.run(async move |_: Record| {
                inner.fetch_add(1, Ordering::Relaxed);
                Err(Failure::retry_after("down", 3600 * SECOND))
            })
        });
    for part in 1..=20 {
        until(|| failed.load(Ordering::Relaxed) >= part * 100_000);
    }
    let failing = || member.control.status().partitions.iter().map(|p| p.failing).sum::<usize>();
    until_eq(failing, 2_000_000);
    member.stop();
}
