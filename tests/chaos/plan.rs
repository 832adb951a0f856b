//! The seed, the length and the groups of a chaos run.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, thread};

use lowmark::Order;
use lowmark_testkit::Security;
use lowmark_tests::{ORDERS, Protocol, Variant};

/// The groups in a round, and the most workers in each. Each worker slot has its own link.
pub(crate) const GROUPS: usize = 6;
pub(crate) const WORKERS: usize = 3;
const LONGEST_ROUND: Duration = Duration::from_secs(200);

/// Prints the seed at the end of a failed test.
pub(crate) struct SeedReporter(pub(crate) u64);

impl Drop for SeedReporter {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("LOWMARK_CHAOS_SEED={}", self.0);
        }
    }
}

/// Each round has every order, protocol, and kind of handler and membership. Six rounds have every
/// combination. The groups in key order have dead keys.
pub(crate) fn variant(round: usize, group: usize) -> Variant {
    let order = (group + group / 3 + round) % 3;
    Variant {
        protocol: [Protocol::Eager, Protocol::Cooperative, Protocol::Consumer][group % 3],
        static_members: group / 3 == 1,
        order,
        batches: (group + round) % 2 == 1,
        quick: false,
        outputs: false,
        dead_keys: ORDERS[order] == Order::Key,
    }
}

/// Each round has two groups with each kind of security.
pub(crate) fn security(round: usize, group: usize) -> Security {
    Security::ALL[(group / 2 + round) % Security::ALL.len()]
}

/// Returns the seed, the length, the number of rounds, and a guard that keeps other chaos tests
/// waiting, because each needs the whole machine.
pub(crate) fn begin(
    usual_seconds: u64,
) -> (SeedReporter, Duration, usize, MutexGuard<'static, ()>) {
    static RUNNING: Mutex<()> = Mutex::new(());
    let guard = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    let setting = |name| env::var(name).ok().filter(|text| !text.is_empty());
    let number = |name| setting(name).map(|text| text.parse::<u64>().expect(name));
    let seed =
        SeedReporter(number("LOWMARK_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..1_000_000)));
    let length = Duration::from_secs(number("LOWMARK_CHAOS_SECONDS").unwrap_or(usual_seconds));
    let rounds = length.div_duration_f64(LONGEST_ROUND).ceil().max(1.0) as usize;
    println!("seed {}: {rounds} rounds in {length:?}", seed.0);
    (seed, length, rounds, guard)
}
