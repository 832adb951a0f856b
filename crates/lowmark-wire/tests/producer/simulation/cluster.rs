//! Three brokers: how they answer each request, and their faults.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kafka_protocol::ResponseError as Code;
use lowmark_core::{Outputs, TopicPartition};
use lowmark_wire::Address;
use lowmark_wire::plan::{Leader, Metadata, TopicMetadata};
use lowmark_wire::produce::{
    Batch, BatchReply, Codec, Denied, Granted, ProduceReply, ProducerId, Report, Request,
};

use super::coordinator::{Coordinator, ID, State};
use super::partition::{Entry, Partition};
use super::records::{BATCH_LIMIT, PARTITIONS, TOPICS, is_invalid, tag_of};
use super::{Mode, Reached};

const BROKERS: i32 = 3;

pub(super) fn offsets_partition() -> TopicPartition {
    TopicPartition::new("__consumer_offsets", 0)
}

fn address(broker: i32) -> Address {
    Address::new("broker", broker as u16)
}

pub(super) struct Cluster {
    mode: Mode,
    pub(super) coordinator: Coordinator,
    pub(super) partitions: BTreeMap<TopicPartition, Partition>,
    leaders: BTreeMap<TopicPartition, i32>,
    /// A partition that takes nothing, and its error.
    outage: Option<(TopicPartition, Code)>,
    refuses_codec: bool,
    names_invalid_records: bool,
    last_id: i64,
    /// One request in so many meets a fault, or none if it is 0.
    pub(super) odds: u32,
    /// Whether another process has had the transactional id since the consumer last read the offsets.
    pub(super) has_had_rival: bool,
    pub(super) reached: Reached,
    random: Rng,
}

impl Cluster {
    pub(super) fn new(mode: Mode, mut random: Rng) -> Self {
        let names = TOPICS
            .iter()
            .flat_map(|topic| (0..PARTITIONS).map(move |it| TopicPartition::new(topic, it)));
        Self {
            mode,
            coordinator: Coordinator::new(mode == Mode::WithKip890),
            partitions: names
                .clone()
                .chain([offsets_partition()])
                .map(|it| (it, Partition::default()))
                .collect(),
            leaders: names.map(|it| (it, random.i32(0..BROKERS))).collect(),
            outage: None,
            refuses_codec: random.u8(..4) == 0,
            names_invalid_records: random.bool(),
            last_id: 100,
            odds: *random.choice(&[8, 30, 200]).unwrap(),
            has_had_rival: false,
            reached: Reached::default(),
            random,
        }
    }

    pub(super) fn happens(&mut self) -> bool {
        self.odds > 0 && self.random.u32(..self.odds) == 0
    }

    /// Something that happens between requests.
    pub(super) fn change(&mut self, has_rivals: bool) {
        let partition = self.random.choice(self.leaders.keys()).unwrap().clone();
        let errors =
            [Code::PolicyViolation, Code::TopicAuthorizationFailed, Code::LeaderNotAvailable];
        match self.random.u8(..8) {
            _ if self.odds == 0 => self.outage = None,
            0 | 1 => _ = self.leaders.insert(partition, self.random.i32(0..BROKERS)),
            2 => self.outage = Some((partition, self.random.choice(errors).unwrap())),
            3 => self.coordinator.fence(),
            4 if has_rivals => self.has_had_rival |= self.coordinator.init().is_ok(),
            _ => self.outage = None,
        }
    }

    /// Writes one marker, or completes the transaction if none is left.
    pub(super) fn write_marker(&mut self) {
        let State::Prepared { commits } = self.coordinator.state else { return };
        match self.random.choice(self.coordinator.partitions.iter()).cloned() {
            Some(name) => {
                self.coordinator.partitions.remove(&name);
                let epoch = self.coordinator.epoch;
                self.partition(&name).write_marker(ID, epoch, commits);
            }
            None => self.coordinator.state = State::Complete { commits },
        }
    }

    /// `write` is the number of the write that has sent the request.
    pub(super) fn serve(&mut self, to: &Address, request: &Request, write: usize) -> Report {
        let broker = i32::from(to.port);
        match request {
            Request::Connect => Report::Connected,
            Request::Metadata(topics) => Report::Metadata(self.metadata(topics)),
            Request::Produce(request) => {
                let producer = request.producer.expect("it is idempotent");
                let reply = |batch| self.produce(broker, producer, batch, &request.outputs, write);
                let batches = request.batches.iter().map(reply).collect();
                let throttle = Duration::from_millis(if self.happens() { 300 } else { 0 });
                Report::Produced(ProduceReply { throttle, batches })
            }
            _ if self.happens() => denied(Code::CoordinatorLoadInProgress),
            _ => match self.coordinate(request, write) {
                // A coordinator that loses its place cannot tell whether its last write will count.
                Ok(_) if self.happens() => denied(
                    self.random.choice([Code::NotCoordinator, Code::RequestTimedOut]).unwrap(),
                ),
                answer => Report::Answered(answer),
            },
        }
    }

