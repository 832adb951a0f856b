//! The fallback fetcher, which reads through librdkafka.

mod reader;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, Fetcher, Next, Read};
use lowmark_core::{Cause, ClientError as Error, NO_EPOCH, Owner, Position, Room, TopicPartition};
use parking_lot::Mutex;

use self::reader::Reader;
use crate::config::ConsumerConfig;
use crate::connector::Connector;
use crate::ffi::{Consumer, EventKind, List};

/// How often the fetcher looks for partitions that are not being read.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A librdkafka instance that joins no group and commits nothing, with a queue for each partition.
pub struct RdKafkaFetcher {
    readers: HashMap<Owner, Reader>,
    /// The ownerships whose queues have filled since [`Fetcher::take_readable`].
    readable: Arc<Mutex<BTreeSet<Owner>>>,
    check_at: Option<Instant>,
    thread: Thread,
    consumer: Consumer,
}

impl RdKafkaFetcher {
    /// Starts connecting. The fetcher unparks the thread that calls this.
    pub fn new(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        let mut consumer = connector.consumer(&config.for_fetcher().0)?;
        let thread = thread::current();
        consumer.on_readable(move || thread.unpark());
        let (readers, readable) = Default::default();
        Ok(Self { readers, readable, check_at: None, thread: thread::current(), consumer })
    }

    fn open_reader(&self, owner: Owner, partition: TopicPartition) -> Reader {
        let (readable, thread) = (self.readable.clone(), self.thread.clone());
        let mark_readable = move || {
            readable.lock().insert(owner);
            thread.unpark();
        };
        let mut queue = self.consumer.split_queue(&partition);
        // The callback runs only when an empty queue fills, and this one may hold old entries.
        queue.on_readable(mark_readable.clone());
        mark_readable();
        Reader::new(partition, queue)
    }

    /// A queued record keeps the whole Fetch response that it came in alive
    /// (`rd_kafka_op_new_fetch_msg` in rdkafka_op.c). So a few records for a full partition could
    /// hold gigabytes of other partitions' data. They are copied out, and the fetch stops.
    fn stop_unread(&mut self) -> Result<(), Error> {
        let unread = self.readers.values_mut().filter_map(|it| it.stays_unread().then_some(it));
        let mut unread = Vec::from_iter(unread);
        if unread.is_empty() {
            return Ok(());
        }
        // Unassigning drops what is queued, so that is taken first.
        unread.iter_mut().for_each(|reader| reader.take_queued());
        let partitions = List::without_offsets(unread.iter().map(|reader| reader.partition()));
        let result = self.consumer.incremental_unassign(&partitions);
        unread.into_iter().for_each(Reader::copy_taken);
        result
    }
}

impl Fetcher for RdKafkaFetcher {
    fn start(&mut self, fetches: Vec<Fetch>) -> Result<(), Error> {
        if fetches.is_empty() {
            return Ok(());
        }
        // A partition whose fetch was out of range has stopped, and librdkafka refuses a seek on it
        // (`rd_kafka_toppar_seek` in rdkafka_partition.c). So it is unassigned and assigned again.
        let partitions = BTreeSet::from_iter(fetches.iter().map(|fetch| &fetch.partition));
        let replaced = self.readers.iter().filter(|(_, it)| partitions.contains(it.partition()));
        self.stop(&Vec::from_iter(replaced.map(|(&owner, _)| owner)))?;

        let (mut list, mut started) = (List::new(), Vec::new());
        for Fetch { owner, partition, from, leader_epoch, .. } in fetches {
            // With the epoch of the record before a gap, librdkafka can take the gap for a
            // truncation (`rd_kafka_toppar_handle_OffsetForLeaderEpoch` in rdkafka_offset.c).
            let epoch = if leader_epoch == NO_EPOCH { from.epoch } else { leader_epoch };
            list.add(&partition, Position { epoch, ..from }, &[]);
            started.push((owner, self.open_reader(owner, partition)));
        }
        self.consumer.incremental_assign(&list)?;
        self.readers.extend(started);
        Ok(())
    }

    fn stop(&mut self, owners: &[Owner]) -> Result<(), Error> {
        let readers = Vec::from_iter(owners.iter().filter_map(|owner| self.readers.remove(owner)));
        let assigned = readers.iter().filter(|reader| reader.is_assigned());
        let list = List::without_offsets(assigned.map(Reader::partition));
        let result = match list.elements() {
            [] => Ok(()),
            _ => self.consumer.incremental_unassign(&list),
        };
        readers.into_iter().for_each(|mut reader| reader.free_queued());
        result
    }

    fn take_readable(&mut self) -> BTreeSet<Owner> {
        std::mem::take(&mut self.readable.lock())
    }

    fn read(&mut self, owner: Owner, room: Room) -> Read {
        let reader = self.readers.get_mut(&owner);
        reader.map_or(Read { slabs: Vec::new(), next: Next::Empty }, |reader| reader.read(room))
    }

    fn poll(&mut self, now: Instant) -> Option<Error> {
        if self.check_at.is_none_or(|at| at <= now) {
            self.check_at = Some(now + CHECK_INTERVAL);
            if let Err(error) = self.stop_unread() {
                return Some(Error { cause: Cause::Fatal, ..error });
            }
        }
        std::iter::from_fn(|| self.consumer.poll()).find_map(|event| match event.kind() {
            EventKind::Record => {
                Some(Error::new(Cause::Fatal, "a record bypassed its partition's queue"))
            }
            _ => event.error_to_report(),
        })
    }

    fn timeout(&self) -> Option<Instant> {
        self.check_at
    }
}
