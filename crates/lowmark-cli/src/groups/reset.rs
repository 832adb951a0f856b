//! `--reset-offsets`. The new offsets of every group are worked out before any group is changed. A
//! group whose plan fails is left out.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};
use lowmark_core::Checkpoint;
use lowmark_kafka::Cause;
use lowmark_kafka::admin::{Admin, Point};
use lowmark_lag::{Cluster, GroupState, TopicPartition};

use super::errors::ErrorReporter;
use super::plan::{NewOffsets, ResetPlans};
use super::plan_file;
use crate::options::duration;
use crate::text::table;

#[derive(Args)]
#[command(
    next_help_heading = "Resetting",
    group = ArgGroup::new("target").conflicts_with_all(["list", "describe"]),
    group = ArgGroup::new("resetting")
        .args(["topics", "dry_run", "execute", "export"])
        .multiple(true)
        .conflicts_with_all(["list", "describe"]),
)]
pub(super) struct ResetArgs {
    /// A topic, or some of its partitions: `orders:0,1`. Repeat it for more.
    #[arg(long = "topic", value_name = "TOPIC", conflicts_with = "all_topics")]
    topics: Vec<String>,
    /// Every partition that the group has committed.
    #[arg(long)]
    all_topics: bool,
    /// To the log's start.
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// To the log's end.
    #[arg(long, group = "target")]
    to_latest: bool,
    /// To the commit, or without one to the log's end.
    #[arg(long, group = "target")]
    to_current: bool,
    /// To this offset.
    #[arg(long, group = "target", value_name = "OFFSET", allow_negative_numbers = true)]
    to_offset: Option<i64>,
    /// To the first record from this time on: 2026-01-31T08:00:00.000, in UTC unless it has an offset or a [zone].
    #[arg(long, group = "target", value_name = "TIME", value_parser = datetime)]
    to_datetime: Option<Timestamp>,
    /// To the first record from this long ago on: PT2H30M, P1D or 90m.
    #[arg(long, group = "target", value_name = "DURATION", value_parser = duration)]
    by_duration: Option<Duration>,
    /// By this many offsets from the commit; back if it is negative.
    #[arg(long, group = "target", value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// To the offsets in a CSV file, as --export prints it.
    #[arg(long, group = "target", value_name = "FILE", conflicts_with = "topics")]
    from_file: Option<PathBuf>,
    /// Only show the new offsets, which is the default.
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
    /// Change the offsets.
    #[arg(long)]
    execute: bool,
    /// Print the new offsets as CSV.
    #[arg(long)]
    export: bool,
}

