//! The metrics that other exporters lack. What is not known has no series.

use std::time::Duration;

use lowmark_lag::{Report, Totals};

use super::page::MetricsPage;
use super::series::{logs, partition_labels, rows};

/// A metric's name without its prefix, its help text, and its value for a partition or a group.
type LagMetric = (&'static str, &'static str, fn(&Totals) -> Option<f64>);

const LAG_METRICS: [LagMetric; 10] = [
    ("lag", "Offsets that are in the log and still to be read.", |t| count(t.lag)),
    ("readable_lag", "The lag that no open transaction holds back.", |t| count(t.readable)),
    ("unfinished_lag", "For lowmark groups: the lag that is not finished.", |t| {
        count(t.unfinished)
    }),
    ("lead", "Commit minus log start.", |t| count(t.lead)),
    ("lost_offsets", "Offsets that retention has deleted beyond the commit.", |t| count(t.lost)),
    ("time_lag_seconds", "How long the oldest unread record has waited.", |t| seconds(t.time_lag)),
    ("consume_rate", "Offsets consumed per second, over the window.", |t| t.consume_rate),
    ("produce_rate", "Offsets written per second, over the window.", |t| t.produce_rate),
    ("time_to_catch_up_seconds", "When the lag would be gone at these rates.", |t| {
        seconds(t.time_to_catch_up)
    }),
    ("time_to_loss_seconds", "When retention may delete an unread record.", |t| {
        seconds(t.time_to_loss)
    }),
];

pub(super) fn write(page: &mut MetricsPage, report: &Report) {
    let labels = ["consumergroup", "topic", "partition"];
    let groups = Vec::from_iter(
        report.groups.iter().map(|group| (vec![group.name.clone()], group.totals())),
    );
    let partitions = Vec::from_iter(rows(report).map(|(group, row)| {
        (
            [&[group.name.clone()][..], &partition_labels(&row.partition)].concat(),
            Totals::of(std::slice::from_ref(row)),
        )
    }));
    for (scope, labels, all) in
        [("group", &labels[..1], &groups), ("partition", &labels, &partitions)]
    {
        for (name, help, value_of) in LAG_METRICS {
            let series =
                all.iter().filter_map(|(labels, totals)| Some((labels.clone(), value_of(totals)?)));
            page.gauge(&format!("lowmark_{scope}_{name}"), help, labels, series);
        }
    }

    let known = groups.iter().zip(&report.groups).filter(|(_, group)| group.problem.is_none());
    let unknown =
        known.map(|((labels, totals), _)| (labels.clone(), totals.unknown_partitions as f64));
    page.gauge(
        "lowmark_group_unknown_partitions",
        "Partitions whose lag is not known.",
        &labels[..1],
        unknown,
    );
    let verdicts = report
        .groups
        .iter()
        .map(|group| (vec![group.name.clone(), group.verdict().0.name().to_owned()], 1.0));
    page.gauge(
        "lowmark_group_verdict",
        "1 for the group's verdict.",
        &[labels[0], "verdict"],
        verdicts,
    );
    let held = rows(report)
        .zip(&partitions)
        .filter_map(|((_, row), (labels, _))| Some((labels.clone(), row.held_by()? as f64)));
    let help =
        "For lowmark groups: the record that holds the watermark, if later ones have finished.";
    page.gauge("lowmark_partition_held_by_offset", help, &labels, held);
    let help = "The first offset of an open transaction, or else the log's end.";
    page.gauge("lowmark_log_stable_offset", help, &labels[1..], logs(report, |log| log.stable));
}

fn count(value: Option<u64>) -> Option<f64> {
    value.map(|value| value as f64)
}

fn seconds(value: Option<Duration>) -> Option<f64> {
    value.map(|value| value.as_secs_f64())
}
