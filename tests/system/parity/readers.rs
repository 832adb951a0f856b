//! Reads a topic with Java's consumer, librdkafka's and lowmark, and compares the records.

use lowmark::{Consumer, Order, Record};
use lowmark_testkit::{JavaClient, Scenario, message_line, record_line, until_eq};

use crate::helpers::*;

pub(super) const COMMITTED: &str = "read_committed";
pub(super) const UNCOMMITTED: &str = "read_uncommitted";

/// One way to read a topic.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading<'a> {
    pub(super) topic: &'a str,
    pub(super) isolation: &'a str,
    /// Where each partition starts.
    pub(super) starts: &'a [i64],
}

impl Reading<'_> {
    /// Checks that all three deliver the same records, and returns how many those are.
    pub(super) fn compare(self, s: &Scenario, java: &mut JavaClient) -> usize {
        let (mut expected, mut ends) = (Vec::new(), Vec::new());
        for (&start, partition) in self.starts.iter().zip(0..) {
            expected.push(java.read(self.isolation, self.topic, partition, start).unwrap());
            ends.push(Some(java.end(self.isolation, self.topic, partition).unwrap()));
        }
        let records = self.read(s, &ends);
        for ((expected, &start), partition) in expected.iter().zip(self.starts).zip(0..) {
            let ours = records.iter().filter(|record| record.partition() == partition);
            let theirs = s.admin.read_from(self.topic, partition, start, self.isolation).unwrap();
            for (reader, lines) in [
                ("lowmark", Vec::from_iter(ours.map(record_line))),
                ("librdkafka", Vec::from_iter(theirs.iter().map(message_line))),
            ] {
                let context = format!("{reader}, partition {partition}, {self:?}");
                for (line, expected) in lines.iter().zip(expected) {
                    assert!(line == expected, "{context}:\n{line:.600}\nJava:\n{expected:.600}");
                }
                assert_eq!(lines.len(), expected.len(), "{context}");
            }
        }
        expected.iter().map(Vec::len).sum()
    }

    fn read(self, s: &Scenario, ends: &[Option<i64>]) -> Vec<Record> {
        let group = format!("{}-{}-", s.group, s.next_member());
        let starts = Vec::from_iter((0..).zip(self.starts.iter().copied()));
        s.admin.commit_each(&group, self.topic, &starts).unwrap();
        let builder = Consumer::builder(&s.brokers, &group)
            .partitions(self.topic, 0..starts.len() as i32)
            .order(Order::Partition)
            .set("fetch.wait.max.ms", 20)
            .set("isolation.level", self.isolation);
        // A reading from the middle has small replies, which cut batches and transactions short.
        let builder = match self.starts[0] {
            0 => builder,
            _ => builder.set("max.partition.fetch.bytes", 10_000),
        };
        let consumer = builder.build().unwrap();
        let (control, (records, inner)) = (consumer.control(), SharedList::new());
        let run = s.runtime().spawn(consumer.run(async move |record: Record| {
            inner.push(record);
            Ok(())
        }));
        let watermarks = || Vec::from_iter(control.status().partitions.iter().map(|p| p.watermark));
        until_eq(|| if run.is_finished() { ends.to_vec() } else { watermarks() }, ends);
        control.shutdown();
        s.runtime().block_on(run).unwrap().unwrap_or_else(|e| panic!("{self:?}: {e:?}"));
        records.all()
    }
}
