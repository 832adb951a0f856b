//! The errors that concern one group or broker, after which the command goes on.

use crate::text::printable;

/// Prints each error at once, and counts them for the exit code.
#[derive(Default)]
pub(super) struct ErrorReporter(usize);

impl ErrorReporter {
    pub(super) fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub(super) fn add(&mut self, message: impl AsRef<str>) {
        tell!("\nError: {}", printable(message.as_ref()));
        self.0 += 1;
    }

    pub(super) fn add_missing(&mut self, group: &str) {
        self.add(format!("Consumer group '{group}' does not exist."));
    }

    pub(super) fn add_unlisted(&mut self, broker_errors: &[lowmark_kafka::Error]) {
        broker_errors
            .iter()
            .for_each(|error| self.add(format!("A broker did not list its groups: {error}")));
    }
}
