//! Connects the planner with the connections' threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::TokenHandle;
use crate::config::FetchConfig;
use crate::net::{ConnectionThread, Connector};
use crate::plan::{Channel, Command, Planner, Report};

/// How long a broker has to answer the request that ends a fetch session.
const SESSION_END_TIMEOUT: Duration = Duration::from_millis(500);

/// Reads partitions. It connects when it is first given one. One thread makes it and calls it, and no
/// call waits for a broker.
pub struct Fetcher {
    planner: Planner,
    connector: Arc<Connector>,
    config: Arc<FetchConfig>,
    threads: BTreeMap<Channel, ConnectionThread>,
    /// The connections that end a fetch session, and until when.
    closing: Vec<(ConnectionThread, Instant)>,
    driver: Thread,
}

impl Fetcher {
    /// The fetcher unparks the thread that calls this, when a connection has something to report.
    pub fn new(config: Arc<FetchConfig>, token: TokenHandle) -> Self {
        Self {
            planner: Planner::new(config.clone(), fastrand::u64(..)),
            connector: Arc::new(Connector::new(config.client.clone(), token)),
            config,
            threads: BTreeMap::new(),
            closing: Vec::new(),
            driver: thread::current(),
        }
    }

    /// Its state, to look at.
    pub fn state(&self) -> &Planner {
        &self.planner
    }

    /// Its state, to start, stop and read partitions.
    pub fn planner(&mut self) -> &mut Planner {
        &mut self.planner
    }

    /// Whether it has no partition, and no fetch session to end.
    pub fn is_idle(&self) -> bool {
        self.planner.is_empty()
            && self.threads.keys().all(|it| it.broker().is_none())
            && self.closing.is_empty()
    }

    /// Does what is due. Call it after any change, at the planner's timeout, and when the thread was
    /// unparked.
    pub fn poll(&mut self, now: Instant) {
        self.take_reports(now);
        self.planner.plan(now);
        while let Some((channel, command)) = self.planner.poll() {
            self.carry_out(channel, command, now);
        }
    }

    fn take_reports(&mut self, now: Instant) {
        self.closing.retain(|(thread, until)| now < *until && matches!(thread.poll(), Ok(None)));
        self.threads.retain(|&channel, thread| {
            loop {
                match thread.poll() {
                    Ok(Some(report)) => self.planner.handle(channel, report, now),
                    Ok(None) => return true,
                    Err(why) => {
                        self.planner.handle(channel, Report::Failed(why.to_owned()), now);
                        return false;
                    }
                }
            }
        });
    }

    fn carry_out(&mut self, channel: Channel, command: Command, now: Instant) {
        let thread = self.threads.remove(&channel);
        match command {
            Command::Close => {}
            Command::Proceed => {
                thread.iter().for_each(|thread| thread.send(Command::Proceed));
                self.threads.extend(thread.map(|thread| (channel, thread)));
            }
            Command::Send(..) => match thread.map_or_else(|| self.spawn(), Ok) {
                Ok(thread) => self.threads.entry(channel).or_insert(thread).send(command),
                Err(error) => {
                    let why = format!("no thread can be started: {error}");
                    self.planner.handle(channel, Report::Failed(why), now);
                    self.driver.unpark();
                }
            },
            // If this fails, the broker drops the session when it needs the place.
            Command::EndSession(..) => {
                if let Ok(thread) = thread.map_or_else(|| self.spawn(), Ok) {
                    thread.send(command);
                    self.closing.push((thread, now + SESSION_END_TIMEOUT));
                }
            }
        }
    }

    fn spawn(&self) -> std::io::Result<ConnectionThread> {
        let (connector, config) = (self.connector.clone(), self.config.clone());
        ConnectionThread::spawn(connector, config, self.planner.spares(), self.driver.clone())
    }
}

/// It waits a moment for its fetch sessions to end, because the process may exit next.
impl Drop for Fetcher {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        self.planner.stop_all();
        self.poll(Instant::now());
        while let Some(&(_, until)) = self.closing.first() {
            thread::park_timeout(until.saturating_duration_since(Instant::now()));
            self.poll(Instant::now());
        }
    }
}
