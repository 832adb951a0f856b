//! Where logs end, and how far the group has come towards that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use lowmark_core::{
    Cause, ClientError as Error, EndOffsets, GroupProgress, LogEnd, NO_EPOCH, Position, Query,
    TopicPartition,
};

use crate::admin::{Answers, Point};
use crate::ffi::error::unanswered;
use crate::lookup::LookupClient;

impl LookupClient {
    /// The end of each of these partitions and of each partition of these topics. With a `time`, that is
    /// after the last record before it. A topic that does not exist has no partitions.
    ///
    /// An end includes open transactions, because records that are not theirs can lie behind them.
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
        let mut ids = Vec::new();
        for partition in &partitions {
            ids.push(topics.require_leader(partition).map_err(|error| error.context(partition))?);
        }
        // The ends come first, so that a record that is written during the search by time is not before them.
        let mut ends = self.find_point(&partitions, Point::End)?;
        if ends.iter().any(|end| end.offset < 0) {
            return Err(unanswered());
        }
        if let Some(time) = time {
            self.lower_to_time(&partitions, Point::at(time), &mut ends)?;
        }
        let stops = partitions.iter().cloned().zip(ends.iter().map(|end| end.offset)).collect();
        let goals =
            ends.into_iter().zip(ids).map(|(position, topic_id)| LogEnd { position, topic_id });
        Ok(EndOffsets { goals: partitions.into_iter().zip(goals).collect(), stops })
    }

    /// The group's progress in each partition. A position is an end to check against the log.
    pub fn describe_progress(
        &self,
        ends: &[(TopicPartition, Option<Position>)],
    ) -> Result<Answers<GroupProgress>, Error> {
        let queries =
            Vec::from_iter(ends.iter().map(|(partition, _)| Query::of_commit(partition.clone())));
        let answers = self.locate(&queries, None)?;
        let found = |partition| answers.get(partition)?.as_ref().ok();
        // A log is truncated only when its leader changes.
        let to_verify = ends.iter().filter_map(|(partition, end)| {
            let (end, found) = ((*end)?, found(partition)?);
            let is_safe = [NO_EPOCH, found.leader_epoch].contains(&end.epoch);
            (!is_safe && end.offset > found.log.bounds.start).then_some((partition, end))
        });
        let mut cuts = BTreeMap::from_iter(self.find_truncations(&Vec::from_iter(to_verify)));
        let existing =
            answers.iter().filter(|(_, answer)| answer.is_ok()).map(|it| (it.0, Point::End));
        let mut readable = self.admin.offsets(existing, self.reads_committed)?;

        let progress = answers.into_iter().map(|(partition, answer)| {
            let progress = match answer {
                Err(error) if error.cause == Cause::Missing => Ok(GroupProgress::Deleted),
                answer => answer.and_then(|found| {
                    let readable_end =
                        readable.remove(&partition).ok_or_else(unanswered)??.position.offset;
                    let end_diverged_at = cuts.remove(&partition).transpose()?;
                    Ok(GroupProgress::Found { found: found.into(), end_diverged_at, readable_end })
                }),
            };
            (partition, progress)
        });
        Ok(progress.collect())
    }

    fn find_point(
        &self,
        partitions: &[TopicPartition],
        point: Point,
    ) -> Result<Vec<Position>, Error> {
        let mut found = self.admin.offsets(partitions.iter().map(|it| (it, point)), false)?;
        partitions.iter().map(|it| Ok(found.remove(it).ok_or_else(unanswered)??.position)).collect()
    }

    /// Moves each partition's end back to just after its last record before the time.
    fn lower_to_time(
        &self,
        partitions: &[TopicPartition],
        time: Point,
        ends: &mut [Position],
    ) -> Result<(), Error> {
        let Point::Time(millis) = time else { unreachable!("it is a time") };
        let first_later = self.find_point(partitions, time)?;
        let (mut ranges, mut lowered) = (Vec::new(), Vec::new());
        for ((partition, end), first_later) in partitions.iter().zip(ends).zip(first_later) {
            if (0..end.offset).contains(&first_later.offset) {
                ranges.push((partition, first_later.offset..end.offset));
                lowered.push(end);
            }
        }
        for (end, offset) in lowered.into_iter().zip(self.search.find_ends_before(&ranges, millis)?)
        {
            end.offset = offset;
        }
        Ok(())
    }
}
