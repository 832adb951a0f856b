//! The user's requests that the member answers later.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Who waits for each answer of one kind. It is `None` once the consumer has stopped.
pub(crate) struct Requests<T>(Mutex<Option<Waiting<T>>>);

struct Waiting<T> {
    answers: HashMap<u64, oneshot::Sender<T>>,
    /// No number is used twice, so that the answer to a dropped request reaches no other.
    last_request: u64,
}

impl<T> Default for Requests<T> {
    fn default() -> Self {
        Self(Mutex::new(Some(Waiting { answers: HashMap::new(), last_request: 0 })))
    }
}

impl<T> Requests<T> {
    /// A new request's number, and its answer.
    pub(crate) fn add(&self) -> (u64, oneshot::Receiver<T>) {
        let (answer, receiver) = oneshot::channel();
        let request = self.0.lock().as_mut().map_or(0, |waiting| {
            waiting.last_request += 1;
            waiting.answers.insert(waiting.last_request, answer);
            waiting.last_request
        });
        (request, receiver)
    }

    pub(crate) fn answer(&self, request: u64, answer: T) {
        // The caller may have chosen not to wait.
        let _ = self.remove(request).map(|waiting| waiting.send(answer));
    }

    /// Takes a request out, unless it has been answered.
    pub(crate) fn remove(&self, request: u64) -> Option<oneshot::Sender<T>> {
        self.0.lock().as_mut()?.answers.remove(&request)
    }

    /// Fails all requests, now and from now on.
    pub(crate) fn close(&self) {
        let waiting = self.0.lock().take();
        drop(waiting);
    }
}
