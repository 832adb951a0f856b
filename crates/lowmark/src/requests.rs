//! The user's requests that the member answers later.

use std::collections::HashMap;

use lowmark_core::{Event, Member};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Committed, Error};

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

type CommitAnswer = oneshot::Sender<Result<Committed, Error>>;

/// The calls of [`Control::commit`](crate::Control::commit). They share a request to the member until
/// its commit is sent, so a loop of calls takes no memory.
#[derive(Default)]
pub(crate) struct CommitRequests(Mutex<Commits>);

#[derive(Default)]
struct Commits {
    stage: Stage,
    /// The calls that the driver has not seen, by whether they are from a hook.
    new: HashMap<bool, Vec<CommitAnswer>>,
    by_request: HashMap<u64, Vec<CommitAnswer>>,
    last_request: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    BeforeRun,
    Running,
    Closed,
}

impl CommitRequests {
    pub(crate) fn open(&self) {
        self.0.lock().stage = Stage::Running;
    }

    pub(crate) fn add(&self, is_from_hook: bool) -> oneshot::Receiver<Result<Committed, Error>> {
        let (answer, receiver) = oneshot::channel();
        let mut commits = self.0.lock();
        match commits.stage {
            // There is nothing to commit.
            Stage::BeforeRun => _ = answer.send(Ok(Committed::default())),
            Stage::Running => join(commits.new.entry(is_from_hook).or_default(), answer),
            Stage::Closed => {}
        }
        receiver
    }

    /// The events for the calls that have come since the last time.
    pub(crate) fn take_events(&self, member: &Member) -> Vec<Event> {
        let (commits, mut events) = (&mut *self.0.lock(), Vec::new());
        for is_from_hook in [false, true] {
            let Some(answers) = commits.new.remove(&is_from_hook) else { continue };
            if is_from_hook || !member.is_request_waiting(commits.last_request) {
                commits.last_request += 1;
                events.push(match is_from_hook {
                    true => Event::HookRequestedCommit(commits.last_request),
                    false => Event::CommitRequested(commits.last_request),
                });
            }
            let waiting = commits.by_request.entry(commits.last_request).or_default();
            answers.into_iter().for_each(|answer| join(waiting, answer));
        }
        events
    }

    pub(crate) fn answer(&self, request: u64, result: &Result<Committed, Error>) {
        let waiting = self.0.lock().by_request.remove(&request);
        // The caller may have chosen not to wait.
        waiting.into_iter().flatten().for_each(|answer| _ = answer.send(result.clone()));
    }

    /// Fails all calls, now and from now on.
    pub(crate) fn close(&self) {
        let closed = Commits { stage: Stage::Closed, ..Commits::default() };
        let waiting = std::mem::replace(&mut *self.0.lock(), closed);
        drop(waiting);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.lock().stage == Stage::Closed
    }
}

/// Adds a call. Before the list grows, it drops those whose callers have chosen not to wait.
fn join(waiting: &mut Vec<CommitAnswer>, answer: CommitAnswer) {
    if waiting.len() == waiting.capacity() {
        waiting.retain(|answer| !answer.is_closed());
    }
    waiting.push(answer);
}
