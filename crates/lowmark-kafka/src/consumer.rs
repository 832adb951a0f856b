//! The group client: subscription, rebalances, reading and commits. One thread owns it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use lowmark_core::{CommitError, Fetch, Owner, Position, Room, TopicPartition};
use parking_lot::Mutex;
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use crate::error::{check, check_owned, describe};
use crate::ffi::{Client, Element, Event, List, Queue, Role, text};
use crate::pending::{Pending, Question};
use crate::reader::Reader;
use crate::unconfirmed::Unconfirmed;
use crate::{Cause, Connector, ConsumerConfig, Error, Next, Read};

/// What the group's queue reports.
#[derive(Debug)]
pub enum GroupEvent {
    /// Answer with [`Consumer::assign`].
    Assigned(Vec<TopicPartition>),
    /// Answer with [`Consumer::unassign`].
    Revoked {
        /// The partitions.
        partitions: Vec<TopicPartition>,
        /// Whether another member may have them already.
        lost: bool,
    },
    /// The result of [`Consumer::commit`].
    Committed(Result<(), CommitError>),
    /// The client has a problem.
    Error(Error),
}

/// A consumer whose partitions each have a queue. It unparks the thread that made it whenever a
/// queue stops being empty.
pub struct Consumer {
    readers: HashMap<Owner, Reader>,
    /// The ownerships whose queues have filled since [`take_readable`](Self::take_readable).
    readable: Arc<Mutex<BTreeSet<Owner>>>,
    pending: Pending,
    /// Under the eager protocol, the generation of the last assignment.
    generation: Option<i32>,
    unconfirmed: Option<Unconfirmed>,
    subscribed: bool,
    consumer_protocol: bool,
    longest_metadata: usize,
    thread: Thread,
    queue: Queue,
    pub(crate) client: Arc<Client>,
}

impl Consumer {
    /// Starts connecting.
    pub fn new(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        let client = connector.connect(Role::Consumer, &config.0)?;
        let thread = thread::current();
        Ok(Self {
            readers: HashMap::new(),
            readable: Arc::default(),
            pending: Pending::default(),
            generation: None,
            unconfirmed: None,
            subscribed: false,
            consumer_protocol: config.0.has_consumer_protocol(),
            longest_metadata: 0,
            thread: thread.clone(),
            queue: Queue::group(&client).notify(move || thread.unpark()),
            client,
        })
    }

    /// Joins the group. A topic that starts with `^` is a pattern.
    pub fn subscribe(&mut self, topics: &[String]) -> Result<(), Error> {
        let topics: Vec<_> = topics.iter().map(|topic| TopicPartition::new(topic, -1)).collect();
        self.subscribed = true;
        // SAFETY: the instance and the list are live.
        check(unsafe { sys::rd_kafka_subscribe(self.client.ptr(), List::naming(&topics).ptr()) })
    }

    /// Leaves the group and joins it again, which makes it rebalance. The client sends no heartbeat
    /// until the revoke is answered.
    pub fn rejoin(&mut self, topics: &[String]) -> Result<(), Error> {
        // SAFETY: the instance is live.
        check(unsafe { sys::rd_kafka_unsubscribe(self.client.ptr()) })?;
        self.subscribe(topics)
    }

    /// Whether a group that speaks `group.protocol=consumer` has taken this member in.
    pub fn has_member_epoch(&self) -> bool {
        self.consumer_protocol && self.membership().is_some_and(|(_, epoch)| epoch > 0)
    }

    /// The member's id, while the client believes that it has a session.
    pub fn member_id(&self) -> Option<String> {
        self.membership().map(|(id, _)| id).filter(|id| !id.is_empty())
    }

