//! Looks at every group's lag through the faults, so impatiently that requests time out.

use std::thread::sleep;
use std::time::{Duration, Instant};

use lowmark_lag::Cluster;
use lowmark_testkit::{block_on, until};

use crate::counters::Counters;

pub(crate) fn watch(brokers: &str, end: Instant, counters: &Counters) {
    let cluster = Cluster::builder(brokers).timeout(Duration::from_secs(2)).build().unwrap();
    let sees_groups = || block_on(cluster.groups()).is_ok_and(|report| !report.groups.is_empty());
    while Instant::now() < end {
        counters.add("looks at the lag", sees_groups().into());
        sleep(Duration::from_millis(500));
    }
    until(sees_groups);
}
