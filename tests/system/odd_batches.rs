//! Batches that no usual producer writes, and that Apache Kafka stores as they come.

use std::io::{Read, Write};
use std::net::TcpStream;

use flate2::write::GzEncoder;
use lowmark::Record;
use lowmark_testkit::{Entry, Log, Scenario, on_kafka};

use crate::helpers::*;

on_kafka!(
    zeros_after_a_gzip_stream_stop_nothing,
    records_at_one_offset_all_run_before_their_commit
);

/// Records without keys. Each has an offset delta, and its own number as its value.
fn records(deltas: [u8; 3]) -> Vec<u8> {
    // A small number is written as twice itself, and -1 as 1.
    (0..).zip(deltas).flat_map(|(number, delta)| [14, 0, 0, 2 * delta, 1, 2, number, 0]).collect()
}

/// Writes the topic's first batch, of three records, with a Produce request of version 3.
fn produce(s: &Scenario, codec: u8, records: &[u8]) {
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    // The attributes, the last offset delta, two timestamps, no producer, and the number of records.
    let checked =
        [&[0, codec, 0, 0, 0, 2][..], &[0xff; 16], &[0xff; 14], &[0, 0, 0, 3], records].concat();
    let crc = crc_fast::crc32_iscsi(&checked).to_be_bytes();
    let batch = [vec![0; 8], sized(&[&[0, 0, 0, 0, 2][..], &crc, &checked].concat())].concat();
    let request = [
        // The API key and version, a correlation id, and no client id.
        &[0, 0, 0, 3, 0, 0, 0, 1, 0xff, 0xff][..],
        // No transaction, acks=all, and a timeout.
        &[0xff, 0xff, 0xff, 0xff, 0, 0, 0xff, 0],
        &[0, 0, 0, 1, 0, s.topic.len() as u8],
        s.topic.as_bytes(),
        &[0, 0, 0, 1, 0, 0, 0, 0],
        &sized(&batch),
    ];
    let mut socket = TcpStream::connect(s.brokers.split(',').next().unwrap()).unwrap();
    socket.write_all(&sized(&request.concat())).unwrap();
    let mut reply = vec![0; 24 + s.topic.len()];
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply.last_chunk(), Some(&[0, 0]), "the broker refuses the batch");
    s.ledger.add((0..3).map(|offset| Entry::Written {
        log: Log::new(&s.topic, 0),
        offset,
        lane: None,
    }));
}

fn zeros_after_a_gzip_stream_stop_nothing(s: &Scenario) {
    s.create(1);
    let mut stream = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    stream.write_all(&records([0, 1, 2])).unwrap();
    produce(s, 1, &[stream.finish().unwrap(), vec![0; 40]].concat());
    s.fill(0, 1);
    let member = s.member().run(succeed);
    s.until_commit(0, 4);
    member.stop();
}

fn records_at_one_offset_all_run_before_their_commit(s: &Scenario) {
    s.create(1);
    produce(s, 0, &records([0, 0, 0]));
    s.fill(0, 1);
    let first = s.member().run(stuck_on(|record| record.payload() == Some(&[1])));
    s.until_checkpoint(0, 1, 2..4);
    first.stop();
    let (values, seen) = SharedList::new();
    let second = s.member().run(move |record: Record| {
        seen.push(record.payload().map(Vec::from));
        async { Ok(()) }
    });
    s.until_commit(0, 4);
    second.stop();
    assert_eq!(values.all(), [Some(vec![1])]);
}
