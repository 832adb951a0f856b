//! Shows the log of a test that fails, and lets a test read it.

use std::io;
use std::sync::Once;

use parking_lot::Mutex;
use tracing_subscriber::EnvFilter;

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
        let filter =
            EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,rdkafka=off".into());
        let subscriber = tracing_subscriber::fmt().with_env_filter(filter);
        subscriber.with_ansi(false).with_writer(|| Tee).init();
    });
}

/// The lines logged in this process that contain all of `parts`.
pub fn logged(parts: &[&str]) -> Vec<String> {
    let lines = LINES.lock();
    lines.iter().filter(|line| parts.iter().all(|part| line.contains(part))).cloned().collect()
}
