//! Commits and leaves the group on a second connection, while a rebalance blocks the group client's.

use std::sync::mpsc;
use std::thread;

use lowmark_core::{CommitError, Generation, Position, TopicPartition};
use lowmark_wire::Coordinator;

use super::DriverSetup;
use crate::fetcher::FetcherSetup;

enum Request {
    Commit(Generation, Vec<(TopicPartition, Position, String)>),
    Leave(String),
}

enum Answer {
    Committed(Result<(), CommitError>),
    Left,
}

/// A thread that makes the requests in order, because they block. It ends after this is dropped.
pub(super) struct Bypass {
    requests: mpsc::Sender<Request>,
    answers: mpsc::Receiver<Answer>,
    is_committing: bool,
    is_leaving: bool,
}

impl Bypass {
    /// There is none if no thread can be started. The calling thread is unparked for each result.
    pub(super) fn start(setup: &DriverSetup) -> Option<Self> {
        let FetcherSetup { config, token } = setup.fetcher.clone();
        let group = setup.settings.group.clone();
        let ((requests, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let driver = thread::current();
        let serve = move || {
            let mut coordinator = Coordinator::new(config, token, &group);
            for request in inbox {
                let answer = match request {
                    Request::Commit(member, offsets) => {
                        Answer::Committed(coordinator.commit(&member, &offsets))
                    }
                    Request::Leave(member_id) => {
                        if let Err(why) = coordinator.leave(&member_id) {
                            tracing::warn!(target: "lowmark", group, "cannot leave the group: {why}");
                        }
                        Answer::Left
                    }
                };
                // Nobody listens once the client has been replaced or closed.
                let _ = outbox.send(answer);
                driver.unpark();
            }
        };
        thread::Builder::new().name("lowmark-bypass".to_owned()).spawn(serve).ok()?;
        Some(Self { requests, answers, is_committing: false, is_leaving: false })
    }

    /// Its result comes from [`poll`](Self::poll).
    pub(super) fn commit(
        &mut self,
        member: Generation,
        offsets: Vec<(TopicPartition, Position, String)>,
    ) {
        self.is_committing = true;
        self.send(Request::Commit(member, offsets));
    }

    pub(super) fn leave(&mut self, member_id: String) {
        self.is_leaving = true;
        self.send(Request::Leave(member_id));
    }

    /// The result of the commit, once it has one.
    pub(super) fn poll(&mut self) -> Option<Result<(), CommitError>> {
        loop {
            match self.answers.try_recv().ok()? {
                Answer::Left => self.is_leaving = false,
                Answer::Committed(result) => {
                    self.is_committing = false;
                    return Some(result);
                }
            }
        }
    }

    /// Whether [`leave`](Self::leave) has no answer yet. It drops a commit's result.
    pub(super) fn is_leaving(&mut self) -> bool {
        while self.poll().is_some() {}
        self.is_leaving
    }

    pub(super) fn is_committing(&self) -> bool {
        self.is_committing
    }

    fn send(&self, request: Request) {
        self.requests.send(request).expect("the thread runs until this is dropped");
    }
}
