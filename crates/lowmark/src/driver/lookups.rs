//! The thread for requests that block: whether the cluster answers, where partitions start, and
//! every few seconds the bounds of their logs. Fetch replies have those bounds too, but they would
//! go stale while a partition is paused or full.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::{Event, Position, Query, State, TopicPartition};
use lowmark_kafka::{Answers, Error as ClientError, LookupClient, Subscription};
use parking_lot::Mutex;

use super::matching::MatchingTopics;
use super::unassigned::UnassignedPartitions;
use crate::problems::Source;
use crate::settings::Sources;
use crate::shared::Shared;
use crate::{Error, ErrorKind};

const DESCRIBE_PERIOD: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const STARTUP_RETRY: Duration = Duration::from_millis(250);

/// `Ok` once a broker has answered and the topics exist; until then, the last reason why not.
type Readiness = Result<(), Option<ClientError>>;

/// What the thread is asked. Each has an event as its answer.
pub(super) enum Question {
    /// With the sources, if the consumer starts at `Latest`.
    Locate(Vec<Query>, Option<Sources>),
    Bounds(u64, Vec<TopicPartition>),
    Ends(Sources, Option<SystemTime>),
    Progress(Vec<(TopicPartition, Option<Position>)>),
}

pub(super) struct Lookups {
    queries: mpsc::Sender<Question>,
    readiness: Arc<Mutex<Readiness>>,
    pub(super) unassigned: Arc<UnassignedPartitions>,
    pub(super) matching: Arc<MatchingTopics>,
    thread: JoinHandle<()>,
}

impl Lookups {
    pub(super) fn spawn(
        lookup: LookupClient,
        required: Vec<TopicPartition>,
        (unassigned, matching): (UnassignedPartitions, MatchingTopics),
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let (queries, inbox) = mpsc::channel();
        let readiness = Arc::new(Mutex::new(Err(None)));
        let (unassigned, matching) = (Arc::new(unassigned), Arc::new(matching));
        let worker = LookupThread {
            lookup,
            inbox,
            shared,
            readiness: readiness.clone(),
            unassigned: unassigned.clone(),
            matching: matching.clone(),
        };
        let thread = thread::Builder::new()
            .name("lowmark-lookups".to_owned())
            .spawn(move || worker.run(&required))
            .map_err(|error| Error::new(ErrorKind::Client, error))?;
        Ok(Self { queries, readiness, unassigned, matching, thread })
    }

    pub(super) fn readiness(&self) -> Readiness {
        self.readiness.lock().clone()
    }

    pub(super) fn ask(&self, question: Question) {
        self.queries.send(question).expect("the lookup thread outlives the driver");
    }

