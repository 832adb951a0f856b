//! Damaged and oversized replies, and errors of a whole connection, over a real socket.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{ApiVersionsResponse, FetchResponse, MetadataResponse, TopicName};
use kafka_protocol::protocol::Encodable;
use lowmark_core::fetch::{Fetch, Next};
use lowmark_core::{NO_EPOCH, Owner, Position, Room, TopicPartition};
use lowmark_wire::{FetchConfig, Fetcher, TokenHandle, decode_fetch_reply};

use crate::batches::{Batch, Record};

const FETCH: u8 = 1;
const API_VERSIONS: u8 = 18;

/// A reply after its size and correlation id. `header` is empty unless the version is flexible.
fn body(header: &[u8], message: &impl Encodable, version: i16) -> Vec<u8> {
    let mut bytes = header.to_vec();
    message.encode(&mut bytes, version).unwrap();
    bytes
}

/// Version 12, with the record at offset 0 of `t[0]`.
fn fetch_reply() -> Vec<u8> {
    let batch = Batch { records: vec![Record::default()], ..Batch::default() };
    let aborted = AbortedTransaction::default().with_first_offset(99);
    let mut partition = PartitionData::default()
        .with_last_stable_offset(1)
        .with_aborted_transactions(Some(vec![aborted]))
        .with_records(Some(batch.encode().into()));
    partition.current_leader.leader_epoch = 3;
    let topic = FetchableTopicResponse::default().with_topic(TopicName("t".into()));
    body(
        &[0],
        &FetchResponse::default().with_responses(vec![topic.with_partitions(vec![partition])]),
        12,
    )
}

/// Answers as the only broker of a cluster, and lets `damage` change each framed reply with this API key.
fn serve(mut socket: TcpStream, key: u8, damage: &dyn Fn(&mut Vec<u8>)) -> std::io::Result<()> {
    loop {
        let mut size = [0; 4];
        socket.read_exact(&mut size)?;
        let mut request = vec![0; u32::from_be_bytes(size) as usize];
        socket.read_exact(&mut request)?;
        let api = |key, newest| ApiVersion::default().with_api_key(key).with_max_version(newest);
        let reply = match request[1] {
            API_VERSIONS => {
                let apis = vec![api(1, 12), api(3, 9)];
                body(&[], &ApiVersionsResponse::default().with_api_keys(apis), 0)
            }
            3 => {
                let broker = MetadataResponseBroker::default().with_host("127.0.0.1".into());
                let topic = MetadataResponseTopic::default()
                    .with_name(Some(TopicName("t".into())))
                    .with_partitions(vec![MetadataResponsePartition::default()]);
                let brokers = vec![broker.with_port(socket.local_addr()?.port().into())];
                body(
                    &[0],
                    &MetadataResponse::default().with_brokers(brokers).with_topics(vec![topic]),
                    9,
                )
            }
            _ => fetch_reply(),
        };
        let mut frame = [&(reply.len() as u32 + 4).to_be_bytes(), &request[4..8], &reply].concat();
        if request[1] == key {
            damage(&mut frame);
        }
        socket.write_all(&frame)?;
    }
}

fn start(key: u8, damage: impl Fn(&mut Vec<u8>) + Clone + Send + 'static) -> Fetcher {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for socket in listener.incoming().map_while(Result::ok) {
            let damage = damage.clone();
            thread::spawn(move || serve(socket, key, &damage));
        }
    });
    fetch_from(&address, &[("reconnect.backoff.max.ms", "5")])
}

fn fetch_from(address: &str, properties: &[(&str, &str)]) -> Fetcher {
    let config = FetchConfig::new(address, properties.iter().copied(), 0).unwrap();
    let mut fetcher = Fetcher::new(Arc::new(config), TokenHandle::default());
    let (owner, partition) = (Owner::outside_pipeline(0), TopicPartition::new("t", 0));
    let fetch =
        Fetch { owner, partition, from: Position::at(0), leader_epoch: NO_EPOCH, topic_id: None };
    fetcher.planner().start(fetch);
    fetcher
}

fn wait<T>(fetcher: &mut Fetcher, find: impl Fn(&mut Fetcher) -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        fetcher.poll(Instant::now());
        if let Some(found) = find(fetcher) {
            return found;
        }
        assert!(Instant::now() < deadline, "it still has {:?}", fetcher.state().problem());
        let wake_at = fetcher.state().timeout().unwrap_or(deadline);
        thread::park_timeout(wake_at.saturating_duration_since(Instant::now()));
    }
}

