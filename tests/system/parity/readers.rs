//! Reads a topic with Java's consumer and with each of lowmark's fetchers, and compares the records.

use lowmark::{Consumer, Fetcher, Order, Record};
use lowmark_testkit::{JavaClient, Scenario, fallback_notices, record_line, until_eq};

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
    /// Why `Fetcher::Auto` must fall back to librdkafka's fetcher, if it must.
    pub(super) fallback_reason: Option<&'a str>,
}

impl Reading<'_> {
    /// Checks that all three deliver the same records, and returns how many those are.
    pub(super) fn compare(self, s: &Scenario, java: &mut JavaClient) -> usize {
        let (mut expected, mut ends) = (Vec::new(), Vec::new());
        for (&start, partition) in self.starts.iter().zip(0..) {
            expected.push(java.read(self.isolation, self.topic, partition, start).unwrap());
            ends.push(Some(java.end(self.isolation, self.topic, partition).unwrap()));
        }
        for fetcher in [Fetcher::Auto, Fetcher::Librdkafka] {
            let records = self.read(s, fetcher, &ends);
            for (expected, partition) in expected.iter().zip(0..) {
                let of_partition = records.iter().filter(|record| record.partition() == partition);
                let lines = Vec::from_iter(of_partition.map(record_line));
                let context = format!("{fetcher:?}, partition {partition}, {self:?}");
                for (line, expected) in lines.iter().zip(expected) {
                    assert!(line == expected, "{context}:\n{line:.600}\nJava:\n{expected:.600}");
                }
                assert_eq!(lines.len(), expected.len(), "{context}");
            }
        }
        expected.iter().map(Vec::len).sum()
    }

    fn read(self, s: &Scenario, fetcher: Fetcher, ends: &[Option<i64>]) -> Vec<Record> {
        let group = format!("{}-{}-", s.group, s.next_member());
        let starts = Vec::from_iter((0..).zip(self.starts.iter().copied()));
        s.admin.commit_each(&group, self.topic, &starts).unwrap();
        let builder = Consumer::builder(&s.brokers, &group)
            .partitions(self.topic, 0..starts.len() as i32)
            .order(Order::Partition)
            .fetcher(fetcher)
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
        s.runtime()
            .block_on(run)
            .unwrap()
            .unwrap_or_else(|e| panic!("{fetcher:?}, {self:?}: {e:?}"));
        match self.fallback_reason {
            _ if fetcher != Fetcher::Auto => {}
            Some(reason) => expect_fallback(&group, reason),
            None => assert_eq!(fallback_notices(&group), [""; 0]),
        }
        records.all()
    }
}
