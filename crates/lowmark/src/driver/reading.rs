//! Moves records from the fetcher into the member, as far as there is room. A full partition is
//! not read, and the fetcher stops fetching it when its own buffer is full too.
//!
//! Most reads are jobs for the decoding threads. The driver reads by itself what is small, and what
//! needs all of the room or of the fetcher's memory.

use std::sync::atomic::Ordering;
use std::time::Instant;

use lowmark_core::fetch::{Next, Read};
use lowmark_core::{Member, Owner, Room};
use lowmark_wire::decode::FinishedJob;

use super::DriverSetup;
use super::decoding::Decoding;
use super::read_queue::ReadQueue;
use crate::fetcher::{self, Fetchers};
use crate::problems::Source;
use crate::shared::Shared;
use crate::{Error, ErrorKind};

/// The fetcher is polled after so many bytes were read, so that its next request goes out meanwhile.
const BYTES_PER_POLL: usize = 1 << 20;

pub(super) struct Reading<'a> {
    shared: &'a Shared,
    setup: &'a DriverSetup,
    fetcher: Fetchers<'a>,
    /// The fetcher's problem, as the status shows it.
    problem: Option<String>,
    queue: ReadQueue,
    decoding: Decoding,
}

/// What a read has given the member.
struct Taken {
    bytes: usize,
    /// Whether there may be more to read at once.
    has_more: bool,
}

impl<'a> Reading<'a> {
    /// Its fetcher and its jobs unpark the calling thread.
    pub(super) fn new(shared: &'a Shared, setup: &'a DriverSetup) -> Result<Self, Error> {
        let DriverSetup { fetcher, runtime, lane_by, settings, .. } = setup;
        let threads = runtime.metrics().num_workers();
        Ok(Self {
            shared,
            setup,
            fetcher: Fetchers::new(fetcher),
            problem: None,
            queue: ReadQueue::new(threads, settings.limits.memory_budget),
            decoding: Decoding::new(threads, lane_by.clone())
                .map_err(|error| Error::new(ErrorKind::Client, error))?,
        })
    }

    pub(super) fn fetcher(&mut self) -> &mut Fetchers<'a> {
        &mut self.fetcher
    }

    /// Queues the fetches whose partitions have room again.
    pub(super) fn resume(&mut self) {
        self.queue.add(self.shared.pipeline.intake().take_resumable());
    }

    /// When [`read`](Self::read) is next due, unless the thread is unparked.
    pub(super) fn timeout(&self, now: Instant) -> Option<Instant> {
        if self.queue.needs_round() { Some(now) } else { self.fetcher.timeout() }
    }

    /// Takes in the jobs that are back, and reads each readable partition at most once.
    pub(super) fn read(&mut self, member: &mut Member) {
        self.poll_fetcher();
        self.queue.begin_round();
        while let Some(job) = self.decoding.take_finished() {
            self.finish_job(member, job);
        }
        let mut bytes = 0;
        while let Some(read) = self.queue.first().and_then(|fetch| self.read_first(member, fetch)) {
            bytes += read;
            if bytes >= BYTES_PER_POLL {
                bytes = 0;
                self.poll_fetcher();
            }
        }
        self.poll_fetcher();
        while self.free_fetcher_memory(member) {
            self.poll_fetcher();
        }
        self.publish_fetcher_state();
    }

    fn poll_fetcher(&mut self) {
        self.queue.add(self.fetcher.poll(Instant::now()));
    }

    /// Reads the queue's first fetch, or gives it a job. Returns the bytes that the driver has read,
    /// or `None` if the fetch must wait for the jobs.
    fn read_first(&mut self, member: &mut Member, fetch: Owner) -> Option<usize> {
        let Some(room) = member.room(fetch, Instant::now()) else {
            self.queue.pop();
            return Some(0);
        };
        let part = self.queue.room_for_job(fetch, room, self.shared.pipeline.usage().memory);
        match part.and_then(|part| self.fetcher.of(fetch).lend(fetch, part)) {
            Some(job) if job.is_small() => {
                self.queue.begin_job();
                Some(self.finish_job(member, self.decoding.run_here(job)))
            }
            Some(job) => {
                self.queue.begin_job();
                self.decoding.spawn(job);
                Some(0)
            }
            None if self.queue.has_jobs() => None,
            None => {
                self.queue.pop();
                Some(self.read_in_place(member, fetch, room).bytes)
            }
        }
    }

    /// Returns the bytes that the job has read.
    fn finish_job(&mut self, member: &mut Member, job: FinishedJob) -> usize {
        let fetch = job.owner();
        self.queue.end_job(fetch);
        let Some(Read { slabs, next }) = self.fetcher.of(fetch).take_back(job) else {
            // The fetch that has replaced it may have become readable meanwhile.
            self.queue.add([fetch]);
            return 0;
        };
        let next = self.queue.after_job(fetch, next, !slabs.is_empty());
        self.admit(member, fetch, Read { slabs, next }).bytes
    }

    fn read_in_place(&mut self, member: &mut Member, fetch: Owner, room: Room) -> Taken {
        let mut read = self.fetcher.of(fetch).read(fetch, room);
        self.setup.lane_by.iter().for_each(|it| it.apply(&mut read.slabs));
        self.admit(member, fetch, read)
    }

    fn admit(&mut self, member: &mut Member, fetch: Owner, read: Read) -> Taken {
        let (next, bytes) = (read.next.clone(), read.slabs.iter().map(|slab| slab.size()).sum());
        if next != Next::Empty || !read.slabs.is_empty() {
            member.admit(fetch, read, Instant::now());
        }
        let has_more = next == Next::More;
        match next {
            Next::Empty | Next::NeedsRoom(_) | Next::Unreadable(_) => {}
            Next::More | Next::End(_) => self.queue.add([fetch]),
            Next::OutOfRange => {
                if let Some(partition) = member.partition(fetch) {
                    tracing::debug!(target: "lowmark", "the position in {partition} is to be checked");
                }
            }
        }
        Taken { bytes, has_more }
    }

    /// A stuck partition must not keep the memory that another needs for its fetch. The member takes
    /// what it can of those records, and the rest is fetched again later. Returns whether it has
    /// freed any.
    fn free_fetcher_memory(&mut self, member: &mut Member) -> bool {
        let Some(fetch) = self.fetcher.blocker(Instant::now()) else { return false };
        if !self.fetcher.of(fetch).blocks_new_partition(fetch)
            && !self.shared.pipeline.intake().should_free_fetched(fetch)
        {
            return false;
        }
        while let Some(room) = member.spare_room(fetch)
            && self.read_in_place(member, fetch, self.queue.beside_jobs(room)).has_more
        {}
        self.fetcher.of(fetch).discard(fetch);
        true
    }

    fn publish_fetcher_state(&mut self) {
        let share = fetcher::share_of(self.setup.settings.limits.memory_budget);
        self.shared.fetcher_memory.store(self.fetcher.memory().min(share), Ordering::Relaxed);
        let problem = self.fetcher.problem();
        if problem != self.problem.as_deref() {
            match problem {
                Some(problem) => self.shared.problems.set(Source::Fetch, problem.to_owned()),
                None => self.shared.problems.clear(Source::Fetch),
            }
            self.problem = problem.map(String::from);
        }
    }
}
