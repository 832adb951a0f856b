//! The thread that asks a source for tokens.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::{Cause, ClientError as Error};

use crate::source::Source;
use crate::token::Token;

/// A timer stands still while the machine is suspended, and a token's lifetime does not. So the
/// thread looks at the time of day this often.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

/// The thread ends when this is dropped, after the request that it is making.
pub(crate) struct Renewal {
    _stop: mpsc::Sender<()>,
}

impl Renewal {
    /// `supply` takes each result, and returns how long to wait before the next request.
    pub(crate) fn start(
        source: Source,
        supply: impl Fn(Result<Token, Error>) -> Duration + Clone + Send + 'static,
    ) -> Self {
        let (stop, stopped) = mpsc::channel();
        let report = supply.clone();
        let renew = move || while sleep(supply(fetch(&source)), &stopped) {};
        if let Err(error) = thread::Builder::new().name("lowmark-tokens".into()).spawn(renew) {
            report(Err(Error::new(Cause::Fatal, format!("its thread cannot start: {error}"))));
        }
        Self { _stop: stop }
    }
}

fn fetch(source: &Source) -> Result<Token, Error> {
    let result = panic::catch_unwind(AssertUnwindSafe(|| source.fetch()));
    let result =
        result.unwrap_or_else(|_| Err(Error::new(Cause::Transient, "its source panicked")));
    result.inspect_err(|error| tracing::debug!(target: "lowmark", "no new token: {error}"))
}

/// Returns whether to go on.
fn sleep(wait: Duration, stopped: &mpsc::Receiver<()>) -> bool {
    let (by_timer, by_clock) = (Instant::now() + wait, SystemTime::now() + wait);
    loop {
        let left = by_clock.duration_since(SystemTime::now()).unwrap_or_default();
        let left = left.min(by_timer.saturating_duration_since(Instant::now()));
        match stopped.recv_timeout(left.min(CLOCK_CHECK)) {
            Err(RecvTimeoutError::Timeout) if left > CLOCK_CHECK => {}
            Err(RecvTimeoutError::Timeout) => return true,
            _ => return false,
        }
    }
}
