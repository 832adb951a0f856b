//! The thread that carries out the member's writes, because the producer's calls block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lowmark_core::{CommitError, Delivery, Event, Generation, Write, Written};
use lowmark_kafka::{Connector, Error as ClientError, OutputConfig, OutputProducer};
use parking_lot::Mutex;
use tracing::field;

use crate::consumer::panics::stop_after_panic;
use crate::problems::Source;
use crate::shared::Shared;
use crate::{Error, ErrorKind, OutputStatus};

/// The wait between tries to make the producer ready, and between looks at an idle one.
const PAUSE: Duration = Duration::from_millis(250);
/// A write that has waited this long for its acknowledgements is a problem.
const LONG_WAIT: Duration = Duration::from_secs(3);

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
    producer: OutputProducer,
    transactional_id: Option<String>,
    /// Whether nothing but the transactional id keeps other processes from the partitions.
    has_fixed_partitions: bool,
    state: Arc<WriterState>,
    shared: Arc<Shared>,
}

impl OutputWriter {
    pub(crate) fn spawn(
        connector: Arc<Connector>,
        config: OutputConfig,
        has_fixed_partitions: bool,
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let (writes, inbox) = mpsc::channel();
        let (is_writing, is_closed) = Default::default();
        let state =
            Arc::new(WriterState { readiness: Mutex::new(Err(None)), is_writing, is_closed });
        let transactional_id = config.transactional_id().map(str::to_owned);
        shared.figures.lock().output = Some(OutputStatus::new(transactional_id.clone()));
        let producer = OutputProducer::new(connector, config);
        let writer = WriterThread {
            producer,
            transactional_id,
            has_fixed_partitions,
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
        self.prepare();
        loop {
            match inbox.recv_timeout(PAUSE) {
                _ if self.is_closed() => return,
                Ok((write, generation)) => {
                    let written = self.write(&write, generation.as_ref());
                    self.state.is_writing.store(false, Ordering::Relaxed);
                    self.shared.send(Event::Written(written));
                }
                Err(mpsc::RecvTimeoutError::Timeout) => self.prepare(),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn prepare(&mut self) {
        let was_ready = self.producer.is_ready();
        let prepared = self.producer.prepare();
        match &prepared {
            Ok(()) if was_ready => return,
            Ok(()) => self.shared.problems.clear(Source::Output),
            Err(error) => self.shared.problems.set(Source::Output, error.to_string()),
        }
        let mut readiness = self.state.readiness.lock();
        if readiness.is_err() {
            *readiness = prepared.map_err(Some);
            self.shared.wake_driver();
        }
    }

    fn write(&mut self, write: &Write, generation: Option<&Generation>) -> Written {
        let (began, span) = (Instant::now(), self.span(write));
        let (shared, state) = (&self.shared, &self.state);
        let mut goes_on = |error: Option<&ClientError>| {
            if began.elapsed() >= LONG_WAIT {
                let why = error.map_or_else(String::new, |error| format!(": {error}"));
                shared
                    .problems
                    .set(Source::Output, format!("outputs wait for their acknowledgement{why}"));
            }
            !state.is_closed.load(Ordering::Relaxed)
        };
        let is_outdated = || shared.is_transaction_outdated.load(Ordering::SeqCst);
        let mut written =
            span.in_scope(|| self.producer.write(write, generation, &is_outdated, &mut goes_on));
        if self.transactional_id.is_some() && self.has_fixed_partitions && !self.producer.is_ready()
        {
            // Another process may have had the id since. Its commits are final once it is fenced.
            while !self.producer.is_ready() && !self.is_closed() {
                thread::sleep(PAUSE);
                self.prepare();
            }
            written.result =
                written.result.map_err(|error| CommitError::InDoubt(error.to_string()));
        }
        if written.result.is_err() {
            span.record("otel.status_code", "ERROR");
        }
        self.report(write, &written, began.elapsed());
        written
    }

    fn report(&self, write: &Write, written: &Written, took: Duration) {
        let is_transaction = self.transactional_id.is_some();
        match &written.result {
            // A transaction's failure is reported as that of a commit.
            Err(error @ CommitError::Other(_)) if !is_transaction => {
                self.shared
                    .problems
                    .set(Source::Output, format!("a write of outputs failed: {error}"));
            }
            _ => self.shared.problems.clear(Source::Output),
        }
        let results = write.outputs.iter().zip(&written.deliveries);
        let is_kept = |it: &Delivery| {
            *it == Delivery::Acknowledged && (written.result.is_ok() || !is_transaction)
        };
        let outputs: u64 =
            results.filter(|it| is_kept(it.1)).map(|it| it.0.records().len() as u64).sum();
        let mut figures = self.shared.figures.lock();
        let status = figures.output.as_mut().expect("it is set before the thread starts");
        status.written += outputs;
        match written.result {
            _ if !is_transaction => {}
            Ok(()) => status.committed_transactions += 1,
            Err(CommitError::InDoubt(_)) => status.unknown_transactions += 1,
            Err(_) => status.aborted_transactions += 1,
        }
        drop(figures);
        self.shared.meters.time_write(took);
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
            messaging.batch.message_count = write.outputs.iter().map(|it| it.records().len() as i64).sum::<i64>(),
            lowmark.records = write.outputs.len() as i64,
            lowmark.transactional_id = self.transactional_id,
        )
    }

    fn is_closed(&self) -> bool {
        self.state.is_closed.load(Ordering::Relaxed)
    }
}
