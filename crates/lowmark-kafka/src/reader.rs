//! Reads a range of one partition, without a group.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, Fetcher, Next};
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
    owner: Owner,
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
        let fetcher = RdKafkaFetcher::new(connector, config)?;
        Ok(Self {
            fetcher,
            owner: Owner::outside_pipeline(0),
            offsets: 0..0,
            fetched: VecDeque::new(),
        })
    }

    /// Goes on with these offsets, which must be in the log.
    pub fn seek(
        &mut self,
        partition: TopicPartition,
        offsets: Range<i64>,
    ) -> Result<&mut Self, Error> {
        self.fetcher.stop(&[self.owner])?;
        self.fetched.clear();
        let (owner, from) = (self.owner, Position::at(offsets.start));
        if !offsets.is_empty() {
            self.fetcher.start(vec![Fetch {
                owner,
                partition,
                from,
                leader_epoch: NO_EPOCH,
                topic_id: None,
            }])?;
        }
        self.offsets = offsets;
        Ok(self)
    }

    fn fetch(&mut self) -> Result<(), Error> {
        let (deadline, mut last_error) = (Instant::now() + TIMEOUT, None);
        while self.fetched.is_empty() && !self.offsets.is_empty() {
            // These errors can be about the client's group, which it does not need.
            while let Some(error) = self.fetcher.poll(Instant::now()) {
                last_error = Some(error);
            }
            self.fetcher.take_readable();
            let read = self.fetcher.read(self.owner, ROOM);
            for slab in read.slabs {
                self.fetched
                    .extend(slab.attempts().filter(|it| self.offsets.contains(&it.offset())));
                self.offsets.start = self.offsets.start.max(slab.offsets().end);
            }
            match read.next {
                Next::End(end) => self.offsets.start = self.offsets.start.max(end),
                Next::Failed(error) if error.cause == Cause::Refused => return Err(error),
                Next::Failed(error) => last_error = Some(error),
                Next::Unreadable(why) => return Err(Error::new(Cause::Fatal, why)),
                Next::OutOfRange => {
                    let why = format!("offset {} is not in the log", self.offsets.start);
                    return Err(Error::new(Cause::Missing, why));
                }
                Next::Empty if self.fetched.is_empty() => {
                    std::thread::park_timeout(Duration::from_millis(100))
                }
                Next::Empty | Next::More | Next::NeedsRoom(_) => {}
            }
            if deadline <= Instant::now() {
                let silence =
                    Error::new(Cause::Transient, format!("no record came within {TIMEOUT:?}"));
                return Err(last_error.unwrap_or(silence));
            }
        }
        Ok(())
    }
}

impl Iterator for LogReader {
    type Item = Result<Attempt, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.fetch() {
            Ok(()) => self.fetched.pop_front().map(Ok),
            Err(error) => {
                self.offsets = 0..0;
                Some(Err(error))
            }
        }
    }
}