#[test]
fn a_bad_reply_shows_its_cause_and_its_records_are_fetched_again() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, &str); 3] = [
        (|frame| frame[0] = 0x7f, "over the limit of 100000000; raise receive.message.max.bytes"),
        (|frame| frame[7] ^= 1, "the wrong correlation id"),
        // The number of topics becomes four billion.
        (
            |frame| frame[19..24].copy_from_slice(b"\xff\xff\xff\xff\x0f"),
            "its lengths do not add up",
        ),
    ];
    for (damage, cause) in cases {
        let is_mended = Arc::new(AtomicBool::new(false));
        let flag = is_mended.clone();
        let mut fetcher = start(FETCH, move |frame| {
            if !flag.load(Ordering::SeqCst) {
                damage(frame);
            }
        });
        let problem = wait(&mut fetcher, |fetcher| fetcher.state().problem().map(String::from));
        assert!(problem.contains(cause), "{problem}");
        is_mended.store(true, Ordering::SeqCst);
        let room = Room { records: 1, bytes: 0, empty: true };
        let slab = wait(&mut fetcher, |it| {
            it.planner().read(Owner::outside_pipeline(0), room).slabs.pop()
        });
        assert_eq!((slab.offsets(), fetcher.state().problem()), (0..1, None));
    }
}

#[test]
fn a_batch_that_was_damaged_on_the_way_is_not_delivered() {
    let batch = Batch { records: vec![Record::default()], ..Batch::default() }.encode();
    let mut fetcher = start(FETCH, move |frame| {
        let at = frame.windows(batch.len()).position(|bytes| bytes == batch).unwrap();
        // This is in its timestamp, which only the checksum can tell from a good one.
        frame[at + 30] ^= 1;
    });
    let room = Room { records: 1, bytes: 0, empty: true };
    let read = wait(&mut fetcher, |fetcher| {
        Some(fetcher.planner().read(Owner::outside_pipeline(0), room))
            .filter(|read| read.next != Next::Empty)
    });
    assert!(read.slabs.is_empty());
    assert!(matches!(&read.next, Next::Unreadable(why) if why.contains("CRC")), "{:?}", read.next);
}

#[test]
fn an_error_of_api_versions_is_tried_again() {
    let has_failed = Arc::new(AtomicBool::new(false));
    let flag = has_failed.clone();
    let mut fetcher = start(API_VERSIONS, move |frame| {
        if !flag.swap(true, Ordering::SeqCst) {
            // UNKNOWN_SERVER_ERROR
            frame[8..10].fill(0xff);
        }
    });
    let room = Room { records: 1, bytes: 0, empty: true };
    let slab =
        wait(&mut fetcher, |it| it.planner().read(Owner::outside_pipeline(0), room).slabs.pop());
    assert!(slab.offsets() == (0..1) && has_failed.load(Ordering::SeqCst));
}

#[test]
fn no_damage_makes_the_decoder_of_replies_panic_or_allocate_much() {
    let whole = [&[0; 4][..], &fetch_reply()].concat();
    let decode = |reply: Vec<u8>| decode_fetch_reply(&reply, 12, &Default::default(), true);
    assert_eq!(decode(whole.clone()).unwrap().partitions.len(), 1);
    let used = allocation_counter::measure(|| {
        for at in 0..whole.len() {
            assert!(decode(whole[..at].to_vec()).is_err());
            for patch in [&b"\xff\xff\xff\xff\x0f"[..], b"\xff\xff\x7f", b"\0", b"\x01", b"\x7f"] {
                drop(decode([&whole[..at], patch, &whole[at + 1..]].concat()));
            }
        }
    });
    assert!(used.bytes_max < 64 << 10, "{used:?}");
}

/// A TLS handshake starts with the name that the client expects, unless that is an IP address.
#[cfg(feature = "tls")]
#[test]
fn a_bootstrap_server_can_go_by_its_canonical_name() {
    let name = dns_lookup::lookup_addr(&[127, 0, 0, 1].into()).unwrap();
    for (lookup, is_named) in
        [("use_all_dns_ips", false), ("resolve_canonical_bootstrap_servers_only", true)]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let mut fetcher =
            fetch_from(&address, &[("security.protocol", "ssl"), ("client.dns.lookup", lookup)]);
        fetcher.poll(Instant::now());
        let (mut socket, mut header) = (listener.accept().unwrap().0, [0; 5]);
        socket.read_exact(&mut header).unwrap();
        let mut hello = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        socket.read_exact(&mut hello).unwrap();
        assert_eq!(hello.windows(name.len()).any(|bytes| bytes == name.as_bytes()), is_named);
    }
}
