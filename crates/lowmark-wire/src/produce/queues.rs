//! Which of a write's batches go in which Produce request.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lowmark_core::{Outputs, TopicPartition};

use super::destinations::Destinations;
use super::messages::{Channel, Command, ProduceRequest, Report, Request};
use super::queue::{Context, Effect, Queue};
use super::route::Routed;

/// How the outputs have ended. [`Deliveries`](super::deliveries::Deliveries) has each record's result.
pub(super) struct Produced {
    /// What has stopped the write, if that was not one partition.
    pub(super) error: Option<String>,
    /// Whether a batch may still arrive, or a sequence number is unknown. Only a new epoch ends that.
    pub(super) is_in_doubt: bool,
    /// Whether a partition has refused the first batch of the epoch, so that another would not help.
    pub(super) needs_new_id: bool,
}

pub(super) struct Queues {
    outputs: Arc<Vec<Outputs>>,
    /// Sorted by partition.
    queues: Vec<Queue>,
    /// The queues with a batch in each request.
    in_flight: BTreeMap<Channel, Vec<usize>>,
    /// Whether no further batch is sent.
    is_stopped: bool,
    produced: Produced,
}

impl Queues {
    pub(super) fn new(
        outputs: Arc<Vec<Outputs>>,
        routed: Routed,
        stamp: i64,
        destinations: &Destinations,
    ) -> Self {
        let queue = |(partition, items)| Queue::new(partition, items, stamp, destinations);
        Self {
            outputs,
            queues: routed.into_iter().map(queue).collect(),
            in_flight: BTreeMap::new(),
            is_stopped: false,
            produced: Produced { error: None, is_in_doubt: false, needs_new_id: false },
        }
    }

    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.queues.iter().map(|queue| queue.partition().clone()).collect()
    }

    /// How many outputs are acknowledged.
    pub(super) fn written(&self) -> usize {
        self.queues.iter().map(Queue::written).sum()
    }

    /// Sends nothing more, for a reason that is no partition's.
    pub(super) fn stop(&mut self, why: &str) {
        if !self.queues.iter().all(Queue::is_done) {
            self.is_stopped = true;
            self.produced.error.get_or_insert_with(|| why.to_owned());
        }
    }

    /// Makes the outputs of these partitions wait. Nothing has been sent.
    pub(super) fn give_up(
        &mut self,
        partitions: &[TopicPartition],
        why: &str,
        context: &mut Context<'_>,
    ) {
        for queue in self.queues.iter_mut().filter(|it| partitions.contains(it.partition())) {
            let _ = queue.give_up(why, context);
        }
    }

    /// Sends what can be sent. Returns the result once nothing is left or in flight.
    pub(super) fn plan(
        &mut self,
        context: &mut Context<'_>,
        commands: &mut VecDeque<Command>,
    ) -> Option<Produced> {
        let mut ready = BTreeMap::<i32, Vec<usize>>::new();
        // A record's other outputs would be written again at each try of a partition that is still down.
        let has_probes = self.has_probes();
        for index in 0..self.queues.len() {
            if !self.is_stopped && self.queues[index].is_probe() == has_probes {
                match self.queues[index].plan(context) {
                    Ok(broker) => ready.entry(broker).or_default().push(index),
                    Err(effect) => self.apply(index, effect),
                }
            }
        }
        if self.is_stopped {
            self.queues.iter_mut().for_each(|queue| queue.stop(context.deliveries));
            ready.clear();
        }
        for (broker, mut ready) in ready {
            while !ready.is_empty()
                && !self.is_joining(broker, context)
                && let Some((channel, address)) =
                    context.destinations.take_connection(broker, context.clock)
            {
                let request = Request::Produce(self.request(channel, &mut ready, context));
                commands.push_back(Command { channel, address, request });
            }
        }
        self.queues.iter().all(Queue::is_done).then(|| Produced {
            error: self.produced.error.take(),
            is_in_doubt: self.produced.is_in_doubt || self.queues.iter().any(Queue::is_in_doubt),
            ..self.produced
        })
    }

    /// Takes the report of a connection to a leader.
    pub(super) fn handle(&mut self, channel: Channel, report: &Report, context: &mut Context<'_>) {
        let Some(sent) = self.in_flight.remove(&channel) else { return };
        for (position, index) in sent.into_iter().enumerate() {
            let queue = &mut self.queues[index];
            let effect = match report {
                Report::Produced(reply) => queue.answered(&reply.batches[position], context),
                Report::Failed(failure) => {
                    queue.unanswered(&failure.why, failure.was_sent, context)
                }
                other => unreachable!("{other:?} answers no Produce request"),
            };
            self.apply(index, effect);
        }
        if let Report::Failed(failure) = report
            && failure.was_sent
            && context.doubt_ends_epoch()
        {
            self.produced.is_in_doubt = true;
            self.stop(&format!("outputs got no answer: {}", failure.why));
        }
    }

    fn has_probes(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_probe() && !queue.is_done())
    }

    fn apply(&mut self, index: usize, effect: Effect) {
        match effect {
            Effect::None => {}
            Effect::GaveUp => self.is_stopped |= self.queues[index].is_probe(),
            Effect::EpochEnded { why, was_first_batch } => {
                self.produced.needs_new_id |= was_first_batch;
                self.stop(&why);
            }
        }
    }

    /// Whether a request to this broker is adding partitions to the transaction. The coordinator takes one
    /// such request at a time, and the broker waits 20 ms before it repeats another
    /// (`add.partitions.to.txn.retry.backoff.ms`).
    fn is_joining(&self, broker: i32, context: &Context<'_>) -> bool {
        let of_broker = |number| Channel::Leader { broker, number };
        let requests = self.in_flight.range(of_broker(0)..=of_broker(usize::MAX));
        context.has_kip_890()
            && requests.flat_map(|(_, sent)| sent).any(|&it| self.queues[it].written() == 0)
    }

    /// Takes batches from the `ready` queues, until the request is full.
    fn request(
        &mut self,
        channel: Channel,
        ready: &mut Vec<usize>,
        context: &Context<'_>,
    ) -> ProduceRequest {
        // All partitions join the transaction in the first request.
        let is_first =
            context.has_kip_890() && ready.iter().any(|&it| self.queues[it].written() == 0);
        let most_bytes = context.config.request_bytes / if is_first { ready.len() } else { 1 };
        let (mut batches, mut total) = (Vec::new(), 0);
        for &index in ready.iter() {
            let queue = &mut self.queues[index];
            let (length, bytes) = queue.next_batch(most_bytes, context);
            if !batches.is_empty() && total + bytes > context.config.request_bytes {
                break;
            }
            total += bytes;
            batches.push(queue.send(length, context));
        }
        self.in_flight.insert(channel, ready.drain(..batches.len()).collect());
        ProduceRequest {
            producer: context.identity.producer(),
            outputs: self.outputs.clone(),
            batches,
        }
    }

    pub(super) fn verify(&self, destinations: &Destinations) {
        self.queues.iter().for_each(Queue::verify);
        assert_eq!(self.in_flight.len(), destinations.brokers.busy());
    }
}
