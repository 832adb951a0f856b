//! Builds one report: it reads the groups' members, then their commits, then the logs. A group goes
//! on committing meanwhile, so in any other order a commit could appear to lie beyond the log's
//! end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::{StoredCommit, TopicPartition};
use lowmark_kafka::admin::{Admin, Group, Listing, Point};
use lowmark_kafka::{Cause, Error};

use crate::offsets::{CheckpointedLag, Offsets};
use crate::partition_lag::PartitionLag;
use crate::report::{GroupLag, Report};

/// A group's coordinator can move between two requests. The group is then read again, for up to
/// this long.
const RETRY_FOR: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) type NameFilter = Option<Box<dyn Fn(&str) -> bool + Send + Sync>>;
type GroupCommits = BTreeMap<TopicPartition, StoredCommit>;
type DescribedGroups = BTreeMap<String, Result<(Group, GroupCommits), Error>>;
type LogOffsets = BTreeMap<TopicPartition, Result<Offsets, Error>>;

/// Which groups, topics and offsets a report covers.
#[derive(Default)]
pub(crate) struct ReportScope {
    /// These groups, in place of those that the brokers list.
    pub(crate) names: Option<BTreeSet<String>>,
    pub(crate) groups: NameFilter,
    pub(crate) topics: NameFilter,
    /// Whether to look up the logs that no group reads too.
    pub(crate) all_logs: bool,
    /// Whether to leave out the logs' starts and stable offsets.
    pub(crate) only_ends: bool,
}

fn passes(filter: &NameFilter, name: &str) -> bool {
    filter.as_ref().is_none_or(|passes| passes(name))
}

/// Returns the report, and the errors of the groups that could not be looked up. If a broker fails
/// to list its groups, those in `known` are queried anyway, so that they show as unknown and not as
/// deleted.
pub(crate) fn query_report(
    admin: &Admin,
    scope: &ReportScope,
    known: impl IntoIterator<Item = String>,
) -> Result<(Report, Vec<Error>), Error> {
    let mut report = Report::default();
    let (mut names, mut listed) = match &scope.names {
        Some(names) => (names.clone(), Vec::new()),
        None => {
            let (listed, errors) = admin.list_groups()?;
            report
                .problems
                .extend(errors.iter().map(|e| format!("a broker did not list its groups: {e}")));
            let known = known.into_iter().filter(|_| !errors.is_empty());
            (listed.iter().map(|group| group.name.clone()).chain(known).collect(), listed)
        }
    };
    names.retain(|name| passes(&scope.groups, name));
    listed.retain(|group| names.contains(&group.name));
    let mut groups = read_groups(admin, names, listed, scope)?;

    let mut partitions = BTreeSet::new();
    for (group, commits) in groups.values().flatten() {
        partitions.extend(
            commits.keys().chain(group.members.iter().flat_map(|m| &m.partitions)).cloned(),
        );
    }
    partitions.retain(|partition| passes(&scope.topics, partition.topic()));
    let mut logs = read_starts(admin, scope, partitions)?;
    // A log may have been purged up to a commit that is newer than the one read above, which would
    // look like lost records. So a group whose commit is below the log's start is read again.
    let is_below_log_start = |(partition, commit): (&TopicPartition, &StoredCommit)| {
        let log = logs.get(partition).and_then(|log| log.as_ref().ok());
        log.is_some_and(|log| log.log_start > Some(commit.position.offset))
    };
    let to_reread = groups
        .iter()
        .filter(|(_, read)| read.as_ref().is_ok_and(|(_, c)| c.iter().any(is_below_log_start)));
    let to_reread = to_reread.map(|(name, _)| name.clone()).collect();
    groups.extend(read_groups(admin, to_reread, Vec::new(), scope)?);
    if !scope.only_ends {
        read_offsets(admin, &mut logs, Point::End, true, |log| &mut log.stable);
    }
    read_offsets(admin, &mut logs, Point::End, false, |log| &mut log.log_end);

    let mut errors = Vec::new();
    for (name, read) in groups {
        match read {
            Ok((group, commits)) => {
                let group = assemble(name, group, &commits, &logs);
                let is_wanted = scope.topics.is_none() || !group.partitions.is_empty();
                report.groups.extend(is_wanted.then_some(group));
            }
            // A group that a broker listed and that is now missing was deleted in between, which is
            // no error.
            Err(error) if error.cause == Cause::Missing => {
                report.missing_groups.extend(scope.names.is_some().then_some(name));
            }
            Err(error) => {
                report.groups.push(GroupLag {
                    name,
                    problem: Some(error.to_string()),
                    ..GroupLag::default()
                });
                errors.push(error);
            }
        }
    }
    // If the cluster went down during the query, that is an outage, and not a list of unknown figures.
    if !errors.is_empty() || !report.problems.is_empty() || logs.values().any(Result::is_err) {
        admin.reach().map_err(|error| error.context("the cluster stopped answering"))?;
    }
    report.logs =
        logs.into_iter().map(|(partition, log)| (partition, log.unwrap_or_default())).collect();
    Ok((report, errors))
}