    fn membership(&self) -> Option<(String, i32)> {
        // SAFETY: the instance is live. The answer is null or ours, and owns the id.
        unsafe {
            let group = sys::rd_kafka_consumer_group_metadata(self.client.ptr());
            (!group.is_null()).then(|| {
                let id = text(sys::rd_kafka_consumer_group_metadata_member_id(group));
                let epoch = sys::rd_kafka_consumer_group_metadata_generation_id(group);
                sys::rd_kafka_consumer_group_metadata_destroy(group);
                (id, epoch)
            })
        }
    }

    /// Whether the client has had a fatal error.
    pub fn is_dead(&self) -> bool {
        self.client.fatal_error().is_some()
    }

    /// The next event, without waiting. Calling this keeps the membership alive.
    pub fn poll(&mut self) -> Option<GroupEvent> {
        loop {
            if let Some(event) = self.pending.next_event() {
                return Some(event);
            }
            let event = self.queue.poll(Duration::ZERO)?;
            return Some(match event.kind() {
                sys::RD_KAFKA_EVENT_REBALANCE => {
                    let partitions = event.partitions().iter().map(Element::partition).collect();
                    let is_assignment = event.code() == Code::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
                    drop(event);
                    if is_assignment {
                        self.assigned(partitions)
                    } else {
                        self.revoked(partitions)
                    }
                    continue;
                }
                sys::RD_KAFKA_EVENT_OFFSET_COMMIT => {
                    GroupEvent::Committed(self.commit_result(&event))
                }
                sys::RD_KAFKA_EVENT_FETCH => GroupEvent::Error(Error::new(
                    Cause::Fatal,
                    "a record bypassed its partition's queue",
                )),
                // It follows each broker's own error, which says more.
                _ if event.code() == Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN => continue,
                _ => match event.check() {
                    Ok(()) => continue,
                    Err(error) => GroupEvent::Error(error),
                },
            });
        }
    }

    /// Answers an assignment, or takes fixed partitions.
    pub fn assign(&mut self, fetches: &[Fetch]) -> Result<(), Error> {
        self.unconfirmed.iter_mut().for_each(|assignment| assignment.answered(Instant::now()));
        if self.answer_is_moot() { Ok(()) } else { self.add(fetches) }
    }

    /// Answers a revoke.
    pub fn unassign(&mut self, partitions: &[TopicPartition]) -> Result<(), Error> {
        if self.answer_is_moot() {
            self.forget(partitions);
            return Ok(());
        }
        self.remove(partitions)
    }

