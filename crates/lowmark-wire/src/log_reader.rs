//! Reads ranges of partitions, without a group.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, Next, Read};
use lowmark_core::{
    Attempt, Cause, ClientError as Error, NO_EPOCH, Owner, Position, Room, TopicPartition,
};

use crate::config::LEAST_MEMORY;
use crate::{FetchConfig, Fetcher, TokenHandle};

/// How long it waits for the next record.
const TIMEOUT: Duration = Duration::from_secs(30);
const ROOM: Room = Room { records: 1024, bytes: 1 << 20, empty: true };

/// Iterates over records. Under `read_committed`, a range must not pass an open transaction.
/// It blocks, and must stay on the thread that made it.
pub struct LogReader {
    fetcher: Fetcher,
    ranges: Vec<RangeReader>,
}

struct RangeReader {
    owner: Owner,
    partition: TopicPartition,
    /// The offsets that are still to be fetched.
    offsets: Range<i64>,
    fetched: VecDeque<Attempt>,
}

impl LogReader {
    /// The bytes that it may hold.
    pub const MEMORY: usize = LEAST_MEMORY;

    /// Reads nothing until it is told to [`seek`](Self::seek).
    pub fn new(config: &FetchConfig, token: TokenHandle) -> Self {
        Self {
            fetcher: Fetcher::new(Arc::new(config.with_least_memory()), token),
            ranges: Vec::new(),
        }
    }

    /// Goes on with these offsets, which must be in the log.
    pub fn seek(&mut self, partition: TopicPartition, offsets: Range<i64>) -> &mut Self {
        self.start([(partition, offsets)]);
        self
    }

    /// The first record of each range that has one. The ranges are fetched side by side.
    pub fn first_records(
        &mut self,
        ranges: impl IntoIterator<Item = (TopicPartition, Range<i64>)>,
    ) -> Result<Vec<Attempt>, Error> {
        self.start(ranges);
        self.fetch(true).map_err(|(partition, error)| error.context(partition))?;
        Ok(self.ranges.iter_mut().filter_map(|range| range.fetched.pop_front()).collect())
    }

    fn start(&mut self, ranges: impl IntoIterator<Item = (TopicPartition, Range<i64>)>) {
        self.ranges.drain(..).for_each(|range| self.fetcher.planner().stop(range.owner));
        let ranges = ranges.into_iter().filter(|(_, offsets)| !offsets.is_empty());
        self.ranges.extend((0..).zip(ranges).map(|(number, (partition, offsets))| RangeReader {
            owner: Owner::outside_pipeline(number),
            partition,
            offsets,
            fetched: VecDeque::new(),
        }));
        let fetches = self.ranges.iter().map(|range| Fetch {
            owner: range.owner,
            partition: range.partition.clone(),
            from: Position::at(range.offsets.start),
            leader_epoch: NO_EPOCH,
            topic_id: None,
        });
        fetches.for_each(|fetch| self.fetcher.planner().start(fetch));
    }

    /// Waits until each range has a record, or has none left. With `only_first`, a range that has one
    /// ends there, so that its memory goes to the others.
    fn fetch(&mut self, only_first: bool) -> Result<(), (TopicPartition, Error)> {
        let deadline = Instant::now() + TIMEOUT;
        while let Some(waiting) = self.ranges.iter().find(|range| range.waits()) {
            self.fetcher.poll(Instant::now());
            let planner = self.fetcher.planner();
            if deadline <= Instant::now() {
                let silence = format!("no record came within {TIMEOUT:?}");
                let why = planner.problem().map_or(silence, String::from);
                return Err((waiting.partition.clone(), Error::new(Cause::Transient, why)));
            }
            planner.take_readable();
            let mut is_idle = true;
            for range in self.ranges.iter_mut().filter(|range| range.waits()) {
                if let Some(why) = planner.cursor(&range.partition).refusal() {
                    return Err((range.partition.clone(), Error::new(Cause::Refused, why)));
                }
                let read = planner.read(range.owner, ROOM);
                is_idle &= read.next == Next::Empty && read.slabs.is_empty();
                range.take(read).map_err(|error| (range.partition.clone(), error))?;
                if only_first && !range.waits() {
                    range.offsets = 0..0;
                    range.fetched.truncate(1);
                    planner.stop(range.owner);
                }
            }
            if is_idle {
                let wake_at = planner.timeout().map_or(deadline, |at| at.min(deadline));
                thread::park_timeout(wake_at.saturating_duration_since(Instant::now()));
            }
        }
        Ok(())
    }
}

impl RangeReader {
    fn waits(&self) -> bool {
        self.fetched.is_empty() && !self.offsets.is_empty()
    }

    fn take(&mut self, read: Read) -> Result<(), Error> {
        for slab in read.slabs {
            self.fetched
                .extend(Attempt::all(&slab).filter(|it| self.offsets.contains(&it.offset())));
            self.offsets.start = self.offsets.start.max(slab.offsets().end);
        }
        match read.next {
            Next::End(end) => self.offsets.start = self.offsets.start.max(end),
            Next::Unreadable(why) => return Err(Error::new(Cause::Fatal, why)),
            Next::OutOfRange => {
                let why = format!("offset {} is not in the log", self.offsets.start);
                return Err(Error::new(Cause::Missing, why));
            }
            Next::Empty | Next::More | Next::NeedsRoom(_) => {}
        }
        Ok(())
    }
}

impl Iterator for LogReader {
    type Item = Result<Attempt, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Err((_, error)) = self.fetch(false) {
            self.ranges.iter_mut().for_each(|range| range.offsets = 0..0);
            return Some(Err(error));
        }
        self.ranges.first_mut()?.fetched.pop_front().map(Ok)
    }
}
