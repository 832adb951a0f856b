//! The age of unread records, and the retention settings of their topics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use lowmark_core::TopicPartition;
use lowmark_kafka::admin::{Admin, Point, Retention};

use crate::offsets::first_unread;
use crate::partition_lag::PartitionLag;
use crate::report::Report;
use crate::timeline::{OffsetAndTimestamp, Timeline};

/// How long one poll may spend on searches by timestamp. The next poll continues them.
const SEARCH_TIME_LIMIT: Duration = Duration::from_secs(2);
/// How long a topic's retention settings are cached.
const RETENTION_CACHE_TTL: Duration = Duration::from_mins(10);
/// The most topics in one DescribeConfigs request.
const TOPICS_PER_REQUEST: usize = 200;

#[derive(Default)]
pub(crate) struct RecordAges {
    timelines: BTreeMap<TopicPartition, Timeline>,
    /// Each topic's settings and when they were read. They are `None` if the user may not read
    /// them.
    retention: BTreeMap<String, (Instant, Option<Retention>)>,
    /// The time of the last poll, in milliseconds since the Unix epoch.
    now: i64,
}

impl RecordAges {
    pub(crate) fn update(&mut self, admin: &Admin, report: &Report) {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.now = since_epoch.as_millis() as i64;
        let rows = || report.groups.iter().flat_map(|group| &group.partitions);
        let read = BTreeSet::from_iter(rows().map(|row| &row.partition));
        // A group that could not be looked up lists no partitions, although it still reads them. So
        // timelines are dropped only when every group was looked up.
        if report.groups.iter().all(|group| group.problem.is_none()) {
            self.timelines.retain(|partition, _| read.contains(partition));
        }
        let behind = || rows().filter(|row| row.offsets.readable() > Some(0));
        self.read_retention(admin, behind().map(|row| row.partition.topic()).collect());
        for partition in read {
            let Some(stable) = report.logs.get(partition).and_then(|log| log.stable) else {
                continue;
            };
            let is_dense = self.settings(partition).is_some_and(|settings| !settings.compacts);
            let retention = self.settings(partition).and_then(|settings| settings.age);
            let timeline = self.timelines.entry(partition.clone()).or_default();
            (timeline.is_dense, timeline.retention) = (is_dense, retention);
            timeline.observe(self.now, stable);
        }
        self.search(
            admin,
            behind()
                .filter_map(|row| Some((&row.partition, first_unread(&row.offsets)?)))
                .collect(),
        );
    }

    pub(crate) fn age(&self, row: &PartitionLag) -> Option<Duration> {
        self.timelines.get(&row.partition)?.age(first_unread(&row.offsets)?, self.now)
    }

    pub(crate) fn time_left(&self, row: &PartitionLag) -> Option<Duration> {
        self.timelines.get(&row.partition)?.time_left(first_unread(&row.offsets)?, self.now)
    }

    fn settings(&self, partition: &TopicPartition) -> Option<Retention> {
        self.retention.get(partition.topic())?.1
    }

    fn read_retention(&mut self, admin: &Admin, topics: BTreeSet<&str>) {
        self.retention.retain(|_, (at, _)| at.elapsed() < RETENTION_CACHE_TTL);
        let new =
            Vec::from_iter(topics.into_iter().filter(|&topic| !self.retention.contains_key(topic)));
        for topics in new.chunks(TOPICS_PER_REQUEST) {
            let Ok(mut found) = admin.retention(topics) else { return };
            let entry = |&topic: &&str| (topic.to_owned(), (Instant::now(), found.remove(topic)));
            self.retention.extend(topics.iter().map(entry));
        }
    }

    /// Bisects for the timestamps of the wanted offsets. Each round searches for one timestamp in
    /// each partition, with one request to each leader.
    fn search(&mut self, admin: &Admin, mut wanted: BTreeSet<(&TopicPartition, i64)>) {
        let stop_at = Instant::now() + SEARCH_TIME_LIMIT;
        while !wanted.is_empty() && Instant::now() < stop_at {
            let mut times = BTreeMap::new();
            wanted.retain(|&(partition, offset)| {
                let time =
                    self.timelines.get(partition).and_then(|t| t.next_search(offset, self.now));
                time.map(|time| times.entry(partition).or_insert(time)).is_some()
            });
            let points = times.iter().map(|(&partition, &time)| (partition, Point::Time(time)));
            let Ok(answers) = admin.offsets(points, false) else { return };
            wanted.retain(|(partition, _)| answers.get(partition).is_some_and(Result::is_ok));
            for (partition, answer) in answers {
                if let (Ok(found), Some(timeline)) = (answer, self.timelines.get_mut(&partition)) {
                    let (offset, time) = (found.position.offset, found.timestamp);
                    timeline.record_search(
                        times[&partition],
                        (offset >= 0).then_some(OffsetAndTimestamp { offset, time }),
                    );
                }
            }
        }
    }
}
