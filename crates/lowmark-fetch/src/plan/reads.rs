//! The reads, and the memory that they free.
//!
//! Requests for a backlog may fill three quarters of the limit, so that the partitions which have
//! caught up can always be polled. One reply may exceed the limit, because a batch cannot be read
//! in parts.

use std::time::{Duration, Instant};

use lowmark_core::fetch::{Next, Read};
use lowmark_core::{Owner, Room};

use super::buffers::Buffer;
use super::{Channel, Connection, Lag, Planner};
use crate::decode::{FinishedJob, ReadJob, Stop};

/// Bytes are thrown away only if they have been held for this long.
pub(super) const HELD_FOR_LONG: Duration = Duration::from_millis(500);

impl Planner {
    /// Takes as many records as fit in `room`, on this thread. It finds none while the ownership's
    /// reader is lent.
    pub fn read(&mut self, owner: Owner, room: Room) -> Read {
        if let Err(needed) = self.prepare_read(owner, room) {
            return Read { slabs: Vec::new(), next: Next::NeedsRoom(needed) };
        }
        let job = self.buffers.lend_in_place(owner, room);
        let read = job.and_then(|job| self.take_back(job.run()));
        read.unwrap_or(Read { slabs: Vec::new(), next: Next::Empty })
    }

    /// Lends an ownership's reader to a job, which must come back through
    /// [`take_back`](Self::take_back). After `None`, only [`read`](Self::read) can go on.
    pub fn lend(&mut self, owner: Owner, room: Room) -> Option<ReadJob> {
        self.prepare_read(owner, room).ok()?;
        self.buffers.lend(owner, room)
    }

    /// What a job has read, unless its fetch was stopped, started again or discarded since.
    pub fn take_back(&mut self, job: FinishedJob) -> Option<Read> {
        let owner = job.owner();
        let unread = |this: &Self| this.buffers.get(owner).map_or(0, Buffer::unread);
        let (held_before, unread_before) = (self.buffers.held(), unread(self));
        let result = self.buffers.take_back(job);
        let (held, unread) = (self.buffers.held(), unread(self));
        self.read_quickly = self.read_quickly.saturating_add(held_before.fetched - held.fetched);
        let has_freed = held.fetched < held_before.fetched || held.opened < held_before.opened;
        self.has_changed |= has_freed && self.waits_for_memory;
        let (slabs, stop) = result?;

        let cursor = self.cursors.get_mut(&self.owners[&owner]).expect("it has a buffer");
        // A plan visits every partition, so a read asks for one only if a request could follow.
        let is_idle = |channel| self.connections.get(&channel).is_some_and(Connection::is_idle);
        self.has_changed |= cursor.in_flight.is_none()
            && (unread..unread_before).contains(&self.wanted_bytes)
            && cursor.broker().is_some_and(|broker| {
                is_idle(Channel::Backlog(broker))
                    || cursor.lag == Lag::CaughtUp && is_idle(Channel::LongPoll(broker))
            });
        let next = match stop {
            Stop::Full | Stop::NeedsOpening => Next::More,
            Stop::NeedsRoom(bytes) => Next::NeedsRoom(bytes),
            Stop::Unreadable(why) => Next::Unreadable(why),
            Stop::Drained => {
                let gap = self.buffers.take_gap(owner).map(Next::End);
                gap.or_else(|| cursor.ending.clone()).unwrap_or(Next::Empty)
            }
        };
        if matches!(next, Next::OutOfRange | Next::Unreadable(_)) {
            (cursor.ending, cursor.in_flight) = (Some(next.clone()), None);
            self.buffers.remove(owner);
            self.has_changed = true;
        }
        Some(Read { slabs, next })
    }

    /// After a discard, a read has the bytes fetched again, or returns the room that it lacks.
    fn prepare_read(&mut self, owner: Owner, room: Room) -> Result<(), usize> {
        let Some(needed) = self.buffers.get(owner).and_then(Buffer::refetch_room) else {
            return Ok(());
        };
        if needed > room.bytes && !room.empty {
            return Err(needed);
        }
        self.has_changed = true;
        Ok(())
    }

    /// The bytes that are held, or reserved for replies.
    pub fn memory(&self) -> usize {
        self.buffers.held().fetched + self.buffers.held().opened + self.reserved(|_| true)
    }

    /// The bytes that are held, without the reservations of long polls that may bring nothing.
    pub fn memory_in_use(&self) -> usize {
        self.buffers.held().fetched + self.buffers.held().opened + self.reserved(is_backlog)
    }

    /// See [`Fetcher::blocker`](lowmark_core::fetch::Fetcher::blocker).
    pub fn blocker(&self, now: Instant) -> Option<Owner> {
        if !self.is_short_of_memory || self.has_changed {
            return None;
        }
        let (filled_at, owner) = self.buffers.oldest()?;
        (filled_at + HELD_FOR_LONG <= now).then_some(owner)
    }

    /// Frees what was fetched for an ownership. It is fetched again when a read has room for it.
    pub fn discard(&mut self, owner: Owner) {
        let Some(position) = self.buffers.discard(owner) else { return };
        let cursor = self.cursors.get_mut(&self.owners[&owner]).expect("it has a buffer");
        // The position goes back to one that the present leader may not have checked.
        (cursor.position, cursor.is_checked) = (position, false);
        cursor.return_to_leader();
        (cursor.lag, cursor.next_batch, cursor.truncated_at) = (Lag::Unknown, None, None);
        // What ended the fetch is found again.
        cursor.ending = None;
        self.has_changed = true;
    }

    /// Panics if an invariant is broken.
    pub fn verify(&self) {
        self.buffers.verify();
    }

    /// Whether a long poll may be sent, or an announced reply be read.
    pub(super) fn is_below_limit(&self) -> bool {
        self.buffers.counted() + self.reserved(|_| true) < self.config.memory_limit
    }

    pub(super) fn backlog_limit(&self) -> usize {
        self.config.memory_limit / 4 * 3
    }

    /// The bytes that requests for a backlog may still ask for.
    pub(super) fn backlog_room(&self) -> usize {
        self.backlog_limit().saturating_sub(self.buffers.counted() + self.reserved(is_backlog))
    }

    fn reserved(&self, counts: fn(Channel) -> bool) -> usize {
        let counted = self.connections.iter().filter(|(channel, _)| counts(**channel));
        counted.map(|(_, connection)| connection.reserved).sum()
    }
}

fn is_backlog(channel: Channel) -> bool {
    matches!(channel, Channel::Backlog(_))
}
