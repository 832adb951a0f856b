//! The locks and atomics of the pipeline.

pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};

pub(super) use parking_lot::Mutex;
