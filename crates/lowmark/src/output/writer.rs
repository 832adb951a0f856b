//! The thread that carries out the member's writes, because the producer's calls block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lowmark_core::{ClientError, CommitError, Event, Generation, Write, Written};
use lowmark_wire::{ProduceConfig, Producer, TokenHandle, Watch};
use parking_lot::Mutex;
use tracing::field;

use crate::consumer::panics::stop_after_panic;
use crate::problems::Source;
use crate::shared::Shared;
use crate::{Error, ErrorKind, OutputStatus};

/// The wait between looks at an idle producer.
const PAUSE: Duration = Duration::from_millis(250);
/// A write's failure is shown as a problem for this long.
const FAILURE_LASTS: Duration = Duration::from_secs(3);

/// `Ok` once the producer has been ready; until then, the last reason why not.
type Readiness = Result<(), Option<ClientError>>;

pub(crate) struct OutputWriter {
    writes: mpsc::Sender<(Write, Option<Generation>)>,
    state: Arc<WriterState>,
    thread: JoinHandle<()>,
}

struct WriterState {
    readiness: Mutex<Readiness>,
    is_writing: AtomicBool,
    is_closed: AtomicBool,
}

struct WriterThread {
    producer: Producer,
    transactional_id: Option<String>,
    /// Why the last write has failed, and when.
    failure: Option<(String, Instant)>,
    state: Arc<WriterState>,
    shared: Arc<Shared>,
}

impl OutputWriter {
    pub(crate) fn spawn(
        config: ProduceConfig,
        token: TokenHandle,
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let (writes, inbox) = mpsc::channel();
        let (is_writing, is_closed) = Default::default();
        let state =
            Arc::new(WriterState { readiness: Mutex::new(Err(None)), is_writing, is_closed });
        let transactional_id = config.transactional_id().map(str::to_owned);
        shared.figures.lock().output = Some(OutputStatus::new(transactional_id.clone()));
        let producer = Producer::new(config, token);
        let writer = WriterThread {
            producer,
            transactional_id,
            failure: None,
            state: state.clone(),
            shared,
        };
        let thread = thread::Builder::new()
            .name("lowmark-outputs".to_owned())
            .spawn(move || writer.run(&inbox))
            .map_err(|error| Error::new(ErrorKind::Client, error))?;
        Ok(Self { writes, state, thread })
    }

    /// No partition may be looked up before this is `Ok`. An earlier process with the same
    /// transactional id could otherwise still commit after the lookup.
    pub(crate) fn readiness(&self) -> Readiness {
        self.state.readiness.lock().clone()
    }

    /// The result comes as an [`Event::Written`].
    pub(crate) fn write(&self, write: Write, generation: Option<Generation>) {
        self.state.is_writing.store(true, Ordering::Relaxed);
        // It fails only if the thread has panicked twice, and the consumer is stopping by then.
        let _ = self.writes.send((write, generation));
    }

    /// Waits for the thread, unless it is in a write. It then ends by itself after that.
    pub(crate) fn close(self) {
        self.state.is_closed.store(true, Ordering::Relaxed);
        drop(self.writes);
        if !self.state.is_writing.load(Ordering::Relaxed) {
            // The thread reports a panic by itself.
            let _ = self.thread.join();
        }
    }
}

