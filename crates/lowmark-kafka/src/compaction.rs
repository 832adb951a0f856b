//! Whether logs are compacted, and how far back their tombstones are safe.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use lowmark_core::{Compaction, LogState, TopicPartition};

use crate::admin::{Admin, Answers, Point, Retention};

/// A topic's settings are asked for this often. A broker logs each refusal of that request.
const SETTINGS_PERIOD: Duration = Duration::from_secs(60);

/// The topics' settings, as they were last read.
#[derive(Default)]
pub(crate) struct CompactionLookup(BTreeMap<String, (Instant, Option<Retention>)>);

impl CompactionLookup {
    /// Fills in the compaction of these partitions' logs, as far as it can be found.
    pub(crate) fn fill_in<T>(
        &mut self,
        admin: &Admin,
        partitions: &[&TopicPartition],
        logs: &mut Answers<(LogState, T)>,
    ) {
        self.read_settings(admin, partitions.iter().map(|it| it.topic()).collect());
        let settings = |partition: &TopicPartition| self.0.get(partition.topic())?.1;
        let is_found = |partition: &&&TopicPartition| matches!(logs.get(**partition), Some(Ok(_)));
        let young = partitions.iter().filter(is_found).filter_map(|&partition| {
            let age = settings(partition).filter(|it| it.compacts)?.tombstone_age;
            Some((partition, Point::at(SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH))))
        });
        let young = admin.offsets(young, false).unwrap_or_default();
        for &partition in partitions {
            let Some(Ok((log, _))) = logs.get_mut(partition) else { continue };
            let tombstones_from = match young.get(partition) {
                Some(Ok(found)) if found.position.offset >= 0 => found.position.offset,
                Some(Ok(_)) => log.bounds.end,
                _ => log.bounds.start,
            };
            log.compaction = settings(partition).map(|it| match it.compacts {
                true => Compaction::On { tombstones_from },
                false => Compaction::Off,
            });
        }
    }

    fn read_settings(&mut self, admin: &Admin, topics: BTreeSet<&str>) {
        let now = Instant::now();
        let is_due =
            |topic: &&str| self.0.get(*topic).is_none_or(|it| now >= it.0 + SETTINGS_PERIOD);
        let due = Vec::from_iter(topics.into_iter().filter(is_due));
        if !due.is_empty()
            && let Ok(mut found) = admin.retention(&due)
        {
            for topic in due {
                let (read_at, settings) = self.0.entry(topic.to_owned()).or_insert((now, None));
                (*read_at, *settings) = (now, found.remove(topic).or(*settings));
            }
        }
    }
}
