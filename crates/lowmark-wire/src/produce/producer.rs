//! Connects the sender with the connections' threads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use lowmark_core::{ClientError, CommitError, Delivery, Generation, Outputs, Write, Written};

use super::messages::{Channel, Command, Failure, Report};
use super::sender::Sender;
use crate::TokenHandle;
use crate::config::ProduceConfig;
use crate::net::{Connector, ProduceThread, ThreadReport};

/// How often a call that waits looks up from its work.
const BEAT: Duration = Duration::from_millis(250);
/// A write that has taken this long says so.
const LONG_WAIT: Duration = Duration::from_secs(3);

/// What a write asks its caller.
pub struct Watch<'a> {
    /// Whether the member has given up or lost a partition of the transaction since that was planned.
    pub is_outdated: &'a dyn Fn() -> bool,
    /// It is called several times a second. After `false` the producer is closed, and the write ends soon.
    pub goes_on: &'a dyn Fn() -> bool,
    /// It is called several times a second once the write is slow, with the reason if that is known.
    pub on_long_wait: &'a dyn Fn(Option<String>),
}

impl Default for Watch<'_> {
    fn default() -> Self {
        Self { is_outdated: &|| false, goes_on: &|| true, on_long_wait: &drop }
    }
}

/// lowmark's producer. Its calls block, and it works only during them. It connects when it first needs to.
pub struct Producer {
    config: Arc<ProduceConfig>,
    sender: Sender,
    connector: Arc<Connector>,
    threads: BTreeMap<Channel, ProduceThread>,
    outbox: mpsc::Sender<ThreadReport>,
    reports: mpsc::Receiver<ThreadReport>,
}

impl Producer {
    /// It uses no network. It logs in with `token`, unless its properties name a source of tokens.
    pub fn new(config: ProduceConfig, token: TokenHandle) -> Self {
        let (config, (outbox, reports)) = (Arc::new(config), mpsc::channel());
        Self {
            sender: Sender::new(config.clone(), fastrand::u64(..)),
            connector: Arc::new(Connector::new(config.client.clone(), token)),
            threads: BTreeMap::new(),
            outbox,
            reports,
            config,
        }
    }

    /// Works until it is [ready](Sender::readiness), or for a moment. Call it while idle too.
    pub fn prepare(&mut self) -> Result<(), Option<ClientError>> {
        let deadline = Instant::now() + BEAT;
        loop {
            self.step(&Watch::default());
            if self.sender.readiness().is_ok() || Instant::now() >= deadline {
                return self.sender.readiness();
            }
            self.wait(deadline);
        }
    }

    /// How many outputs are acknowledged, and committed if they are in transactions.
    pub fn written_outputs(&self) -> u64 {
        self.sender.written_outputs()
    }

    /// Why some outputs wait.
    pub fn problem(&self) -> Option<&str> {
        self.sender.problem(Instant::now())
    }

    /// Carries out a write. A transaction of a subscribed member needs its `generation`.
    pub fn write(
        &mut self,
        write: Write,
        generation: Option<Generation>,
        watch: &Watch<'_>,
    ) -> Written {
        let timestamp =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let began = Instant::now();
        self.sender.begin(write, generation, timestamp as i64, began);
        loop {
            if !(watch.goes_on)() {
                self.sender.close();
            }
            self.step(watch);
            if let Some(written) = self.sender.take_written() {
                return written;
            }
            if began.elapsed() >= LONG_WAIT {
                (watch.on_long_wait)(self.sender.waits_for(Instant::now()));
            }
            self.wait(Instant::now() + BEAT);
        }
    }

    /// Writes without a transaction, and gives each record's own result. None is [`Delivery::Failed`].
    pub fn write_each(&mut self, records: &[Outputs], watch: &Watch<'_>) -> Vec<Delivery> {
        let mut results = vec![Delivery::Failed; records.len()];
        loop {
            let left =
                Vec::from_iter((0..records.len()).filter(|&it| results[it] == Delivery::Failed));
            if left.is_empty() {
                return results;
            }
            let outputs = left.iter().map(|&index| records[index].clone()).collect();
            let written = self.write(Write { outputs, commits: Vec::new() }, None, watch);
            left.into_iter().zip(written.deliveries).for_each(|(index, it)| results[index] = it);
            // After a refusal, the records that were held up by it go in the next write.
            if let Some(error) = written.result.err().filter(|it| *it != CommitError::OutputRefused)
            {
                let failed = results.iter_mut().filter(|it| **it == Delivery::Failed);
                let why = Arc::<str>::from(error.to_string());
                failed.for_each(|it| *it = Delivery::Waiting(why.clone()));
            }
        }
    }

    /// Writes without a transaction, in order within each partition. It waits out an outage of up to
    /// `patience`, and returns the first error otherwise.
    pub fn write_all(&mut self, records: &[Outputs], patience: Duration) -> Result<(), Arc<str>> {
        let (deadline, mut left) = (Instant::now() + patience, records.to_vec());
        loop {
            let write = Write { outputs: left.clone(), commits: Vec::new() };
            let Written { deliveries, result } = self.write(write, None, &Watch::default());
            let Err(error) = result else { return Ok(()) };
            let mut reason = Arc::from(error.to_string());
            for delivery in &deliveries {
                match delivery {
                    Delivery::Refused(why) => return Err(why.clone()),
                    Delivery::Waiting(why) => reason = why.clone(),
                    Delivery::Acknowledged | Delivery::Failed => {}
                }
            }
            if Instant::now() >= deadline {
                return Err(reason);
            }
            let mut deliveries = deliveries.iter();
            left.retain(|_| deliveries.next() != Some(&Delivery::Acknowledged));
            self.wait(Instant::now() + BEAT);
        }
    }

    /// Takes the reports that have come, and carries out what follows.
    fn step(&mut self, watch: &Watch<'_>) {
        while let Ok(report) = self.reports.try_recv() {
            self.handle(report);
        }
        self.sender.plan(Instant::now(), watch.is_outdated);
        while let Some(command) = self.sender.poll() {
            self.carry_out(command);
        }
    }

    fn wait(&mut self, deadline: Instant) {
        let until = self.sender.timeout().map_or(deadline, |at| at.min(deadline));
        if let Ok(report) =
            self.reports.recv_timeout(until.saturating_duration_since(Instant::now()))
        {
            self.handle(report);
        }
    }

    /// A connection's panic becomes the caller's.
    fn handle(&mut self, (channel, report): ThreadReport) {
        self.sender.handle(
            channel,
            report.unwrap_or_else(|panic| resume_unwind(panic)),
            Instant::now(),
        );
    }

    fn carry_out(&mut self, Command { channel, address, request }: Command) {
        let thread = match self.threads.entry(channel) {
            Entry::Occupied(thread) => Ok(thread.into_mut()),
            Entry::Vacant(place) => ProduceThread::spawn(
                channel,
                self.connector.clone(),
                self.config.clone(),
                self.outbox.clone(),
            )
            .map(|thread| place.insert(thread)),
        };
        match thread {
            Ok(thread) => thread.send(address, request),
            Err(error) => {
                let why = format!("no thread can be started: {error}");
                let failure = Failure { why, was_sent: false, is_unsupported: false };
                self.outbox
                    .send((channel, Ok(Report::Failed(failure))))
                    .expect("it has the receiver");
            }
        }
    }
}