    /// Waits for the thread, which holds the last reference to the client.
    pub(super) fn join(self) {
        drop(self.queries);
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

struct LookupThread {
    lookup: LookupClient,
    inbox: mpsc::Receiver<Question>,
    shared: Arc<Shared>,
    readiness: Arc<Mutex<Readiness>>,
    unassigned: Arc<UnassignedPartitions>,
    matching: Arc<MatchingTopics>,
}

impl LookupThread {
    fn run(&self, required: &[TopicPartition]) {
        loop {
            let ready = self.ping().and_then(|()| self.lookup.check_exist(required));
            let ready = ready.and_then(|()| self.matching.search(&self.lookup));
            self.show(ready.as_ref().err());
            *self.readiness.lock() = ready.clone().map_err(Some);
            self.shared.wake_driver();
            if ready.is_ok() {
                break;
            }
            if matches!(self.inbox.recv_timeout(STARTUP_RETRY), Err(RecvTimeoutError::Disconnected))
            {
                return;
            }
        }
        let mut describe_at = Instant::now() + DESCRIBE_PERIOD;
        loop {
            let wake_at = self.matching.due_at().map_or(describe_at, |at| at.min(describe_at));
            match self.inbox.recv_timeout(wake_at.saturating_duration_since(Instant::now())) {
                Ok(Question::Locate(queries, sources)) => self.locate(queries, sources),
                Ok(Question::Bounds(serial, partitions)) => {
                    let logs = self.keep_answers(self.lookup.describe_logs(&partitions, &[]));
                    let bounds = logs.into_iter().map(|(partition, log)| (partition, log.bounds));
                    self.shared.send(Event::BoundsFound(serial, bounds.collect()));
                }
                Ok(Question::Ends(sources, time)) => self.find_ends(&sources, time),
                Ok(Question::Progress(partitions)) => {
                    let progress = self.keep_answers(self.lookup.describe_progress(&partitions));
                    self.shared.send(Event::GroupDescribed(progress.into_iter().collect()));
                }
                Err(RecvTimeoutError::Timeout) if wake_at < describe_at => {
                    if let Err(error) = self.matching.search(&self.lookup) {
                        self.show(Some(&error));
                    }
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.describe_logs();
                    self.unassigned.search(&self.lookup, &self.shared.group);
                    describe_at = Instant::now() + DESCRIBE_PERIOD;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn locate(&self, queries: Vec<Query>, sources: Option<Sources>) {
        let subscription = sources.map(|Sources { topics: named, patterns, .. }| {
            self.matching.search(&self.lookup)?;
            Ok(Subscription { named, patterns, matched: self.matching.found() })
        });
        let answers =
            subscription.transpose().and_then(|it| self.lookup.locate(&queries, it.as_ref()));
        let mut found = self.keep_answers(answers);
        let answers = queries.into_iter().map(|query| {
            let result = found.remove(&query.partition);
            (query, result)
        });
        self.shared.send(Event::Located(answers.collect()));
    }

    fn find_ends(&self, sources: &Sources, time: Option<SystemTime>) {
        let found = self.matching.search(&self.lookup).and_then(|()| {
            self.lookup.find_ends(&(&self.matching.found() | &sources.topics), &sources.fixed, time)
        });
        self.show(found.as_ref().err());
        self.shared.send(Event::EndsFound(found.ok()));
    }

    fn describe_logs(&self) {
        let assignment = self.shared.assignment();
        let partitions = assignment.names();
        if partitions.is_empty() {
            return self.show(self.ping().err().as_ref());
        }
        let parked = assignment.with_parked_lanes();
        let logs = self.keep_answers(self.lookup.describe_logs(&partitions, &parked));
        self.shared.send(Event::LogsDescribed(logs.into_iter().collect()));
    }

    fn ping(&self) -> Result<(), ClientError> {
        self.lookup.ping(PING_TIMEOUT).map(|()| self.note_contact())
    }

    /// Keeps the answers, and makes the first error visible.
    fn keep_answers<T>(
        &self,
        answers: Result<Answers<T>, ClientError>,
    ) -> BTreeMap<TopicPartition, T> {
        let (mut found, mut error) = (BTreeMap::new(), answers.as_ref().err().cloned());
        for (partition, answer) in answers.inspect(|_| self.note_contact()).into_iter().flatten() {
            match answer {
                Ok(answer) => _ = found.insert(partition, answer),
                Err(why) => _ = error.get_or_insert(why.context(partition)),
            }
        }
        self.show(error.as_ref());
        found
    }

    fn note_contact(&self) {
        self.shared.figures.lock().last_contact = Some(Instant::now());
    }

    fn show(&self, error: Option<&ClientError>) {
        let problems = &self.shared.problems;
        match error {
            Some(error) => {
                problems.set(Source::Lookup, format!("waiting for the cluster: {error}"))
            }
            None => {
                problems.clear(Source::Lookup);
                // While the member cannot join, the client's error says why, so it stays.
                if self.shared.assignment().state() != State::Starting {
                    problems.clear(Source::Client);
                }
            }
        }
    }
}