fn read_groups(
    admin: &Admin,
    mut names: BTreeSet<String>,
    mut listed: Vec<Listing>,
    scope: &ReportScope,
) -> Result<DescribedGroups, Error> {
    let (mut all, give_up_at) = (BTreeMap::new(), Instant::now() + RETRY_FOR);
    loop {
        let mut described = admin.empty_groups(&std::mem::take(&mut listed));
        let others = names.iter().filter(|&name| !described.contains_key(name));
        described.extend(admin.groups(&others.cloned().collect())?);
        let found = described.iter().filter_map(|(name, group)| {
            Some((name.as_str(), group.as_ref().ok()?.coordinator.as_ref().map(|broker| broker.id)))
        });
        let mut commits = admin.commits(&Vec::from_iter(found)).into_iter();
        for (name, group) in described {
            let read = group.and_then(|group| {
                let mut commits = commits.next().expect("each group has an answer")?;
                commits.retain(|partition, _| passes(&scope.topics, partition.topic()));
                Ok((group, commits))
            });
            if !read.as_ref().is_err_and(|error| error.cause == Cause::Transient) {
                names.remove(&name);
            }
            all.insert(name, read);
        }
        if names.is_empty() || give_up_at < Instant::now() {
            return Ok(all);
        }
        std::thread::sleep(RETRY_AFTER);
    }
}

fn read_starts(
    admin: &Admin,
    scope: &ReportScope,
    mut partitions: BTreeSet<TopicPartition>,
) -> Result<LogOffsets, Error> {
    let mut unread = if scope.all_logs { admin.topic_names()? } else { Vec::new() };
    unread.retain(|topic| passes(&scope.topics, topic));
    let topics = admin.topics(
        partitions.iter().map(TopicPartition::topic).chain(unread.iter().map(String::as_str)),
    )?;
    partitions.extend(unread.iter().flat_map(|topic| topics.partitions(topic).unwrap_or_default()));
    let log = |partition| {
        let log = topics.require_leader(&partition).map(|_| Offsets::default());
        (partition, log)
    };
    let mut logs = partitions.into_iter().map(log).collect();
    if !scope.only_ends {
        read_offsets(admin, &mut logs, Point::Start, false, |log| &mut log.log_start);
    }
    Ok(logs)
}

/// Reads one offset of each log into `field`. A log whose earlier request failed is skipped, so
/// that a dead leader costs only one timeout.
fn read_offsets(
    admin: &Admin,
    logs: &mut LogOffsets,
    point: Point,
    stable: bool,
    field: fn(&mut Offsets) -> &mut Option<i64>,
) {
    let healthy = logs.iter().filter(|(_, log)| log.is_ok());
    let answers = admin.offsets(healthy.map(|(partition, _)| (partition, point)), stable);
    for (partition, log) in logs {
        let Ok(offsets) = log else { continue };
        match answers.as_ref().map(|answers| answers.get(partition)) {
            Ok(Some(Ok(found))) => {
                *field(offsets) = Some(found.position.offset).filter(|&offset| offset >= 0)
            }
            Ok(Some(Err(error))) | Err(error) => *log = Err(error.clone()),
            Ok(None) => {}
        }
    }
}

fn assemble(name: String, group: Group, commits: &GroupCommits, logs: &LogOffsets) -> GroupLag {
    let Group { state, protocol, is_standalone, members, .. } = group;
    let members = Vec::from_iter(members.into_iter().map(Arc::new));
    let mut owners = BTreeMap::from_iter(commits.keys().map(|partition| (partition, None)));
    owners.extend(members.iter().flat_map(|m| m.partitions.iter().map(|p| (p, Some(m.clone())))));
    let partitions = owners.into_iter().filter_map(|(partition, member)| {
        let ((partition, log), commit) = (logs.get_key_value(partition)?, commits.get(partition));
        let mut offsets = log.as_ref().copied().unwrap_or_default();
        offsets.committed = commit.map(|commit| commit.position.offset);
        let checkpoint = commit.and_then(|commit| CheckpointedLag::new(&offsets, &commit.metadata));
        Some(PartitionLag {
            leader_epoch: commit.map(|commit| commit.position.epoch).filter(|&epoch| epoch >= 0),
            member,
            unfinished: checkpoint.map(|checkpoint| checkpoint.unfinished),
            checkpoint,
            problem: log.as_ref().err().map(ToString::to_string),
            ..PartitionLag::new(partition.clone(), offsets)
        })
    });
    let partitions = partitions.collect();
    GroupLag { name, state, protocol, members, partitions, problem: None, is_standalone }
}
