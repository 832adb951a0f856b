//! How large the batches are, after a broker has found one too large.

use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError;
use lowmark_core::{Delivery, OutputRecord, Write};
use lowmark_wire::plan::{Leader, Metadata, TopicMetadata};
use lowmark_wire::produce::{
    BatchReply, Granted, ProduceReply, ProducerId, Report, Request, Sender,
};
use lowmark_wire::{Address, ProduceConfig, Purpose};

fn sender() -> Sender {
    let config = ProduceConfig::new(Purpose::Outputs, [("bootstrap.servers", "broker")], []);
    Sender::new(Arc::new(config.unwrap()), 0)
}

fn metadata() -> Metadata {
    let leaders = [(0, Leader { broker: 0, epoch: 0 })].into_iter().collect();
    let topic =
        TopicMetadata { name: "t".into(), id: None, error: None, partition_count: 1, leaders };
    Metadata {
        brokers: vec![(0, Address::new("broker", 1))],
        topics: vec![topic],
        ..Metadata::default()
    }
}

/// Writes values of these sizes to a topic with this limit. Returns how many were refused, and the batches sent.
fn write(sender: &mut Sender, sizes: &[usize], limit: usize) -> (usize, usize) {
    let record = |&size| OutputRecord {
        topic: "t".into(),
        payload: Some(vec![0; size].into()),
        ..Default::default()
    };
    let (outputs, now) = (sizes.iter().map(|size| record(size).into()).collect(), Instant::now());
    sender.begin(Write { outputs, commits: Vec::new() }, None, 0, now);
    let mut batches = 0;
    loop {
        sender.plan(now, &|| false);
        if let Some(written) = sender.take_written() {
            return (
                written.deliveries.iter().filter(|it| **it != Delivery::Acknowledged).count(),
                batches,
            );
        }
        let command = sender.poll().expect("it waits for nothing");
        let report = match command.request {
            Request::Metadata(_) => Report::Metadata(metadata()),
            Request::Connect => Report::Connected,
            Request::Produce(request) => {
                batches += 1;
                let bytes: usize =
                    request.batches[0].items.iter().map(|it| it.body(&request.outputs).len()).sum();
                let error = (bytes > limit).then_some(ResponseError::MessageTooLarge);
                let batches = vec![BatchReply { error, ..BatchReply::default() }];
                Report::Produced(ProduceReply { batches, ..ProduceReply::default() })
            }
            _ => Report::Answered(Ok(Granted::Producer(ProducerId {
                id: 1,
                epoch: 0,
                has_kip_890: false,
            }))),
        };
        sender.handle(command.channel, report, now);
    }
}

#[test]
fn one_large_output_leaves_the_batches_as_they_were() {
    let (mut sender, mut sizes) = (sender(), vec![100; 500]);
    sizes[250] = 200_000;
    assert_eq!(write(&mut sender, &sizes, 100_000).0, 1);
    assert_eq!(write(&mut sender, &[100; 900], 100_000), (0, 1));
}

#[test]
fn many_large_outputs_cost_one_request_each() {
    let (refused, batches) = write(&mut sender(), &[2000; 1000], 1000);
    assert!(refused == 1000 && batches < 1020, "{batches}");
}

#[test]
fn batches_keep_to_a_topics_limit_and_grow_when_that_is_raised() {
    let mut sender = sender();
    let (refused, batches) = write(&mut sender, &[100; 10_000], 10_000);
    assert!(refused == 0 && batches < 200, "{batches}");
    let grown = (0..20).map(|_| write(&mut sender, &[100; 10_000], usize::MAX)).last();
    assert!(grown.unwrap().1 < 5, "{grown:?}");
}
