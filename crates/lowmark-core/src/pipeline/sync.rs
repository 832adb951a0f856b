//! The locks and atomics of the pipeline. With the feature `shuttle`, a test decides how its threads interleave.

#[cfg(not(feature = "shuttle"))]
pub(super) use {
    parking_lot::{Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicUsize},
};

#[cfg(feature = "shuttle")]
pub(super) use shuttle::sync::{
    MutexGuard,
    atomic::{AtomicBool, AtomicUsize},
};

/// shuttle's lock, without the poisoning.
#[cfg(feature = "shuttle")]
pub(super) struct Mutex<T>(shuttle::sync::Mutex<T>);

#[cfg(feature = "shuttle")]
impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().expect("a test stops at its first panic")
    }
}
