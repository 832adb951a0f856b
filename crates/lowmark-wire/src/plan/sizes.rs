//! How many bytes each request, and each partition in it, asks for.
//!
//! Requests for a backlog may fill three quarters of the memory limit, so that the partitions which
//! have caught up can always be polled.

use std::sync::Arc;

use foldhash::HashMap;

use super::cursor::{Cursor, Lag};
use super::messages::FetchRequest;
use crate::config::FetchConfig;

/// The partitions with a backlog share this many bytes of prefetch, or twice the largest fetch
/// size that is set, if the memory limit allows.
const PREFETCH: usize = 32 << 20;
/// A broker's cost for each partition in a request makes smaller reads slow.
const LEAST_PARTITION_BYTES: usize = 64 << 10;
/// Reads of this size are quicker still. With slow handlers they would leave many partitions
/// without memory, so they are for when all that is fetched is read at once.
const QUICK_PARTITION_BYTES: usize = 256 << 10;
/// The range of a long poll's size. A partition that has more goes on the other connection.
const LEAST_POLL_BYTES: usize = 16 << 10;
const MOST_POLL_BYTES: usize = 1 << 20;

pub(super) struct Sizes {
    config: Arc<FetchConfig>,
    /// The largest batch in each topic's last reply. It stands in for a partition's own at first.
    typical_batches: HashMap<String, usize>,
    wanted_bytes: usize,
    /// The bytes that have been read since some partition last held its bytes for long.
    read_quickly: usize,
}

impl Sizes {
    pub(super) fn new(config: Arc<FetchConfig>) -> Self {
        Self { config, typical_batches: HashMap::default(), wanted_bytes: 0, read_quickly: 0 }
    }

    /// How many bytes a partition with a backlog asks for, when it has no more than that left.
    pub(super) fn wanted_bytes(&self) -> usize {
        self.wanted_bytes
    }

    pub(super) fn update(&mut self, with_backlog: usize, has_held_for_long: bool) {
        // A partition is fetched when it is down to the wanted bytes, so it holds up to twice that.
        let largest = self.config.max_partition_bytes.max(self.config.max_request_bytes);
        let share = PREFETCH.max(2 * largest).min(self.backlog_limit()) / 2 / with_backlog.max(1);
        self.wanted_bytes = share.max(LEAST_PARTITION_BYTES).min(self.config.max_partition_bytes);
        if has_held_for_long {
            self.read_quickly = 0;
        }
    }

    pub(super) fn note_read(&mut self, bytes: usize) {
        self.read_quickly = self.read_quickly.saturating_add(bytes);
    }

    pub(super) fn note_batch(&mut self, topic: &str, size: usize) {
        match self.typical_batches.get_mut(topic) {
            Some(typical) => *typical = size,
            None => _ = self.typical_batches.insert(topic.into(), size),
        }
    }

    pub(super) fn keep_topics(&mut self, sorted: &[&str]) {
        self.typical_batches.retain(|topic, _| sorted.binary_search(&&**topic).is_ok());
    }

    pub(super) fn long_poll<'a>(
        &self,
        cursors: impl Iterator<Item = &'a Cursor>,
        brokers: usize,
    ) -> FetchRequest {
        let share = self.config.memory_limit / 4 / brokers;
        let reserved =
            share.clamp(LEAST_POLL_BYTES, MOST_POLL_BYTES).min(self.most_request_bytes());
        // A broker waits for no more than it may send. A reply above the reservation waits for memory.
        let max_bytes = reserved.max(self.config.min_bytes);
        let each = max_bytes.min(self.config.max_partition_bytes);
        FetchRequest {
            max_wait: self.config.max_wait,
            min_bytes: self.config.min_bytes,
            max_bytes,
            reserved,
            partitions: cursors.map(|cursor| cursor.request(each)).collect(),
            ..FetchRequest::default()
        }
    }

    /// A request for as many of these partitions as fit, when backlogs hold `used` bytes.
    pub(super) fn backlog<'a>(
        &self,
        cursors: impl Iterator<Item = &'a Cursor>,
        brokers: usize,
        used: usize,
    ) -> FetchRequest {
        let room = self.backlog_limit().saturating_sub(used);
        let most = (self.backlog_limit() / brokers.max(2)).min(self.most_request_bytes());
        let is_quick = self.read_quickly > self.backlog_limit();
        let least = if is_quick { QUICK_PARTITION_BYTES } else { 0 };
        let wanted = self.wanted_bytes.max(least).min(self.config.max_partition_bytes);
        let mut request = FetchRequest { min_bytes: 1, session_epoch: -1, ..Default::default() };
        for cursor in cursors {
            let typical = self.typical_batches.get(cursor.partition().topic()).copied();
            let bytes = match cursor.lag() {
                Lag::CaughtUp => LEAST_POLL_BYTES.min(self.wanted_bytes),
                Lag::Behind | Lag::Unknown => cursor.bytes_to_ask(wanted, typical.unwrap_or(0)),
            };
            // The first partition gets a batch of any size, whatever it asks for (KIP-74).
            let bytes = bytes.min(most);
            if request.max_bytes + bytes > most.min(room) {
                break;
            }
            request.max_bytes += bytes;
            request.partitions.push(cursor.request(bytes));
            // The broker answers at once if it has the records. A read from tiered storage needs
            // the wait, on Kafka 3.6 and 3.7 (KIP-1018).
            if cursor.lag() == Lag::Behind {
                request.max_wait = self.config.max_wait;
            }
        }
        request.reserved = request.max_bytes;
        request
    }

    pub(super) fn verify(&self) {
        assert!(self.wanted_bytes <= self.config.max_partition_bytes);
    }

    fn backlog_limit(&self) -> usize {
        self.config.memory_limit / 4 * 3
    }

    fn most_request_bytes(&self) -> usize {
        self.config.max_request_bytes.min(self.config.client.max_reply_bytes / 2).max(1)
    }
}
