//! Reads ranges of partitions, without a group.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, Fetcher, Next, Read};
use lowmark_core::{
    Attempt, Cause, ClientError as Error, NO_EPOCH, Owner, Position, Room, TopicPartition,
};

use crate::{Connector, ConsumerConfig, RdKafkaFetcher};

/// How long it waits for the next record.
const TIMEOUT: Duration = Duration::from_secs(30);
const ROOM: Room = Room { records: 1024, bytes: 1 << 20, empty: true };

/// Iterates over records. Under `read_committed`, a range must not pass an open transaction.
/// It blocks, and must stay on the thread that made it. It never joins a group
/// or commits.
pub struct LogReader {
    fetcher: RdKafkaFetcher,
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
    /// Reads nothing until it is told to [`seek`](Self::seek).
    pub fn new(config: &ConsumerConfig) -> Result<Self, Error> {
        Self::connect(&Connector::default(), config)
    }

    /// The same, with the tokens that `connector` gets.
    pub(crate) fn connect(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        Ok(Self { fetcher: RdKafkaFetcher::new(connector, config)?, ranges: Vec::new() })
    }

    /// Goes on with these offsets, which must be in the log.
    pub fn seek(
        &mut self,
        partition: TopicPartition,
        offsets: Range<i64>,
    ) -> Result<&mut Self, Error> {
        self.start([(partition, offsets)])?;
        Ok(self)
    }

    /// The first record of each range that has one. The ranges are fetched side by side, which takes a
    /// Fetch reply's memory for each.
    pub fn first_records(
        &mut self,
        ranges: impl IntoIterator<Item = (TopicPartition, Range<i64>)>,
    ) -> Result<Vec<Attempt>, Error> {
        self.start(ranges)?;
        self.fetch().map_err(|(partition, error)| error.context(partition))?;
        Ok(self.ranges.iter_mut().filter_map(|range| range.fetched.pop_front()).collect())
    }

    fn start(
        &mut self,
        ranges: impl IntoIterator<Item = (TopicPartition, Range<i64>)>,
    ) -> Result<(), Error> {
        self.fetcher.stop(&Vec::from_iter(self.ranges.drain(..).map(|range| range.owner)))?;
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
        self.fetcher.start(fetches.collect())
    }

    /// Waits until each range has a record, or has none left.
    fn fetch(&mut self) -> Result<(), (TopicPartition, Error)> {
        let (deadline, mut last_error) = (Instant::now() + TIMEOUT, None);
        while let Some(waiting) = self.ranges.iter().find(|range| range.waits()) {
            if deadline <= Instant::now() {
                let silence =
                    Error::new(Cause::Transient, format!("no record came within {TIMEOUT:?}"));
                return Err((waiting.partition.clone(), last_error.unwrap_or(silence)));
            }
            // These errors can be about the client's group, which it does not need.
            while let Some(error) = self.fetcher.poll(Instant::now()) {
                last_error = Some(error);
            }
            self.fetcher.take_readable();
            let mut is_idle = true;
            for range in self.ranges.iter_mut().filter(|range| range.waits()) {
                let read = self.fetcher.read(range.owner, ROOM);
                is_idle &= read.next == Next::Empty && read.slabs.is_empty();
                let passing = range.take(read).map_err(|error| (range.partition.clone(), error))?;
                last_error = passing.or(last_error);
            }
            if is_idle {
                std::thread::park_timeout(Duration::from_millis(100));
            }
        }
        Ok(())
    }
}

impl RangeReader {
    fn waits(&self) -> bool {
        self.fetched.is_empty() && !self.offsets.is_empty()
    }

    /// Returns an error that may pass, if the read had one.
    fn take(&mut self, read: Read) -> Result<Option<Error>, Error> {
        for slab in read.slabs {
            self.fetched
                .extend(Attempt::all(&slab).filter(|it| self.offsets.contains(&it.offset())));
            self.offsets.start = self.offsets.start.max(slab.offsets().end);
        }
        match read.next {
            Next::End(end) => self.offsets.start = self.offsets.start.max(end),
            Next::Failed(error) if error.cause == Cause::Refused => return Err(error),
            Next::Failed(error) => return Ok(Some(error)),
            Next::Unreadable(why) => return Err(Error::new(Cause::Fatal, why)),
            Next::OutOfRange => {
                let why = format!("offset {} is not in the log", self.offsets.start);
                return Err(Error::new(Cause::Missing, why));
            }
            Next::Empty | Next::More | Next::NeedsRoom(_) => {}
        }
        Ok(None)
    }
}

impl Iterator for LogReader {
    type Item = Result<Attempt, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Err((_, error)) = self.fetch() {
            self.ranges.iter_mut().for_each(|range| range.offsets = 0..0);
            return Some(Err(error));
        }
        self.ranges.first_mut()?.fetched.pop_front().map(Ok)
    }
}
