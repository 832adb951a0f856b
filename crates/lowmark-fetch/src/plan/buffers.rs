//! The fetcher's memory, and the reads that free it.
//!
//! Requests for a backlog may fill three quarters of the limit, so that the partitions which have
//! caught up can always be polled. One reply and one opened batch may exceed the limit, because a
//! batch cannot be read in parts.

use std::time::{Duration, Instant};

use lowmark_core::fetch::{Next, Read};
use lowmark_core::{Owner, Room};

use super::{Channel, Connection, Lag, Planner};
use crate::decode::{Reader, Stop};

/// Bytes are thrown away only if they have been held for this long.
pub(super) const HELD_FOR_LONG: Duration = Duration::from_millis(500);

/// The sums over all readers.
#[derive(Default)]
pub(super) struct Held {
    fetched: usize,
    opened: usize,
}

impl Held {
    pub(super) fn change<T>(
        &mut self,
        reader: &mut Reader,
        change: impl FnOnce(&mut Reader) -> T,
    ) -> T {
        self.fetched -= reader.memory();
        self.opened -= reader.opened_memory();
        let result = change(reader);
        self.fetched += reader.memory();
        self.opened += reader.opened_memory();
        result
    }
}

impl Planner {
    /// Takes as many records as fit in `room`.
    pub fn read(&mut self, owner: Owner, room: Room) -> Read {
        let nothing = |next| Read { slabs: Vec::new(), next };
        let opened_limit = self.opened_limit();
        let cursor = self.owners.get(&owner).and_then(|partition| self.cursors.get_mut(partition));
        let Some(cursor) = cursor.filter(|cursor| !cursor.is_halted) else {
            return nothing(Next::Empty);
        };
        if let Some(needed) = cursor.refetch_room.filter(|&n| n > room.bytes && !room.empty) {
            return nothing(Next::NeedsRoom(needed));
        }
        self.serial += 1;
        cursor.last_read = self.serial;
        let before = (self.held.fetched, self.held.opened, cursor.reader.unread());
        let may_open = self.held.opened - cursor.reader.opened_memory() <= opened_limit;
        let decoder = &mut self.decoder;
        let (slabs, stop) =
            self.held.change(&mut cursor.reader, |it| it.read(decoder, room, may_open));
        // A plan visits every partition, so a read asks for one only if a request could follow.
        let is_idle = |channel| self.connections.get(&channel).is_some_and(Connection::is_idle);
        let is_due = cursor.in_flight.is_none()
            && (cursor.reader.unread()..before.2).contains(&self.wanted_bytes)
            && cursor.broker().is_some_and(|broker| {
                is_idle(Channel::Backlog(broker))
                    || cursor.lag == Lag::CaughtUp && is_idle(Channel::LongPoll(broker))
            });
        self.read_quickly = self.read_quickly.saturating_add(before.0 - self.held.fetched);
        let has_freed = self.held.fetched < before.0 || self.held.opened < before.1;
        self.has_changed |=
            cursor.refetch_room.take().is_some() || is_due || has_freed && self.waits_for_memory;

        let next = match stop {
            Stop::Full => Next::More,
            Stop::NeedsRoom(bytes) => Next::NeedsRoom(bytes),
            Stop::NeedsOpening => {
                self.close_a_batch();
                return Read { slabs, next: Next::More };
            }
            Stop::Unreadable(why) => Next::Unreadable(why),
            Stop::Drained => {
                let gap = cursor.reader.take_gap().map(Next::End);
                gap.or_else(|| cursor.ending.clone()).unwrap_or(Next::Empty)
            }
        };
        if matches!(next, Next::OutOfRange | Next::Unreadable(_)) {
            (cursor.ending, cursor.is_halted, cursor.in_flight) = (Some(next.clone()), true, None);
            self.held.change(&mut cursor.reader, Reader::clear);
            self.has_changed = true;
        }
        Read { slabs, next }
    }

    /// The bytes that are held, or reserved for replies.
    pub fn memory(&self) -> usize {
        self.held.fetched + self.held.opened + self.reserved(|_| true)
    }

    /// The bytes that are held, without the reservations of long polls that may bring nothing.
    pub fn memory_in_use(&self) -> usize {
        self.held.fetched + self.held.opened + self.reserved(is_backlog)
    }

    /// See [`Fetcher::blocker`](lowmark_core::fetch::Fetcher::blocker).
    pub fn blocker(&self, now: Instant) -> Option<Owner> {
        if !self.is_short_of_memory || self.has_changed {
            return None;
        }
        let holders = self.cursors.values().filter_map(|it| Some((it.held_since()?, it.owner)));
        let (filled_at, owner) = holders.min()?;
        (filled_at + HELD_FOR_LONG <= now).then_some(owner)
    }

    /// Frees what was fetched for an ownership. It is fetched again when a read has room for it.
    pub fn discard(&mut self, owner: Owner) {
        let cursor = self.owners.get(&owner).and_then(|partition| self.cursors.get_mut(partition));
        let Some(cursor) = cursor.filter(|cursor| cursor.reader.memory() > 0) else { return };
        let (partition, bytes) = (cursor.partition(), cursor.reader.unread());
        tracing::debug!(target: "lowmark", %partition, bytes, "dropping fetched bytes for others");
        self.held.change(&mut cursor.reader, Reader::clear);
        cursor.refetch_room = Some(bytes.min(self.config.refetch_room));
        // The position goes back to one that the present leader may not have checked.
        (cursor.position, cursor.is_checked) = (cursor.reader.position(), false);
        cursor.return_to_leader();
        (cursor.lag, cursor.next_batch, cursor.truncated_at) = (Lag::Unknown, None, None);
        // What ended the fetch is found again.
        cursor.ending = None;
        self.has_changed = true;
    }

    /// Whether a long poll may be sent, or an announced reply be read.
    pub(super) fn is_below_limit(&self) -> bool {
        self.buffered() + self.reserved(|_| true) < self.config.memory_limit
    }

    pub(super) fn backlog_limit(&self) -> usize {
        self.config.memory_limit / 4 * 3
    }

    /// The bytes that requests for a backlog may still ask for.
    pub(super) fn backlog_room(&self) -> usize {
        self.backlog_limit().saturating_sub(self.buffered() + self.reserved(is_backlog))
    }

    /// A large opened batch does not count in full, or it would stop all fetching.
    fn buffered(&self) -> usize {
        self.held.fetched + self.held.opened.min(self.opened_limit())
    }

    fn opened_limit(&self) -> usize {
        self.config.memory_limit / 4
    }

    fn reserved(&self, counts: fn(Channel) -> bool) -> usize {
        let counted = self.connections.iter().filter(|(channel, _)| counts(**channel));
        counted.map(|(_, connection)| connection.reserved).sum()
    }

    /// Frees the opened batch that was read longest ago. Its compressed bytes stay.
    fn close_a_batch(&mut self) {
        let opened = self.cursors.values_mut().filter(|cursor| cursor.reader.opened_memory() > 0);
        if let Some(cursor) = opened.min_by_key(|cursor| cursor.last_read) {
            self.held.change(&mut cursor.reader, Reader::close_batch);
        }
    }
}

fn is_backlog(channel: Channel) -> bool {
    matches!(channel, Channel::Backlog(_))
}
