//! Connects the planner with the connections' threads.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Instant;

use lowmark_core::fetch::{Fetch, Fetcher, Read};
use lowmark_core::{ClientError, Owner, Room};

use crate::config::FetchConfig;
use crate::net::{ConnectionThread, Connector};
use crate::plan::{Channel, Command, Planner, Report};
use crate::token::TokenHandle;

/// lowmark's own fetcher. It connects when it is first given a partition.
pub struct NativeFetcher {
    planner: Planner,
    connector: Arc<Connector>,
    config: Arc<FetchConfig>,
    threads: BTreeMap<Channel, ConnectionThread>,
    driver: Thread,
}

impl NativeFetcher {
    /// The fetcher unparks the thread that calls this.
    pub fn new(config: Arc<FetchConfig>, token: TokenHandle) -> Self {
        Self {
            planner: Planner::new(config.clone(), fastrand::u64(..)),
            connector: Arc::new(Connector::new(config.client.clone(), token)),
            config,
            threads: BTreeMap::new(),
            driver: thread::current(),
        }
    }

    /// Its state, which also lends readers to other threads.
    pub fn planner(&mut self) -> &mut Planner {
        &mut self.planner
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

impl Fetcher for NativeFetcher {
    fn start(&mut self, fetches: Vec<Fetch>) -> Result<(), ClientError> {
        fetches.into_iter().for_each(|fetch| self.planner.start(fetch));
        Ok(())
    }

    fn stop(&mut self, owners: &[Owner]) -> Result<(), ClientError> {
        owners.iter().for_each(|&owner| self.planner.stop(owner));
        Ok(())
    }

    fn take_readable(&mut self) -> BTreeSet<Owner> {
        self.planner.take_readable()
    }

    fn read(&mut self, owner: Owner, room: Room) -> Read {
        self.planner.read(owner, room)
    }

    fn poll(&mut self, now: Instant) -> Option<ClientError> {
        self.take_reports(now);
        self.planner.plan(now);
        while let Some((channel, command)) = self.planner.poll() {
            self.carry_out(channel, command, now);
        }
        None
    }

    fn timeout(&self) -> Option<Instant> {
        self.planner.timeout()
    }

    fn memory(&self) -> usize {
        // A long poll may bring nothing.
        self.planner.memory(Channel::is_backlog)
    }

    fn problem(&self) -> Option<String> {
        self.planner.problem().map(String::from)
    }

    fn blocker(&self, now: Instant) -> Option<Owner> {
        self.planner.blocker(now)
    }

    fn discard(&mut self, owner: Owner) {
        self.planner.discard(owner);
    }
}
