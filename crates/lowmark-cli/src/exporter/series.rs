//! The partitions and logs of a report, with their labels.

use lowmark_lag::{GroupLag, Offsets, PartitionLag, Report, TopicPartition};

use super::page::Series;

pub(super) fn partition_labels(partition: &TopicPartition) -> [String; 2] {
    [partition.topic().to_owned(), partition.partition().to_string()]
}

pub(super) fn rows(report: &Report) -> impl Iterator<Item = (&GroupLag, &PartitionLag)> {
    report.groups.iter().flat_map(|group| group.partitions.iter().map(move |row| (group, row)))
}

pub(super) fn logs(
    report: &Report,
    offset: fn(&Offsets) -> Option<i64>,
) -> impl Iterator<Item = Series> {
    report.logs.iter().filter_map(move |(partition, log)| {
        Some((partition_labels(partition).into(), offset(log)? as f64))
    })
}
