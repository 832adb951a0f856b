//! Logs the member's events and decisions at DEBUG, so that an incident can be read from a log.

use std::collections::BTreeSet;

use lowmark_core::{Action, Commit, Event, PartitionView, TopicPartition, Write, Written};

macro_rules! debug {
    ($($arguments:tt)*) => { tracing::debug!(target: "lowmark", $($arguments)*) };
}

/// Rebalances are left out, because `group.rs` logs them.
pub(super) fn event(event: &Event) {
    match event {
        Event::ClusterAnswered => debug!("the cluster has answered"),
        Event::Joined => debug!("joined the group"),
        Event::Located(answers) => {
            for (query, found) in answers {
                let Some(found) = found else {
                    debug!("the lookup of {} failed", query.partition);
                    continue;
                };
                debug!(
                    log = ?(found.log.bounds.start..found.log.bounds.end),
                    leader_epoch = found.leader_epoch,
                    committed = found.commit.as_ref().map(|commit| commit.position.offset),
                    stored = query.stored.as_ref().map(|stored| stored.position().offset),
                    read = query.position.map(|position| position.offset),
                    truncated_at = found.diverged_at,
                    "looked up {}", query.partition,
                );
            }
        }
        Event::HookDone { ok, .. } => debug!(ok, "the hook has ended"),
        Event::CommitRequested(_) | Event::HookRequestedCommit(_) => {
            debug!("a commit is requested")
        }
        Event::Written(Written { result: Ok(()), .. }) => debug!("the outputs are written"),
        Event::Written(Written { result: Err(error), .. }) => debug!("the write failed: {error}"),
        Event::EndsFound(Some(ends)) => {
            let goals = ends
                .goals
                .iter()
                .map(|(partition, end)| format!("{partition}={}", end.position.offset));
            debug!("waiting for the group to reach {}", list(goals));
        }
        Event::Resolve(_, partition, offset, decision) => {
            tracing::info!(target: "lowmark", "{decision:?} is requested for {partition} offset {offset}");
        }
        Event::Seek(sought, to) => {
            let partitions = list(sought.iter().map(|(_, partition)| partition.to_string()));
            tracing::warn!(target: "lowmark", "seeking {partitions} to {to:?}")
        }
        Event::Reload(leases) => debug!("loading {} partitions again", leases.len()),
        Event::Shutdown => debug!("shutting down"),
        Event::Abandon => debug!("shutting down without a drain"),
        Event::Assigned(_)
        | Event::Revoked { .. }
        | Event::LogsDescribed(_)
        | Event::CatchUpRequested(_)
        | Event::CatchUpDropped(_)
        | Event::BoundsFound(..)
        | Event::EndsFound(None)
        | Event::GroupDescribed(_)
        | Event::Committed(_) => {}
    }
}

/// Notices and faults are left out, because they are logged at WARN and ERROR.
pub(super) fn action(action: &Action) {
    match action {
        Action::Locate(queries) => {
            for query in queries {
                debug!(store_change = ?query.store_change, "looking up {}", query.partition);
            }
        }
        Action::RunHook { hook, partitions, .. } => {
            debug!("running the {hook:?} hook for {}", names(partitions));
        }
        Action::CancelHook => debug!("cancelling the hook"),
        Action::Assign(partitions) => debug!("taking {}", names(partitions)),
        Action::Unassign(partitions) => debug!("giving up {}", names(partitions)),
        Action::Fetch(fetches) => {
            for fetch in fetches {
                let (offset, epoch) = (fetch.from.offset, fetch.from.epoch);
                let for_parked_lanes = fetch.owner.is_second_fetch();
                debug!(
                    epoch,
                    for_parked_lanes, "fetching {} from offset {offset}", fetch.partition
                );
            }
        }
        Action::StopFetching(owners) => debug!("stopping {} fetches", owners.len()),
        Action::Interrupt => debug!("aborting the records of ownerships that end"),
        Action::Commit { to, commits, .. } => debug!(?to, "committing {}", offsets(commits)),
        Action::Write(Write { outputs, commits }) => {
            let commits = commits.iter().map(|(name, it)| format!("{name}={}", it.position.offset));
            debug!(
                "writing the outputs of {} records, and committing {}",
                outputs.len(),
                list(commits)
            );
        }
        Action::Report { result: Ok(()), offsets, .. } => {
            let offsets = offsets.iter().map(|(partition, offset)| format!("{partition}={offset}"));
            debug!("committed {}", list(offsets));
        }
        Action::Report { result: Err(error), .. } => debug!("the commit failed: {error}"),
        Action::Close(_) => debug!("leaving the group"),
        Action::FindEnds(_) => debug!("looking up the ends of the logs"),
        Action::Resolve(step) => debug!("resolving: {step:?}"),
        Action::SeekEnded(_, result) => debug!("a seek has ended: {result:?}"),
        Action::CaughtUp(_) => debug!("the group has caught up"),
        Action::Notify(_)
        | Action::Fail(_)
        | Action::SettleRefused(_)
        | Action::DescribeGroup(_)
        | Action::FindBounds(..)
        | Action::ShowOpenTransaction(_)
        | Action::EndReached => {}
    }
}

/// Logs which partitions wait for room. A busy partition fills and empties many times a second, so
/// this compares one sample a second with the last one.
#[derive(Default)]
pub(super) struct BackPressureTrace {
    full: BTreeSet<TopicPartition>,
}

impl BackPressureTrace {
    pub(super) fn trace(&mut self, partitions: &[PartitionView]) {
        let were_full = std::mem::take(&mut self.full);
        for PartitionView { partition, progress, .. } in partitions {
            let Some(progress) = progress else { continue };
            let (buffered, running) = (progress.buffered, progress.running);
            match (were_full.contains(partition), progress.full) {
                (false, true) => debug!(buffered, running, "{partition} waits for room"),
                (true, false) => debug!(buffered, running, "{partition} has room again"),
                _ => {}
            }
            self.full.extend(progress.full.then(|| partition.clone()));
        }
    }
}

pub(super) fn names(partitions: &[TopicPartition]) -> String {
    list(partitions.iter().map(ToString::to_string))
}

fn offsets(commits: &[Commit]) -> String {
    list(commits.iter().map(|Commit { partition, checkpoint, .. }| {
        let (spans, lanes) = (checkpoint.finished.len(), checkpoint.lanes.len());
        let lanes = if lanes == 0 { String::new() } else { format!("-{lanes} lanes") };
        format!("{partition}={}+{spans} spans{lanes}", checkpoint.offset)
    }))
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items = Vec::from_iter(items);
    if items.is_empty() { "nothing".to_owned() } else { items.join(" ") }
}
