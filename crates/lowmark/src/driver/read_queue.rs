//! Decides which fetch is read next, and how much room a read may take beside the others.
//!
//! The partitions' room is in one pool, which a job's records enter only when the job is back. So
//! each job gets a part of the room, and later ones do not count on that part.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use lowmark_core::fetch::Next;
use lowmark_core::{Owner, Room};

/// A job's part of the room, unless its first record needs more.
const JOB_ROOM: usize = 2 << 20;

/// The fetches that wait for a read, in order, and those that a job is reading.
pub(super) struct ReadQueue {
    /// They join the order in the next round, because the member may first start them again.
    readable: BTreeSet<Owner>,
    order: VecDeque<Owner>,
    /// The room that each waiting fetch's job would get.
    waiting: BTreeMap<Owner, usize>,
    /// The room that each job has got.
    running: BTreeMap<Owner, usize>,
    most_jobs: usize,
    /// Jobs decode until the records hold this much.
    most_decoded: usize,
}

impl ReadQueue {
    /// There is one job more than threads, so that a thread need not wait for the driver.
    pub(super) fn new(threads: usize, memory_budget: usize) -> Self {
        Self {
            readable: BTreeSet::new(),
            order: VecDeque::new(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            most_jobs: threads + 1,
            most_decoded: memory_budget / 8,
        }
    }

    /// Notes fetches that may have both records and room.
    pub(super) fn add(&mut self, fetches: impl IntoIterator<Item = Owner>) {
        self.readable.extend(fetches);
    }

    pub(super) fn needs_round(&self) -> bool {
        !self.readable.is_empty()
    }

    /// Queues those, unless they have a job, whose result says whether there is more.
    pub(super) fn begin_round(&mut self) {
        std::mem::take(&mut self.readable).into_iter().for_each(|fetch| self.push(fetch, 0));
    }

    /// The fetch whose turn it is, unless it must wait for a job to come back.
    pub(super) fn first(&self) -> Option<Owner> {
        self.order.front().copied().filter(|_| self.running.len() < self.most_jobs)
    }

    /// Ends the first fetch's wait.
    pub(super) fn pop(&mut self) {
        if let Some(fetch) = self.order.pop_front() {
            self.waiting.remove(&fetch);
        }
    }

    /// The part of a waiting fetch's room that a job may have, if records hold `decoded` bytes.
    ///
    /// With much decoded, the handlers are behind, and the driver decodes by itself. glibc has an
    /// arena for each thread, and one arena cannot use what is free in another. So if any thread
    /// could fill the pool, the process could hold it several times. A small budget has no jobs at all.
    pub(super) fn room_for_job(&self, fetch: Owner, room: Room, decoded: usize) -> Option<Room> {
        let bytes = self.waiting[&fetch];
        let in_jobs =
            Room { bytes: room.bytes.min(self.most_decoded.saturating_sub(decoded)), ..room };
        let is_free = bytes <= self.beside_jobs(in_jobs).bytes;
        is_free.then_some(Room { bytes, empty: false, ..room })
    }

    /// What the jobs leave of a room.
    pub(super) fn beside_jobs(&self, room: Room) -> Room {
        Room { bytes: room.bytes.saturating_sub(self.running.values().sum()), ..room }
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.running.is_empty()
    }

    /// Gives the first fetch a job.
    pub(super) fn begin_job(&mut self) {
        let first = self.order.pop_front();
        self.running.extend(first.and_then(|fetch| self.waiting.remove_entry(&fetch)));
    }

    pub(super) fn end_job(&mut self, fetch: Owner) {
        self.running.remove(&fetch);
    }

    /// What a job's ending means to the member. A job that has run out of room had only a part of it,
    /// so its fetch does not wait for memory, and its next job gets enough.
    pub(super) fn after_job(&mut self, fetch: Owner, next: Next, has_records: bool) -> Next {
        let Next::NeedsRoom(bytes) = next else { return next };
        // After records, the member may first have to start the fetch again.
        if !has_records {
            self.push(fetch, bytes);
        }
        Next::More
    }

    fn push(&mut self, fetch: Owner, bytes: usize) {
        if self.running.contains_key(&fetch) || self.waiting.contains_key(&fetch) {
            return;
        }
        self.waiting.insert(fetch, bytes.max(JOB_ROOM));
        // Parked lanes come first, or the partition's first fetch would take the room that they need.
        match fetch.is_second_fetch() {
            true => self.order.push_front(fetch),
            false => self.order.push_back(fetch),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: usize = 256 << 20;

    const fn room(bytes: usize) -> Room {
        Room { records: 100, bytes, empty: true }
    }

    fn queue(threads: usize) -> ReadQueue {
        let mut queue = ReadQueue::new(threads, BUDGET);
        queue.add((0..10).map(Owner::outside_pipeline));
        queue.begin_round();
        queue
    }

    /// Begins as many jobs as it can, and returns their rooms.
    fn begin_jobs(queue: &mut ReadQueue, room: Room, decoded: usize) -> Vec<Room> {
        let mut rooms = Vec::new();
        while let Some(part) = queue.first().and_then(|it| queue.room_for_job(it, room, decoded)) {
            queue.begin_job();
            rooms.push(part);
        }
        rooms
    }

    #[test]
    fn jobs_never_count_on_the_same_room() {
        let part = Room { empty: false, ..room(JOB_ROOM) };
        assert_eq!(begin_jobs(&mut queue(16), room(4 * JOB_ROOM - 1), 0), [part; 3]);
        assert_eq!(begin_jobs(&mut queue(1), room(usize::MAX), 0), [part; 2]);
        assert_eq!(begin_jobs(&mut queue(16), room(usize::MAX), BUDGET / 8 - JOB_ROOM), [part]);
    }

    #[test]
    fn a_record_that_is_larger_than_a_jobs_room_fits_the_next_job() {
        let (mut queue, fetch) = (ReadQueue::new(1, BUDGET), Owner::outside_pipeline(0));
        queue.add([fetch]);
        queue.begin_round();
        queue.begin_job();
        queue.add([fetch]);
        queue.begin_round();
        assert_eq!(queue.first(), None);
        queue.end_job(fetch);
        assert_eq!(queue.after_job(fetch, Next::NeedsRoom(3 * JOB_ROOM), false), Next::More);
        assert_eq!(begin_jobs(&mut queue, room(usize::MAX), 0)[0].bytes, 3 * JOB_ROOM);
    }
}
