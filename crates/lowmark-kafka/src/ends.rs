//! Where logs end, and how far the group has come towards that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{SystemTime, UNIX_EPOCH};

use lowmark_core::{Cause, ClientError as Error, EndOffsets, GroupProgress, TopicPartition};

use crate::admin::{Answers, Point};
use crate::ffi::error::unanswered;
use crate::lookup::LookupClient;

impl LookupClient {
    /// The readable end of each of these partitions and of each partition of these topics, or the first
    /// offset from `time` on if that is lower. A topic that does not exist has no partitions.
    pub fn find_ends(
        &self,
        names: &BTreeSet<String>,
        fixed: &[TopicPartition],
        time: Option<SystemTime>,
    ) -> Result<EndOffsets, Error> {
        let topics = self.admin.topics(
            names.iter().map(String::as_str).chain(fixed.iter().map(TopicPartition::topic)),
        )?;
        let mut partitions = fixed.to_vec();
        for found in names.iter().map(|name| topics.partitions(name)) {
            if !found.as_ref().is_err_and(|error| error.cause == Cause::Missing) {
                partitions.extend(found?);
            }
        }
        for partition in &partitions {
            topics.require_leader(partition).map_err(|error| error.context(partition))?;
        }
        Ok(EndOffsets {
            goals: self.ends(&partitions, time)?,
            stops: self.ends(&partitions, time)?,
        })
    }

    /// The group's progress in each partition.
    pub fn describe_progress(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<Answers<GroupProgress>, Error> {
        let mut commits = self.admin.own_commits(partitions.iter())?;
        let logs = self.describe_logs(partitions)?.into_iter();
        let progress = logs.map(|(partition, log)| {
            let progress = match log {
                Err(error) if error.cause == Cause::Missing => Ok(GroupProgress::default()),
                log => log.and_then(|log| {
                    let commit = commits.remove(&partition).ok_or_else(unanswered)??;
                    let finished_below =
                        commit.map_or(0, |it| it.position.offset).max(log.bounds.start);
                    Ok(GroupProgress { finished_below, log_end: log.bounds.end })
                }),
            };
            (partition, progress)
        });
        Ok(progress.collect())
    }

    /// The ends come first, so that a record that is written during the search by time is not before them.
    fn ends(
        &self,
        partitions: &[TopicPartition],
        time: Option<SystemTime>,
    ) -> Result<BTreeMap<TopicPartition, i64>, Error> {
        let find = |point: Point| {
            let mut found = self
                .admin
                .offsets(partitions.iter().map(|it| (it, point)), self.reads_committed)?;
            let offset = |it| Ok(found.remove(it).ok_or_else(unanswered)??.position.offset);
            partitions.iter().map(offset).collect::<Result<Vec<i64>, Error>>()
        };
        let mut ends = find(Point::End)?;
        if ends.iter().any(|&end| end < 0) {
            return Err(unanswered());
        }
        if let Some(time) = time {
            let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
            let at_time = find(Point::Time(millis.try_into().unwrap_or(i64::MAX)))?;
            ends.iter_mut()
                .zip(at_time)
                .filter(|it| it.1 >= 0)
                .for_each(|(end, at)| *end = at.min(*end));
        }
        Ok(partitions.iter().cloned().zip(ends).collect())
    }
}