impl WriterThread {
    fn run(self, inbox: &mpsc::Receiver<(Write, Option<Generation>)>) {
        let (shared, state) = (self.shared.clone(), self.state.clone());
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.serve(inbox))) else { return };
        stop_after_panic(&shared, "the output thread", panic);
        // The member waits for an answer to each write, and the one that was under way may have ended
        // either way.
        let answer = |error| {
            state.is_writing.store(false, Ordering::Relaxed);
            shared.send(Event::Written(Written { deliveries: Vec::new(), result: Err(error) }));
        };
        let why = || "the output thread has panicked".to_owned();
        answer(CommitError::InDoubt(why()));
        inbox.iter().for_each(|_| answer(CommitError::Other(why())));
    }

    fn serve(mut self, inbox: &mpsc::Receiver<(Write, Option<Generation>)>) {
        let mut is_ready = self.prepare();
        loop {
            // A producer that is not ready does the waiting.
            match inbox.recv_timeout(if is_ready { PAUSE } else { Duration::ZERO }) {
                _ if self.state.is_closed.load(Ordering::Relaxed) => return,
                Ok((write, generation)) => {
                    let written = self.write(write, generation);
                    // A new epoch ends a transaction that was given up, which the next lookup may wait for.
                    is_ready = written.result.is_ok();
                    self.state.is_writing.store(false, Ordering::Relaxed);
                    self.shared.send(Event::Written(written));
                }
                Err(mpsc::RecvTimeoutError::Timeout) => is_ready = self.prepare(),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Returns whether the producer is ready.
    fn prepare(&mut self) -> bool {
        let prepared = self.producer.prepare();
        self.show_problem(prepared.clone().err().flatten().map(|error| error.to_string()));
        let (is_ready, mut readiness) = (prepared.is_ok(), self.state.readiness.lock());
        if readiness.is_err() {
            *readiness = prepared;
            self.shared.wake_driver();
        }
        is_ready
    }

    fn write(&mut self, write: Write, generation: Option<Generation>) -> Written {
        let (began, span) = (Instant::now(), self.span(&write));
        let (shared, state) = (&self.shared, &self.state);
        let goes_on = || !state.is_closed.load(Ordering::Relaxed);
        let on_long_wait = |why: Option<String>| {
            let why = why.map_or_else(String::new, |why| format!(": {why}"));
            shared
                .problems
                .set(Source::Output, format!("outputs wait for their acknowledgement{why}"));
        };
        let is_outdated = || shared.is_transaction_outdated.load(Ordering::SeqCst);
        let watch =
            Watch { is_outdated: &is_outdated, goes_on: &goes_on, on_long_wait: &on_long_wait };
        let written = span.in_scope(|| self.producer.write(write, generation, &watch));
        if written.result.is_err() {
            span.record("otel.status_code", "ERROR");
        }
        self.report(&written, began.elapsed());
        written
    }

    fn report(&mut self, written: &Written, took: Duration) {
        let is_transaction = self.transactional_id.is_some();
        self.failure = match &written.result {
            // A transaction's failure is reported as that of a commit.
            Err(error @ CommitError::Other(_)) if !is_transaction => {
                Some((format!("a write of outputs failed: {error}"), Instant::now()))
            }
            _ => None,
        };
        self.show_problem(None);
        let mut figures = self.shared.figures.lock();
        let status = figures.output.as_mut().expect("it is set before the thread starts");
        status.written = self.producer.written_outputs();
        match written.result {
            _ if !is_transaction => {}
            Ok(()) => status.committed_transactions += 1,
            Err(CommitError::InDoubt(_)) => status.unknown_transactions += 1,
            Err(_) => status.aborted_transactions += 1,
        }
        drop(figures);
        self.shared.meters.time_write(took);
    }

    /// Shows why the producer is not ready, or else why outputs wait.
    fn show_problem(&self, not_ready: Option<String>) {
        let failure = self.failure.as_ref().filter(|(_, at)| at.elapsed() < FAILURE_LASTS);
        let waiting = || self.producer.problem().map(|why| format!("outputs wait: {why}"));
        match not_ready.or(failure.map(|(why, _)| why.clone())).or_else(waiting) {
            Some(problem) => self.shared.problems.set(Source::Output, problem),
            None => self.shared.problems.clear(Source::Output),
        }
    }

    fn span(&self, write: &Write) -> tracing::Span {
        tracing::info_span!(
            target: "lowmark",
            parent: None,
            "send",
            otel.kind = "client",
            otel.status_code = field::Empty,
            messaging.system = "kafka",
            messaging.operation.name = if self.transactional_id.is_some() { "transaction" } else { "send" },
            messaging.operation.type = "send",
            messaging.consumer.group.name = self.shared.group,
            messaging.batch.message_count = write.outputs.iter().map(|it| it.iter().count() as i64).sum::<i64>(),
            lowmark.records = write.outputs.len() as i64,
            lowmark.transactional_id = self.transactional_id,
        )
    }
}
