//! The user's requests that the member answers later.

use lowmark_core::Event;
use parking_lot::Mutex;
use slab::Slab as Arena;
use tokio::sync::oneshot;

use crate::shared::Shared;

/// Who waits for each answer of one kind. It is `None` once the consumer has stopped.
pub(crate) struct Requests<T>(Mutex<Option<Arena<oneshot::Sender<T>>>>);

impl<T> Default for Requests<T> {
    fn default() -> Self {
        Self(Mutex::new(Some(Arena::new())))
    }
}

impl<T> Requests<T> {
    /// Sends the event that `event` makes from the request's number.
    pub(crate) fn send(
        &self,
        shared: &Shared,
        event: impl FnOnce(u64) -> Event,
    ) -> oneshot::Receiver<T> {
        let (answer, receiver) = oneshot::channel();
        let request = self.0.lock().as_mut().map(|waiting| waiting.insert(answer));
        if let Some(request) = request {
            shared.send(event(request as u64));
        }
        receiver
    }

    pub(crate) fn answer(&self, request: u64, answer: T) {
        let waiting =
            self.0.lock().as_mut().and_then(|waiting| waiting.try_remove(request as usize));
        // The caller may have chosen not to wait.
        let _ = waiting.map(|waiting| waiting.send(answer));
    }

    /// Fails all requests, now and from now on.
    pub(crate) fn close(&self) {
        let waiting = self.0.lock().take();
        drop(waiting);
    }
}
