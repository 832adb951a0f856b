//! The partitions' fetched batches, the readers that are lent to jobs, and the memory of both.
//!
//! Opened batches may fill a quarter of the fetcher's memory. One more may exceed that, because a
//! batch cannot be opened in parts. Only a read in place opens such a batch, so there is never a
//! second one: a job gets a limit, which counts as memory in use until the job is back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use lowmark_core::{Owner, Position, Room, Slab, TopicPartition};

use crate::config::FetchConfig;
use crate::decode::{Decoder, FinishedJob, ReadJob, Reader, Segment, SpareBuffers, Stop};

/// No job opens a larger batch. glibc has an arena for each thread, and each arena can keep as much
/// as it has once held.
const MOST_OPENED_IN_JOB: usize = 4 << 20;

/// Bytes of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Held {
    pub(super) fetched: usize,
    pub(super) opened: usize,
}

impl Held {
    fn of(reader: &Reader) -> Self {
        Self { fetched: reader.memory(), opened: reader.opened_memory() }
    }

    fn add(&mut self, other: Self) {
        self.fetched += other.fetched;
        self.opened += other.opened;
    }

    fn remove(&mut self, other: Self) {
        self.fetched -= other.fetched;
        self.opened -= other.opened;
    }

    fn change(&mut self, reader: &mut Reader, change: impl FnOnce(&mut Reader)) {
        self.remove(Self::of(reader));
        change(reader);
        self.add(Self::of(reader));
    }
}

/// The job whose result counts for a buffer.
#[derive(Clone, Copy)]
struct Loan {
    serial: u64,
    unread: usize,
}

/// What was fetched for one ownership.
pub(super) struct Buffer {
    /// During a loan, it has the position that the job began at, and the replies that came since.
    reader: Reader,
    loan: Option<Loan>,
    filled_at: Option<Instant>,
    /// Orders the buffers by their last read.
    last_read: u64,
    /// Set after a discard: the room that makes it worth fetching those bytes again.
    refetch_room: Option<usize>,
}

impl Buffer {
    /// About how many of the fetched bytes are still to be read.
    pub(super) fn unread(&self) -> usize {
        self.reader.unread() + self.loan.map_or(0, |loan| loan.unread)
    }

    /// When its last reply with records came, if it still holds any.
    pub(super) fn held_since(&self) -> Option<Instant> {
        self.filled_at.filter(|_| self.unread() > 0 || self.reader.memory() > 0)
    }

    pub(super) fn refetch_room(&self) -> Option<usize> {
        self.refetch_room
    }
}

/// Every ownership's [`Buffer`].
pub(super) struct Buffers {
    config: Arc<FetchConfig>,
    buffers: HashMap<Owner, Buffer>,
    /// What each job may hold, by its serial. A job whose fetch has ended still holds it.
    jobs: HashMap<u64, Held>,
    /// The sums over the buffers and the jobs.
    held: Held,
    idle_decoders: Vec<Decoder>,
    spares: Arc<SpareBuffers>,
}

impl Buffers {
    pub(super) fn new(config: Arc<FetchConfig>) -> Self {
        Self {
            spares: Arc::new(SpareBuffers::new(config.memory_limit / 4)),
            config,
            buffers: HashMap::default(),
            jobs: HashMap::default(),
            held: Held::default(),
            idle_decoders: Vec::new(),
        }
    }

    pub(super) fn spares(&self) -> &Arc<SpareBuffers> {
        &self.spares
    }

    pub(super) fn insert(&mut self, owner: Owner, partition: TopicPartition, position: Position) {
        self.remove(owner);
        let reader = Reader::new(partition, position);
        let buffer =
            Buffer { reader, loan: None, filled_at: None, last_read: 0, refetch_room: None };
        self.buffers.insert(owner, buffer);
    }

    pub(super) fn remove(&mut self, owner: Owner) {
        if let Some(buffer) = self.buffers.remove(&owner) {
            self.held.remove(Held::of(&buffer.reader));
        }
    }

    pub(super) fn get(&self, owner: Owner) -> Option<&Buffer> {
        self.buffers.get(&owner)
    }

    pub(super) fn push(&mut self, owner: Owner, segment: Segment, now: Instant) {
        let buffer = self.buffers.get_mut(&owner).expect("each fetch has a buffer");
        buffer.filled_at = Some(now);
        self.held.change(&mut buffer.reader, |reader| reader.push(segment));
    }

    /// A job that may run beside others, if there is memory for the batches that it may open.
    pub(super) fn lend(&mut self, owner: Owner, room: Room) -> Option<ReadJob> {
        let wanted = self.get(owner)?.reader.room_to_open();
        let free = self.opened_limit().saturating_sub(self.held.opened);
        if wanted > free.min(MOST_OPENED_IN_JOB) {
            return None;
        }
        self.begin_job(owner, room, wanted, wanted)
    }

