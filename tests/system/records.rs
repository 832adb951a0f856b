//! A record reaches the handler as it was written.

use std::time::UNIX_EPOCH;

use lowmark::Record;
use lowmark_core::{OutputRecord, encode_header};
use lowmark_testkit::{Entry, Input, Log, Scenario, on_both};
use lowmark_wire::{ProduceConfig, Producer, Purpose, TokenHandle};

use crate::helpers::*;

on_both!(null_and_empty_stay_apart, odd_headers_are_readable, every_codec_is_read);

pub(crate) const ODD_HEADERS: [(&[u8], Option<&[u8]>); 7] = [
    (b"null", None),
    (b"empty", Some(b"")),
    (b"binary", Some(b"\0\xff")),
    (b"twice", Some(b"1")),
    (b"twice", Some(b"2")),
    (b"with\0NUL", Some(b"whole")),
    (b"\xff\xfe", Some(b"not UTF-8")),
];

/// Writes the topic's first record. rdkafka's own producer cannot write these headers.
pub(crate) fn write_odd_headers(s: &Scenario) {
    let config = ProduceConfig::new(Purpose::Replay, [("bootstrap.servers", &*s.brokers)], []);
    let mut producer = Producer::new(config.unwrap(), TokenHandle::default());
    let mut headers = Vec::new();
    ODD_HEADERS.iter().for_each(|(name, value)| encode_header(&mut headers, name, *value));
    let record = OutputRecord {
        topic: s.topic.as_str().into(),
        key: Some((*b"\xffkey").into()),
        headers,
        ..OutputRecord::default()
    };
    producer.write_all(&[record.into()], HOUR / 60).unwrap();
    s.ledger.add([Entry::Written { log: Log::new(&s.topic, 0), offset: 0, lane: None }]);
}

fn consume(s: &Scenario, end: i64) -> Vec<Record> {
    let (seen, inner) = SharedList::new();
    let member = s.member().run(async move |record: Record| {
        inner.push(record);
        Ok(())
    });
    s.until_commit(0, end);
    member.stop();
    let mut records = seen.all();
    records.sort_by_key(Record::offset);
    records
}

fn null_and_empty_stay_apart(s: &Scenario) {
    s.create(1);
    let written = UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 - 5000;
    let null = Input { payload: None, timestamp: Some(written), ..Input::to(0) };
    s.write([null, Input::to(0).key("").payload(""), Input::to(0).key("k").payload("secret")]);
    let records = consume(s, 3);
    let contents: Vec<_> = records.iter().map(|record| (record.key(), record.payload())).collect();
    assert_eq!(
        contents,
        [(None, None), (Some(&b""[..]), Some(&b""[..])), (Some(b"k"), Some(b"secret"))]
    );
    assert_eq!(records[0].timestamp(), Some(UNIX_EPOCH + ms(written as u64)));
    let debug =
        format!("Record {{ topic: {:?}, partition: 0, offset: 2, attempt: 1, .. }}", s.topic);
    assert_eq!(format!("{:?}", records[2]), debug);
}

fn odd_headers_are_readable(s: &Scenario) {
    s.create(1);
    write_odd_headers(s);
    let record = consume(s, 1).remove(0);
    assert_eq!(Vec::from_iter(record.headers().map(|h| (h.name, h.value))), ODD_HEADERS);
    assert_eq!(
        ["twice", "null", "absent"].map(|name| record.header(name)),
        [Some(&b"2"[..]), None, None]
    );
}

fn every_codec_is_read(s: &Scenario) {
    s.create(1);
    let codecs = ["none", "gzip", "snappy", "lz4", "zstd"];
    for codec in codecs {
        let inputs = vec![Input::to(0).payload(codec.repeat(500)); 20];
        s.write_to(&s.topic, inputs, &[("compression.type", codec)], None);
    }
    for (record, index) in consume(s, 100).iter().zip(0..) {
        assert_eq!(record.payload(), Some(codecs[index / 20].repeat(500).as_bytes()));
    }
}
