//! A sender on virtual time, and one broker that answers each batch as a test says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;
use lowmark_core::{OutputRecord, Position, StoredCommit, TopicPartition, Write, Written};
use lowmark_wire::plan::{Leader, Metadata, TopicMetadata};
use lowmark_wire::produce::{
    BatchReply, Denied, Failure, Granted, ProduceReply, ProducerId, Report, Request, Sender,
};
use lowmark_wire::{Address, ProduceConfig, Purpose, TransactionConfig};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Reply {
    Taken,
    Error(Code),
    /// The error, and the indexes of the records that it is for.
    Invalid(Code, Vec<usize>),
    Throttled(Duration),
    /// None, until the request's timeout.
    Never,
}

pub(crate) struct Script {
    pub(crate) sender: Sender,
    pub(crate) now: Instant,
    /// The broker that leads partition 0 of every topic.
    pub(crate) leader: i32,
    /// The topics of each request for metadata.
    pub(crate) asked: Vec<Vec<String>>,
    /// What the next replies with metadata are changed by, from the last on.
    pub(crate) metadata_faults: Vec<fn(&mut Metadata)>,
    /// What the next requests to a coordinator get.
    pub(crate) coordinator_errors: Vec<Code>,
    /// What the sender has said that a write waits for.
    pub(crate) waits: Vec<String>,
    is_transactional: bool,
    epoch: i16,
}

pub(crate) fn output(topic: &str, size: usize) -> OutputRecord {
    OutputRecord { topic: topic.into(), payload: Some(vec![0; size].into()), ..Default::default() }
}

/// Without KIP-890.
pub(crate) fn transactions(has_fixed_partitions: bool) -> Purpose {
    let (id, group) = ("id".to_owned(), "group".to_owned());
    Purpose::Transactions(TransactionConfig {
        id,
        timeout: TIMEOUT,
        group,
        instance_id: None,
        has_fixed_partitions,
    })
}

impl Script {
    pub(crate) fn new(purpose: Purpose) -> Self {
        let is_transactional = matches!(purpose, Purpose::Transactions(_));
        let config = ProduceConfig::new(purpose, [("bootstrap.servers", "broker")], []);
        Self {
            sender: Sender::new(Arc::new(config.unwrap()), 0),
            now: Instant::now(),
            leader: 0,
            asked: Vec::new(),
            metadata_faults: Vec::new(),
            coordinator_errors: Vec::new(),
            waits: Vec::new(),
            is_transactional,
            epoch: 0,
        }
    }

    /// `reply` gets the sizes of a batch's records.
    pub(crate) fn write(
        &mut self,
        outputs: &[OutputRecord],
        mut reply: impl FnMut(&[usize]) -> Reply,
    ) -> Written {
        let commit = StoredCommit { position: Position::at(1), metadata: Vec::new() };
        let commits =
            Vec::from_iter(self.is_transactional.then(|| (TopicPartition::new("in", 0), commit)));
        let outputs = outputs.iter().cloned().map(Into::into).collect();
        self.sender.begin(Write { outputs, commits }, None, 1_000, self.now);
        loop {
            let is_busy = self.step(&mut reply);
            if let Some(written) = self.sender.take_written() {
                return written;
            }
            if !is_busy {
                self.waits.extend(self.sender.waits_for(self.now));
                self.now = self.sender.timeout().expect("the write waits for ever");
            }
        }
    }

    /// Lets this time pass, and plans once.
    pub(crate) fn idle(&mut self, time: Duration) {
        self.now += time;
        self.step(&mut |_| unreachable!("no write is under way"));
    }

    /// Returns whether a request was answered.
    fn step(&mut self, reply: &mut dyn FnMut(&[usize]) -> Reply) -> bool {
        self.sender.plan(self.now, &|| false);
        let commands = Vec::from_iter(std::iter::from_fn(|| self.sender.poll()));
        for command in &commands {
            let report = self.serve(&command.request, reply);
            self.sender.handle(command.channel, report, self.now);
        }
        !commands.is_empty()
    }

    fn serve(&mut self, request: &Request, reply: &mut dyn FnMut(&[usize]) -> Reply) -> Report {
        match request {
            Request::Metadata(topics) => Report::Metadata(self.metadata(topics)),
            Request::Connect => Report::Connected,
            Request::Produce(request) => {
                let mut whole = ProduceReply::default();
                for batch in &request.batches {
                    let sizes = batch.items.iter().map(|it| it.body(&request.outputs).len());
                    let mut part = BatchReply::default();
                    match reply(&Vec::from_iter(sizes)) {
                        Reply::Taken => {}
                        Reply::Error(code) => part.error = Some(code),
                        Reply::Invalid(code, invalid) => {
                            part = BatchReply { error: Some(code), invalid }
                        }
                        Reply::Throttled(time) => whole.throttle = time,
                        Reply::Never => {
                            self.now += TIMEOUT;
                            let why = "no answer".to_owned();
                            return Report::Failed(Failure {
                                why,
                                was_sent: true,
                                is_unsupported: false,
                            });
                        }
                    }
                    whole.batches.push(part);
                }
                Report::Produced(whole)
            }
            _ if let Some(error) = self.coordinator_errors.pop() => {
                Report::Answered(Err(Denied { error, partitions: Vec::new() }))
            }
            Request::FindCoordinator(_) => {
                Report::Answered(Ok(Granted::Coordinator(Address::new("broker", 1))))
            }
            Request::InitProducerId => {
                self.epoch += 1;
                let producer = ProducerId { id: 1, epoch: self.epoch, has_kip_890: false };
                Report::Answered(Ok(Granted::Producer(producer)))
            }
            _ => Report::Answered(Ok(Granted::Done)),
        }
    }

    fn metadata(&mut self, topics: &[String]) -> Metadata {
        self.asked.push(topics.to_vec());
        let topic = |name: &String| TopicMetadata {
            name: name.clone(),
            id: None,
            error: None,
            partition_count: 1,
            leaders: [(0, Leader { broker: self.leader, epoch: 0 })].into_iter().collect(),
        };
        let mut metadata = Metadata {
            brokers: (0..2).map(|id| (id, Address::new("broker", 1))).collect(),
            topics: topics.iter().map(topic).collect(),
            ..Metadata::default()
        };
        self.metadata_faults.pop().inspect(|change| change(&mut metadata));
        metadata
    }
}