    /// Whether a rebalance waits for its answer.
    pub fn is_rebalancing(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Moves partitions to new positions. After an out-of-range fetch the client refuses a seek,
    /// so this assigns them again; under the eager protocol, all of them.
    pub fn refetch(&mut self, mut fetches: Vec<Fetch>) -> Result<(), Error> {
        for fetch in fetches.iter_mut().filter(|fetch| fetch.moved) {
            // It was just verified. The client's own check can fail on a gap, again and again.
            fetch.from = fetch.from.map(|(owner, from)| (owner, Position::at(from.offset)));
        }
        if self.is_incremental() {
            fetches.retain(|fetch| fetch.moved);
        }
        self.remove(&fetches.iter().map(|fetch| fetch.partition.clone()).collect::<Vec<_>>())?;
        self.add(&fetches)
    }

    /// The ownerships that may have something to read.
    pub fn take_readable(&mut self) -> BTreeSet<Owner> {
        std::mem::take(&mut self.readable.lock())
    }

    /// Reads as much as there is room for, without waiting. Returns the ownership's partition too.
    pub fn read(&mut self, owner: Owner, room: Room) -> Option<(TopicPartition, Read)> {
        let reader = self.readers.get_mut(&owner)?;
        let read = reader.read(room);
        if !matches!(read.next, Next::Room(_)) {
            unshelve(&self.client, reader);
        }
        (read.next != Next::Empty || !read.slabs.is_empty())
            .then(|| (reader.partition.clone(), read))
    }

    /// Stops fetching the partitions that were not read since the last call, and frees their
    /// queues, until they are read again. Each queued record pins the whole response that it came
    /// in, so a trickle into a full partition could otherwise hold gigabytes of the others' data.
    pub fn shelve_unread(&mut self) {
        for reader in self.readers.values_mut() {
            if reader.is_neglected() {
                let list = List::naming([&reader.partition]);
                // SAFETY: the instance and the list are live. It fails only for a partition that
                // the client does not know, and so does not fetch.
                unsafe { sys::rd_kafka_pause_partitions(self.client.ptr(), list.ptr()) };
                reader.shelve();
            }
        }
    }

    /// Reads no more of an ownership until it is fetched again.
    pub fn halt(&mut self, owner: Owner) {
        self.readers.entry(owner).and_modify(Reader::halt);
    }

    /// Sends a commit. Unless this fails, its result comes from [`poll`](Self::poll).
    pub fn commit<'a>(
        &mut self,
        commits: impl IntoIterator<Item = (&'a TopicPartition, Position, String)>,
    ) -> Result<(), CommitError> {
        // The client would send it all the same, which can be fatal to a static member.
        if self.is_lost() {
            return Err(CommitError::Evicted("the partitions were lost".to_owned()));
        }
        let mut list = List::new();
        self.longest_metadata = 0;
        for (partition, position, metadata) in commits {
            self.longest_metadata = self.longest_metadata.max(metadata.len());
            list.add(partition, position, metadata.as_bytes());
        }
        // SAFETY: the instance, list and queue are live, and the list is copied.
        check(unsafe {
            let (client, queue) = (self.client.ptr(), self.queue.ptr());
            sys::rd_kafka_commit_queue(client, list.ptr(), queue, None, std::ptr::null_mut())
        })
        .map_err(|error| CommitError::Other(error.message))
    }

    /// Leaves the group, waiting no longer than the deadline. Returns whether it has left.
    pub fn close(mut self, deadline: Instant) -> bool {
        self.readers.clear();
        // SAFETY: the instance and the queue are live, and the error is ours.
        let closing = unsafe {
            check_owned(sys::rd_kafka_consumer_close_queue(self.client.ptr(), self.queue.ptr()))
        };
        while closing.is_ok() && Instant::now() < deadline {
            while self.poll().is_some() {}
            // A failed answer leaves nothing to do but wait for the deadline.
            while let Some(Question { revoked, moot }) = self.pending.answer() {
                let _ = match revoked {
                    _ if moot => Ok(()),
                    Some(revoked) => self.remove(&revoked),
                    None => self.add(&[]),
                };
            }
            // SAFETY: the instance is live.
            if unsafe { sys::rd_kafka_consumer_closed(self.client.ptr()) } != 0 {
                return true;
            }
            thread::park_timeout(Duration::from_millis(10));
        }
        false
    }

    fn assigned(&mut self, partitions: Vec<TopicPartition>) {
        let (is_eager, epoch) = (!self.is_incremental(), self.membership().map(|(_, epoch)| epoch));
        self.generation = epoch.filter(|_| is_eager);
        self.unconfirmed = epoch
            .filter(|_| self.consumer_protocol)
            .map(|epoch| Unconfirmed::new(partitions.clone(), epoch));
        self.pending.assigned(partitions, is_eager);
    }

    fn revoked(&mut self, partitions: Vec<TopicPartition>) {
        let given_away = self.unconfirmed.take().is_some_and(|assignment| {
            self.membership().is_some_and(|(_, epoch)| {
                assignment.was_given_away(&partitions, epoch, Instant::now())
            })
        });
        self.pending.revoked(partitions, given_away || self.is_lost());
    }

    fn answer_is_moot(&mut self) -> bool {
        self.pending.answer().is_some_and(|question| question.moot)
    }

    fn add(&mut self, fetches: &[Fetch]) -> Result<(), Error> {
        let mut list = List::new();
        for Fetch { partition, from, .. } in fetches {
            let queue = Queue::split(&self.client, partition);
            let Some((owner, position)) = *from else {
                // The answer must name the partition; nothing reads its queue.
                list.add(partition, Position::at(sys::RD_KAFKA_OFFSET_END.into()), &[]);
                continue;
            };
            list.add(partition, position, &[]);
            let (readable, thread) = (self.readable.clone(), self.thread.clone());
            let ring = move || {
                readable.lock().insert(owner);
                thread.unpark();
            };
            let queue = queue.notify(ring.clone());
            self.readers.insert(owner, Reader::new(partition.clone(), queue));
            // A queue that is not empty to begin with would never ring.
            ring();
        }
        let incremental = self.is_incremental();
        // SAFETY: the instance and the list are live, and the error is ours.
        unsafe {
            if incremental {
                check_owned(sys::rd_kafka_incremental_assign(self.client.ptr(), list.ptr()))
            } else {
                check(sys::rd_kafka_assign(self.client.ptr(), list.ptr()))
            }
        }
    }

    fn remove(&mut self, partitions: &[TopicPartition]) -> Result<(), Error> {
        let (incremental, list) = (self.is_incremental(), List::naming(partitions));
        // SAFETY: the instance and the list are live, and the error is ours.
        let result = unsafe {
            if incremental {
                check_owned(sys::rd_kafka_incremental_unassign(self.client.ptr(), list.ptr()))
            } else {
                check(sys::rd_kafka_assign(self.client.ptr(), std::ptr::null()))
            }
        };
        self.forget(partitions);
        result
    }

    fn forget(&mut self, partitions: &[TopicPartition]) {
        let partitions: BTreeSet<_> = partitions.iter().collect();
        let removed = self.readers.extract_if(|_, reader| partitions.contains(&reader.partition));
        for (_, mut reader) in removed {
            // The pause would outlast the assignment.
            unshelve(&self.client, &mut reader);
            reader.discard();
        }
    }

    fn is_incremental(&self) -> bool {
        // SAFETY: the instance is live, and the name is static, or null while it terminates.
        !self.subscribed
            || unsafe {
                let protocol = sys::rd_kafka_rebalance_protocol(self.client.ptr());
                !protocol.is_null() && text(protocol) == "COOPERATIVE"
            }
    }

    /// An eager assignment ends with its generation. The client can join the next one without a
    /// revoke, and the broker would then take its commits for partitions that others have.
    fn is_lost(&self) -> bool {
        // SAFETY: the instance is live.
        let is_reported = unsafe { sys::rd_kafka_assignment_lost(self.client.ptr()) != 0 };
        let has_ended = |then| self.membership().is_some_and(|(_, now)| now != then);
        is_reported || self.generation.is_some_and(has_ended)
    }

    fn commit_result(&self, event: &Event<'_>) -> Result<(), CommitError> {
        let mut codes = event.partitions().iter().map(Element::code).chain([event.code()]);
        let Some(code) = codes.find(|&code| code != Code::RD_KAFKA_RESP_ERR_NO_ERROR) else {
            return Ok(());
        };
        Err(match code {
            Code::RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE => {
                CommitError::TooLarge(self.longest_metadata)
            }
            Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID if !self.subscribed => CommitError::Other(
                "the group has subscribed members, so it takes no commit for fixed partitions"
                    .into(),
            ),
            Code::RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID
            | Code::RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID
            | Code::RD_KAFKA_RESP_ERR_FENCED_MEMBER_EPOCH
            | Code::RD_KAFKA_RESP_ERR__ASSIGNMENT_LOST => CommitError::Evicted(describe(code)),
            _ => CommitError::Other(describe(code)),
        })
    }
}

fn unshelve(client: &Client, reader: &mut Reader) {
    if std::mem::take(&mut reader.shelved) {
        let list = List::naming([&reader.partition]);
        // SAFETY: the instance and the list are live. It fails only where the pause did.
        unsafe { sys::rd_kafka_resume_partitions(client.ptr(), list.ptr()) };
    }
}
