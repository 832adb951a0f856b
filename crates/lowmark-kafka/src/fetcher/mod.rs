//! The fetcher that reads through librdkafka.

mod reader;
mod stall;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, Fetcher, Next, Read};
use lowmark_core::{Cause, ClientError as Error, Owner, Position, Room, TopicPartition};
use parking_lot::Mutex;

use self::reader::Reader;
use self::stall::StallDetector;
use crate::config::ConsumerConfig;
use crate::connector::Connector;
use crate::ffi::{Consumer, EventKind, List};

/// How often the fetcher looks for partitions that are unread or stalled.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A librdkafka instance that joins no group and commits nothing, with a queue for each partition.
pub struct RdKafkaFetcher {
    active: HashMap<Owner, ActiveFetch>,
    /// Each stopped partition's last owner and its detector, in case that owner starts again.
    stopped: HashMap<TopicPartition, (Owner, StallDetector)>,
    /// The ownerships whose queues have filled since [`Fetcher::take_readable`].
    readable: Arc<Mutex<BTreeSet<Owner>>>,
    check_at: Option<Instant>,
    thread: Thread,
    consumer: Consumer,
}

struct ActiveFetch {
    reader: Reader,
    stall: StallDetector,
    is_paused: bool,
    /// Whether it has given a record since the last check, or started since then.
    was_read: bool,
}

impl RdKafkaFetcher {
    /// Starts connecting. The fetcher unparks the thread that calls this.
    pub fn new(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        let mut consumer = connector.consumer(&config.for_fetcher().0)?;
        let thread = thread::current();
        consumer.on_readable(move || thread.unpark());
        let (active, stopped, readable) = Default::default();
        Ok(Self { active, stopped, readable, check_at: None, thread: thread::current(), consumer })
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

    /// Pauses the partitions that nobody reads, and makes those that have stalled readable.
    fn check(&mut self, now: Instant) {
        for (&owner, fetch) in &mut self.active {
            let has_queued = fetch.reader.has_queued();
            // A queued record keeps the whole Fetch response that it came in alive
            // (`rd_kafka_op_new_fetch_msg` in rdkafka_op.c). So a few records for a full partition
            // could hold gigabytes of other partitions' data. A pause frees them.
            if !std::mem::take(&mut fetch.was_read) && !fetch.is_paused && has_queued {
                let partition = fetch.reader.partition();
                tracing::debug!(target: "lowmark", %partition, "pausing an unread partition");
                self.consumer.pause(List::without_offsets([partition]));
                fetch.is_paused = true;
                fetch.reader.free_outdated();
            }
            if !fetch.is_paused && !has_queued && fetch.stall.check(now) {
                self.readable.lock().insert(owner);
                self.thread.unpark();
            }
        }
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
        let replaced =
            self.active.iter().filter(|(_, f)| partitions.contains(f.reader.partition()));
        let replaced = Vec::from_iter(replaced.map(|(&owner, _)| owner));
        self.stop(&replaced)?;

        let (mut list, mut started) = (List::new(), Vec::new());
        for Fetch { owner, partition, mut from } in fetches {
            let mut stall = StallDetector::new(from.offset);
            if let Some((last_owner, last_stall)) = self.stopped.remove(&partition) {
                if last_owner == owner || replaced.contains(&last_owner) {
                    stall = last_stall.restarted_at(from.offset);
                }
                // An ownership starts again only after its position was verified. librdkafka's own
                // check of the epoch (KIP-320, `rd_kafka_toppar_handle_OffsetForLeaderEpoch` in
                // rdkafka_offset.c) can take a gap for a truncation, and would do so each time.
                if last_owner == owner {
                    from = Position::at(from.offset);
                }
            }
            tracing::debug!(target: "lowmark", %partition, ?from, "starting a fetch");
            list.add(&partition, from, &[]);
            let reader = self.open_reader(owner, partition);
            started.push((owner, ActiveFetch { reader, stall, is_paused: false, was_read: true }));
        }
        self.consumer.incremental_assign(&list)?;
        self.active.extend(started);
        Ok(())
    }

    fn stop(&mut self, owners: &[Owner]) -> Result<(), Error> {
        let fetches = Vec::from_iter(owners.iter().filter_map(|o| self.active.remove_entry(o)));
        if fetches.is_empty() {
            return Ok(());
        }
        let list = List::without_offsets(fetches.iter().map(|(_, fetch)| fetch.reader.partition()));
        let result = self.consumer.incremental_unassign(&list);
        for (owner, ActiveFetch { reader, stall, is_paused, .. }) in fetches {
            let partition = reader.partition().clone();
            // A pause would last into the partition's next assignment.
            if is_paused {
                self.consumer.resume(List::without_offsets([&partition]));
            }
            reader.discard();
            self.stopped.insert(partition, (owner, stall));
        }
        result
    }

    fn take_readable(&mut self) -> BTreeSet<Owner> {
        std::mem::take(&mut self.readable.lock())
    }

    fn read(&mut self, owner: Owner, room: Room) -> Read {
        let Some(fetch) = self.active.get_mut(&owner).filter(|f| !f.reader.is_halted()) else {
            return Read { slabs: Vec::new(), next: Next::Empty };
        };
        let mut read = fetch.reader.read(room);
        let last_record = fetch.reader.last_offset().filter(|_| !read.slabs.is_empty());
        fetch.was_read |= last_record.is_some();
        if fetch.stall.on_read(last_record, &read.next) {
            let partition = fetch.reader.partition();
            tracing::debug!(target: "lowmark", %partition, "the fetch has stalled");
            fetch.reader.halt();
            read.next = Next::OutOfRange;
        } else if fetch.is_paused && !matches!(read.next, Next::NeedsRoom(_)) {
            let partition = fetch.reader.partition();
            tracing::debug!(target: "lowmark", %partition, "resuming the fetch");
            self.consumer.resume(List::without_offsets([partition]));
            fetch.is_paused = false;
            fetch.stall.on_resume();
        }
        read
    }

    fn poll(&mut self, now: Instant) -> Option<Error> {
        if self.check_at.is_none_or(|at| at <= now) {
            self.check_at = Some(now + CHECK_INTERVAL);
            self.check(now);
        }
        std::iter::from_fn(|| self.consumer.poll()).find_map(|event| match event.kind() {
            EventKind::Record => {
                Some(Error::new(Cause::Fatal, "a record bypassed its partition's queue"))
            }
            _ => event.error_to_report(),
        })
    }
}