pub(super) async fn run(
    cluster: &Cluster,
    names: BTreeSet<String>,
    is_single: bool,
    options: ResetArgs,
    errors: &mut ErrorReporter,
) -> Result<()> {
    let has_scope = options.all_topics || !options.topics.is_empty() || options.from_file.is_some();
    ensure!(has_scope, "One of the reset scopes should be defined: --all-topics, --topic.");
    let single = names.first().filter(|_| is_single).map(String::as_str);
    let file = options
        .from_file
        .as_ref()
        .map(|path| plan_file::read(path, single, &names).context(format!("{path:?}")));
    let file = file.transpose()?;
    let (execute, export) = (options.execute, options.export);
    if !execute && !options.dry_run {
        tell!("WARN: No action will be performed as the --execute option is missing.");
    }

    let planned = cluster.ask(move |admin| {
        let plan = |(name, group): (String, _)| {
            let plan = check_inactive(&name, group)
                .and_then(|()| options.plan(admin, &name, file.as_ref()));
            (name, plan)
        };
        Ok(Vec::from_iter(admin.groups(&names)?.into_iter().map(plan)))
    });
    let mut plans = ResetPlans::new();
    for (name, plan) in planned.await? {
        match plan {
            Ok(offsets) if is_single && offsets.is_empty() => {
                errors.add(format!("Consumer group '{name}' has no offsets to reset."));
            }
            Ok(offsets) if execute && !offsets.is_empty() => {
                let (group, new) = (name.clone(), offsets.clone());
                match cluster.ask(move |admin| admin.set_commits(&group, &new)).await {
                    Ok(()) => _ = plans.insert(name, offsets),
                    Err(error) => {
                        errors.add(format!("The offsets of '{name}' were not all reset: {error}"))
                    }
                }
            }
            Ok(offsets) => _ = plans.insert(name, offsets),
            Err(error) => errors.add(format!("{error:#}")),
        }
    }
    let text = if export { plan_file::write(&plans, is_single)? } else { show(&plans) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// A group that does not exist yet may be given offsets.
fn check_inactive(
    name: &str,
    group: Result<lowmark_kafka::admin::Group, lowmark_kafka::Error>,
) -> Result<()> {
    match group.map(|group| group.state) {
        Ok(GroupState::Empty) => Ok(()),
        Ok(state) => bail!(
            "Assignments can only be reset if the group '{name}' is inactive, but the current state is {state}."
        ),
        Err(error) if error.cause == Cause::Missing => Ok(()),
        Err(error) => bail!("Consumer group '{name}' could not be described: {error}"),
    }
}

impl ResetArgs {
    fn plan(&self, admin: &Admin, group: &str, file: Option<&ResetPlans>) -> Result<NewOffsets> {
        let commits = admin.commits(&[(group, None)]).remove(0)?;
        let commit = |partition: &TopicPartition| {
            commits.get(partition).map(|commit| commit.position.offset)
        };
        let file = file.map(|plans| {
            plans.get(group).context(format!("No reset plan for group {group} found."))
        });
        let file = file.transpose()?;
        let partitions = match file {
            Some(offsets) => offsets.keys().cloned().collect(),
            None if self.all_topics => commits.keys().cloned().collect(),
            None => self.named_partitions(admin)?,
        };
        let mut checkpoints =
            commits.values().filter_map(|it| Checkpoint::decode(&it.metadata).ok());
        if checkpoints.any(|checkpoint| checkpoint.notes.has_store) {
            tell!(
                "WARN: The group {group:?} starts from its offset store, so this reset has no effect on it. \
                 Change the store's offsets: for a SQL store, with `lowmark store rewind`."
            );
        }
        for (partition, commit) in commits.iter().filter(|(p, _)| partitions.contains(p)) {
            if Checkpoint::decode(&commit.metadata).is_ok_and(|found| !found.finished.is_empty()) {
                let name = name(partition);
                tell!(
                    "WARN: A reset drops the checkpoint of {name}: what has finished beyond its commit runs again."
                );
            }
        }
        let topics = admin.topics(partitions.iter().map(TopicPartition::topic))?;
        partitions.iter().try_for_each(|partition| {
            topics.require_leader(partition).map(drop).context(name(partition))
        })?;
        let find = |point| -> Result<NewOffsets> {
            let answers =
                admin.offsets(partitions.iter().map(|partition| (partition, point)), false)?;
            answers
                .into_iter()
                .map(|(p, found)| Ok((p.clone(), found.context(name(&p))?.position.offset)))
                .collect()
        };
        let (starts, ends) = (find(Point::Start)?, find(Point::End)?);
        let ago = |ago: Duration| Timestamp::now().as_millisecond() - ago.as_millis() as i64;
        let time = self.to_datetime.map(Timestamp::as_millisecond).or(self.by_duration.map(ago));
        let timed = time.map(|time| find(Point::Time(time))).transpose()?;

        let target = |partition: &TopicPartition| {
            let (start, end) = (starts[partition], ends[partition]);
            let wanted = if let Some(offset) =
                self.to_offset.or(file.map(|offsets| offsets[partition]))
            {
                offset
            } else if let Some(shift) = self.shift_by {
                let name = name(partition);
                let why = format!(
                    "Cannot shift offset for partition {name} since there is no current committed offset"
                );
                commit(partition).context(why)?.saturating_add(shift)
            } else if let Some(timed) = &timed {
                Some(timed[partition]).filter(|&offset| offset >= 0).unwrap_or_else(|| {
                    let (number, topic) = (partition.partition(), partition.topic());
                    tell!("\nWarn: Partition {number} from topic {topic} is empty. Falling back to latest known offset.");
                    end
                })
            } else if self.to_current {
                return anyhow::Ok(commit(partition).unwrap_or(end));
            } else if self.to_earliest {
                start
            } else {
                end
            };
            Ok(clamp(partition, wanted, start, end))
        };
        partitions
            .iter()
            .map(|partition| anyhow::Ok((partition.clone(), target(partition)?)))
            .collect()
    }

    fn named_partitions(&self, admin: &Admin) -> Result<BTreeSet<TopicPartition>> {
        let mut partitions = BTreeSet::new();
        for argument in &self.topics {
            let Some((topic, numbers)) = argument.split_once(':') else {
                partitions.extend(admin.topics([argument.as_str()])?.partitions(argument)?);
                continue;
            };
            for number in numbers.split(',') {
                let invalid =
                    || format!("Invalid partition '{number}' specified in topic arg '{argument}'");
                partitions.insert(TopicPartition::new(
                    topic,
                    number.trim().parse().ok().with_context(invalid)?,
                ));
            }
        }
        Ok(partitions)
    }
}

fn clamp(partition: &TopicPartition, wanted: i64, start: i64, end: i64) -> i64 {
    let offset = wanted.min(end).max(start);
    if offset != wanted {
        let (how, name) = (
            if wanted > offset { "higher than latest" } else { "lower than earliest" },
            name(partition),
        );
        tell!(
            "WARN: New offset ({wanted}) is {how} offset for topic partition {name}. Value will be set to {offset}."
        );
    }
    offset
}

fn show(plans: &ResetPlans) -> String {
    let rows = plans.iter().flat_map(|(group, offsets)| {
        offsets.iter().map(|(partition, offset)| {
            vec![
                group.clone(),
                partition.topic().to_owned(),
                partition.partition().to_string(),
                offset.to_string(),
            ]
        })
    });
    let columns = [("GROUP", 15), ("TOPIC", 15), ("PARTITION", 10), ("NEW-OFFSET", 0)];
    format!("\n{}", table(&columns, rows.collect(), " "))
}

/// Names a partition as Kafka's tools do: `orders-0`.
fn name(partition: &TopicPartition) -> String {
    format!("{}-{}", partition.topic().escape_debug(), partition.partition())
}

fn datetime(text: &str) -> Result<Timestamp> {
    let without_offset = |_| match text.contains('[') {
        true => text.parse::<ZonedDateTime>().map(|time| time.timestamp()),
        false => TimeZone::UTC.to_timestamp(text.parse::<civil::DateTime>()?),
    };
    text.parse().or_else(without_offset).context("expected a time such as 2026-01-31T08:00:00.000")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_its_zone_or_else_in_utc() {
        let read =
            |text: &str| datetime(&format!("2026-01-05T12:00:00{text}")).map(|it| it.to_string());
        assert_eq!(read("").unwrap(), "2026-01-05T12:00:00Z");
        for zone in ["[Asia/Kolkata]", "+05:30", "+05:30[Asia/Kolkata]"] {
            assert_eq!(read(zone).unwrap(), "2026-01-05T06:30:00Z");
        }
        assert!(read("[Asia/Nowhere]").is_err());
    }
}
