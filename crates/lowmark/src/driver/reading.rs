//! Moves records from the fetcher into the member, as far as there is room. A full partition is
//! not read, and the fetcher stops fetching it when its own buffer is full too.
//!
//! Most reads are jobs for the decoding threads. The driver reads by itself what is small, and what
//! needs all of the room or of the fetcher's memory.

use std::sync::atomic::Ordering;
use std::time::Instant;

use lowmark_core::fetch::{Fetcher, Next, Read};
use lowmark_core::{Owner, Room};
use lowmark_fetch::decode::FinishedJob;

use super::Driver;
use crate::problems::Source;
use crate::{Error, fetcher};

/// The fetcher is polled after so many bytes were read, so that its next request goes out meanwhile.
const BYTES_PER_POLL: usize = 1 << 20;

/// What a read has given the member.
struct Taken {
    bytes: usize,
    /// Whether there may be more to read at once.
    has_more: bool,
}

impl Driver<'_> {
    /// Takes in the jobs that are back, and reads each readable partition at most once. A fetch that
    /// has more is queued only in the next call, because the member may first start it again.
    pub(super) fn read(&mut self) -> Result<(), Error> {
        self.poll_fetcher()?;
        std::mem::take(&mut self.readable).into_iter().for_each(|fetch| self.reads.push(fetch));
        while let Some(job) = self.decoding.take_finished() {
            self.finish_job(job);
        }
        let mut bytes = 0;
        while let Some(read) = self.reads.first().and_then(|fetch| self.read_first(fetch)) {
            bytes += read;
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
            self.member.admit(owner, read, Instant::now());
        }
        self.readable.extend(self.fetcher.take_readable());
        Ok(())
    }

    /// Reads the queue's first fetch, or gives it a job. Returns the bytes that the driver has read,
    /// or `None` if the fetch must wait for the jobs.
    fn read_first(&mut self, fetch: Owner) -> Option<usize> {
        let Some(room) = self.member.room(fetch, Instant::now()) else {
            self.reads.pop();
            return Some(0);
        };
        let part = self.reads.room_for_job(fetch, room, self.shared.pipeline.usage().memory);
        match part.and_then(|part| self.fetcher.lend(fetch, part)) {
            Some(job) if job.is_small() => {
                self.reads.begin_job();
                Some(self.finish_job(self.decoding.lanes().decode(job)))
            }
            Some(job) => {
                self.reads.begin_job();
                self.decoding.spawn(job);
                Some(0)
            }
            None if self.reads.has_jobs() => None,
            None => {
                self.reads.pop();
                Some(self.read_in_place(fetch, room).bytes)
            }
        }
    }

    /// Returns the bytes that the job has read.
    fn finish_job(&mut self, job: FinishedJob) -> usize {
        let fetch = job.owner();
        self.reads.end_job(fetch);
        let Some(Read { slabs, next }) = self.fetcher.take_back(job) else {
            // The fetch that has replaced it may have become readable meanwhile.
            self.readable.insert(fetch);
            return 0;
        };
        let next = self.reads.after_job(fetch, next, !slabs.is_empty());
        self.admit(fetch, Read { slabs, next }).bytes
    }

    fn read_in_place(&mut self, owner: Owner, room: Room) -> Taken {
        let mut read = self.fetcher.read(owner, room);
        self.decoding.lanes().apply(&mut read.slabs);
        self.admit(owner, read)
    }

    fn admit(&mut self, owner: Owner, read: Read) -> Taken {
        let (next, bytes) = (read.next.clone(), read.slabs.iter().map(|slab| slab.size()).sum());
        if next != Next::Empty || !read.slabs.is_empty() {
            self.member.admit(owner, read, Instant::now());
        }
        let has_more = next == Next::More;
        self.continue_after(owner, next);
        Taken { bytes, has_more }
    }

    /// A stuck partition must not keep the memory that another needs for its fetch. The member takes
    /// what it can of those records, and the rest is fetched again later. Returns whether it has
    /// freed any.
    fn free_fetcher_memory(&mut self) -> bool {
        let Some(owner) = self.fetcher.blocker(Instant::now()) else { return false };
        if !self.shared.pipeline.intake().should_free_fetched(owner) {
            return false;
        }
        while let Some(room) = self.member.spare_room(owner)
            && self.read_in_place(owner, self.reads.beside_jobs(room)).has_more
        {}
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
                if let Some(partition) = self.member.partition(owner) {
                    self.client_failed(error.context(partition));
                }
            }
            Next::OutOfRange => {
                if let Some(partition) = self.member.partition(owner) {
                    tracing::debug!(target: "lowmark", "the position in {partition} is to be checked");
                }
            }
        }
    }
}
