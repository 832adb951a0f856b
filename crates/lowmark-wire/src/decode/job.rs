//! One read of one partition, which any thread can carry out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowmark_core::{Owner, Room, Slab};

use super::codec::Decoder;
use super::reader::{Reader, Stop};

/// So many fetched bytes are decoded in less time than it takes to wake another thread twice.
const SMALL: usize = 8 << 10;

/// A partition's reader, lent for one read. The fetcher counts its memory until it is back.
#[must_use = "the partition is not read again until its reader is back"]
pub struct ReadJob {
    /// No other job has it, even of a fetcher that has replaced this job's.
    pub(crate) serial: u64,
    pub(crate) owner: Owner,
    pub(crate) reader: Reader,
    pub(crate) decoder: Decoder,
    room: Room,
    most_opened: usize,
}

/// A [`ReadJob`] that has run, and is to go back to its fetcher.
#[must_use = "the partition is not read again until its reader is back"]
pub struct FinishedJob {
    /// The records that it has read.
    pub slabs: Vec<Arc<Slab>>,
    pub(crate) stop: Stop,
    pub(crate) job: ReadJob,
}

impl ReadJob {
    pub(crate) fn new(
        owner: Owner,
        reader: Reader,
        decoder: Decoder,
        room: Room,
        most_opened: usize,
    ) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        Self { serial, owner, reader, decoder, room, most_opened }
    }

    /// Whether it is quicker to run it than to hand it to another thread.
    pub fn is_small(&self) -> bool {
        self.reader.unread() <= SMALL
    }

    /// Checks, decompresses and decodes as many records as fit in its room.
    pub fn run(mut self) -> FinishedJob {
        let (slabs, stop) = self.reader.read(&mut self.decoder, self.room, self.most_opened);
        FinishedJob { slabs, stop, job: self }
    }
}

impl FinishedJob {
    /// The ownership that it has read for.
    pub fn owner(&self) -> Owner {
        self.job.owner
    }
}
