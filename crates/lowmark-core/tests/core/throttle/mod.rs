//! The throttle against model downstreams. Time is virtual, so every figure is exact for its seed.
//!
//! `LOWMARK_SEED=2` takes another seed. A test that fails prints its run, second by second.

mod bad_records;
mod downstream;
mod group;
mod no_harm;
mod outages;
mod overloads;

use self::group::{History, Run};

fn shown(run: &Run) -> History {
    let history = run.run();
    let last = history.ended.map_or(usize::MAX, |at| at.as_secs() as usize + 1);
    for (second, it) in history.seconds.iter().enumerate().take(last) {
        println!(
            "{second:3}: {:5} calls {:5} failed {:5} done {:.1?}",
            it.calls, it.failed, it.done, it.throttled
        );
    }
    println!(
        "{} given up, {} outages, ended {:?}",
        history.given_up.len(),
        history.outages,
        history.ended
    );
    history
}
