//! The report as JSON. What is not known is null.

use std::time::Duration;

use lowmark_lag::{GroupLag, GroupMember, PartitionLag, Report, Totals};
use serde_json::{Value, json};

use super::problems::problems;

pub(super) fn report(report: &Report) -> Value {
    json!({ "groups": Vec::from_iter(report.groups.iter().map(group)), "problems": problems(report) })
}

fn group(group: &GroupLag) -> Value {
    let ((verdict, reason), is_known) = (group.verdict(), group.problem.is_none());
    let topic = |(topic, sums)| merge(totals(sums), json!({ "topic": topic }));
    let own = json!({
        "group": group.name,
        "state": group.state.to_string(),
        "protocol": format!("{:?}", group.protocol).to_lowercase(),
        "verdict": verdict.name(),
        "reason": reason,
        "members": is_known.then(|| Vec::from_iter(group.members.iter().map(|one| member(one)))),
        "unknown_partitions": is_known.then(|| group.totals().unknown_partitions),
        "topics": Vec::from_iter(group.topics().map(topic)),
        "partitions": Vec::from_iter(group.partitions.iter().map(partition)),
    });
    merge(figures(group.totals()), own)
}

fn partition(row: &PartitionLag) -> Value {
    let own = json!({
        "topic": row.partition.topic(),
        "partition": row.partition.partition(),
        "committed": row.offsets.committed,
        "log_start": row.offsets.log_start,
        "stable": row.offsets.stable,
        "log_end": row.offsets.log_end,
        "held_by_offset": row.held_by(),
        "member": row.member.as_deref().map(member),
        "verdict": row.trend.verdict.name(),
        "reason": row.trend.reason,
    });
    merge(figures(Totals::of(std::slice::from_ref(row))), own)
}

fn member(member: &GroupMember) -> Value {
    let GroupMember { consumer_id, instance_id, client_id, host, .. } = member;
    json!({ "consumer_id": consumer_id, "instance_id": instance_id, "client_id": client_id, "host": host })
}

fn totals(totals: Totals) -> Value {
    merge(figures(totals), json!({ "unknown_partitions": totals.unknown_partitions }))
}

fn figures(totals: Totals) -> Value {
    let seconds = |time: Option<Duration>| time.map(|time| time.as_millis() as f64 / 1000.0);
    json!({
        "lag": totals.lag,
        "readable_lag": totals.readable,
        "unfinished_lag": totals.unfinished,
        "lead": totals.lead,
        "lost_offsets": totals.lost,
        "time_lag_seconds": seconds(totals.time_lag),
        "consume_rate": totals.consume_rate,
        "produce_rate": totals.produce_rate,
        "time_to_catch_up_seconds": seconds(totals.time_to_catch_up),
        "time_to_loss_seconds": seconds(totals.time_to_loss),
    })
}

/// Merges the fields of two JSON objects.
fn merge(one: Value, other: Value) -> Value {
    let fields = [one, other].into_iter().filter_map(|value| match value {
        Value::Object(fields) => Some(fields),
        _ => None,
    });
    Value::Object(fields.flatten().collect())
}
