//! Counts the faults that were injected, and the work that was checked.

use std::collections::BTreeMap;
use std::sync::Mutex;

/// How often each thing has happened.
#[derive(Default)]
pub(crate) struct Counters(pub(crate) Mutex<BTreeMap<&'static str, usize>>);

impl Counters {
    pub(crate) fn add(&self, what: &'static str, times: usize) {
        *self.0.lock().unwrap().entry(what).or_default() += times;
    }
}
