//! Writes throughout a round, some of it in transactions, and adds partitions.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use lowmark_testkit::{Admin, Input, until};
use lowmark_tests::DEAD_KEYS;

use crate::round::{Event, Round};

pub(crate) const FIRST_PARTITIONS: i32 = 4;
pub(crate) const MOST_PARTITIONS: i32 = 8;

/// Returns the number of partitions. A write that fails is not repeated: the log is read back.
pub(crate) fn produce(
    admin: &Admin,
    topic: &str,
    burst: usize,
    has_dead_keys: bool,
    mut random: Rng,
    round: &Round,
) -> i32 {
    let mut partitions = FIRST_PARTITIONS;
    while round.is_running() {
        let transaction = [None, None, Some(true), Some(false)][random.usize(..4)];
        let input = |_| {
            let (input, key) = (Input::to(random.i32(0..partitions)), random.u8(..40));
            match key {
                0 => input,
                30.. if has_dead_keys => input.key(DEAD_KEYS[0]),
                _ => input.key(key),
            }
        };
        let inputs: Vec<_> = (0..burst).map(input).collect();
        let written = admin.write(topic, inputs, &[], transaction).is_ok();
        round.count(Event::TransactionCommitted, (written && transaction == Some(true)).into());
        round.count(Event::TransactionAborted, (written && transaction == Some(false)).into());
        let grows = random.u8(..25) == 0 || round.waits_for(Event::PartitionAdded);
        if grows && partitions < MOST_PARTITIONS {
            partitions += 1;
            // An answer that is lost leaves the partition made, and the next request refused.
            until(|| {
                admin.grow_topic(topic, partitions).is_ok()
                    || admin.log_end(topic, partitions - 1).is_ok()
            });
            round.count(Event::PartitionAdded, 1);
        }
        sleep(Duration::from_millis(random.u64(..1000)));
    }
    // It also ends a transaction that a fault left open.
    let mut last = Vec::new();
    until(|| {
        let written = admin.write(topic, (0..partitions).map(Input::to), &[], Some(true));
        written.map(|written| last = written).is_ok()
    });
    // The commit is answered before its markers are written. Until then `log_end` stops at these
    // records, and the group would seem to have finished.
    for (partition, offset, _) in last {
        until(|| admin.log_end(topic, partition).is_ok_and(|end| end > offset));
    }
    partitions
}