    /// A job that must be back before any other call. It may open a batch of any size.
    pub(super) fn lend_in_place(&mut self, owner: Owner, room: Room) -> Option<ReadJob> {
        let others = self.held.opened - self.get(owner)?.reader.opened_memory();
        let most_opened = if others <= self.opened_limit() { usize::MAX } else { 0 };
        self.begin_job(owner, room, most_opened, 0)
    }

    /// Returns what the job has read, unless its fetch has ended or was discarded since.
    pub(super) fn take_back(&mut self, finished: FinishedJob) -> Option<(Vec<Arc<Slab>>, Stop)> {
        let FinishedJob { slabs, mut stop, job } = finished;
        self.held.remove(self.jobs.remove(&job.serial)?);
        self.idle_decoders.push(job.decoder);
        let buffer = self.buffers.get_mut(&job.owner)?;
        buffer.loan.take_if(|loan| loan.serial == job.serial)?;
        if stop == Stop::Drained && buffer.reader.memory() > 0 {
            stop = Stop::Full;
        }
        self.held.change(&mut buffer.reader, |reader| reader.take_back(job.reader));
        if stop == Stop::NeedsOpening && self.held.opened > self.opened_limit() {
            self.close_a_batch();
        }
        Some((slabs, stop))
    }

    /// See [`Reader::take_gap`].
    pub(super) fn take_gap(&mut self, owner: Owner) -> Option<i64> {
        self.buffers.get_mut(&owner)?.reader.take_gap()
    }

    /// Frees an ownership's bytes until a read has room for them. Returns where to fetch them from,
    /// if it had any.
    pub(super) fn discard(&mut self, owner: Owner) -> Option<Position> {
        let buffer = self.buffers.get_mut(&owner).filter(|it| it.held_since().is_some())?;
        let (partition, bytes) = (buffer.reader.partition(), buffer.unread());
        tracing::debug!(target: "lowmark", %partition, bytes, "dropping fetched bytes for others");
        buffer.refetch_room = Some(bytes.min(self.config.refetch_room));
        buffer.loan = None;
        self.held.change(&mut buffer.reader, |reader| drop(reader.take()));
        Some(buffer.reader.position())
    }

    /// The ownership that has held its bytes longest, for at least `age`, and is not being read.
    pub(super) fn oldest(&self, age: Duration, now: Instant) -> Option<Owner> {
        let idle = self.buffers.iter().filter(|(_, buffer)| buffer.loan.is_none());
        let (since, owner) =
            idle.filter_map(|(&owner, it)| Some((it.held_since()?, owner))).min()?;
        (since + age <= now).then_some(owner)
    }

    pub(super) fn held(&self) -> Held {
        self.held
    }

    /// The bytes that count against new requests. A large opened batch does not count in full, or it
    /// would stop all fetching.
    pub(super) fn counted(&self) -> usize {
        self.held.fetched + self.held.opened.min(self.opened_limit())
    }

    pub(super) fn verify(&self) {
        let mut sum = Held::default();
        self.jobs.values().for_each(|&job| sum.add(job));
        assert!(sum.opened <= self.opened_limit(), "jobs may open more than the limit");
        let mut largest = 0;
        for buffer in self.buffers.values() {
            sum.add(Held::of(&buffer.reader));
            largest = largest.max(buffer.reader.opened_memory());
            assert!(buffer.loan.is_none_or(|loan| self.jobs.contains_key(&loan.serial)));
            assert!(buffer.refetch_room.is_none() || buffer.unread() == 0);
        }
        assert_eq!(sum, self.held);
        assert!(sum.opened - largest <= self.opened_limit(), "two batches exceed the limit");
    }

    fn begin_job(
        &mut self,
        owner: Owner,
        room: Room,
        most_opened: usize,
        reserved: usize,
    ) -> Option<ReadJob> {
        let buffer = self.buffers.get_mut(&owner).filter(|buffer| buffer.loan.is_none())?;
        let (check_crcs, max_reply_bytes) =
            (self.config.check_crcs, self.config.client.max_reply_bytes);
        let new_decoder =
            || Decoder::new(check_crcs, max_reply_bytes).recycling(self.spares.clone());
        let decoder = self.idle_decoders.pop().unwrap_or_else(new_decoder);
        let job = ReadJob::new(owner, buffer.reader.take(), decoder, room, most_opened);
        buffer.loan = Some(Loan { serial: job.serial, unread: job.reader.unread() });
        buffer.last_read = job.serial;
        buffer.refetch_room = None;
        let mut held = Held::of(&job.reader);
        held.opened += reserved;
        self.held.opened += reserved;
        self.jobs.insert(job.serial, held);
        Some(job)
    }

    fn opened_limit(&self) -> usize {
        self.config.memory_limit / 4
    }

    /// Frees the opened batch that was read longest ago. Its compressed bytes stay.
    fn close_a_batch(&mut self) {
        let opened = self.buffers.values_mut().filter(|buffer| buffer.reader.opened_memory() > 0);
        if let Some(buffer) = opened.min_by_key(|buffer| buffer.last_read) {
            self.held.change(&mut buffer.reader, Reader::close_batch);
        }
    }
}
