//! lowmark, librdkafka and Java's client deliver the same records from the same log,
//! field for field. `LOWMARK_PARITY_SEED` chooses other logs than the usual ones.

mod readers;
mod writers;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use fastrand::Rng;
use lowmark_testkit::{
    Broker, CountedKafka, Input, JavaClient, OldKafka, Scenario, StoredBatch, stored_batches,
    until, until_eq,
};

use self::readers::{COMMITTED, Reading, UNCOMMITTED};
use self::writers::{CODECS, Counts, PARTITIONS, Writers, input, now};

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn on_the_current_release() {
    let kafka = &CountedKafka::shared().kafka;
    Parity::run(&kafka.address(), &kafka.data(), 1, |parity, java| parity.seeded_logs(java));
}

/// Kafka 2.7 is the first release with Fetch v12. It can still store the old message formats.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn on_the_first_release_that_checks_epochs_in_a_fetch() {
    let kafka = OldKafka::start("2.7.0").unwrap();
    Parity::run(&kafka.address(), &kafka.data(), 2, |parity, java| {
        parity.seeded_logs(java);
        ["0.9.0", "0.10.2"].into_iter().for_each(|version| parity.old_format(java, version));
    });
}

/// Kafka 2.1 is the first release with zstd, and the oldest that Java's client still talks to.
#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn on_the_oldest_release_for_javas_client() {
    let kafka = OldKafka::start("2.1.0").unwrap();
    Parity::run(&kafka.address(), &kafka.data(), 3, |parity, java| {
        parity.seeded_logs(java);
        ["0.9.0", "0.10.2"].into_iter().for_each(|version| parity.old_format(java, version));
    });
}

struct Parity<'a> {
    s: &'a Scenario,
    /// The broker's folder of partitions.
    data: &'a Path,
    random: Rng,
}

