//! Moves records from the fetcher into the member, as far as there is room. A full partition is
//! not read, and the fetcher stops fetching it when its own buffer is full too.

use std::sync::atomic::Ordering;
use std::time::Instant;

use lowmark_core::fetch::{Fetcher, Next, Read};
use lowmark_core::{Owner, Room, TopicPartition};

use super::Driver;
use crate::problems::Source;
use crate::{Error, fetcher};

/// The fetcher is polled after so many bytes were read, so that its next request goes out meanwhile.
const BYTES_PER_POLL: usize = 1 << 20;

impl Driver<'_> {
    /// Reads each readable partition once.
    pub(super) fn read(&mut self) -> Result<(), Error> {
        self.poll_fetcher()?;
        let mut bytes = 0;
        // Parked lanes come first, or the partition's first fetch would take the room that they need.
        let mut readable = Vec::from_iter(std::mem::take(&mut self.readable));
        readable.sort_by_key(|fetch| !fetch.is_catch_up());
        for owner in readable {
            let Some(room) = self.shared.core.lock().member.room(owner) else { continue };
            bytes += self.read_into(owner, room).0;
            if bytes >= BYTES_PER_POLL {
                bytes = 0;
                self.poll_fetcher()?;
            }
        }
        self.poll_fetcher()?;
        while self.free_fetcher_memory() {
            self.poll_fetcher()?;
        }
        self.publish_fetcher_state();
        Ok(())
    }

    fn poll_fetcher(&mut self) -> Result<(), Error> {
        while let Some(error) = self.fetcher.poll(Instant::now()) {
            self.client_failed(error);
        }
        let ended = self.fetcher.fall_back_if_needed(&self.shared.group);
        for owner in ended.map_err(Error::client)? {
            // librdkafka does not check the position that it starts from, so a lookup does.
            let read = Read { slabs: Vec::new(), next: Next::OutOfRange };
            self.shared.with(|core| core.member.admit(owner, read, Instant::now()));
        }
        self.readable.extend(self.fetcher.take_readable());
        Ok(())
    }

    /// Returns the bytes that it has read, and whether there may be more to read at once.
    fn read_into(&mut self, owner: Owner, room: Room) -> (usize, bool) {
        let mut read = self.fetcher.read(owner, room);
        if let Some(lane_by) = &self.setup.lane_by {
            let latest_only = self.setup.settings.limits.lanes.latest_only;
            read.slabs = read.slabs.into_iter().map(|it| lane_by.apply(it, latest_only)).collect();
        }
        let (next, bytes) = (read.next.clone(), read.slabs.iter().map(|slab| slab.size()).sum());
        if next != Next::Empty || !read.slabs.is_empty() {
            self.shared.with(|core| core.member.admit(owner, read, Instant::now()));
        }
        let has_more = next == Next::More;
        self.continue_after(owner, next);
        (bytes, has_more)
    }

    /// A stuck partition must not keep the memory that another needs for its fetch. The member takes
    /// what it can of those records, and the rest is fetched again later. Returns whether it has
    /// freed any.
    fn free_fetcher_memory(&mut self) -> bool {
        let Some(owner) = self.fetcher.blocker(Instant::now()) else { return false };
        let shared = self.shared;
        if !shared.core.lock().member.should_free_fetched(owner) {
            return false;
        }
        let spare_room = || shared.core.lock().member.spare_room(owner);
        while spare_room().is_some_and(|room| self.read_into(owner, room).1) {}
        self.fetcher.discard(owner);
        true
    }

    fn publish_fetcher_state(&mut self) {
        let share = fetcher::share_of(self.setup.settings.limits.memory_budget);
        self.shared.fetcher_memory.store(self.fetcher.memory().min(share), Ordering::Relaxed);
        let problem = self.fetcher.problem();
        if problem != self.fetch_problem {
            match &problem {
                Some(problem) => self.shared.problems.set(Source::Fetch, problem.clone()),
                None => self.shared.problems.clear(Source::Fetch),
            }
            self.fetch_problem = problem;
        }
    }

    fn continue_after(&mut self, owner: Owner, next: Next) {
        match next {
            Next::Empty | Next::NeedsRoom(_) | Next::Unreadable(_) => {}
            Next::More | Next::End(_) => _ = self.readable.insert(owner),
            Next::Failed(error) => {
                self.readable.insert(owner);
                if let Some(partition) = self.partition(owner) {
                    self.client_failed(error.context(partition));
                }
            }
            Next::OutOfRange => {
                if let Some(partition) = self.partition(owner) {
                    tracing::debug!(target: "lowmark", "the position in {partition} is to be checked");
                }
            }
        }
    }

    fn partition(&self, owner: Owner) -> Option<TopicPartition> {
        self.shared.core.lock().member.partition(owner).cloned()
    }
}
