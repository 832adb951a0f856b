//! Writes seeded logs with Java's producer and librdkafka's, which take turns.

use std::time::UNIX_EPOCH;

use fastrand::Rng;
use lowmark_testkit::{Input, JavaClient, Producer, Scenario};

/// In the order of their numbers in a batch's header.
pub(super) const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];
/// Outside transactions, Java writes to partition 0 and librdkafka to partition 1.
pub(super) const PARTITIONS: i32 = 2;
/// How many random steps follow the first batch of each producer.
const STEPS: usize = 50;

enum Client {
    /// The name that [`JavaClient`] knows it by.
    Java(String),
    Librdkafka(Producer),
}

struct Writer {
    client: Client,
    is_transactional: bool,
    /// The records of its open transaction.
    pending: Option<usize>,
}

/// How many records a topic has had.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    /// Those outside transactions, and those of committed ones.
    pub(super) committed: usize,
    pub(super) all: usize,
}

/// A producer of each library for each codec, and two transactional ones.
pub(super) struct Writers<'a> {
    pub(super) java: &'a mut JavaClient,
    writers: Vec<Writer>,
    random: Rng,
    counts: Counts,
}

pub(super) fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

impl<'a> Writers<'a> {
    /// `topic` is any topic that exists.
    pub(super) fn new(
        s: &Scenario,
        java: &'a mut JavaClient,
        topic: &str,
        mut random: Rng,
    ) -> Self {
        let mut writers = Vec::new();
        for is_java in [true, false] {
            let transactional = [(); 2].map(|()| (CODECS[random.usize(..CODECS.len())], true));
            for (codec, is_transactional) in
                CODECS.map(|c| (c, false)).into_iter().chain(transactional)
            {
                let name = format!("{}-{}", s.group, writers.len());
                let mut properties = vec![("compression.type", codec)];
                if is_transactional {
                    properties.extend([
                        ("transactional.id", &*name),
                        ("transaction.timeout.ms", "600000"),
                    ]);
                }
                let client = if is_java {
                    java.add_producer(&name, &properties).unwrap();
                    Client::Java(name)
                } else {
                    properties.push(("linger.ms", "20"));
                    Client::Librdkafka(s.admin.producer(topic, &properties).unwrap())
                };
                writers.push(Writer { client, is_transactional, pending: None });
            }
        }
        Self { java, writers, random, counts: Counts::default() }
    }

    /// Writes a log in which transactions overlap each other and plain batches. All of them end.
    pub(super) fn write_log(&mut self, topic: &str, null_keys: bool) -> Counts {
        self.counts = Counts::default();
        let count = self.writers.len();
        let transactional =
            Vec::from_iter((0..count).filter(|&i| self.writers[i].is_transactional));
        // Whatever the seed, each library both commits and aborts.
        (0..count).for_each(|index| self.write_batch(index, topic, null_keys));
        for (number, &index) in transactional.iter().enumerate() {
            self.end_transaction(index, number % 2 == 0);
        }
        for _ in 0..STEPS {
            let (any, index) = (self.random.usize(..count), self.random.choice(&transactional));
            let (index, commit) = (*index.unwrap(), self.random.bool());
            match self.random.u8(..4) {
                0 => self.end_transaction(index, commit),
                1 => self.write_batch(any, topic, null_keys),
                _ => self.write_batch(index, topic, null_keys),
            }
        }
        for index in transactional {
            let commit = self.random.bool();
            self.end_transaction(index, commit);
        }
        self.counts
    }

    /// Leaves a transaction open in each partition, with a plain batch behind it. Returns how many
    /// records that adds.
    pub(super) fn leave_a_transaction_open(&mut self, topic: &str) -> usize {
        self.counts = Counts::default();
        let (java, librdkafka) = (0, self.writers.len() / 2);
        for index in [java + CODECS.len(), java, librdkafka] {
            self.write_batch(index, topic, true);
        }
        self.counts.all
    }

    fn write_batch(&mut self, index: usize, topic: &str, null_keys: bool) {
        let (writer, random) = (&mut self.writers[index], &mut self.random);
        let partitions = match writer.client {
            _ if writer.is_transactional => 0..PARTITIONS,
            Client::Java(_) => 0..1,
            Client::Librdkafka(_) => 1..2,
        };
        let mut inputs = Vec::new();
        for partition in partitions {
            // A batch that does not shrink is sent as it is. Some batches span several of the
            // blocks of snappy (32 KiB) and lz4 (64 KiB).
            let repeats = if writer.is_transactional { 300 } else { random.usize(300..12_000) };
            inputs.push(Input::to(partition).key("long").payload("compressible".repeat(repeats)));
            inputs.extend((0..random.usize(2..25)).map(|_| input(partition, null_keys, random)));
        }
        let begins = writer.is_transactional && writer.pending.is_none();
        match &writer.client {
            Client::Java(name) => {
                begins.then(|| self.java.begin_transaction(name).unwrap());
                self.java.write(name, topic, &inputs).unwrap();
            }
            Client::Librdkafka(producer) => {
                begins.then(|| producer.begin_transaction().unwrap());
                producer.write(topic, inputs.iter().cloned()).unwrap();
            }
        }
        self.counts.all += inputs.len();
        if writer.is_transactional {
            *writer.pending.get_or_insert(0) += inputs.len();
        } else {
            self.counts.committed += inputs.len();
        }
    }

    fn end_transaction(&mut self, index: usize, commit: bool) {
        let writer = &mut self.writers[index];
        let Some(records) = writer.pending.take() else { return };
        match &writer.client {
            Client::Java(name) => self.java.end_transaction(name, commit).unwrap(),
            Client::Librdkafka(producer) => producer.end_transaction(commit).unwrap(),
        }
        self.counts.committed += if commit { records } else { 0 };
    }
}

/// A record of which each field may be null or empty. Its timestamp is from the last minute, so a
/// batch's timestamps do not rise.
pub(super) fn input(partition: i32, null_keys: bool, random: &mut Rng) -> Input {
    let key = match random.u8(..10) {
        0 if null_keys => None,
        1 => Some(Vec::new()),
        _ => Some(random.u8(..200).to_string().into()),
    };
    let header = |_| (["", "twice", "twice", "größe"][random.usize(..4)].to_owned(), bytes(random));
    let headers = Vec::from_iter((0..4).map(header));
    let headers = headers[..random.usize(..=4)].to_vec();
    let timestamp = Some(now() - random.i64(0..60_000));
    Input { partition, key, payload: bytes(random), headers, timestamp }
}

fn bytes(random: &mut Rng) -> Option<Vec<u8>> {
    let length = match random.u8(..6) {
        0 => return None,
        1 => 0,
        // From 64 bytes on, the length takes a second byte.
        _ => random.usize(1..130),
    };
    Some((0..length).map(|_| random.u8(..)).collect())
}
