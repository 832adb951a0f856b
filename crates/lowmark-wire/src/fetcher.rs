//! Connects the planner with the connections' threads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Instant;

use crate::TokenHandle;
use crate::config::FetchConfig;
use crate::net::{ConnectionThread, Connector};
use crate::plan::{Channel, Command, Planner, Report};

/// Reads partitions. It connects when it is first given one. One thread makes it and calls it, and no
/// call waits for a broker.
pub struct Fetcher {
    planner: Planner,
    connector: Arc<Connector>,
    config: Arc<FetchConfig>,
    threads: BTreeMap<Channel, ConnectionThread>,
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

    /// Whether it has no partition.
    pub fn is_idle(&self) -> bool {
        self.planner.is_empty()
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
        match (self.threads.entry(channel), command) {
            (Entry::Occupied(thread), Command::Close) => drop(thread.remove()),
            (Entry::Occupied(thread), command) => thread.get().send(command),
            (Entry::Vacant(place), command @ Command::Send(..)) => {
                let (connector, spares) = (self.connector.clone(), self.planner.spares());
                match ConnectionThread::spawn(
                    connector,
                    self.config.clone(),
                    spares,
                    self.driver.clone(),
                ) {
                    Ok(thread) => place.insert(thread).send(command),
                    Err(error) => {
                        let why = format!("no thread can be started: {error}");
                        self.planner.handle(channel, Report::Failed(why), now);
                        self.driver.unpark();
                    }
                }
            }
            (Entry::Vacant(_), _) => {}
        }
    }
}
