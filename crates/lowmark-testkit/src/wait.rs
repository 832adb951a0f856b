//! Waiting on conditions.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// A wait fails after two periods, or on a busy machine after up to four, while the value changes.
const PERIOD: Duration = Duration::from_secs(45);
const MOST_PERIODS: u32 = 4;
const POLL: Duration = Duration::from_millis(10);

/// Waits until `observe` returns `expected`, and panics with what it last returned if it never does.
#[track_caller]
pub fn until_eq<T: PartialEq<U> + Debug, U: Debug>(mut observe: impl FnMut() -> T, expected: U) {
    let (began, mut periods, mut last) = (Instant::now(), 1, None);
    loop {
        let observed = observe();
        if observed == expected {
            return;
        }
        if began.elapsed() >= PERIOD * periods {
            let text = format!("{observed:?}");
            let goes_on = periods < MOST_PERIODS && last.as_ref() != Some(&text);
            assert!(goes_on, "still {text}, and not {expected:?}");
            (periods, last) = (periods + 1, Some(text));
        }
        thread::sleep(POLL);
    }
}

/// Waits until `condition` holds, and panics if it never does.
#[track_caller]
pub fn until(condition: impl FnMut() -> bool) {
    until_eq(condition, true);
}
