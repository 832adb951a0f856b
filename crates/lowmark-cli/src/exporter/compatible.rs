//! Other exporters' metrics, under their names and labels. Their lag is log end − commit.

use std::collections::BTreeMap;

use lowmark_lag::{GroupLag, Offsets, PartitionLag, Report};

use super::page::{MetricsPage, Series};
use super::series::{logs, partition_labels, rows};

fn lag(offsets: &Offsets) -> Option<f64> {
    Some((offsets.log_end? - offsets.committed?).max(0) as f64)
}

fn committed(offsets: &Offsets) -> Option<f64> {
    Some(offsets.committed? as f64)
}

fn time_lag(row: &PartitionLag) -> Option<f64> {
    Some(row.trend.time_lag?.as_secs_f64())
}

/// The sum of what is known in each of a group's topics.
fn topic_sums(report: &Report, value: fn(&Offsets) -> Option<f64>) -> impl Iterator<Item = Series> {
    let mut sums = BTreeMap::<_, f64>::new();
    for (group, row) in rows(report) {
        if let Some(value) = value(&row.offsets) {
            *sums.entry([&*group.name, row.partition.topic()]).or_default() += value;
        }
    }
    sums.into_iter().map(|(labels, sum)| (labels.map(str::to_owned).into(), sum))
}

/// Writes kafka_exporter's metrics. Like that exporter, it gives -1 for a partition without a
/// commit.
pub(super) fn kafka_exporter(page: &mut MetricsPage, report: &Report) {
    let labels = ["consumergroup", "topic", "partition"];
    for (name, help, value) in [
        ("lag", "Log end minus commit.", lag as fn(&Offsets) -> _),
        ("current_offset", "The commit.", committed),
    ] {
        let series = rows(report).filter_map(|(group, row)| {
            let value = if row.offsets.committed.is_some() { value(&row.offsets)? } else { -1.0 };
            Some(([&[group.name.clone()][..], &partition_labels(&row.partition)].concat(), value))
        });
        page.gauge(&format!("kafka_consumergroup_{name}"), help, &labels, series);
        let help = "The sum over a topic's partitions.";
        page.gauge(
            &format!("kafka_consumergroup_{name}_sum"),
            help,
            &labels[..2],
            topic_sums(report, value),
        );
    }
    let known = report.groups.iter().filter(|group| group.problem.is_none());
    let members = known.map(|group| (vec![group.name.clone()], group.members.len() as f64));
    page.gauge("kafka_consumergroup_members", "The group's members.", &labels[..1], members);

    let labels = &labels[1..];
    page.gauge(
        "kafka_topic_partition_current_offset",
        "The log's end.",
        labels,
        logs(report, |log| log.log_end),
    );
    page.gauge(
        "kafka_topic_partition_oldest_offset",
        "The log's start.",
        labels,
        logs(report, |log| log.log_start),
    );
    let partitions = Vec::from_iter(report.logs.keys());
    let topics = partitions.chunk_by(|a, b| a.topic() == b.topic());
    let counts = topics.map(|all| (vec![all[0].topic().to_owned()], all.len() as f64));
    page.gauge("kafka_topic_partitions", "The topic's partitions.", &labels[..1], counts);
}

/// Writes kafka-lag-exporter's metrics. Like that exporter, it gives NaN for a value that is not
/// known, and `unknown` for the member of an unassigned partition.
pub(super) fn kafka_lag_exporter(page: &mut MetricsPage, report: &Report, cluster_name: &str) {
    let mut gauge = |name: &str,
                     help,
                     labels: &[&str],
                     series: &mut dyn Iterator<Item = Series>| {
        let series =
            series.map(|(labels, value)| ([vec![cluster_name.to_owned()], labels].concat(), value));
        page.gauge(&format!("kafka_{name}"), help, &[&["cluster_name"], labels].concat(), series);
    };
    type PartitionValue = fn(&PartitionLag) -> Option<f64>;
    let labels = ["group", "topic", "partition", "member_host", "consumer_id", "client_id"];
    let (lag_of, offset_of): (PartitionValue, PartitionValue) =
        (|row| lag(&row.offsets), |row| committed(&row.offsets));
    for (name, help, value) in [
        ("offset", "The commit.", offset_of),
        ("lag", "Log end minus commit.", lag_of),
        ("lag_seconds", "How long the oldest unread record has waited.", time_lag),
    ] {
        let mut series = rows(report).map(|(group, row)| {
            let member = row.member.as_ref().map(|m| [&*m.host, &m.consumer_id, &m.client_id]);
            let member = member.unwrap_or(["unknown"; 3]).map(str::to_owned);
            (
                [&[group.name.clone()][..], &partition_labels(&row.partition), &member].concat(),
                value(row).unwrap_or(f64::NAN),
            )
        });
        gauge(&format!("consumergroup_group_{name}"), help, &labels, &mut series);
    }
    for (name, help, value, combine) in [
        ("max_lag", "The largest lag.", lag_of, f64::max as fn(f64, f64) -> f64),
        ("sum_lag", "The sum of the lags.", lag_of, |a, b| a + b),
    ] {
        let total = |group: &GroupLag| group.partitions.iter().filter_map(value).reduce(combine);
        let mut series = report
            .groups
            .iter()
            .map(|group| (vec![group.name.clone()], total(group).unwrap_or(f64::NAN)));
        gauge(&format!("consumergroup_group_{name}"), help, &labels[..1], &mut series);
    }
    let mut longest = report.groups.iter().map(|group| {
        (
            vec![group.name.clone()],
            group.totals().time_lag.map_or(f64::NAN, |lag| lag.as_secs_f64()),
        )
    });
    let help = "The largest lag in seconds.";
    gauge("consumergroup_group_max_lag_seconds", help, &labels[..1], &mut longest);
    let help = "The sum of the lags in a topic.";
    gauge("consumergroup_group_topic_sum_lag", help, &labels[..2], &mut topic_sums(report, lag));
    gauge(
        "partition_latest_offset",
        "The log's end.",
        &labels[1..3],
        &mut logs(report, |log| log.log_end),
    );
    gauge(
        "partition_earliest_offset",
        "The log's start.",
        &labels[1..3],
        &mut logs(report, |log| log.log_start),
    );
}
