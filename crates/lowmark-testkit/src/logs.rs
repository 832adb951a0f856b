//! Shows the log of a test that fails, and lets a test read it.

use std::io;
use std::sync::Once;

use parking_lot::Mutex;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Tee;

impl io::Write for Tee {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line).into_owned();
        print!("{text}");
        LINES.lock().push(text);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn capture() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // The kit's own plain clients would log every refused connection.
        let usual = "warn,lowmark=info,rdkafka=off";
        let levels = EnvFilter::try_from_default_env().unwrap_or_else(|_| usual.into());
        // lowmark's INFO spans stay off, because they would add their fields to the warnings.
        let no_spans = filter_fn(|line| line.is_event() || *line.level() != LevelFilter::INFO);
        let layer = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(|| Tee);
        // A filter on the layer alone would lose the line that follows rdkafka's `log_enabled!`.
        tracing_subscriber::registry().with(levels).with(no_spans).with(layer).init();
    });
}

/// The warnings and errors logged in this process that contain all of `parts`.
pub fn logged(parts: &[&str]) -> Vec<String> {
    [" WARN ", " ERROR "].iter().flat_map(|level| lines_with(&[parts, &[level]].concat())).collect()
}

/// The same for the INFO lines.
pub fn noted(parts: &[&str]) -> Vec<String> {
    lines_with(&[parts, &[" INFO "]].concat())
}

fn lines_with(parts: &[&str]) -> Vec<String> {
    let lines = LINES.lock();
    lines.iter().filter(|line| parts.iter().all(|part| line.contains(part))).cloned().collect()
}