    fn metadata(&mut self, topics: &[String]) -> Metadata {
        let mut described = Vec::new();
        // A broker that has just started lacks topics.
        for name in topics.iter().filter(|_| self.odds == 0 || self.random.u32(..self.odds) > 0) {
            let has_leader =
                |it: &TopicPartition| self.outage != Some((it.clone(), Code::LeaderNotAvailable));
            let led = self.leaders.iter().filter(|(it, _)| it.topic() == name && has_leader(it));
            let leaders =
                led.map(|(it, &broker)| (it.partition(), Leader { broker, epoch: 0 })).collect();
            let partition_count = PARTITIONS as u32;
            described.push(TopicMetadata {
                name: name.clone(),
                id: None,
                error: None,
                partition_count,
                leaders,
            });
        }
        let brokers = (0..BROKERS).map(|id| (id, address(id))).collect();
        Metadata { brokers, topics: described, ..Metadata::default() }
    }

    fn produce(
        &mut self,
        broker: i32,
        producer: ProducerId,
        batch: &Batch,
        outputs: &[Outputs],
        write: usize,
    ) -> BatchReply {
        let bodies = Vec::from_iter(batch.items.iter().map(|item| item.body(outputs)));
        let invalid = Vec::from_iter((0..bodies.len()).filter(|&it| is_invalid(bodies[it])));
        let name = &batch.partition;
        let mut result = match &self.outage {
            Some((down, error)) if down == name => Err(*error),
            _ if self.leaders[name] != broker => Err(Code::NotLeaderOrFollower),
            _ => self.join(producer, name),
        };
        result = result.and_then(|()| match () {
            () if self.refuses_codec && batch.codec != Codec::None => {
                Err(Code::UnsupportedCompressionType)
            }
            () if bodies.iter().map(|it| it.len()).sum::<usize>() > BATCH_LIMIT => {
                Err(Code::MessageTooLarge)
            }
            () if !invalid.is_empty() => Err(Code::InvalidRecord),
            () => {
                let entries =
                    bodies.iter().map(|body| Entry { tag: tag_of(body), write }).collect();
                let is_transactional = self.mode != Mode::Idempotent;
                self.partition(name).append(
                    producer,
                    Some(batch.sequence),
                    entries,
                    is_transactional,
                )
            }
        });
        if result.is_ok() && self.happens() {
            result = Err(self
                .random
                .choice([Code::NotEnoughReplicasAfterAppend, Code::NotLeaderOrFollower])
                .unwrap());
        }
        result.iter().for_each(|()| self.reached.note("a batch is taken"));
        result.err().iter().for_each(|code| self.reached.note(format!("{code:?}")));
        let is_named = self.names_invalid_records && result == Err(Code::InvalidRecord);
        BatchReply { error: result.err(), invalid: if is_named { invalid } else { Vec::new() } }
    }

    /// Under KIP-890 the leader adds its partition to the transaction. Otherwise it checks nothing.
    fn join(&mut self, producer: ProducerId, name: &TopicPartition) -> Result<(), Code> {
        if producer.has_kip_890 {
            self.coordinator.add(producer, std::slice::from_ref(name))
        } else {
            Ok(())
        }
    }

    fn coordinate(&mut self, request: &Request, write: usize) -> Result<Granted, Denied> {
        let result = match *request {
            Request::FindCoordinator(_) => {
                Ok(Granted::Coordinator(address(self.random.i32(0..BROKERS))))
            }
            Request::InitProducerId if self.mode == Mode::Idempotent => {
                self.last_id += 1;
                Ok(Granted::Producer(ProducerId { id: self.last_id, epoch: 0, has_kip_890: false }))
            }
            Request::InitProducerId => self.coordinator.init().map(Granted::Producer),
            Request::AddPartitions(producer, ref partitions) => {
                if let Some((down, error @ Code::TopicAuthorizationFailed)) = self.outage.clone()
                    && partitions.contains(&down)
                {
                    self.reached.note("a partition is not added");
                    return Err(Denied { error, partitions: vec![down] });
                }
                self.coordinator.add(producer, partitions).map(|()| Granted::Done)
            }
            Request::AddOffsets(producer) => {
                self.coordinator.add(producer, &[offsets_partition()]).map(|()| Granted::Done)
            }
            Request::CommitOffsets { .. } if self.happens() => Err(Code::IllegalGeneration),
            Request::CommitOffsets { producer, .. } => {
                self.join(producer, &offsets_partition()).and_then(|()| {
                    let entry = Entry { tag: (0, 0), write };
                    self.partition(&offsets_partition())
                        .append(producer, None, vec![entry], true)
                        .map(|()| Granted::Done)
                })
            }
            Request::EndTransaction { producer, commits } => self.end(producer, commits, write),
            _ => unreachable!("it is not for a coordinator"),
        };
        result.map_err(|error| Denied { error, partitions: Vec::new() })
    }

    fn end(&mut self, producer: ProducerId, commits: bool, write: usize) -> Result<Granted, Code> {
        let was_ongoing = self.coordinator.state == State::Ongoing;
        let next = self.coordinator.end(producer, commits)?;
        if was_ongoing {
            let mut pending =
                self.coordinator.partitions.iter().flat_map(|it| &self.partitions[it].pending);
            assert!(
                pending.all(|entry| entry.write == write),
                "write {write} ends another's records"
            );
            assert!(
                !commits || !self.has_had_rival,
                "it commits, and does not know of the rival's offsets"
            );
        }
        Ok(if producer.has_kip_890 { Granted::Producer(next) } else { Granted::Done })
    }

    fn partition(&mut self, name: &TopicPartition) -> &mut Partition {
        self.partitions.get_mut(name).expect("it exists")
    }
}

fn denied(error: Code) -> Report {
    Report::Answered(Err(Denied { error, partitions: Vec::new() }))
}
