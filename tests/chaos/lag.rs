//! Checks the figures that `lowmark-lag` reports for a group during the faults.
//!
//! Commits and log ends never fall in this test. So when `lowmark-lag` and a plain client read them
//! in turn, each reported figure must lie between the plain client's readings before and after it.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use lowmark_lag::{Cluster, GroupLag};
use lowmark_testkit::{Scenario, block_on, until_eq};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::round::{Event, Round};

/// It is so short that requests time out during a fault.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Lowmark,
    PlainClient,
}

/// The readings of each figure of each partition, in the order in which they were made. A figure
/// is named by the event that counts its checks.
#[derive(Default)]
struct Readings(BTreeMap<(Event, i32), Vec<(Source, i64)>>);

impl Readings {
    fn add(&mut self, figure: Event, partition: i32, source: Source, value: i64, round: &Round) {
        let series = self.0.entry((figure, partition)).or_default();
        series.push((source, value));
        assert!(series.is_sorted_by_key(|r| r.1), "{figure:?}, partition {partition}: {series:?}");
        if let [.., (Source::PlainClient, _), (Source::Lowmark, _), (Source::PlainClient, _)] =
            series[..]
        {
            round.count(figure, 1);
        }
    }
}

pub(crate) fn connect(brokers: &str) -> Cluster {
    Cluster::builder(brokers).timeout(TIMEOUT).build().unwrap()
}

/// Checks the group's figures again and again, until the round ends.
pub(crate) fn watch(cluster: &Cluster, brokers: &str, group: &str, topic: &str, round: &Round) {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", group).set("log_level", "2");
    config.set_log_level(RDKafkaLogLevel::Critical);
    // Under read_committed, the broker would answer with the last stable offset.
    let client: BaseConsumer = config.set("isolation.level", "read_uncommitted").create().unwrap();
    let mut readings = Readings::default();
    while round.is_running() {
        sleep(Duration::from_millis(1500));
        let Some(reported) = find_group(cluster, group) else { continue };
        check_arithmetic(&reported);
        let mut partitions = TopicPartitionList::new();
        for row in &reported.partitions {
            assert_eq!(row.partition.topic(), topic);
            let number = row.partition.partition();
            partitions.add_partition_offset(topic, number, Offset::End).unwrap();
            for (figure, value) in [
                (Event::ReportedCommitChecked, row.offsets.committed),
                (Event::ReportedLogEndChecked, row.offsets.log_end),
            ] {
                value.inspect(|&value| readings.add(figure, number, Source::Lowmark, value, round));
            }
        }
        if partitions.count() == 0 {
            continue;
        }
        for (figure, answer) in [
            (Event::ReportedCommitChecked, client.committed_offsets(partitions.clone(), TIMEOUT)),
            (Event::ReportedLogEndChecked, client.offsets_for_times(partitions, TIMEOUT)),
        ] {
            for row in answer.iter().flat_map(TopicPartitionList::elements) {
                if let (Ok(()), Offset::Offset(value)) = (row.error(), row.offset()) {
                    readings.add(figure, row.partition(), Source::PlainClient, value, round);
                }
            }
        }
    }
}

/// Checks that a group which has finished is reported with every commit at its log's end.
pub(crate) fn check_caught_up(cluster: &Cluster, s: &Scenario, partitions: i32) {
    let expected = Vec::from_iter((0..partitions).map(|number| {
        let commit = s.committed(number);
        (number, commit, commit, Some(0))
    }));
    let reported = || {
        let rows = find_group(cluster, &s.group).into_iter().flat_map(|group| group.partitions);
        let rows = rows.map(|row| (row.partition.partition(), row.offsets));
        Vec::from_iter(rows.map(|(number, o)| (number, o.committed, o.log_end, o.lag())))
    };
    until_eq(reported, expected);
}

/// Finds the group in a report on all groups, so that listing the groups meets the faults too.
fn find_group(cluster: &Cluster, name: &str) -> Option<GroupLag> {
    block_on(cluster.groups()).ok()?.groups.into_iter().find(|group| group.name == name)
}

fn check_arithmetic(group: &GroupLag) {
    for row in &group.partitions {
        let offsets = row.offsets;
        assert!(matches!(offsets.log_start, None | Some(0)), "{row:?}");
        let expected = match (offsets.log_start, offsets.committed, offsets.log_end) {
            (Some(_), Some(commit), Some(end)) => {
                assert!(commit <= end && offsets.stable <= Some(end), "{row:?}");
                Some((end - commit) as u64)
            }
            // An empty log has no lag, even without a commit.
            (Some(_), None, Some(0)) => Some(0),
            _ => None,
        };
        assert!(offsets.lag() == expected && row.unfinished <= expected, "{row:?}");
    }
    let lags = group.partitions.iter().filter_map(|row| row.offsets.lag());
    assert_eq!(group.totals().lag.unwrap_or(0), lags.sum::<u64>(), "{group:?}");
}
