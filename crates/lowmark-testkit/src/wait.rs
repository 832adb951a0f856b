//! Waiting on conditions.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Only a test that fails waits this long.
const TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(10);

/// Waits until `observe` returns `expected`, and panics with what it last returned if it never does.
#[track_caller]
pub fn until_eq<T: PartialEq<U> + Debug, U: Debug>(mut observe: impl FnMut() -> T, expected: U) {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let observed = observe();
        if observed == expected {
            return;
        }
        assert!(Instant::now() < deadline, "still {observed:?}, and not {expected:?}");
        thread::sleep(POLL);
    }
}

/// Waits until `condition` holds, and panics if it never does.
#[track_caller]
pub fn until(condition: impl FnMut() -> bool) {
    until_eq(condition, true);
}