impl Parity<'_> {
    fn run(brokers: &str, data: &Path, seed: u64, test: impl FnOnce(&mut Parity, &mut JavaClient)) {
        let seed = env::var("LOWMARK_PARITY_SEED").map_or(seed, |text| text.parse().unwrap());
        let mut java = JavaClient::start(brokers).unwrap();
        Scenario::run(Broker::Kafka(brokers.to_owned()), |s| {
            test(&mut Parity { s, data, random: Rng::with_seed(seed) }, &mut java);
        });
    }

    fn create(&self, java: &mut JavaClient, name: &str, settings: &[(&str, &str)]) -> String {
        let topic = format!("{}.{name}", self.s.topic);
        java.create_topic(&topic, PARTITIONS, &[1], settings).unwrap();
        (0..PARTITIONS).for_each(|number| until(|| self.s.admin.log_end(&topic, number).is_ok()));
        topic
    }

    fn batches(&self, topic: &str, partition: i32) -> Vec<StoredBatch> {
        stored_batches(self.data, topic, partition).unwrap()
    }

    fn seeded_logs(&mut self, java: &mut JavaClient) {
        let plain = self.create(java, "plain", &[]);
        let stamped = self.create(java, "stamped", &[("message.timestamp.type", "LogAppendTime")]);
        let compaction = [
            ("cleanup.policy", "compact"),
            ("min.cleanable.dirty.ratio", "0"),
            ("segment.ms", "600000"),
        ];
        let compacted = self.create(java, "compacted", &compaction);

        let mut writers = Writers::new(self.s, java, &plain, self.random.fork());
        let logs = [(&plain, true), (&stamped, true), (&compacted, false)];
        let [mut plain_counts, stamped_counts, _] = logs.map(|(topic, null_keys)| {
            let counts = writers.write_log(topic, null_keys);
            await_markers(writers.java, topic);
            self.check_codecs(topic);
            counts
        });
        plain_counts.all += writers.leave_a_transaction_open(&plain);
        self.compact(&compacted);

        for (topic, counts) in
            [(&plain, Some(plain_counts)), (&stamped, Some(stamped_counts)), (&compacted, None)]
        {
            self.compare(writers.java, topic, counts);
        }
    }

    /// Checks that each library has written a batch with each codec.
    fn check_codecs(&self, topic: &str) {
        for partition in 0..PARTITIONS {
            let plain = self.batches(topic, partition).into_iter().filter(|b| !b.is_transactional);
            assert_eq!(BTreeSet::from_iter(plain.map(|batch| batch.codec)).len(), CODECS.len());
        }
    }

    /// Starts a new segment with a record from the future, and waits until the rest is compacted.
    fn compact(&self, topic: &str) {
        let timestamp = Some(now() + 1_800_000);
        let last = |partition| Input { timestamp, ..Input::to(partition).key("last") };
        let written = self.s.admin.write(topic, (0..PARTITIONS).map(last), &[], None).unwrap();
        for (partition, offset, _) in written {
            let cleaned = format!("{topic} {partition} {offset}\n");
            let file = self.data.join("cleaner-offset-checkpoint");
            until(|| fs::read_to_string(&file).is_ok_and(|text| text.contains(&cleaned)));
            let has_gaps =
                |b: &StoredBatch| (1..b.offsets.end - b.offsets.start).contains(&b.records);
            assert!(self.batches(topic, partition).iter().any(has_gaps));
        }
    }

    /// Compares the readers from the log's start, and from inside a batch of a transaction.
    fn compare(&mut self, java: &mut JavaClient, topic: &str, counts: Option<Counts>) {
        for isolation in [COMMITTED, UNCOMMITTED] {
            let whole = Reading { topic, isolation, starts: &[0, 0] };
            let records = whole.compare(self.s, java);
            println!("{topic}, {isolation}: {records} records");
            if let Some(Counts { committed, all }) = counts {
                assert!(committed < all);
                assert_eq!(records, if isolation == COMMITTED { committed } else { all });
            }
            let starts = &[0, 1].map(|partition| self.offset_inside_a_batch(topic, partition));
            let rest = Reading { starts, ..whole }.compare(self.s, java);
            assert!(0 < rest && rest <= records, "{rest} of {records}");
        }
    }

    /// In partition 0 the batch belongs to a transaction, and in partition 1 it does not.
    fn offset_inside_a_batch(&mut self, topic: &str, partition: i32) -> i64 {
        let mut batches = self.batches(topic, partition);
        batches.retain(|b| {
            b.offsets.end - b.offsets.start > 1 && b.is_transactional == (partition == 0)
        });
        let offsets = &batches[self.random.usize(..=batches.len() / 2)].offsets;
        self.random.i64(offsets.start + 1..offsets.end)
    }

    /// The broker converts what it is sent. These formats have no headers and no zstd.
    fn old_format(&mut self, java: &mut JavaClient, version: &str) {
        let topic = &self.create(java, version, &[("message.format.version", version)]);
        for codec in &CODECS[..4] {
            let properties = [("compression.type", *codec), ("enable.idempotence", "false")];
            let without_headers =
                |n| Input { headers: Vec::new(), ..input(n % PARTITIONS, true, &mut self.random) };
            let (inputs, name) =
                (Vec::from_iter((0..40).map(without_headers)), format!("{topic}-{codec}"));
            java.add_producer(&name, &properties).unwrap();
            java.write(&name, topic, &inputs).unwrap();
        }
        for (starts, records) in [(&[0, 0], 160), (&[25, 65], 70)] {
            let reading = Reading { topic, isolation: COMMITTED, starts };
            assert_eq!(reading.compare(self.s, java), records);
        }
    }
}

/// The broker writes a transaction's markers after it has answered the producer.
fn await_markers(java: &mut JavaClient, topic: &str) {
    for partition in 0..PARTITIONS {
        let mut end = |isolation| java.end(isolation, topic, partition).unwrap();
        until_eq(|| end(COMMITTED) - end(UNCOMMITTED), 0);
    }
}
