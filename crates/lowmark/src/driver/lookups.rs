//! The thread for questions that block: whether the cluster is there, where partitions start, and
//! every few seconds how their logs look. The client's own figures come from fetches, so they
//! would freeze while a partition is paused or full.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lowmark_core::{Event, Query, State, TopicPartition};
use lowmark_kafka::{Answers, Error as ClientError, Lookup};
use parking_lot::Mutex;

use super::overlooked::Overlooked;
use crate::problems::Source;
use crate::shared::Shared;
use crate::{Error, ErrorKind};

const SURVEY_PERIOD: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const STARTUP_RETRY: Duration = Duration::from_millis(250);

/// `Ok` once a broker has answered and the topics exist; until then, the last reason why not.
type Readiness = Result<(), Option<ClientError>>;

pub(super) struct Lookups {
    queries: mpsc::Sender<Vec<Query>>,
    readiness: Arc<Mutex<Readiness>>,
    pub(super) overlooked: Arc<Overlooked>,
    thread: JoinHandle<()>,
}

impl Lookups {
    pub(super) fn spawn(
        lookup: Lookup,
        required: Vec<TopicPartition>,
        overlooked: Overlooked,
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let (queries, inbox) = mpsc::channel();
        let readiness = Arc::new(Mutex::new(Err(None)));
        let overlooked = Arc::new(overlooked);
        let asker = Asker {
            lookup,
            inbox,
            shared,
            readiness: readiness.clone(),
            overlooked: overlooked.clone(),
        };
        let thread = thread::Builder::new()
            .name("lowmark-lookups".to_owned())
            .spawn(move || asker.run(&required))
            .map_err(|error| Error::new(ErrorKind::Client, error))?;
        Ok(Self { queries, readiness, overlooked, thread })
    }

    pub(super) fn readiness(&self) -> Readiness {
        self.readiness.lock().clone()
    }

    pub(super) fn locate(&self, queries: Vec<Query>) {
        self.queries.send(queries).expect("the lookup thread outlives the driver");
    }

    /// Waits for the thread, which holds the last reference to the client.
    pub(super) fn join(self) {
        drop(self.queries);
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

struct Asker {
    lookup: Lookup,
    inbox: mpsc::Receiver<Vec<Query>>,
    shared: Arc<Shared>,
    readiness: Arc<Mutex<Readiness>>,
    overlooked: Arc<Overlooked>,
}

impl Asker {
    fn run(&self, required: &[TopicPartition]) {
        loop {
            let ready = self.ping().and_then(|()| self.lookup.check_exist(required));
            self.note(ready.as_ref().err());
            *self.readiness.lock() = ready.clone().map_err(Some);
            self.shared.wake_driver();
            if ready.is_ok() {
                break;
            }
            if self.inbox.recv_timeout(STARTUP_RETRY) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
        let mut survey_at = Instant::now() + SURVEY_PERIOD;
        loop {
            match self.inbox.recv_timeout(survey_at.saturating_duration_since(Instant::now())) {
                Ok(queries) => self.locate(queries),
                Err(RecvTimeoutError::Timeout) => {
                    self.survey();
                    self.overlooked.look(&self.lookup, &self.shared.group);
                    survey_at = Instant::now() + SURVEY_PERIOD;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn locate(&self, queries: Vec<Query>) {
        let mut found = self.sift(self.lookup.locate(&queries));
        let answers = queries.into_iter().map(|query| {
            let facts = found.remove(&query.partition);
            (query, facts)
        });
        self.shared.send(Event::Located(answers.collect()));
    }

    fn survey(&self) {
        let partitions = self.shared.core.lock().member.assignment();
        if partitions.is_empty() {
            return self.note(self.ping().err().as_ref());
        }
        let surveys = self.sift(self.lookup.survey(&partitions));
        self.shared.send(Event::Surveyed(surveys.into_iter().collect()));
    }

    fn ping(&self) -> Result<(), ClientError> {
        self.lookup.ping(PING_TIMEOUT).map(|()| self.touch())
    }

    /// Keeps the answers, and makes the first error visible.
    fn sift<T>(&self, answers: Result<Answers<T>, ClientError>) -> BTreeMap<TopicPartition, T> {
        let (mut found, mut error) = (BTreeMap::new(), answers.as_ref().err().cloned());
        for (partition, answer) in answers.inspect(|_| self.touch()).into_iter().flatten() {
            match answer {
                Ok(answer) => _ = found.insert(partition, answer),
                Err(why) => _ = error.get_or_insert(why.context(partition)),
            }
        }
        self.note(error.as_ref());
        found
    }

    fn touch(&self) {
        self.shared.core.lock().last_contact = Some(Instant::now());
    }

    fn note(&self, error: Option<&ClientError>) {
        let problems = &self.shared.problems;
        match error {
            Some(error) => {
                problems.set(Source::Lookup, format!("waiting for the cluster: {error}"))
            }
            None => {
                problems.clear(Source::Lookup);
                // A member that cannot join keeps the client's reason in view.
                if self.shared.core.lock().member.state() != State::Starting {
                    problems.clear(Source::Client);
                }
            }
        }
    }
}
